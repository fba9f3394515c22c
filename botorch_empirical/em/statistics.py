"""What every layout's E-step returns, and the interface that the EM loop uses."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from botorch_empirical.em.base import Moments
from botorch_empirical.gaussian import LOG_2PI


class Distances(NamedTuple):
    """For each of K tasks, `r^T S^-1 r` and `log det S` of its observations."""

    mahalanobis: Tensor
    log_det: Tensor

    def log_likelihood(self, sizes: Tensor) -> Tensor:
        """The `K` Gaussian log-densities."""
        return -0.5 * (self.mahalanobis + self.log_det + sizes.double() * LOG_2PI)


class Weights(NamedTuple):
    """How much each of K tasks counts.

    Attributes:
        count: The weight of the task, such as a mixture's responsibility.
        pull: That weight times the task's precision scale, for heavy tails.
    """

    count: Tensor
    pull: Tensor


class Statistics(NamedTuple):
    """Sums over the tasks' posteriors `N(mu + d_i, C_i)` at the reference points.

    Attributes:
        shift: `sum_i pull_i d_i`.
        scatter: `sum_i count_i C_i + pull_i d_i d_i^T`.
        distances: How well the current estimates explain each task.
    """

    shift: Tensor
    scatter: Tensor
    distances: Distances


class Layout(Protocol):
    """A history arranged once, so that each E-step is a few dense products."""

    @property
    def Z(self) -> Tensor:
        """The `M x d` reference points."""

    @property
    def base(self) -> Moments:
        """`m(Z)` and `k(Z, Z)`."""

    @property
    def sizes(self) -> Tensor:
        """The `K` row counts."""

    def with_noise(self, noise: Tensor | float) -> Layout:
        """The same history under another noise variance."""

    def distances(self, moments: Moments) -> Distances:
        """How well `moments` explain each task."""

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        """The E-step."""


def posterior_sums(
    Sigma: Tensor, a: Tensor, P: Tensor, count: Tensor, gain: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Shift and scatter from two sums: `Sigma a` and `count Sigma + Sigma P Sigma`.

    For sums taken in whitened coordinates, `gain` is `L^-1 Sigma`.
    """
    gain = Sigma if gain is None else gain
    return a @ gain, torch.addmm(count * Sigma, gain.T, P @ gain)


def in_task_order(tasks: list[Tensor], parts: list[Distances]) -> Distances:
    """Join the distances of batches that hold the given tasks."""
    order = torch.cat([task.flatten() for task in tasks]).argsort()
    columns = zip(*parts, strict=True)
    return Distances(*(torch.cat([x.flatten() for x in c])[order] for c in columns))
