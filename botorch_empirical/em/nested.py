"""Tasks that share a grid or stop early on it: one factorisation serves them all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments
from botorch_empirical.em.statistics import (
    Distances,
    Statistics,
    Weights,
    posterior_sums,
)
from botorch_empirical.gaussian import add_diagonal, cholesky, diagonal, whiten

CACHE_ELEMENTS = 2**17


@dataclass(frozen=True, eq=False)
class PrefixLayout:
    """Task i holds the first `sizes[i]` points of `Z[order]`; `Y` is `K x M`.

    The factor of a leading block is the leading block of the factor, so whitening
    a padded row and cutting off its end whitens the task.
    """

    Z: Tensor
    base: Moments
    sizes: Tensor
    noise: Tensor | float
    order: Tensor
    Y: Tensor

    def with_noise(self, noise: Tensor | float) -> PrefixLayout:
        return replace(self, noise=noise)

    def distances(self, moments: Moments) -> Distances:
        L = self._factor(moments.Sigma)
        whites = self._whitened(moments.mu, L)
        return self._distances([white.square().sum(-1) for _, white in whites], L)

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        L, M = self._factor(moments.Sigma), len(self.Z)
        ending = L.new_zeros(M).index_add(0, self.sizes - 1, weights.count)
        reaching = ending.flip(0).cumsum(0).flip(0)
        a, P, squares = L.new_zeros(M), torch.diag(-reaching), []
        for rows, white in self._whitened(moments.mu, L):
            pulled = white * weights.pull[rows, None]
            a, P = a + pulled.sum(0), torch.addmm(P, pulled.T, white)
            squares.append(torch.linalg.vector_norm(white, dim=-1).square())
        gain = whiten(L, moments.Sigma[self.order])
        shift, scatter = posterior_sums(moments.Sigma, a, P, reaching[0], gain)
        return Statistics(shift, scatter, self._distances(squares, L))

    def _factor(self, Sigma: Tensor) -> Tensor:
        return cholesky(add_diagonal(Sigma[self.order][:, self.order], self.noise))

    def _whitened(self, mu: Tensor, L: Tensor) -> Iterator[tuple[slice, Tensor]]:
        steps = torch.arange(len(L), device=L.device)
        height = max(len(L), CACHE_ELEMENTS // len(L))
        for start in range(0, len(self.Y), height):
            rows = slice(start, start + height)
            white = whiten(L, (self.Y[rows] - mu[self.order]).T).T
            yield rows, white * (steps < self.sizes[rows, None])

    def _distances(self, squares: list[Tensor], L: Tensor) -> Distances:
        log_dets = 2 * diagonal(L).log().cumsum(0)
        return Distances(torch.cat(squares), log_dets[self.sizes - 1])


class GridLayout(PrefixLayout):
    """Every task holds all of Z, so its posterior covariance is `s I - s^2 S^-1`."""

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        s, L = self.noise, self._factor(moments.Sigma)
        inverse = torch.cholesky_inverse(L).T
        residual = self.Y - moments.mu
        alpha = residual @ inverse
        d = residual - s * alpha
        count = weights.count.sum()
        scatter = ((weights.pull[:, None] * d).T @ d).addcmul_(inverse, -count * s**2)
        diagonal(scatter).add_(count * s)
        distances = self._distances([(alpha * residual).sum(-1)], L)
        return Statistics(weights.pull @ d, scatter, distances)

    def _factor(self, Sigma: Tensor) -> Tensor:
        return cholesky(add_diagonal(Sigma, self.noise))


def nested_layout(
    tasks: Tasks, Z: Tensor, index: Tensor, base: Moments, noise: Tensor | float
) -> PrefixLayout | None:
    """The layout of tasks whose inputs `Z[index]` are nested sets; else None."""
    K, M = len(tasks), len(Z)
    too_sparse = max(8 * len(index), 2**24) < K * M
    if tasks.Yvar is not None or too_sparse:
        return None
    order = torch.bincount(index, minlength=M).argsort(descending=True, stable=True)
    step = order.argsort()[index]
    if (step >= tasks.sizes[tasks.task]).any():
        return None
    Y = tasks.y.new_full((K, M), torch.nan)
    Y[tasks.task, step] = tasks.y
    if Y.isnan().count_nonzero() != K * M - len(index):  # a task repeats an input
        return None
    kind = GridLayout if len(index) == K * M else PrefixLayout
    return kind(Z, base, tasks.sizes, noise, order, Y.nan_to_num_())
