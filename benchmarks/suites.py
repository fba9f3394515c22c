"""Fixed splits of real task families into a history and targets."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.datasets import (
    Folder,
    Task,
    deepar_tasks,
    lcbench_tasks,
    reaction_tasks,
)

FOLDS = 5
POOL = 400


class Split(NamedTuple):
    """Each target's rows are its candidates, in random order."""

    history: list[Task]
    targets: list[Task]


type Suite = Callable[[Folder, int], Iterator[Split]]


def _folds(tasks: list[Task]) -> Iterator[Split]:
    for fold in range(FOLDS):
        past = [task for i, task in enumerate(tasks) if i % FOLDS != fold]
        yield Split(past, tasks[fold::FOLDS])


def lcbench_grid(folder: Folder, seed: int) -> Iterator[Split]:
    """All tasks share 400 configurations."""
    rng = np.random.default_rng(seed)
    for past, targets in _folds(lcbench_tasks(folder)):
        rows = rng.permutation(len(past[0].y))[:POOL]
        yield Split([t.rows(rows) for t in past], [t.rows(rows) for t in targets])


def scattered(
    load: Callable[[Folder], list[Task]], rows: int, folder: Folder, seed: int
) -> Iterator[Split]:
    """Each past task has configurations of its own."""
    rng = np.random.default_rng(seed)
    for past, targets in _folds(load(folder)):
        history = [task.sample(rows, rng) for task in past]
        pools = [t.sample(min(POOL, len(t.y) * 9 // 10), rng) for t in targets]
        yield Split(history, pools)


def altered(
    suite: Suite, change: Callable[[list[Task], np.random.Generator], list[Task]]
) -> Suite:
    """The same targets, with another history."""

    def splits(folder: Folder, seed: int) -> Iterator[Split]:
        rng = np.random.default_rng([seed, 1])
        for history, targets in suite(folder, seed):
            yield Split(change(history, rng), targets)

    return splits


def _first(count: int, history: list[Task], rng: np.random.Generator) -> list[Task]:
    return [history[i] for i in rng.permutation(len(history))[:count]]


def _half_noise(history: list[Task], rng: np.random.Generator) -> list[Task]:
    noise = [Task(X, rng.normal(y.mean(), y.std(), len(y))) for X, y in history[::2]]
    return history[1::2] + noise


MAIN: dict[str, Suite] = {
    "lcbench_grid": lcbench_grid,
    "lcbench_scattered": partial(scattered, lcbench_tasks, 100),
    "deepar": partial(scattered, deepar_tasks, 150),
    "reactions": partial(scattered, reaction_tasks, 100),
}
MISLEADING = altered(
    MAIN["lcbench_scattered"], lambda past, _: [Task(X, 150 - y) for X, y in past]
)
POOR_HISTORIES = {
    "1 task": partial(_first, 1),
    "2 tasks": partial(_first, 2),
    "3 tasks": partial(_first, 3),
    "half noise": _half_noise,
}
