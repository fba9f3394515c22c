"""What every layout's E-step returns, and the interface that the EM loop uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from botorch_empirical.em.base import Moments
from botorch_empirical.gaussian import LOG_2PI, symmetric_product


class Distances(NamedTuple):
    """For each of K tasks, `r^T S^-1 r` and `log det S` of its observations."""

    mahalanobis: Tensor
    log_det: Tensor

    def log_likelihood(self, sizes: Tensor) -> Tensor:
        """The `K` Gaussian log-densities."""
        return -0.5 * (self.mahalanobis + self.log_det + sizes.double() * LOG_2PI)


@dataclass(frozen=True)
class Weights:
    """How much each of K tasks counts.

    Attributes:
        count: The weight of the task, such as a mixture's responsibility.
        pull: That weight times the task's precision scale, for heavy tails.
    """

    count: Tensor
    pull: Tensor

    @cached_property
    def totals(self) -> tuple[Tensor, Tensor]:
        return self.count.sum(), self.pull.sum()

    def of(self, task: Tensor) -> Weights:
        return Weights(self.count[task], self.pull[task])

    def deviance(self, distances: Distances) -> Tensor:
        return (
            self.count * distances.log_det + self.pull * distances.mahalanobis
        ).sum()


class Statistics(NamedTuple):
    """Sums over the tasks' posteriors `N(mu + d_i, C_i)` at the reference points.

    Attributes:
        shift: `sum_i pull_i d_i`.
        scatter: `sum_i count_i C_i + pull_i d_i d_i^T`.
        deviance: `sum_i count_i log det S_i + pull_i r_i^T S_i^-1 r_i`.
    """

    shift: Tensor
    scatter: Tensor
    deviance: Tensor


@dataclass(frozen=True, eq=False)
class Layout(ABC):
    """A history arranged once, so that each E-step is a few dense products.

    Attributes:
        Z: The `M x d` reference points.
        base: `m(Z)` and `k(Z, Z)`.
        sizes: The `K` row counts.
        noise: The noise variance of rows without `Yvar`.
    """

    Z: Tensor
    base: Moments
    sizes: Tensor
    noise: Tensor | float

    def with_noise(self, noise: Tensor | float) -> Self:
        same = isinstance(noise, float) and isinstance(self.noise, float)
        return self if same and noise == self.noise else replace(self, noise=noise)

    @abstractmethod
    def distances(self, moments: Moments) -> Distances:
        """How well `moments` explain each task."""

    @abstractmethod
    def shifts(self, moments: Moments) -> Tensor:
        """The `K x M` posterior means of the tasks, less mu."""

    @abstractmethod
    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        """One E-step."""

    def e_step(self, weights: Weights) -> Callable[[Moments], Statistics]:
        """`expect` for many steps with the same weights, which may share work."""
        return partial(self.expect, weights=weights)


def posterior_sums(
    Sigma: Tensor, a: Tensor, P: Tensor, count: Tensor, gain: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Shift and scatter from two sums: `Sigma a` and `count Sigma + Sigma P Sigma`.

    For sums taken in whitened coordinates, `gain` is `L^-1 Sigma`.
    """
    gain = Sigma if gain is None else gain
    return a @ gain, symmetric_product(gain.T, P @ gain).addcmul_(Sigma, count)


def in_task_order(tasks: list[Tensor], parts: list[Distances]) -> Distances:
    """Join the distances of batches that hold the given tasks."""
    order = torch.cat([task.flatten() for task in tasks]).argsort()
    columns = zip(*parts, strict=True)
    return Distances(*(torch.cat([x.flatten() for x in c])[order] for c in columns))
