"""Numbers with decimal commas, grouped digits or percent signs, respelled plainly."""

import pandas as pd

from botorch_empirical.data.cells import refuse_cells

_SPACE = "[ '’\u00a0\u202f]"
_FORMATTED = rf"−.*|[-+]?[\d.]+(?:[,%]|{_SPACE})(?:[-+\d.,eE%]|{_SPACE})*"


def is_formatted(cells: pd.Series) -> bool:
    """Whether any cell may be a number that needs respelling."""
    return cells.str.fullmatch(_FORMATTED).any()


def plain_numbers(columns: list[pd.Series]) -> list[pd.Series]:
    """The columns of one file, which has one decimal mark throughout."""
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
