"""What a table's headers and cells mean, however they are spelled."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from botorch_empirical.errors import InputError

TEXT = pd.StringDtype("pyarrow")
PLACES = ["source", "row"]  # the index of a table whose rows can be found again
NUMBER = r"(?i)[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
# How Optuna, scikit-learn, MLflow, Ray Tune and SageMaker mark their parameters.
PARAMETER_PREFIX = re.compile(r"(?i)^(?:params?|hp|hparams|config)[_./:]")
_OUTCOME_PREFIX = re.compile(r"(?i)^(?:values?|metrics?|user_attrs)[_./:]")


def tidy(text: object) -> str:
    """Text with plain single spaces, and one spelling for each accented letter."""
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def key(name: object) -> str:
    """A header without its letter case, spacing or punctuation between words."""
    letters = unicodedata.normalize("NFKC", tidy(name)).casefold()
    return re.sub(r"[\s_-]+", "_", letters)


def find_column(columns: Iterable[Any], name: str) -> Any:
    """The column that `name` refers to, or None. The closest spelling wins."""
    columns = list(columns)
    if name in columns:
        return name
    spellings = (
        (key, key(name)),
        (lambda column: PARAMETER_PREFIX.sub("", column), name),  # tells K from k
        (lambda column: PARAMETER_PREFIX.sub("", key(column)), key(name)),
        (lambda column: _OUTCOME_PREFIX.sub("", key(column)), key(name)),
    )
    for spell, wanted in spellings:
        found = [column for column in columns if spell(column) == wanted]
        if len(found) > 1:
            raise InputError(f"{name!r} could be any of the columns {listing(found)}.")
        if found:
            return found[0]
    return None


def require_column(table: pd.DataFrame, name: str, source: str = "The table") -> Any:
    """As `find_column`, but a missing column is an error."""
    found = find_column(table.columns, name)
    if found is None:
        raise InputError(
            f"{source} has no column {name!r}. It has {listing(table.columns, 30)}."
        )
    return found


def numbers(cells: pd.Series) -> pd.Series:
    """The cells as floats: NaN for whatever is not a number."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    text = cells.astype(TEXT)
    try:  # a tenth of the time that matching the pattern takes
        values = pa.array(text).cast("float64")
    except pa.ArrowInvalid:
        text = text.str.strip()
        values = pa.array(text.where(text.str.fullmatch(NUMBER, na=False)))
    return pd.Series(np.asarray(values.cast("float64")), cells.index, name=cells.name)


def category(cell: Any) -> Any:
    """A cell as a plain value, so that `"1"`, `1` and `1.0` are one category."""
    if isinstance(cell, np.generic):
        cell = cell.item()
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    if isinstance(cell, int):
        return cell
    text = tidy(cell)
    if re.fullmatch(NUMBER, text) and not re.match("0[0-9]", text):
        return int(float(text)) if float(text).is_integer() else float(text)
    return {"true": True, "false": False, "none": None}.get(text.casefold(), text)


def plain(cell: Any) -> Any:
    """A cell as it is, or as text if it is a richer object such as a list."""
    return cell if pd.api.types.is_scalar(cell) else str(cell)


def places(source: str, rows: Any) -> pd.MultiIndex:
    """An index that messages show as `source` and then the row: "runs.csv, line 7"."""
    codes, labels = pd.factorize(rows)
    levels = [[source], labels]
    return pd.MultiIndex(
        levels, [0 * codes, codes], names=PLACES, verify_integrity=False
    )


def refuse_cells(cells: pd.Series, bad: Any, problem: str) -> None:
    """Raise an error that names the first bad cell, if there is one."""
    if np.any(bad):
        first = int(np.argmax(bad))
        place, cell = cells.index[first], cells.iloc[first]
        where = (
            "{} {}".format(*place) if cells.index.names == PLACES else f"row {place}"
        )
        shown = "an empty cell" if pd.isna(cell) else repr(str(cell))
        raise InputError(f"Column {cells.name!r} has {shown} ({where}), {problem}.")


def listing(items: Iterable[Any], most: int = 6) -> str:
    """The first few items, quoted, for a message."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest
