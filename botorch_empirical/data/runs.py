"""Which rows of a table are finished runs, and what they measured."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from botorch_empirical.data.cells import key, numbers, refuse_cells, require_column

FINISHED = "finished"
_STATUS_NAMES = {"state", "status", "trial_status", "trial_state", "run_status"}
_FINISHED_WORDS = (
    "complete completed finished done ok success succeeded successful terminated"
)
_OTHER_WORDS = {
    "failed": "fail failed failure error errored crashed diverged timeout killed",
    "pruned": "pruned early_stopped stopped",
    "abandoned": "abandoned cancelled canceled aborted stale",
    "unfinished": "running waiting pending queued candidate staged scheduled",
}
_FATES = dict.fromkeys(_FINISHED_WORDS.split(), FINISHED) | {
    word: fate for fate, words in _OTHER_WORDS.items() for word in words.split()
}


def status_columns(table: pd.DataFrame) -> list[str]:
    """The columns that say how runs ended. A `state` of "solid" is not one."""
    return [
        name
        for name in table.columns
        if key(name) in _STATUS_NAMES and _words(table[name]).isin(_FATES).any()
    ]


def read_outcomes(
    table: pd.DataFrame, outcomes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The `n x m` outcomes, and each row's fate: `FINISHED`, or why it has no value."""
    fate = np.full(len(table), FINISHED, dtype=object)
    for name in status_columns(table):
        words = _words(table[name])
        said = words.map(_FATES).fillna("with status " + words).fillna(FINISHED)
        fate = np.where(fate == FINISHED, said.to_numpy(dtype=object), fate)
    columns = []
    for name in outcomes:
        cells = table[require_column(table, name)]
        values = numbers(cells).to_numpy()
        # A word such as "failed" marks a missing value; "0.8.1" is a slip.
        garbled = cells.astype("string").str.contains(r"^[^#]*\d", na=False)
        garbled = garbled.to_numpy(dtype=bool) & np.isnan(values) & (fate == FINISHED)
        refuse_cells(cells, garbled, "which is not a number")
        columns.append(np.where(np.isfinite(values), values, np.nan))
    Y = np.stack(columns, axis=-1)
    fate[np.isnan(Y).all(-1) & (fate == FINISHED)] = "without an outcome"
    return Y, fate


def _words(cells: pd.Series) -> pd.Series:
    """`TrialState.COMPLETE` and `Complete` alike as `complete`."""
    return cells.map(lambda cell: key(cell).split(".")[-1], na_action="ignore").astype(
        "string"
    )
