"""Tasks that share a grid or stop early on it: one factorisation serves them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments
from botorch_empirical.em.statistics import (
    Distances,
    Layout,
    Statistics,
    Weights,
    posterior_sums,
)
from botorch_empirical.gaussian import (
    add_diagonal,
    cholesky,
    diagonal,
    inverse,
    whiten,
)

CACHE_ELEMENTS = 2**17
MAX_SUMMARY_STEPS = 128  # a summary holds M^3 numbers


@dataclass(frozen=True, eq=False)
class PrefixLayout(Layout):
    """Task i holds the first `sizes[i]` points of `Z[order]`; `Y` is `K x M`.

    The factor of a leading block is the leading block of the factor, so whitening
    a padded row and cutting off its end whitens the task.
    """

    order: Tensor | None  # None for the order of Z
    Y: Tensor

    def distances(self, moments: Moments) -> Distances:
        L = self._factor(moments.Sigma)
        squares = [white.square().sum(-1) for _, white in self._whitened(moments.mu, L)]
        log_dets = 2 * diagonal(L).log().cumsum(0)
        return Distances(torch.cat(squares), log_dets[self.sizes - 1])

    def shifts(self, moments: Moments) -> Tensor:
        L = self._factor(moments.Sigma)
        gain = whiten(L, self._ordered(moments.Sigma))
        return torch.cat([white @ gain for _, white in self._whitened(moments.mu, L)])

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        L = self._factor(moments.Sigma)
        a, outer = torch.zeros_like(moments.mu), torch.zeros_like(moments.Sigma)
        for rows, white in self._whitened(moments.mu, L):
            pulled = white * weights.pull[rows, None]
            a, outer = a + pulled.sum(0), outer.addmm(pulled.T, white)
        return self._statistics(moments.Sigma, L, a, outer, self._reaching(weights))

    def e_step(self, weights: Weights) -> Callable[[Moments], Statistics]:
        """Summarise many short curves once, so that no step depends on K.

        Entry (j, k <= j) of the whitened sums involves just the curves that reach
        step j, and so follows from their first two moments.
        """
        K, M = self.Y.shape
        if min(MAX_SUMMARY_STEPS, K // 4) < M:
            return super().e_step(weights)
        reaching = self._reaching(weights)
        centre = weights.count @ self.Y / reaching.clamp_min(1e-300)
        summary = self._summary(weights.pull, centre)
        identity = torch.diag(torch.ones_like(centre))

        def expect(moments: Moments) -> Statistics:
            L = self._factor(moments.Sigma)
            offset = (centre - self._ordered(moments.mu))[:, None]
            whitener = whiten(L, torch.cat([offset, identity], 1)).contiguous()
            sums = whitener.unsqueeze(1).bmm(summary).squeeze(1)
            lower = (sums @ whitener.T).tril()
            outer = lower + lower.tril(-1).T
            return self._statistics(moments.Sigma, L, sums[:, 0], outer, reaching)

        return expect

    def _summary(self, pull: Tensor, centre: Tensor) -> Tensor:
        """For each step, the sum of `[1, y] [1, y]^T` over the curves that reach it."""
        M, longest_first = len(self.Z), self.sizes.argsort(descending=True)
        z = pad(self.Y.index_select(0, longest_first).sub_(centre), (1, 0), value=1.0)
        z *= pull[longest_first, None].sqrt()
        ending = torch.bincount(M - self.sizes, minlength=M).tolist()
        total, sums = z.new_zeros(M + 1, M + 1), []
        for rows in z.split(ending):
            sums.append(total := total.addmm(rows.T, rows))
        return torch.stack(sums[::-1])

    def _reaching(self, weights: Weights) -> Tensor:
        """The weight of the curves that reach each step."""
        ending = torch.zeros_like(self.base.mu).index_add(
            0, self.sizes - 1, weights.count
        )
        return ending.flip(0).cumsum(0).flip(0)

    def _statistics(
        self, Sigma: Tensor, L: Tensor, a: Tensor, outer: Tensor, reaching: Tensor
    ) -> Statistics:
        P, gain = add_diagonal(outer, -reaching), whiten(L, self._ordered(Sigma))
        deviance = outer.trace().add(reaching.dot(diagonal(L).log()), alpha=2)
        return Statistics(*posterior_sums(Sigma, a, P, reaching[0], gain), deviance)

    def _factor(self, Sigma: Tensor) -> Tensor:
        return cholesky(add_diagonal(self._ordered(self._ordered(Sigma).T), self.noise))

    def _ordered(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(0, self.order)

    def _whitened(self, mu: Tensor, L: Tensor) -> Iterator[tuple[slice, Tensor]]:
        steps = torch.arange(len(L), device=L.device)
        height = max(len(L), CACHE_ELEMENTS // len(L))
        for start in range(0, len(self.Y), height):
            rows = slice(start, start + height)
            white = whiten(L, (self.Y[rows] - self._ordered(mu)).T).T
            yield rows, white * (steps < self.sizes[rows, None])


class GridLayout(PrefixLayout):
    """Every task holds all of Z, so its posterior covariance is `s I - s^2 S^-1`."""

    @cached_property
    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of `k(Z, Z)`."""
        return torch.linalg.eigh(self.base.Sigma.T)

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        s = self.noise
        precision, log_det = inverse(add_diagonal(moments.Sigma, s))
        residual = self.Y - moments.mu
        alpha = residual @ precision
        d = residual - s * alpha
        count = weights.count.sum()
        scatter = ((d.T * weights.pull) @ d).addcmul_(precision, -count * s**2)
        diagonal(scatter).add_(count * s)
        deviance = weights.deviance(Distances((alpha * residual).sum(-1), log_det))
        return Statistics(weights.pull @ d, scatter, deviance)


def nested_layout(
    tasks: Tasks, Z: Tensor, index: Tensor, base: Moments, noise: Tensor | float
) -> PrefixLayout | None:
    """The layout of tasks whose inputs `Z[index]` are nested sets; else None."""
    K, M = len(tasks), len(Z)
    too_sparse = max(8 * len(index), 2**24) < K * M
    if tasks.Yvar is not None or too_sparse:
        return None
    order, step = None, tasks.position
    if not index.equal(step):
        order = torch.bincount(index, minlength=M).argsort(descending=True, stable=True)
        step = order.argsort()[index]
        if (step >= tasks.sizes[tasks.task]).any():
            return None
        if torch.bincount(tasks.task * M + step).max() > 1:  # a task repeats an input
            return None
    Y = tasks.y.new_zeros(K, M)
    Y.view(-1).index_copy_(0, step.add(tasks.task, alpha=M), tasks.y)
    kind = GridLayout if len(index) == K * M else PrefixLayout
    return kind(Z, base, tasks.sizes, noise, order, Y)
