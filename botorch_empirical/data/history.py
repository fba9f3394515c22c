"""Past experiments, read from tables."""

import logging
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_empirical.data.cells import (
    PARAMETER_PREFIX,
    find_column,
    key,
    listing,
    numbers,
    refuse_cells,
    require_column,
)
from botorch_empirical.data.datasets import ExperimentDataset
from botorch_empirical.data.inference import (
    choose_columns,
    infer_parameter,
    with_choice_none,
    with_condition,
)
from botorch_empirical.data.parameters import Integer, Parameter
from botorch_empirical.data.runs import (
    FAILED,
    FINISHED,
    measured_columns,
    read_outcomes,
    statuses,
)
from botorch_empirical.data.sources import Sources, join_sources
from botorch_empirical.data.space import SearchSpace
from botorch_empirical.errors import InputError

logger = logging.getLogger(__name__)

_EXPORTED = re.compile("params?_")  # by Optuna or scikit-learn
_TASK_LIKE = {"dataset", "study", "study_name", "task_name", "task_id", "campaign"}


@dataclass(frozen=True, eq=False, repr=False)
class History(Sequence[ExperimentDataset]):
    """One dataset for each past task, with the names that its table gave it.

    Attributes:
        datasets: The finished runs, with inputs encoded by `space`.
        tasks: The tasks' names.
        outcome: The name of the outcome, or the names of several.
        left_out: How many rows were left out, by reason.
        ignored: Why each unused column is not a parameter.
        failures: For each task, the inputs of the runs that failed.
    """

    datasets: Sequence[ExperimentDataset]
    tasks: Sequence[str]
    space: SearchSpace
    outcome: str | tuple[str, ...]
    maximize: bool
    left_out: Mapping[str, int] = field(default_factory=dict)
    ignored: Mapping[str, str] = field(default_factory=dict)
    failures: Mapping[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.datasets)

    def __getitem__(self, index: Any) -> Any:
        """A dataset by position or by task name. A slice is a `History`."""
        if isinstance(index, slice):
            return self._only(range(len(self))[index])
        return self.datasets[self._place(index) if isinstance(index, str) else index]

    def without(self, *tasks: str) -> History:
        """The history of the other tasks."""
        dropped = {self._place(task) for task in tasks}
        return self._only([i for i in range(len(self)) if i not in dropped])

    def __repr__(self) -> str:
        runs = sum(len(data.X) for data in self)
        lines = [
            f"{len(self)} task{'s' * (len(self) != 1)}, {runs} finished runs; "
            f"{'maximize' if self.maximize else 'minimize'} "
            + ", ".join(as_names(self.outcome)),
            "Parameters:",
            textwrap.indent(repr(self.space), "  "),
        ]
        if self.left_out:
            lines.append(f"Rows left out: {_counted(self.left_out)}")
        if self.ignored:
            lines.append("Columns left out:")
        for reason in dict.fromkeys(self.ignored.values()):
            names = [name for name, why in self.ignored.items() if why == reason]
            lines.append(f"  {reason}: {listing(names, 12)}")
        return "\n".join(lines)

    def _place(self, task: str) -> int:
        if task not in self.tasks:
            raise InputError(f"There is no task {task!r}, only {listing(self.tasks)}.")
        return self.tasks.index(task)

    def _only(self, places: Sequence[int]) -> History:
        datasets = tuple(self.datasets[i] for i in places)
        tasks = tuple(self.tasks[i] for i in places)
        failures = {
            task: self.failures[task] for task in tasks if task in self.failures
        }
        return replace(
            self, datasets=datasets, tasks=tasks, left_out={}, failures=failures
        )


def as_names(outcome: str | Sequence[str]) -> list[str]:
    """One name or several, as a list."""
    return [outcome] if isinstance(outcome, str) else list(outcome)


def read_history(
    source: Sources,
    *,
    maximize: str | Sequence[str] | None = None,
    minimize: str | Sequence[str] | None = None,
    task: str | None = None,
    parameters: Iterable[str | Parameter] | None = None,
    ignore: Sequence[str] = (),
) -> History:
    """Read past experiments for `fit_prior`. Print the result to see what was read.

    Args:
        source: A DataFrame, or a CSV, TSV or Parquet file; or a folder, a list or a
            dict of them, one for each task.
        maximize: The outcome's column, if more is better. A list gives several.
        minimize: The outcome's column, if less is better.
        task: The column that names each row's task. By default it is the one called
            "task"; without that, each table is one task.
        parameters: A `SearchSpace`, or a list of parameters and of column names whose
            kind and range are to be inferred. By default the columns are inferred too.
        ignore: Columns that are not parameters.
    """
    outcome = maximize or minimize
    if (maximize and minimize) or not isinstance(outcome, str | Sequence):
        raise InputError(
            "Name the outcome's column with either maximize= or minimize=, "
            "such as minimize='loss'."
        )
    table, tasks = join_sources(source, task, as_names(outcome))
    outcomes = [require_column(table, name) for name in as_names(outcome)]
    Y, fate = read_outcomes(table, outcomes)
    fate[pd.isna(tasks)] = "without a task"
    unused = [*outcomes, *statuses(table, outcomes)]
    unused += [require_column(table, name) for name in as_names(ignore)]
    rows = _finished(fate)
    measured = measured_columns(table, rows, outcomes[0])
    failed = fate == FAILED
    table = table.drop(columns=unused)
    table, failures = table[rows], table[failed]

    groups, names = pd.factorize(tasks[rows])
    pooled = _task_like(table) if len(names) == 1 else None
    ignored: dict[str, str] = {}
    if parameters is None:
        if pooled:
            raise InputError(
                f"Column {pooled!r} seems to name the tasks. Give it as the task "
                "column (task= or --task), or name the parameters (parameters= or "
                "--param)."
            )
        reasons = choose_columns(table, groups, Y[rows, 0], measured)
        ignored = {name: why for name, why in reasons.items() if why}
        chosen = [name for name in reasons if name not in ignored]
        _announce(chosen, ignored)
        parameters = [name.removeprefix("params_") for name in chosen]
    space, columns = _build_space(table, parameters, groups)
    if pooled and pooled not in space.names:
        logger.warning(
            "All rows are one task. If %r names several, say so (task= or --task).",
            pooled,
        )

    fate[rows] = gaps = _gaps(space, columns, groups, names)
    rows = _finished(fate)
    Xs = _by_task(space.encode(columns[gaps == FINISHED]), tasks[rows])
    Ys = _by_task(torch.from_numpy(Y[rows]), tasks[rows])
    failures = space.select(failures)
    usable = space.accepts(failures)
    return History(
        datasets=tuple(map(ExperimentDataset, Xs.values(), Ys.values(), strict=True)),
        tasks=tuple(Xs),
        space=space,
        outcome=outcomes[0] if len(outcomes) == 1 else tuple(outcomes),
        maximize=bool(maximize),
        left_out=dict(Counter(fate[~rows])),
        ignored=ignored,
        failures=_by_task(space.encode(failures[usable]), tasks[failed][usable]),
    )


def _by_task(rows: Tensor, tasks: np.ndarray) -> dict[str, Tensor]:
    codes, names = pd.factorize(tasks)
    order = torch.from_numpy(codes.argsort(kind="stable"))
    return dict(zip(names, rows[order].split(np.bincount(codes).tolist()), strict=True))


def _finished(fate: np.ndarray) -> np.ndarray:
    rows = fate == FINISHED
    if not rows.any():
        raise InputError(f"The history has no finished run: {_counted(Counter(fate))}.")
    return rows


def _task_like(table: pd.DataFrame) -> str | None:
    """A column that seems to name several tasks."""
    named = (name for name in table if key(name) in _TASK_LIKE)
    return next((name for name in named if table[name].nunique() > 1), None)


def _announce(chosen: list[str], ignored: dict[str, str]) -> None:
    if not chosen:
        reasons = "; ".join(f"{name}: {why}" for name, why in ignored.items())
        raise InputError(
            f"No column looks like a parameter ({reasons}). Name them "
            "(parameters= or --param)."
        )
    if PARAMETER_PREFIX.match(chosen[0]):
        if records := [name for name, why in ignored.items() if why == "bookkeeping"]:
            logger.warning("Left out %s as bookkeeping.", listing(records))
    else:
        logger.warning(
            "Inferred the parameters %s%s. Print the history for details.",
            listing(chosen, 30),
            f" and left out {listing(ignored)}" if ignored else "",
        )


def _build_space(
    table: pd.DataFrame, parameters: Iterable[str | Parameter], task: np.ndarray
) -> tuple[SearchSpace, pd.DataFrame]:
    """The space, and the table's columns for it."""
    declared = isinstance(parameters, SearchSpace)
    given = [parameters] if isinstance(parameters, str) else list(parameters)
    built = [
        infer_parameter(p, table[require_column(table, p)]) if isinstance(p, str) else p
        for p in given
    ]
    space = SearchSpace(built)
    headers = {p.name: str(find_column(table, p.name)) for p in space}
    table = space.select(table)
    for p in space:
        if isinstance(p, Integer) and not declared:
            problem = "but is declared as an integer"
            refuse_cells(table[p.name], numbers(table[p.name]) % 1 > 0, problem)
    if declared:  # as it stands, so that the rows suit a prior that has this space
        return space, table
    for i, p in enumerate(built):
        built[i] = p = with_condition(p, built, table)
        cells, header = table[p.name], headers[p.name]
        if p.when or not cells.hasnans or not _EXPORTED.match(header):
            continue
        if not cells.notna().groupby(level="source").any().all():
            continue  # a whole table lacks it, which `_gaps` refuses
        optuna, inferred = header.startswith("params_"), isinstance(given[i], str)
        # Optuna and scikit-learn write the choice None as an empty cell.
        if with_none := with_choice_none(p, cells, few_numbers=inferred and not optuna):
            built[i] = with_none
        elif optuna and cells.notna().groupby(task).any().all():
            # The trial did not use it, for a reason that no `when` can hold.
            middle = p.decode(p.bounds.mean(0, keepdims=True))[0]
            logger.warning("Assuming %g for %r where a trial has none.", middle, p.name)
            table = table.assign(**{p.name: cells.astype(object).fillna(middle)})
    return SearchSpace(built), table


def _gaps(
    space: SearchSpace, table: pd.DataFrame, task: np.ndarray, names: np.ndarray
) -> np.ndarray:
    """Each row's fate, given its empty cells. A task may not lack a parameter."""
    fate = np.full(len(table), FINISHED, dtype=object)
    filled = table.notna().any(axis=1).to_numpy() | (len(space) == 1)
    for p in space:
        missing = space.missing(p, table)
        if not missing.any():
            continue
        if lacking := [*names[np.setdiff1d(task[filled], task[filled & ~missing])]]:
            raise InputError(
                f"Parameter {p.name!r} is missing from task {listing(lacking)}. Fill "
                "in the value that was used there, or leave out the parameter "
                "(ignore= or --ignore) or the task."
            )
        fate[missing & (fate == FINISHED)] = f"without {p.name}"
    if (lost := fate[fate != FINISHED]).size:
        logger.warning("Left out finished runs: %s.", _counted(Counter(lost)))
    return fate


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n} {reason}" for reason, n in counts.items())
