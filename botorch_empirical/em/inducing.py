"""Tasks at scattered inputs, seen through inducing points.

With `k(Z, Z) = L L^T` and `v = L^-1 (u - m(Z))`, a task is a linear regression on v
with features `k(X, Z) L^-T`. Its noise R is what the inducing points leave of the
kernel, plus the observation noise. Each task is whitened by R once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments, gram
from botorch_empirical.em.ragged import row_noise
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


class Short(NamedTuple):
    """b tasks of few rows: `r = A v` plus white noise."""

    task: Tensor
    A: Tensor  # b x n x M
    r: Tensor  # b x n x 1
    log_det: Tensor  # of R

    def solve(self, v: Moments) -> tuple[Tensor, Tensor, Distances]:
        """The inverse factor of S, the whitened residual, and the distances."""
        S = self.A @ v.Sigma @ self.A.mT
        diagonal(S).add_(1)
        W = inverse_factor(S)
        white = W @ (self.r - self.A @ v.mu[:, None])
        squares = white.square().sum((1, 2))
        return W, white, Distances(squares, self.log_det - log_det(W))


class Long(NamedTuple):
    """b tasks of many rows, reduced to `A^T A`, `A^T r` and `r^T r`."""

    task: Tensor
    AA: Tensor  # b x M x M
    Ar: Tensor  # b x M
    rr: Tensor  # b
    log_det: Tensor  # of R

    def solve(
        self, mu: Tensor, prior_precision: Tensor, prior_log_det: Tensor
    ) -> tuple[Tensor, Tensor, Distances]:
        """A root of the posterior covariance, the whitened pull, the distances."""
        W = inverse_factor(self.AA + prior_precision)
        pull = self.Ar - self.AA @ mu
        white = W @ pull[..., None]
        squares = self.rr - (self.Ar + pull) @ mu - white.square().sum((1, 2))
        return W, white, Distances(squares, prior_log_det + self.log_det - log_det(W))


@dataclass(frozen=True, eq=False)
class InducingLayout(Layout):
    tasks: Tasks
    mean: Mean
    kernel: Kernel
    root: Tensor  # L

    def distances(self, moments: Moments) -> Distances:
        solved = self._solved(self.whitened(moments))
        tasks, parts = zip(*((batch.task, d) for batch, _, _, d in solved), strict=True)
        return in_task_order(list(tasks), list(parts))

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        v = self.whitened(moments)
        a, shift = torch.zeros_like(v.mu), torch.zeros_like(v.mu)
        P, scatter = torch.zeros_like(v.Sigma), torch.zeros_like(v.Sigma)
        deviance = a.new_zeros(())
        counted = bool(weights.count.any())  # if not, the costly covariances are spared
        for batch, W, white, distances in self._solved(v):
            these = weights.of(batch.task)
            count, pull = these.count, these.pull
            solved = (white.mT @ W)[:, 0]
            if isinstance(batch, Short):
                alpha = (solved[:, None] @ batch.A)[:, 0]
                a, P = a + pull @ alpha, P.addmm(alpha.T * pull, alpha)
                if counted:
                    P = P - _weighted_square(W @ batch.A, count)
            else:
                shift = shift + pull @ solved
                scatter = scatter.addmm(solved.T * pull, solved)
                if counted:
                    scatter = scatter + _weighted_covariance(W, count)
            deviance += these.deviance(distances)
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

    def features(self, X: Tensor) -> Tensor:
        """`k(X, Z) L^-T`, of shape `... x M` for `... x d` inputs."""
        cross = gram(self.kernel, X.flatten(0, -2), self.Z)
        return whiten(self.root, cross.T).T.reshape(*X.shape[:-1], -1)

    def _solved(
        self, v: Moments
    ) -> Iterator[tuple[Short | Long, Tensor, Tensor, Distances]]:
        prior = None
        for batch in self._reduced():
            if isinstance(batch, Short):
                yield batch, *batch.solve(v)
                continue
            prior = prior or inverse(v.Sigma)
            yield batch, *batch.solve(v.mu, *prior)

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
        size = max(1, BATCH_ELEMENTS // (width * max(width, M)))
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
        for white, term in map(self._decorrelate, *blocks):
            G, log_det_R = G + white.mT @ white, log_det_R + term
        return G, log_det_R

    def _decorrelate(
        self, X: Tensor, Y: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`R^-1/2 [features, residuals]` of `b x n x t` outcomes, and `log det R`."""
        features = self.features(X)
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
