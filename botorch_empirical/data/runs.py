"""Which rows of a table are finished runs, and what they measured."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from botorch_empirical.data.cells import key, numbers, refuse_cells, require_column

FINISHED, FAILED, PRUNED = "finished", "failed", "pruned"
NO_OUTCOME = "without an outcome"
_STATUS_NAMES = {"state", "status", "trial_status", "trial_state", "run_status"}
_FINISHED_WORDS = (
    "complete completed finished done ok success succeeded successful terminated"
)
_OTHER_WORDS = {
    FAILED: "fail failed failure error errored crashed diverged timeout killed oom",
    PRUNED: "pruned early_stopped stopped",
    "abandoned": "abandoned cancelled canceled aborted stale",
    "unfinished": "running waiting pending queued candidate staged scheduled",
}
_FATES = dict.fromkeys(_FINISHED_WORDS.split(), FINISHED) | {
    word: fate for fate, words in _OTHER_WORDS.items() for word in words.split()
}
# Columns of yes and no. One called "success" or "pruned" may be a metric or a setting.
_FLAGS = dict.fromkeys(["failed", "crashed", "diverged"], {True: FAILED})
_FLAGS |= dict.fromkeys(["completed", "finished"], {False: "unfinished"})
_TRUTHS = dict.fromkeys(["true", "yes", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "no", "0"], False)


def statuses(table: pd.DataFrame, outcomes: Sequence[str]) -> dict[str, pd.Series]:
    """What each column that says how runs ended says of each run, if anything."""
    found = {}
    for name in table.columns.drop(list(outcomes)):
        if key(name) in _STATUS_NAMES:
            words = _words(table[name])
            if words.isin(_FATES).any():  # a state of "solid" is a setting
                found[name] = words.map(_FATES).fillna("with status " + words)
        elif flag := _FLAGS.get(key(name).removeprefix("is_")):
            truths = _words(table[name]).map(_TRUTHS)
            if truths.count() == table[name].count():
                found[name] = truths.map(flag)
    return found


def read_outcomes(
    table: pd.DataFrame, outcomes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The `n x m` outcomes, and each row's fate: `FINISHED`, or why it has no value."""
    fate = np.full(len(table), FINISHED, dtype=object)
    outcomes = [require_column(table, name) for name in outcomes]
    for said in statuses(table, outcomes).values():
        fate = np.where(
            fate == FINISHED, said.to_numpy(object, na_value=FINISHED), fate
        )
    columns, lost = [], np.full(len(table), NO_OUTCOME, dtype=object)
    for name in outcomes:
        cells = table[name]
        values = numbers(cells).to_numpy()
        # A word such as "failed" marks a missing value; "0.8.1" is a slip.
        unread = np.isnan(values) & (fate == FINISHED)
        words = cells[unread].astype("string")
        garbled = words.str.contains(r"^[^#]*\d", na=False)
        refuse_cells(words, garbled, "which is not a number")
        said = _words(words).map(_FATES).to_numpy(object, na_value=FINISHED)
        lost[unread] = np.where(said == FINISHED, lost[unread], said)
        lost[np.isinf(values)] = FAILED
        columns.append(np.where(np.isfinite(values), values, np.nan))
    Y = np.stack(columns, axis=-1)
    return Y, np.where(np.isnan(Y).all(-1) & (fate == FINISHED), lost, fate)


def measured_columns(
    table: pd.DataFrame, finished: np.ndarray, outcome: str
) -> set[str]:
    """The columns that the table's layout shows to be results, whatever their names."""
    measured = set()
    filled, valued = table.notna().to_numpy(), numbers(table[outcome]).notna()
    # Rows that stop short of a value, yet are filled in far enough to be real runs.
    short = ~valued.to_numpy() & (2 * filled.sum(-1) > filled[finished].sum(-1).mean())
    if short.any():
        measured |= set(table.columns[filled[finished].all(0) & ~filled[short].any(0)])
    if {"arm_name", "trial_status"} <= set(table.columns):
        measured |= set(_ax_metrics(table[finished], outcome))
    return measured


def _ax_metrics(table: pd.DataFrame, outcome: str) -> list[str]:
    """Ax lists metrics before parameters, and starts experiments at their centre."""
    names = list(table.columns)
    end = names.index(outcome) + 1
    if "generation_node" in names:
        centres = table[table["generation_node"].isin(["CenterOfSearchSpace"])]
        for name in names[end:-1] if len(centres) > 1 else []:
            values = numbers(centres[name])
            if not values.is_unique or (values == values.round(3)).all():
                break
            end += 1
    return names[:end]


def _words(cells: pd.Series) -> pd.Series:
    """`TrialState.COMPLETE` and `Complete` alike as `complete`, and `1.0` as `1`."""
    text = cells.astype("string")
    cut = re.compile(r"^\D*\.(?=\D)|\.0?$")
    words = {cell: cut.sub("", key(cell)) for cell in text.dropna().unique()}
    return text.map(words).astype("string")
