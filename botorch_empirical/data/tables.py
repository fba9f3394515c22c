"""CSV, TSV and Parquet files as people save them, read into DataFrames."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from statistics import median_high
from typing import Any, TypeAlias
from zipfile import BadZipFile

import pandas as pd
from pandas.api.types import infer_dtype
from pandas.io.common import get_handle

from botorch_empirical.data.cells import NUMBER, listing, plain, refuse_cells
from botorch_empirical.errors import InputError

Table: TypeAlias = pd.DataFrame | str | PathLike[str] | Sequence[Mapping[str, Any]]

SUFFIXES = {".csv", ".tsv", ".tab", ".parquet", ".pq"}
PREVIEW = 100  # rows in which to look for the separator and the header
_EMPTY = ["", "-", "–", "—", "?", "nan", "na", "n/a", "#n/a", "<na>", "null", "nat"]
_SPACE = "[ '’\u00a0\u202f]"
_FORMULA = r"[=@]|[-+].*[(|!]"  # but not a plain flag, such as -O3
_MARKED = f"^'({_FORMULA})"
_FORMATTED = rf"−.*|[-+]?[\d.]+(?:[,%]|{_SPACE})(?:[-+\d.,eE%]|{_SPACE})*"


def read_table(table: Table) -> pd.DataFrame:
    """A DataFrame, a file or a list of dicts as a DataFrame with named columns.

    The cells of a text file stay text, with numbers in Python's spelling. A file's
    rows are labelled with their place in it, for messages.
    """
    if isinstance(table, str | PathLike):
        table = _read_file(Path(table))
    elif isinstance(table, Sequence) and all(isinstance(r, Mapping) for r in table):
        table = pd.DataFrame(list(table))
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            "A table must be a DataFrame, a file's path or a list of dicts, "
            f"not {type(table).__name__}."
        )
    if not all(isinstance(name, str) for name in table.columns):
        table = table.set_axis(list(map(_flat_name, table.columns)), axis=1)
    if table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()].unique()
        raise InputError(f"Several columns are named {listing(repeated)}. Rename them.")
    # Lists, such as the sizes of a network's layers, are categories.
    rich = [
        name
        for name in table.columns[table.dtypes == "object"]
        if infer_dtype(table[name]).startswith("mixed")
    ]
    return (
        table.assign(**{name: table[name].map(plain) for name in rich})
        if rich
        else table
    )


def to_csv(table: pd.DataFrame) -> str:
    """CSV in which an apostrophe keeps a spreadsheet from running text as a formula."""

    def as_text(cell: Any) -> Any:
        return (
            f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell
        )

    rows = [map(as_text, row) for row in table.itertuples(index=False)]
    safe = pd.DataFrame(rows, columns=list(map(as_text, table)), dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def located(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """The table, with each row labelled by its source and its place there."""
    if table.index.names == ["source", "row"]:
        return table
    return table.set_axis(_labels(source, "row", table.index))


def _labels(source: str, word: str, places: Collection[Any]) -> pd.MultiIndex:
    labels = [[source] * len(places), [f"{word} {place}" for place in places]]
    return pd.MultiIndex.from_arrays(labels, names=["source", "row"])


def _flat_name(name: object) -> str:
    return "_".join(map(str, name)).strip("_") if isinstance(name, tuple) else str(name)


def _read_file(path: Path) -> pd.DataFrame:
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}.")
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".xlsx", ".xls", ".ods", ".json", ".jsonl", ".db", ".sqlite3"}:
        raise InputError(f"{path} is not a CSV, TSV or Parquet file. Export it as one.")
    try:
        if suffixes & {".parquet", ".pq"}:
            table = pd.read_parquet(path)
            return located(
                table.reset_index(drop=not any(table.index.names)), str(path)
            )
        with get_handle(path, "r", encoding="utf-8-sig", compression="infer") as file:
            return _parse(file.handle.read(), str(path))
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (OSError, ValueError, EOFError, BadZipFile, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


def _parse(text: str, source: str) -> pd.DataFrame:
    if "\0" in text:
        raise InputError(f"{source} is not UTF-8 text. Save it as CSV UTF-8.")
    separator = max(",\t;|", key=lambda s: _plausibility(_rows(text, s, PREVIEW)))
    rows = _rows(text, separator)
    if not rows:
        return pd.DataFrame()
    start = _header_line(dict(islice(rows.items(), PREVIEW)))
    header = rows[start]
    if all(re.fullmatch(NUMBER, name) for name in header):
        raise InputError(f"{source} needs a header row that names its columns.")
    body = {i: row for i, row in rows.items() if i > start and row != header}
    while body and _is_total(body[next(reversed(body))]):
        body.popitem()
    for line, row in body.items():
        if any(row[len(header) :]):
            raise InputError(
                f"{source}, line {line} has {len(row)} cells, but the header (line "
                f"{start}) has {len(header)}. Quote any cell that holds {separator!r}."
            )
    names = [re.sub(_MARKED, r"\1", n) or f"Unnamed: {i}" for i, n in enumerate(header)]
    width = len(names)
    cells = [cell for row in body.values() for cell in (row + [""] * width)[:width]]
    flat = pd.Series(cells, dtype="string").str.replace(_MARKED, r"\1", regex=True)
    flat = flat.mask(flat.str.lower().isin(_EMPTY) & (flat != "Na"))  # sodium
    index = _labels(source, "line", body)
    columns = [
        pd.Series(flat.array[i::width], index, name=name)
        for i, name in enumerate(names)
    ]
    if flat.str.fullmatch(_FORMATTED, na=False).any():
        columns = _plain_numbers(columns)
    return pd.concat(columns, axis=1).dropna(how="all")


def _rows(text: str, separator: str, most: int | None = None) -> dict[int, list[str]]:
    """The rows that hold something, by their line."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: dict[int, list[str]] = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not cells[0].startswith(("# ", "sep=")):
            rows[reader.line_num] = cells
        if len(rows) == most:
            break
    return rows


def _header_line(rows: dict[int, list[str]]) -> int:
    """The fullest row above the first row of data. Titles and notes are emptier."""
    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual, above = median_high(filled.values()), []
    for line, row in rows.items():
        if filled[line] >= usual and any(re.fullmatch(NUMBER, cell) for cell in row):
            break
        above.append(line)
    return max(above, key=filled.__getitem__, default=min(rows))


def _plausibility(rows: dict[int, list[str]]) -> tuple[bool, int]:
    """The right separator gives a wide header, and no numbers in it."""
    header = rows[_header_line(rows)] if rows else []
    named = not any(re.fullmatch(NUMBER, name) for name in header)
    return named and len(header) > 1, len(header)


def _is_total(row: list[str]) -> bool:
    """Whether a last row is a spreadsheet's summary. "mean" may also be a category."""
    label = next(filter(None, row)).casefold().rstrip(":")
    if label in ("total", "totals", "grand total"):
        return True
    return label in ("sum", "mean", "average") and not all(row[:-1])


def _plain_numbers(columns: list[pd.Series]) -> list[pd.Series]:
    """Respell numbers with decimal commas, grouped digits or percent signs."""
    columns = [cells.str.replace("^−", "-", regex=True) for cells in columns]
    cells = pd.concat(columns, ignore_index=True).dropna().drop_duplicates()
    comma, point = (
        cells.str.fullmatch(_number(mark, other))
        for mark, other in ((",", "."), (".", ","))
    )
    decimal_comma = (comma & ~point).any() and not (point & ~comma).any()
    for column in [] if (comma ^ point).any() else columns:
        refuse_cells(
            column,
            column.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", na=False),
            "where the comma may mark decimals or thousands; save it without one",
        )
    mark, group = (",", ".") if decimal_comma else (".", ",")
    return [_respelled(column, mark, group) for column in columns]


def _number(mark: str, group: str) -> str:
    """A pattern for numbers with this decimal mark and this thousands separator."""
    grouped = rf"[1-9]\d{{0,2}}(?:(?:[{group}]|{_SPACE})\d{{3}})+"
    return rf"[-+]?(?:{grouped}|\d*)(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?(?:{_SPACE}?%)?"


def _respelled(cells: pd.Series, mark: str, group: str) -> pd.Series:
    numeric = cells.str.fullmatch(_number(mark, group), na=False)
    plain = cells.str.replace(f"[{group}]|{_SPACE}", "", regex=True)
    plain = plain.str.replace(mark, ".", regex=False)
    percent = cells.str.endswith("%", na=False) & numeric
    if percent.any():
        refuse_cells(cells, numeric & ~percent, "but other cells are percentages")
        plain = plain.str.replace("%", "e-2", regex=False)
    return cells.mask(numeric, plain)
