"""Seeded subsamples of a history, for fits whose cost must not grow with it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.data.datasets import Tasks, row_noise
from botorch_empirical.draws import permutation, seeded, uniform
from botorch_empirical.em.points import row_keys
from botorch_empirical.gaussian import LOG_2PI, add_diagonal, log_density

BATCH_ELEMENTS = 2**20


class Subsets(NamedTuple):
    """b sets of up to n rows, each from one task, padded with repeats to n rows."""

    X: Tensor  # b x n x d
    y: Tensor  # b x n
    Yvar: Tensor | None  # b x n
    real: Tensor  # b x n: 1 for a row, 0 for padding
    task: Tensor  # b

    def take(self, index: Tensor | slice) -> Subsets:
        Yvar = None if self.Yvar is None else self.Yvar[index]
        X, y, real, task = (
            part[index] for part in (self.X, self.y, self.real, self.task)
        )
        return Subsets(X, y, Yvar, real, task)

    def split(self) -> Iterator[Subsets]:
        """Batches whose `b x n x n` matrices fit in the processor's cache."""
        step = max(1, BATCH_ELEMENTS // self.y.shape[1] ** 2)
        for start in range(0, len(self.y), step):
            yield self.take(slice(start, start + step))

    def log_likelihood(
        self, mean: Tensor, latent: Tensor, noise: Tensor | float
    ) -> Tensor:
        """The total log-density of the real rows; padding counts as N(0, 1) at 0."""
        padding = 1 - self.real
        if padding.any():
            latent = latent * (self.real[:, :, None] * self.real[:, None, :])
        S = add_diagonal(latent, row_noise(self.Yvar, noise) * self.real + padding)
        total = log_density((self.y - mean) * self.real, S).sum()
        return total + padding.sum() * LOG_2PI / 2


def subsets_at(tasks: Tasks, rows: Tensor, real: Tensor | None = None) -> Subsets:
    """The subsets at `b x n` row indices."""
    y, Yvar = tasks.y[rows], None if tasks.Yvar is None else tasks.Yvar[rows, 0]
    real = torch.ones_like(y) if real is None else real.to(y)
    return Subsets(tasks.X[rows], y, Yvar, real, tasks.task[rows[:, 0]])


def sample_tasks(tasks: Tasks, count: int, generator: torch.Generator) -> Tasks:
    """At most `count` of the tasks, drawn at random."""
    return _numbered_sample(tasks, count, generator)[0]


def _numbered_sample(
    tasks: Tasks, count: int, generator: torch.Generator
) -> tuple[Tasks, Tensor]:
    """That sample, and the numbers that its tasks have in the history."""
    numbers = torch.arange(len(tasks), device=tasks.X.device)
    if len(tasks) <= count:
        return tasks, numbers
    keep = permutation(len(tasks), generator, tasks.X) < count
    return tasks.select(keep), numbers[keep]


def draw_subsets(
    tasks: Tasks, size: int, count: int, generator: torch.Generator
) -> Subsets:
    """Deal each task's rows at random into sets of at most `size`; keep `count`.

    Every task gives one set before any gives a second.
    """
    tasks, numbers = _numbered_sample(tasks, count, generator)
    N = len(tasks.X)
    shuffled = (tasks.task * N + permutation(N, generator, tasks.X)).argsort()
    parts = (tasks.sizes + size - 1) // size
    task = torch.repeat_interleave(parts)
    part = torch.arange(len(task), device=task.device) - (parts.cumsum(0) - parts)[task]
    chosen = part.argsort(stable=True)[:count]
    task, part = task[chosen, None], part[chosen, None]
    longest = int(((tasks.sizes + parts - 1) // parts).max())
    place = part + parts[task] * torch.arange(longest, device=task.device)
    real = place < tasks.sizes[task]
    rows = shuffled[tasks.starts[task] + torch.where(real, place, part)]
    return subsets_at(tasks, rows, real)._replace(task=numbers[task[:, 0]])


def draw_rows(
    tasks: Tasks, size: int, rows: int, generator: torch.Generator
) -> Subsets:
    """Subsets of at most `size` that hold about `rows` rows, or all there are."""
    available = int(((tasks.sizes + size - 1) // size).sum())
    return draw_subsets(
        tasks, size, math.ceil(available * min(1, rows / len(tasks.X))), generator
    )


def thin_points(tasks: Tasks, points: int) -> Tasks:
    """The rows at no more than `points` of the distinct inputs: a grid stays one."""
    keys, index = row_keys(tasks.X).unique(return_inverse=True)
    if len(keys) <= points:
        return tasks
    chosen = permutation(len(keys), seeded(), keys) < points
    return tasks.rows(chosen[index])


def thin_rows(tasks: Tasks, rows: int) -> Tasks:
    """Each task's rows, cut at random to about `rows`."""
    if tasks.sizes.max() <= rows:
        return tasks
    draws = uniform(len(tasks.X), seeded(), tasks.X)
    return tasks.rows(draws * tasks.sizes[tasks.task] < rows)
