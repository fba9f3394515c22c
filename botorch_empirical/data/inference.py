"""Which columns of a history are parameters, and of what kind.

A column is left out where its name or its values show that it is not a setting.
Where they leave real doubt, the user is asked.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from botorch_empirical.data.cells import (
    PARAMETER_PREFIX,
    category,
    listing,
    numbers,
    refuse_cells,
)
from botorch_empirical.data.parameters import Categorical, Float, Integer, Parameter
from botorch_empirical.errors import InputError

FEW_LEVELS = 12  # a column with no more distinct values than this may be a design
ENOUGH_ROWS = 20_000  # for a correlation
_RECORD = re.compile(
    r"(.* )?(id|idx|uuid|seed|date|datetime|timestamp|notes?|comments?|url|host"
    r"|hostname|user|author|commit|tags?|created|updated|started)( at| on| by)?"
    r"|(date|datetime|timestamp|unnamed|rank|user attrs|system attrs) .*"
    r"|((trial|run|row|exp|experiment|sample|entry|job|arm) ?)?(number|no|nr|num|name)?"
    r"|iter|iteration|rep|replicate|fold|plate|well|col|column|description|version"
    r"|((final|overall|local|global) )?rank|((lab|run) )?operator"
    r"|generation (node|method)|status reason|fail reason"
)
_POINTER = re.compile(r"(.* )?(index|path)")  # but a drop_path of 0.1 is a setting
_RESULT = re.compile(
    r"\b(metrics?|loss|acc|accuracy|error|err|score|auc|auroc|f1|r2|rmse|mse|mae|mape"
    r"|crps|nll|logloss|entropy|perplexity|ppl|bleu|precision|recall|reward|regret"
    r"|objective|result|yield|purity|conversion|selectivity|cost|latency|throughput"
    r"|memory|flops|std|sem|stderr|val|valid|validation|test|values?)\b"
)
_DURATION = re.compile(
    r"\b(time|runtime|walltime|duration|elapsed|seconds|secs?|minutes|hours|ms)\b"
)
_SETTING = re.compile(
    r"^(n|num) |^(max|min) (?!(val|valid|validation|test|train|loss|acc|accuracy)\b)"
    r"|\b(weight|coeff?|coefficient|factor|decay|scale|size|fraction|threshold|limit"
    r"|penalty|steps|residence|reaction|fn|function|(init|noise) std)\b"
)
_DATE_OR_TIME = r".*\d:\d\d.*|\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]\w+[-/. ]\d{2,4}"
_ASK = (
    "Name the parameters (parameters= or --param), "
    "or the columns to ignore (ignore= or --ignore)."
)


class _Column:
    """A column with the summaries that the rules share.

    Attributes:
        values: The cells as numbers, or NaN.
        numeric: Whether most of the filled cells are numbers.
        levels: An integer for each distinct cell, and -1 for an empty one.
    """

    def __init__(self, cells: pd.Series) -> None:
        self.name, self.cells = str(cells.name), cells.reset_index(drop=True)
        self.values = numbers(self.cells)
        self.numeric = 2 * self.values.count() > cells.count()
        self.whole = (self.values == self.values.round()).all()
        all_numbers = self.values.count() == cells.count()
        self.levels = pd.factorize(self.values if all_numbers else cells)[0]
        self.distinct = self.levels.max() + 1
        self.constant = np.ptp(self.levels) == 0


def choose_columns(
    table: pd.DataFrame, task: np.ndarray, y: np.ndarray, measured: set[str]
) -> dict[str, str | None]:
    """For each column, why it is not a parameter; None if it is one.

    Args:
        table: The finished runs, without the task, outcome and status columns.
        task: Each row's task, as an integer.
        y: Each row's outcome.
        measured: Columns that are known to be results.
    """
    marked = {n: _Column(table[n]) for n in table if PARAMETER_PREFIX.match(n)}
    if not all(map(_is_record, marked.values())):
        unused = dict.fromkeys(table, "not marked as parameters")
        return unused | {name: _no_setting(column) for name, column in marked.items()}
    columns = {name: _Column(table[name]) for name in table}
    reasons = {name: _reason(column, task) for name, column in columns.items()}
    reasons |= {name: reasons[name] or "other metrics" for name in measured & {*table}}
    kept = {name: column for name, column in columns.items() if not reasons[name]}
    for name in sorted(kept, key=len, reverse=True):
        others = [column for other, column in kept.items() if other != name]
        if others and (reason := _redundant(kept[name], others, task)):
            reasons[name] = reason
            del kept[name]
    for name in kept:
        others = [column for other, column in kept.items() if other != name]
        if others and (sign := _sign_of_a_result(kept[name], others, task, y)):
            raise InputError(f"Column {name!r} may be a result: {sign}. {_ASK}")
    return reasons


def infer_parameter(name: str, cells: pd.Series) -> Parameter:
    """The narrowest parameter that holds a column's values."""
    cells = cells.dropna()
    if cells.empty:
        raise InputError(f"Column {name!r} is empty in every finished run.")
    values = numbers(cells)
    if values.notna().all() and not pd.api.types.is_bool_dtype(cells):
        refuse_cells(cells, np.isinf(values), "but needs a finite number")
        whole = (values % 1 == 0).all() and values.abs().max() < 1e12
        kind = Integer if whole else Float
        low, high, positive = values.min(), values.max(), values[values > 0]
        # Zero switches off a setting, such as a penalty, that otherwise spans decades.
        off = low == 0 and high >= 100 * positive.min()
        spread = (positive if off else values).to_numpy()
        log = _looks_log(spread, margin=0.5 if whole else 0)
        offset = float(positive.min()) / 2 if off and log else 0.0
        return kind(name, low, high, log, offset=offset)
    words = cells[values.isna()].astype(str)
    if values.nunique() > FEW_LEVELS or words.str.fullmatch(r"[\d.,]+").any():
        refuse_cells(
            cells,
            values.isna(),
            "among numbers; correct it, or declare the parameter's choices",
        )
    choices = sorted({category(cell) for cell in cells.astype(str).unique()}, key=str)
    folded = pd.Index([str(choice).casefold() for choice in choices])
    if folded.has_duplicates:
        alike = np.array(choices, dtype=object)[folded.duplicated(keep=False)]
        raise InputError(
            f"Column {name!r} has {listing(alike)}, which differ only in letter case. "
            "Spell them alike, or declare the parameter's choices."
        )
    return Categorical(name, tuple(choices))


def with_condition(
    parameter: Parameter, others: list[Parameter], table: pd.DataFrame
) -> Parameter:
    """Note the values of another parameter that explain this one's empty cells."""
    given = table[parameter.name].notna().to_numpy()
    if parameter.when or given.all() or not given.any():
        return parameter
    for parent in others:
        few = isinstance(parent, Categorical) or parent.count <= FEW_LEVELS
        if not few or parent.name == parameter.name:
            continue
        cells = table[parent.name]
        under = sorted({category(cell) for cell in cells[given].unique()}, key=str)
        applies = Categorical(parent.name, tuple(under)).codes(cells) >= 0
        decided = cells.notna().to_numpy() | (None in getattr(parent, "choices", ()))
        if (applies == given).all() and decided[given].all() and decided[~given].any():
            return replace(parameter, when=(parent.name, *under))
    return parameter


def with_choice_none(
    parameter: Parameter, cells: pd.Series, few_numbers: bool
) -> Categorical | None:
    """The parameter with None among its choices. `few_numbers` may be choices too."""
    if isinstance(parameter, Categorical):
        choices = parameter.choices
    elif few_numbers and cells.nunique() <= FEW_LEVELS:
        choices = tuple(sorted({category(cell) for cell in cells.dropna().unique()}))
    else:
        return None
    return Categorical(parameter.name, tuple(dict.fromkeys((*choices, None))))


def _looks_log(values: np.ndarray, margin: float) -> bool:
    """Whether log-uniform sampling explains the values clearly better than uniform."""
    low, high = values.min(), values.max()
    if low <= 0 or high < 8 * low:
        return False
    low, high = low - margin, high + margin
    likelier = np.log((high - low) / (values * np.log(high / low))).sum() > 2
    # An optimiser may crowd the top of a log range, but it leaves a long tail below.
    long_tail = (values < high / 200).sum() > 2 + 0.04 * len(values)
    return bool(likelier or long_tail)


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def _is_record(column: _Column) -> bool:
    words = _words(column.name)
    pointer = _POINTER.fullmatch(words) and not (column.values % 1 > 0).any()
    return bool(pointer or _RECORD.fullmatch(words))


def _no_setting(column: _Column) -> str | None:
    """Why a column is no parameter, even if it is marked as one."""
    if column.constant:
        return "constant"
    return "bookkeeping" if _is_record(column) else None


def _reason(column: _Column, task: np.ndarray) -> str | None:
    """Why a column is no parameter, judged alone."""
    if reason := _no_setting(column):
        return reason
    words, filled = _words(column.name), column.cells.dropna()
    text, few = filled.head(100).astype(str), min(FEW_LEVELS, len(filled) / 3)
    ratios = column.distinct <= few and text.str.fullmatch(r"\d+:\d+").all()  # 80:20
    dated = text.str.fullmatch(_DATE_OR_TIME).mean() > 0.5 and not ratios
    if filled.dtype.kind in "mM" or (dated and not column.numeric):
        return "dates or durations"
    one_level = np.empty(task.max() + 1, dtype=int)
    one_level[task] = column.levels
    if len(one_level) < len(task) and (one_level[task] == column.levels).all():
        return "constant within each task"
    timed, measured = _DURATION.search(words), column.numeric and _RESULT.search(words)
    if (timed or measured) and not _SETTING.search(words):
        if column.distinct <= few:
            raise InputError(
                f"Column {column.name!r} is named like a result, but has only "
                f"{column.distinct} values, like a parameter. {_ASK}"
            )
        return "dates or durations" if timed else "other metrics"
    if not column.numeric and column.distinct > max(FEW_LEVELS, 0.9 * len(filled)):
        return "free text"
    return None


def _redundant(column: _Column, others: list[_Column], task: np.ndarray) -> str | None:
    """Why a column adds nothing to the others."""
    values = column.values
    if column.whole and len(steps := values.groupby(task).diff().dropna()) > 4:
        rising = (steps > 0).all() and steps.median() == 1
        if rising or (values.is_unique and np.ptp(values) < 1.25 * len(values)):
            return "row numbers"
    unix_time = values.between(1e9, 4e9).all() or values.between(1e12, 4e12).all()
    if unix_time and column.distinct > FEW_LEVELS:
        return "dates or durations"
    for other in others if len(values) >= 4 * column.distinct else []:
        if not other.numeric and np.array_equal(column.levels, other.levels):
            return f"another name for {other.name}"
    return None


def _sign_of_a_result(
    column: _Column, others: list[_Column], task: np.ndarray, y: np.ndarray
) -> str | None:
    """What suggests that a column with a harmless name was measured, not chosen."""
    values = column.values
    if not column.numeric or column.distinct <= max(FEW_LEVELS, len(values) / 2):
        return None
    rows = task.argsort(kind="stable")[:ENOUGH_ROWS]
    pairs = pd.DataFrame({"x": values.to_numpy()[rows], "y": y[rows]})
    if abs(pairs.groupby(task[rows]).rank(pct=True).corr().iloc[0, 1]) > 0.97:
        return "it rises and falls with the outcome"
    finest = max(other.distinct for other in others)
    if FEW_LEVELS < finest < column.distinct / 1.9:
        designs = np.unique([other.levels for other in others], axis=1).shape[1]
        if designs < min(2 * finest, column.distinct / 1.9):
            return "it varies between runs that agree in every other parameter"
    spans = values.groupby(task).agg(["min", "max", "count"])
    spans = spans[spans["count"] >= 8]
    if len(spans) > 2 and (spans["max"] < spans["min"].max()).mean() >= 0.5:
        return "its range differs from task to task"
    return None
