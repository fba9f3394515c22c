"""Tasks at scattered inputs, seen through inducing points.

With `k(Z, Z) = L L^T` and `v = L^-1 (u - m(Z))`, a task is a linear regression on v
with features `k(X, Z) L^-T`. Its noise R is what the inducing points leave of the
kernel, plus the observation noise. Each task is whitened by R once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import CHUNK_ELEMENTS, Tasks, row_noise
from botorch_empirical.em.base import Moments, gram
from botorch_empirical.em.statistics import (
    Distances,
    Layout,
    Statistics,
    Weights,
    in_task_order,
    posterior_sums,
)
from botorch_empirical.gaussian import (
    diagonal,
    factor_panels,
    interpolation_root,
    inverse,
    inverse_factor,
    log_det,
    pivots,
    symmetric_product,
    whiten,
    whiten_covariance,
)

MAX_EXACT_ROWS = 2048  # the R of a longer task is taken to be block-diagonal
BLOCK_ROWS = 256
BATCH_ELEMENTS = 2**20
KEPT_ELEMENTS = 2**27  # reductions beyond 1 GB are made anew at each step
SHARED_ELEMENTS = 2**24  # and the first step's factors beyond 128 MB


class Short(NamedTuple):
    """b tasks of few rows: `r = A v` plus white noise."""

    task: Tensor
    A: Tensor  # b x n x M
    r: Tensor  # b x n x 1
    log_det: Tensor  # of R

    def factor(self, Sigma: Tensor) -> Tensor:
        """The inverse factor of `S = A Sigma A^T + I`."""
        S = self.A @ Sigma @ self.A.mT
        diagonal(S).add_(1)
        return inverse_factor(S)

    def solve(self, W: Tensor, mu: Tensor) -> tuple[Tensor, Tensor]:
        """`A^T S^-1 e` and `e^T S^-1 e`, for the errors `e = r - A mu`."""
        white = W @ (self.r - self.A @ mu[:, None])
        return (white.mT @ W @ self.A)[:, 0], white.square().sum((1, 2))


class Long(NamedTuple):
    """b tasks of many rows, reduced to `A^T A`, `A^T r` and `r^T r`."""

    task: Tensor
    AA: Tensor  # b x M x M
    Ar: Tensor  # b x M
    rr: Tensor  # b
    log_det: Tensor  # of R

    def factor(self, prior_precision: Tensor) -> Tensor:
        """A root of the posterior covariance."""
        return inverse_factor(self.AA + prior_precision)

    def solve(self, W: Tensor, mu: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean less `mu`, and the squared distance of r."""
        pull = self.Ar - self.AA @ mu
        white = W @ pull[..., None]
        squares = self.rr - (self.Ar + pull) @ mu - white.square().sum((1, 2))
        return (white.mT @ W)[:, 0], squares


class Factored(NamedTuple):
    """A batch, with the part of its E-step that depends on Sigma alone."""

    batch: Short | Long
    W: Tensor
    log_det: Tensor  # of each task's covariance


@dataclass(frozen=True, eq=False)
class InducingLayout(Layout):
    tasks: Tasks
    mean: Mean
    kernel: Kernel
    root: Tensor  # L

    def distances(self, moments: Moments) -> Distances:
        v, factored = self._under(moments)
        tasks, parts = [], []
        for batch, W, log_det_S in factored:
            tasks.append(batch.task)
            parts.append(Distances(batch.solve(W, v.mu)[1], log_det_S))
        return in_task_order(tasks, parts)

    def shifts(self, moments: Moments) -> Tensor:
        v, factored = self._under(moments)
        d = v.mu.new_empty(len(self.sizes), len(self.Z))
        for batch, W, _ in factored:
            solved = batch.solve(W, v.mu)[0]
            d[batch.task] = solved @ v.Sigma if isinstance(batch, Short) else solved
        return d @ self.root.T

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        v, factored = self._under(moments)
        a, shift = torch.zeros_like(v.mu), torch.zeros_like(v.mu)
        P, scatter = torch.zeros_like(v.Sigma), torch.zeros_like(v.Sigma)
        deviance = a.new_zeros(())
        for batch, W, log_det_S in factored:
            these, (solved, squares) = weights.of(batch.task), batch.solve(W, v.mu)
            total, outer = these.pull @ solved, (solved.T * these.pull) @ solved
            if isinstance(batch, Short):
                a, P = a + total, P + outer - _weighted_square(W @ batch.A, these.count)
            else:
                shift = shift + total
                scatter = scatter + outer + _weighted_covariance(W, these.count)
            deviance += these.deviance(Distances(squares, log_det_S))
        short = weights.count[self.sizes <= self._short]
        if len(short):
            sums = posterior_sums(v.Sigma, a, P, short.sum())
            shift, scatter = shift + sums[0], scatter + sums[1]
        scatter = symmetric_product(self.root @ scatter, self.root.T)
        return Statistics(self.root @ shift, scatter, deviance)

    def whitened(self, moments: Moments) -> Moments:
        """The moments of v."""
        mu = whiten(self.root, (moments.mu - self.base.mu)[:, None])[:, 0]
        return Moments(mu, whiten_covariance(self.root, moments.Sigma))

    def _under(self, moments: Moments) -> tuple[Moments, Iterable[Factored]]:
        v = self.whitened(moments)
        small = len(self.sizes) * len(self.Z) ** 2 <= SHARED_ELEMENTS
        shared = small and moments.Sigma is self.base.Sigma
        return v, self._at_base if shared else self._factored(v.Sigma)

    @cached_property
    def _at_base(self) -> list[Factored]:
        """Every fold of a validation starts here."""
        return list(self._factored(self.whitened(self.base).Sigma))

    def _factored(self, Sigma: Tensor) -> Iterator[Factored]:
        prior = None
        for batch in self._reduced():
            if isinstance(batch, Short):
                W = batch.factor(Sigma)
                yield Factored(batch, W, batch.log_det - log_det(W))
                continue
            precision, log_det_Sigma = prior = prior or inverse(Sigma)
            W = batch.factor(precision)
            yield Factored(batch, W, log_det_Sigma + batch.log_det - log_det(W))

    def _reduced(self) -> Iterator[Short | Long]:
        yield from self._kept
        yield from map(self._reduce, self._batches[len(self._kept) :])

    @property
    def _short(self) -> int:
        """The most rows for which n x n algebra is cheaper than M x M algebra."""
        return len(self.Z) // 2

    @cached_property
    def _batches(self) -> list[Tensor]:
        M, batches = len(self.Z), []
        for n in self.sizes.unique().tolist():
            rows = self.tasks.starts[self.sizes == n, None]
            rows = rows + torch.arange(n, device=rows.device)
            batches += rows.split(max(1, BATCH_ELEMENTS // (M * min(n, M))))
        return batches

    @cached_property
    def _kept(self) -> list[Short | Long]:
        kept, M, room = [], len(self.Z), KEPT_ELEMENTS
        for rows in self._batches:
            b, n = rows.shape
            room -= b * M * (n if n <= self._short else M)
            if room < 0:
                break
            kept.append(self._reduce(rows))
        return kept

    def _reduce(self, rows: Tensor) -> Short | Long:
        (b, n), M = rows.shape, len(self.Z)
        task, X, Y = self.tasks.task[rows[:, 0]], self.tasks.X[rows], self.tasks.Y[rows]
        Yvar = None if self.tasks.Yvar is None else self.tasks.Yvar[rows, 0]
        noise = torch.zeros_like(Y[..., 0]) + row_noise(Yvar, self.noise)
        if n <= self._short:
            white, log_det_R = self._decorrelate(X, Y, noise)
            return Short(task, white[..., :M].contiguous(), white[..., M:], log_det_R)
        if b <= M and (X[0] == X).all() and (noise == noise[0]).all():  # one R for all
            X, Y, noise = X[:1], Y.transpose(0, 2), noise[:1]
        width = n if n <= MAX_EXACT_ROWS else BLOCK_ROWS
        size = max(1, CHUNK_ELEMENTS // (width * max(width, M)))
        parts = zip(X.split(size), Y.split(size), noise.split(size), strict=True)
        sums = [self._sums(*part, width) for part in parts]
        G, log_det_R = map(torch.cat, zip(*sums, strict=True))
        AA, rr = G[:, :M, :M].contiguous().expand(b, M, M), diagonal(G)[:, M:].flatten()
        return Long(task, AA, G[:, M:, :M].flatten(0, 1), rr, log_det_R.expand(b))

    def _sums(
        self, X: Tensor, Y: Tensor, noise: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """`[A, r]^T [A, r]` and `log det R`, over blocks of `width` rows."""
        G = log_det_R = self.root.new_zeros(())
        blocks = (part.split(width, dim=1) for part in (X, Y, noise))
        for white, term in map(self._decorrelate, *blocks, strict=True):
            G, log_det_R = G + white.mT @ white, log_det_R + term
        return G, log_det_R

    def _decorrelate(
        self, X: Tensor, Y: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`R^-1/2 [features, residuals]` of `b x n x t` outcomes, and `log det R`."""
        features = features_at(self.kernel, self.Z, self.root, X)
        appended = torch.cat([features, Y - self.mean(X)[..., None]], -1).mT

        def columns(part: slice) -> Tensor:
            lower = slice(part.start, None)
            K = gram(self.kernel, X[:, lower], X[:, part])
            K = K.baddbmm(features[:, lower], features[:, part].mT, alpha=-1)
            diagonal(K).add_(noise[:, part])
            return torch.cat([K, appended[..., part]], 1)

        panels = factor_panels(columns, X.shape[1])
        white = [panel.below[:, -appended.shape[1] :] for panel in panels]
        return torch.cat(white, -1).mT, 2 * pivots(panels).log().sum(-1)


def features_at(kernel: Kernel, Z: Tensor, L: Tensor, X: Tensor) -> Tensor:
    """`k(X, Z) L^-T`, of shape `... x M` for `... x d` inputs."""
    cross = gram(kernel, X.flatten(0, -2), Z)
    return whiten(L, cross.T).T.reshape(*X.shape[:-1], -1)


def _weighted_square(root: Tensor, weights: Tensor) -> Tensor:
    """`sum_i weights_i root_i^T root_i`, for `b x n x M` roots."""
    rows = (root * weights.sqrt()[:, None, None]).flatten(0, 1)
    return symmetric_product(rows.T, rows)


def _weighted_covariance(W: Tensor, weights: Tensor) -> Tensor:
    """The same for lower triangular roots, whose top right quarter is skipped."""
    h = W.shape[-1] // 2
    total = _weighted_square(W[:, h:], weights)
    total[:h, :h] += _weighted_square(W[:, :h, :h], weights)
    return total


def inducing_layout(
    tasks: Tasks, mean: Mean, kernel: Kernel, Z: Tensor, noise: Tensor | float
) -> InducingLayout:
    root = interpolation_root(gram(kernel, Z))
    base = Moments(mean(Z).clone(), symmetric_product(root, root.T))
    return InducingLayout(Z, base, tasks.sizes, noise, tasks, mean, kernel, root)
