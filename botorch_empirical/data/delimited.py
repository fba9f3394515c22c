"""The table in a CSV or TSV file, among its titles, comments, gaps and totals."""

import csv
import re
from itertools import chain, islice
from statistics import median_high
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from botorch_empirical.data.cells import NUMBER, TEXT, places
from botorch_empirical.data.numerals import is_formatted, plain_numbers
from botorch_empirical.errors import InputError

PREVIEW = 100  # rows in which to look for the separator and the header
_COMMENTS = "# ", "sep="
_EMPTY = ["", "-", "–", "—", "?", "nan", "na", "n/a", "#n/a", "<na>", "null", "nat"]
_FORMULA = r"[=@]|[-+].*[(|!]"  # but not a plain flag, such as -O3
_MARKED = f"^'({_FORMULA})"


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which an apostrophe keeps a spreadsheet from running text as a formula."""

    def as_text(cell: Any) -> Any:
        formula = isinstance(cell, str) and re.match(_FORMULA, cell)
        return f"'{cell}" if formula else cell

    rows = [map(as_text, row) for row in table.itertuples(index=False)]
    safe = pd.DataFrame(rows, columns=list(map(as_text, table)), dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def parse(lines: list[str], source: str) -> pd.DataFrame:
    """The cells as text, with numbers in Python's spelling, labelled by their line."""
    headers = {separator: _header(lines, separator) for separator in ",\t;|"}
    separator = max(headers, key=lambda s: _plausibility(headers[s][1]))
    start, header = headers[separator]
    if not header:
        return pd.DataFrame()
    if all(re.fullmatch(NUMBER, name) for name in header):
        raise InputError(f"{source} needs a header row that names its columns.")
    rows, numbers = _split(lines[start:], separator, source, start)
    cells = pd.Series(pc.utf8_trim_whitespace(rows.flatten()), dtype=TEXT)
    if cells.str.contains("\0", regex=False).any():
        raise InputError(f"{source} holds NUL characters. It is damaged, or not UTF-8.")
    ends = rows.offsets.to_numpy()
    body, widths = _body(cells, ends, header)
    if (wide := body[widths[body] > len(header)]).size:
        raise InputError(
            f"{source}, line {numbers[wide[0]]} has {widths[wide[0]]} cells, but the "
            f"header (line {start}) has {len(header)}. Quote any cell that holds "
            f"{separator!r}."
        )

    if cells.str.startswith("'").any():
        cells = cells.str.replace(_MARKED, r"\1", regex=True)
    empty = cells.str.lower().isin(_EMPTY) & (cells != "Na")  # sodium
    grid = ends[body] + np.arange(len(header))[:, None]
    given = (grid < ends[body + 1]) & ~empty.to_numpy(bool).take(grid, mode="clip")
    kept = given.any(0)
    index = places(f"{source}, line", numbers[body[kept]])
    names = [re.sub(_MARKED, r"\1", n) or f"Unnamed: {i}" for i, n in enumerate(header)]
    columns = [
        pd.Series(cells.array.take(column, allow_fill=True), index, name=name)
        for name, column in zip(names, np.where(given, grid, -1)[:, kept], strict=True)
    ]
    return pd.concat(plain_numbers(columns) if is_formatted(cells) else columns, axis=1)


def _header(lines: list[str], separator: str) -> tuple[int, list[str]]:
    """The line on which the header ends, and its cells.

    It is the fullest row above the first row of data. Titles and notes are emptier.
    """
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    tidied = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    seen: dict[int, list[str]] = {}
    rows = (
        (line, row)
        for line, row in tidied
        if any(row) and not seen.setdefault(line, row)[0].startswith(_COMMENTS)
    )
    filled = {line: sum(map(bool, row)) for line, row in islice(rows, PREVIEW)}
    if not filled:
        return 0, []
    usual, above = median_high(filled.values()), []
    for line in filled:
        if filled[line] >= usual and _has_number(seen[line]):
            break
        above.append(line)
    line = max(above, key=filled.__getitem__, default=min(filled))
    comment = seen.get(line - 1, [])
    if not above and len(comment) == len(seen[line]) > 1 and not _has_number(comment):
        # NumPy writes the header as a comment, and "# of layers" looks like one.
        return line - 1, [re.sub("^# (?!of )", "", comment[0]), *comment[1:]]
    return line, seen[line]


def _has_number(row: list[str]) -> bool:
    return any(re.fullmatch(NUMBER, cell) for cell in row)


def _plausibility(header: list[str]) -> tuple[bool, int]:
    """The right separator gives a wide header, and no numbers in it."""
    return len(header) > 1 and not _has_number(header), len(header)


def _split(
    lines: list[str], separator: str, source: str, start: int
) -> tuple[pa.ListArray, np.ndarray]:
    """The rows of the lines below line `start`, and the line on which each begins."""
    text = pa.array(lines, pa.large_string())
    if not pc.any(
        pc.match_substring(text, '"')
    ).as_py():  # then this is ten times faster
        return pc.split_pattern(text, separator), start + 1 + np.arange(len(lines))
    # The added empty line is a row of its own, unless a quote swallows it.
    reader = csv.reader(
        chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True
    )
    rows, ends = [], [0]
    for row in reader:
        rows.append(tuple(row) or ("",))
        ends.append(reader.line_num)
    if ends[-2] < len(lines):
        raise InputError(
            f"{source}, line {start + 1 + ends[-2]} has an unclosed quote."
        )
    return pa.array(rows, pa.list_(text.type)), start + 1 + np.array(ends[:-1])


def _body(
    cells: pd.Series, ends: np.ndarray, header: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows hold data, and how far each is filled. `ends` cuts cells into rows."""

    def row(i: int) -> list[str]:
        return cells.array[ends[i] : ends[i + 1]].tolist()

    starts = ends[:-1]
    reach = np.where(cells != "", np.arange(1, len(cells) + 1), 0)
    widths = np.maximum.reduceat(reach, starts) - starts
    first = cells.take(starts)
    data = (widths > 0) & ~first.str.startswith(_COMMENTS).to_numpy(bool)
    # Appended output repeats the header, less any columns that were added by hand.
    for i in np.flatnonzero(data & (first == header[0]).to_numpy(bool)).tolist():
        data[i] = row(i)[: widths[i]] != header[: widths[i]]
    body = np.flatnonzero(data)
    while len(body) and _is_total(row(int(body[-1]))):
        body = body[:-1]
    return body, widths


def _is_total(row: list[str]) -> bool:
    """Whether a last row is a spreadsheet's summary. "mean" may also be a category."""
    label = next(filter(None, row)).casefold().rstrip(":")
    if label in ("total", "totals", "grand total"):
        return True
    return label in ("sum", "mean", "average") and not all(row[:-1])
