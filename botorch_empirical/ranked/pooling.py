"""Two ways to fit one kernel to the scores of all past tasks.

Within tasks, it learns how each of them varies. Across tasks, it sees their rows as
one dense sample of a common function, and so resolves what no single task shows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import new_seed
from botorch_empirical.em.search import Optimiser, linear
from botorch_empirical.em.subsets import Subsets, draw_rows
from botorch_empirical.learning.parameters import log_hyperprior, variables_of
from botorch_empirical.learning.pooled import fit_pooled
from botorch_empirical.ranked.kernel import Materns

LEAST_NOISE = 1e-5
SUBSET_SIZE = 50
ROWS_WITHIN, ROWS_ACROSS = 3000, 2000
BLOCK_ROWS = 256  # of several tasks, whose likelihood is taken together
MOST_COMMON = 0.9  # leaves EM room to learn how tasks differ


class Pooled(NamedTuple):
    """A kernel, its noise, and the share of its variance that all tasks have alike."""

    kernel: Materns
    noise: Tensor
    common: float = 0.0


def within_tasks(scores: Tasks, generator: torch.Generator) -> Pooled:
    """The fit that takes the tasks to be independent."""
    fit = fit_pooled(
        _with_large_noise_only(scores),
        ZeroMean(),
        Materns.trainable(scores.X, generator),
        max_iter=30,
        max_points=ROWS_WITHIN,
        subset_size=SUBSET_SIZE,
        seed=new_seed(generator),
    )
    (learned,) = (m for m in fit.covar_module.modules() if isinstance(m, Materns))
    kernel = learned.with_variances(fit.covar_module(scores.X[:1], diag=True))
    return Pooled(kernel, fit.noise.clamp_min(LEAST_NOISE))


def across_tasks(scores: Tasks, generator: torch.Generator) -> Pooled:
    """The fit that takes each task to be a common function plus one of its own."""
    scores = _with_large_noise_only(scores)
    blocks, task = _blocks(draw_rows(scores, SUBSET_SIZE, ROWS_ACROSS, generator))
    same = task[:, :, None] == task[:, None, :]
    kernel, rows = Materns.trainable(scores.X, generator), blocks.real.sum()
    log_odds = rows.new_zeros(()).requires_grad_()
    log_noise = rows.new_tensor(math.log(0.1)).requires_grad_()

    def objective() -> Iterator[Tensor]:
        related = torch.where(same, 1.0, log_odds.sigmoid())
        K = kernel.forward(blocks.X, blocks.X) * related
        total = blocks.log_likelihood(0 * blocks.y, K, log_noise.exp())
        yield (total + log_hyperprior(kernel) - log_odds**2 / 4) / rows

    free = [linear(log_odds), linear(log_noise, lower=math.log(LEAST_NOISE))]
    Optimiser(objective, variables_of(kernel) + free).lbfgs(40, 1e-4)
    common = min(log_odds.sigmoid().item(), MOST_COMMON)
    return Pooled(Materns(*kernel.parameters()), log_noise.detach().exp(), common)


def _with_large_noise_only(scores: Tasks) -> Tasks:
    """Ranking adds noise of its own, which only a large known variance outweighs."""
    known = scores.Yvar
    large = None if known is None else known.where(known > 0.5, torch.nan)
    return replace(scores, Yvar=large)


def _blocks(subsets: Subsets) -> tuple[Subsets, Tensor]:
    """The subsets, joined end to end in equal groups, and the task of each row."""
    b, n = subsets.y.shape
    count = math.ceil(b * n / BLOCK_ROWS)
    kept = subsets.take(slice(b - b % count))
    X, y, real, task = (
        part.unflatten(0, (count, -1)).flatten(1, 2)
        for part in (kept.X, kept.y, kept.real, kept.task[:, None].expand(-1, n))
    )
    Yvar = None if kept.Yvar is None else kept.Yvar.reshape(y.shape)
    return Subsets(X, y, Yvar, real, task[:, 0]), task
