"""Past experiments, read from tables."""

from __future__ import annotations

import logging
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from botorch_empirical.data.cells import (
    PARAMETER_PREFIX,
    category,
    find_column,
    key,
    listing,
    numbers,
    refuse_cells,
    require_column,
    tidy,
)
from botorch_empirical.data.datasets import ExperimentDataset
from botorch_empirical.data.inference import (
    choose_columns,
    infer_parameter,
    with_condition,
)
from botorch_empirical.data.parameters import Categorical, Integer, Parameter
from botorch_empirical.data.runs import (
    FINISHED,
    measured_columns,
    read_outcomes,
    status_columns,
)
from botorch_empirical.data.space import SearchSpace
from botorch_empirical.data.tables import SUFFIXES, Table, located, read_table
from botorch_empirical.errors import InputError

logger = logging.getLogger(__name__)

Sources: TypeAlias = Table | Sequence[Table] | Mapping[str, Table]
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
    """

    datasets: Sequence[ExperimentDataset]
    tasks: Sequence[str]
    space: SearchSpace
    outcome: str | tuple[str, ...]
    maximize: bool
    left_out: Mapping[str, int] = field(default_factory=dict)
    ignored: Mapping[str, str] = field(default_factory=dict)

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
            + ", ".join(outcome_names(self.outcome)),
            "Parameters:",
            textwrap.indent(repr(self.space), "  "),
        ]
        if self.left_out:
            counts = (f"{n} {reason}" for reason, n in self.left_out.items())
            lines.append(f"Rows left out: {', '.join(counts)}")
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
        return replace(self, datasets=datasets, tasks=tasks, left_out={})


def outcome_names(outcome: str | Sequence[str]) -> list[str]:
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
    table, tasks = _join(_named_tables(source), task, outcome_names(outcome))
    outcomes = [require_column(table, name) for name in outcome_names(outcome)]
    Y, fate = read_outcomes(table, outcomes)
    fate[pd.isna(tasks)] = "without a task"
    unused = [*outcomes, *status_columns(table)]
    unused += [require_column(table, name) for name in outcome_names(ignore)]
    rows = _finished(fate)
    measured = measured_columns(table, rows, outcomes[0])
    table = table.drop(columns=unused)[rows]

    ignored: dict[str, str] = {}
    if parameters is None:
        _refuse_unnamed_task(table, tasks[rows])
        groups = pd.factorize(tasks[rows])[0]
        reasons = choose_columns(table, groups, Y[rows, 0], measured)
        ignored = {name: why for name, why in reasons.items() if why}
        chosen = [name for name in reasons if name not in ignored]
        _announce(chosen, ignored)
        parameters = [name.removeprefix("params_") for name in chosen]
    space, table = _build_space(table, parameters)

    gaps = _gaps(space, table, tasks[rows])
    fate[rows] = gaps
    rows = _finished(fate)
    task_of_row, names = pd.factorize(tasks[rows])
    order = torch.from_numpy(task_of_row.argsort(kind="stable"))
    sizes = np.bincount(task_of_row).tolist()
    Xs = space.encode(table[gaps == FINISHED])[order].split(sizes)
    Ys = torch.from_numpy(Y[rows])[order].split(sizes)
    return History(
        datasets=tuple(map(ExperimentDataset, Xs, Ys)),
        tasks=tuple(names),
        space=space,
        outcome=outcomes[0] if len(outcomes) == 1 else tuple(outcomes),
        maximize=bool(maximize),
        left_out=dict(Counter(fate[~rows])),
        ignored=ignored,
    )


def _named_tables(source: Any) -> dict[str, pd.DataFrame]:
    if isinstance(source, Mapping):
        return {str(name): read_table(table) for name, table in source.items()}
    several = isinstance(source, Iterable) and not isinstance(
        source, str | pd.DataFrame
    )
    listed = list(source) if several else [source]
    if listed and isinstance(listed[0], Mapping):
        listed = [listed]
    tables: dict[str, pd.DataFrame] = {}
    for item in listed:
        if not isinstance(item, str | PathLike):
            tables[f"table {len(tables)}"] = read_table(item)
            continue
        for path in _files(Path(item)):
            name = str(path) if path.stem in tables else path.stem
            tables[name] = read_table(path)
    return tables


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in sorted(path.iterdir()) if file.name[0] not in ".~")
    return [file for file in visible if SUFFIXES & set(map(str.lower, file.suffixes))]


def _join(
    tables: dict[str, pd.DataFrame], task: str | None, outcomes: list[str]
) -> tuple[pd.DataFrame, np.ndarray]:
    """All rows in one table, with columns matched by name, and each row's task."""
    parts, tasks = [], []
    spelling: dict[str, str] = {}
    for name, table in tables.items():
        if table.empty:
            continue
        if task is not None and task in table.index.names:
            table = table.reset_index()
        table = located(table, name)
        source = table.index[0][0] if len(tables) > 1 else "The table"
        for outcome in outcomes:
            require_column(table, outcome, source)
        column = find_column(table, "task")
        if task is not None:
            column = require_column(table, task, source)
        if column is None:
            tasks.append(np.full(len(table), name, dtype=object))
        else:
            tasks.append(_task_names(table[column]))
            table = table.drop(columns=column)
        if len(set(map(key, table))) == table.shape[1]:
            table = table.rename(columns=lambda c: spelling.setdefault(key(c), c))
        parts.append(table)
    if not parts:
        raise InputError("The history has no rows.")
    return pd.concat(parts), np.concatenate(tasks)


def _task_names(cells: pd.Series) -> np.ndarray:
    which, values = pd.factorize(cells)
    names = [tidy(v) if isinstance(v, str) else str(category(v)) for v in values]
    return np.array([*(name or None for name in names), None], dtype=object)[which]


def _finished(fate: np.ndarray) -> np.ndarray:
    rows = fate == FINISHED
    if not rows.any():
        counts = ", ".join(f"{n} {why}" for why, n in Counter(fate).items())
        raise InputError(f"The history has no finished run: {counts}.")
    return rows


def _refuse_unnamed_task(table: pd.DataFrame, tasks: np.ndarray) -> None:
    for name in table if len(set(tasks)) == 1 else []:
        if key(name) in _TASK_LIKE and table[name].nunique() > 1:
            raise InputError(
                f"Column {name!r} seems to name the tasks. Give it as the task column "
                "(--task), or name the parameters (--param)."
            )


def _announce(chosen: list[str], ignored: dict[str, str]) -> None:
    if not chosen:
        reasons = "; ".join(f"{name}: {why}" for name, why in ignored.items())
        raise InputError(
            f"No column looks like a parameter ({reasons}). Name them (--param)."
        )
    if not PARAMETER_PREFIX.match(chosen[0]):
        logger.warning(
            "Inferred the parameters %s%s. Print the history for details.",
            listing(chosen, 30),
            f" and left out {listing(ignored)}" if ignored else "",
        )


def _build_space(
    table: pd.DataFrame, parameters: Iterable[str | Parameter]
) -> tuple[SearchSpace, pd.DataFrame]:
    """The space, and the table's columns for it."""
    declared = isinstance(parameters, SearchSpace)
    built = []
    for p in [parameters] if isinstance(parameters, str) else parameters:
        if isinstance(p, str):
            cells = table[require_column(table, p)]
            p = infer_parameter(p, cells)
        built.append(p)
    space = SearchSpace(built)
    optuna_columns = {p.name for p in space if f"params_{p.name}" in table}
    table = space.select(table)
    for p in space:
        if isinstance(p, Integer) and not declared:
            problem = "but is declared as an integer"
            refuse_cells(table[p.name], numbers(table[p.name]) % 1 > 0, problem)
    if declared:  # as it stands, so that the rows suit a prior that has this space
        return space, table
    for i, p in enumerate(built):
        built[i] = p = with_condition(p, built, table)
        # Optuna writes the choice None as an empty cell.
        emptied = p.name in optuna_columns and not p.when and table[p.name].hasnans
        if emptied and isinstance(p, Categorical) and None not in p.choices:
            sources = table[p.name].notna().groupby(level="source").any()
            if sources.all():
                built[i] = replace(p, choices=(*p.choices, None))
    return SearchSpace(built), table


def _gaps(space: SearchSpace, table: pd.DataFrame, tasks: np.ndarray) -> np.ndarray:
    """Each row's fate, given its empty cells. A task may not lack a parameter."""
    fate = np.full(len(table), FINISHED, dtype=object)
    blank = table.isna().all(axis=1).to_numpy() & (len(space) > 1)
    for p in space:
        missing = space.missing(p, table)
        lacking = pd.Series(missing[~blank]).groupby(tasks[~blank]).all()
        if lacking.any():
            raise InputError(
                f"Parameter {p.name!r} is missing from task "
                f"{listing(lacking.index[lacking])}. Fill in the value that was used "
                "there, or leave out the parameter (--ignore) or the task."
            )
        fate[missing & (fate == FINISHED)] = f"without {p.name}"
    return fate
