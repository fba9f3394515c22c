"""Tasks that each hold some of the reference points, batched by size."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_empirical.data.datasets import CHUNK_ELEMENTS, Tasks, row_noise
from botorch_empirical.em.base import Moments
from botorch_empirical.em.points import hash_rows
from botorch_empirical.em.statistics import (
    Distances,
    Layout,
    Statistics,
    Weights,
    in_task_order,
    posterior_sums,
)
from botorch_empirical.gaussian import (
    cholesky,
    diagonal,
    inverse,
    log_det,
    solve_transposed,
    whiten,
)


@dataclass(frozen=True)
class Batch:
    """b sets of n reference points, each observed by t tasks."""

    task: Tensor  # b x t
    index: Tensor  # b x n
    y: Tensor  # b x t x n
    Yvar: Tensor | None  # b x n

    def pairs(self, M: int) -> Tensor:
        """The `b x n x n` places of these points' pairs in a flat `M x M` matrix."""
        return self.index[:, :, None] * M + self.index[:, None, :]


@dataclass(frozen=True, eq=False)
class RaggedLayout(Layout):
    batches: list[Batch]

    def distances(self, moments: Moments) -> Distances:
        parts = [
            _distances(white.square().sum(-2), log_det(L))
            for _, L, white in self._whitened(moments)
        ]
        return in_task_order([batch.task for batch in self.batches], parts)

    def shifts(self, moments: Moments) -> Tensor:
        a = moments.mu.new_zeros(len(self.sizes), len(self.Z))
        for batch, L, white in self._whitened(moments):
            places = batch.task[:, None], batch.index[..., None]
            a.index_put_(places, solve_transposed(L, white), accumulate=True)
        return a @ moments.Sigma

    def expect(self, moments: Moments, weights: Weights) -> Statistics:
        (mu, Sigma), M = moments, len(self.Z)
        a, P, deviance = mu.new_zeros(M), mu.new_zeros(M * M), mu.new_zeros(())
        for batch in self.batches:
            pairs = batch.pairs(M)
            precision, log_det_S = inverse(self._noisy(batch, Sigma.take(pairs)))
            residual = batch.y - mu[batch.index][:, None]
            alpha = residual @ precision
            these = weights.of(batch.task)
            pulled = these.pull[..., None] * alpha
            count = these.count.sum(-1)[:, None, None]
            score = (precision * -count).baddbmm_(pulled.mT, alpha)
            a.scatter_add_(0, batch.index.flatten(), pulled.sum(1).flatten())
            P.scatter_add_(0, pairs.flatten(), score.flatten())
            squares = (alpha * residual).sum(-1)
            deviance += these.deviance(_distances(squares, log_det_S))
        shift, scatter = posterior_sums(Sigma, a, P.view(M, M), weights.count.sum())
        return Statistics(shift, scatter, deviance)

    def _whitened(self, moments: Moments) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """Each batch, its factors, and its `b x n x t` whitened residuals."""
        mu, Sigma = moments
        for batch in self.batches:
            L = cholesky(self._noisy(batch, Sigma.take(batch.pairs(len(mu)))))
            yield batch, L, whiten(L, (batch.y - mu[batch.index][:, None]).mT)

    def _noisy(self, batch: Batch, S: Tensor) -> Tensor:
        diagonal(S).add_(row_noise(batch.Yvar, self.noise))
        return S


def ragged_layout(
    tasks: Tasks, Z: Tensor, index: Tensor, base: Moments, noise: Tensor | float
) -> RaggedLayout:
    """The layout of any tasks whose inputs are `Z[index]`."""
    by_point = (tasks.task * len(Z) + index).argsort()
    batches = []
    for n in tasks.sizes.unique().tolist():
        task = (tasks.sizes == n).nonzero()[:, 0]
        rows = by_point[tasks.starts[task, None] + torch.arange(n, device=Z.device)]
        keys = hash_rows(index[rows]) if tasks.Yvar is None else task
        for same in _groups(keys):
            size = max(1, CHUNK_ELEMENTS // (n * max(n, same.shape[1])))
            for part in same.split(size):
                first = rows[part[:, 0]]
                Yvar = None if tasks.Yvar is None else tasks.Yvar[first, 0]
                y = tasks.y[rows[part]]
                batches.append(Batch(task[part], index[first], y, Yvar))
    return RaggedLayout(Z, base, tasks.sizes, noise, batches)


def _groups(keys: Tensor) -> Iterator[Tensor]:
    """For each t, the `b x t` places of the keys that occur t times."""
    keys, order = keys.sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    repeats = counts.repeat_interleave(counts)
    for t in counts.unique().tolist():
        yield order[repeats == t].view(-1, t)


def _distances(mahalanobis: Tensor, log_det_S: Tensor) -> Distances:
    return Distances(mahalanobis, log_det_S[:, None].expand_as(mahalanobis))
