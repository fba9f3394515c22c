"""Seeded subsamples of a history, for fits whose cost must not grow with it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.points import row_keys
from botorch_empirical.em.ragged import row_noise
from botorch_empirical.gaussian import LOG_2PI, diagonal, log_density


class Subsets(NamedTuple):
    """b sets of up to n rows, each from one task, padded with repeats to n rows."""

    X: Tensor  # b x n x d
    y: Tensor  # b x n
    Yvar: Tensor | None  # b x n
    real: Tensor  # b x n: 1 for a row, 0 for padding

    def covariance(self, latent: Tensor, noise: Tensor | float) -> Tensor:
        """`latent` plus noise, with the padding made independent standard normals."""
        pairs = self.real[:, :, None] * self.real[:, None, :]
        S = latent * pairs
        diagonal(S).add_(row_noise(self.Yvar, noise) * self.real + (1 - self.real))
        return S

    def log_likelihood(
        self, mean: Tensor, latent: Tensor, noise: Tensor | float
    ) -> Tensor:
        """The total log-density of the real rows."""
        residual = (self.y - mean) * self.real
        total = log_density(residual, self.covariance(latent, noise)).sum()
        return total + (1 - self.real).sum() * LOG_2PI / 2


def permutation(n: int, generator: torch.Generator, like: Tensor) -> Tensor:
    return torch.randperm(n, generator=generator).to(like.device)


def draw_subsets(
    tasks: Tasks, size: int, count: int, generator: torch.Generator
) -> Subsets:
    """Deal each task's rows at random into sets of at most `size`; keep `count`.

    Every task gives one set before any gives a second.
    """
    if len(tasks) > count:
        tasks = tasks.select(permutation(len(tasks), generator, tasks.X) < count)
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
    Yvar = None if tasks.Yvar is None else tasks.Yvar[rows, 0]
    return Subsets(tasks.X[rows], tasks.y[rows], Yvar, real.to(tasks.X))


def thin_points(tasks: Tasks, points: int) -> Tasks:
    """The rows at no more than `points` of the distinct inputs: a grid stays one."""
    keys, index = row_keys(tasks.X).unique(return_inverse=True)
    if len(keys) <= points:
        return tasks
    chosen = permutation(len(keys), torch.Generator().manual_seed(0), keys) < points
    return tasks.rows(chosen[index])


def thin_rows(tasks: Tasks, rows: int) -> Tasks:
    """Each task's rows, cut at random to about `rows`."""
    if tasks.sizes.max() <= rows:
        return tasks
    draws = torch.rand(len(tasks.X), generator=torch.Generator().manual_seed(0))
    return tasks.rows(draws.to(tasks.X) * tasks.sizes[tasks.task] < rows)
