"""Each point of a task, predicted from the points before it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.data.datasets import CHUNK_ELEMENTS, Tasks
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import (
    cholesky,
    diagonal,
    normal_log_density,
    whiten,
)

GATE = 4.0  # a point this many deviations out is scored, but not conditioned on
MAX_TASK_ROWS = 8000
PANEL = 32
MAX_RERUNS = 3

type MomentsAt = Callable[[Tensor], tuple[Tensor, Tensor]]


class Forecast(NamedTuple):
    """One-step predictions of `N` outcomes in their own units, noise included.

    Attributes:
        weights: `N x C` weights of a Gaussian mixture that stands for the prediction.
        errors: `N x C` outcomes less the means of its components.
        variances: `N x C` variances of its components.
        residuals: `N` normal scores: independent N(0, 1) if the prior is right.
        log_density: `N` log densities.
    """

    weights: Tensor
    errors: Tensor
    variances: Tensor
    residuals: Tensor
    log_density: Tensor

    @classmethod
    def empty(cls, tasks: Tasks, components: int) -> Forecast:
        N, new = len(tasks.X), tasks.X.new_empty
        return cls(*new(3, N, components), *new(2, N))

    def fill(self, rows: Tensor, real: Tensor, batch: Forecast) -> None:
        """Take in the forecasts of `b x n` rows, where the mask `real` holds."""
        for column, values in zip(self, batch, strict=True):
            column[rows[real]] = values[real]

    @property
    def variance(self) -> Tensor:
        centred = self.errors - (self.weights * self.errors).sum(-1, keepdim=True)
        return (self.weights * (self.variances + centred.square())).sum(-1)


class Forecasts(NamedTuple):
    """The predictions with every point heeded and, on demand, with outliers gated."""

    plain: Forecast
    gated: Callable[[], Forecast]


# Its second argument is the `N` mask of the rows whose forecasts are wanted.
type Forecaster = Callable[[Tasks, Tensor], Forecast]


def gaussian_forecast(errors: Tensor, variances: Tensor) -> Forecast:
    """The `Forecast` of `N` Gaussian predictions."""
    deviations = variances.sqrt()
    residuals = errors / deviations
    log_density = normal_log_density(residuals, deviations)
    errors, variances = errors[..., None], variances[..., None]
    return Forecast(torch.ones_like(errors), errors, variances, residuals, log_density)


def normal_score(cdf: Tensor) -> Tensor:
    """The residual of an outcome at this level of any predictive distribution."""
    return torch.special.ndtri(cdf.clamp(1e-15, 1 - 1e-15))


def innovations(covariance: Tensor, centred: Tensor, real: Tensor) -> Tensor:
    """The errors and variances of one-step predictions, plain and gated.

    The shape is `2 x 2 x b x n`. One factorisation serves, unless a task has a point
    beyond the gate among those that are `real`.
    """
    L = cholesky(covariance)
    deviations = diagonal(L).expand_as(centred)
    residuals = whiten(L, centred[..., None])[..., 0]
    plain = torch.stack([residuals * deviations, deviations.square()])
    steps = torch.stack([plain, plain])
    spiked = ((residuals.abs() > GATE) & real).any(-1)
    if spiked.any():
        covariance = covariance.expand(len(centred), -1, -1)[spiked]
        steps[1][:, spiked] = gated_innovations(covariance, centred[spiked])
    return steps


def gated_innovations(covariance: Tensor, centred: Tensor) -> Tensor:
    """Errors and variances that skip points beyond the gate, but never two in a row.

    This is a Cholesky factorisation `U^T U` that zeroes the row of a skipped point.
    """
    b, n = centred.shape
    U = torch.cat([covariance.expand(b, n, n), centred[..., None]], -1)
    floor = 1e-12 * diagonal(U)
    errors, variances = torch.empty_like(centred), torch.empty_like(centred)
    skipped = torch.zeros_like(centred[:, 0], dtype=torch.bool)
    for j in range(n):
        start = j - j % PANEL
        if j == start:
            panel = slice(j, min(j + PANEL, n))
            U[:, panel, j:] -= U[:, :j, panel].mT @ U[:, :j, j:]
        row = U[:, j, j:] - (U[:, None, start:j, j] @ U[:, start:j, j:])[:, 0]
        errors[:, j], variances[:, j] = row[:, -1], row[:, 0].maximum(floor[:, j])
        precision = variances[:, j].rsqrt()
        skipped = (errors[:, j].abs() * precision > GATE) & ~skipped
        U[:, j, j:] = row * precision.masked_fill(skipped, 0)[:, None]
    return torch.stack([errors, variances])


def padded_batches(tasks: Tasks, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """`b x n` rows of tasks of similar size, and the mask of those that are real.

    A short task repeats its last row, which cannot change the predictions before it.
    A batch is small enough to hold `b x n x max(n, width)` numbers.
    """
    sizes, order = tasks.sizes.sort(descending=True, stable=True)
    if sizes[0] > MAX_TASK_ROWS:
        raise InputError(
            f"Task {int(order[0])} has {int(sizes[0])} rows, but at most "
            f"{MAX_TASK_ROWS} can be scored. Pass a subset of its rows."
        )
    while len(order):
        n = int(sizes[0])
        similar = int((sizes >= 0.8 * n - 4).sum())
        b = min(similar, max(1, CHUNK_ELEMENTS // (n * max(n, width))))
        steps = torch.arange(n, device=sizes.device)
        last = sizes[:b, None] - 1
        yield tasks.starts[order[:b], None] + steps.minimum(last), steps <= last
        sizes, order = sizes[b:], order[b:]


def gaussian_forecasts(
    tasks: Tasks,
    moments: MomentsAt,
    noise: Tensor,
    width: int,
) -> Forecasts:
    """The forecasts of a Gaussian process.

    Args:
        tasks: The data.
        moments: The mean and noise-free covariance at `b x n x d` inputs.
        noise: The `N` noise variances.
        width: How many numbers `moments` holds for each input.
    """
    steps = tasks.X.new_empty(2, 2, len(tasks.X))
    for rows, real in padded_batches(tasks, width):
        X, row_noise = tasks.X[rows], noise[rows]
        if real.all() and (X[:1] == X).all() and (row_noise[:1] == row_noise).all():
            X, row_noise = X[:1], row_noise[:1]
        mean, covariance = moments(X)
        variance = diagonal(covariance)
        row_noise = row_noise.maximum(1e-10 * variance)
        variance += row_noise.where(real[: len(X)], variance + row_noise)
        batch = innovations(covariance, tasks.y[rows] - mean, real)
        steps[..., rows[real]] = batch[..., real]
    return Forecasts(gaussian_forecast(*steps[0]), lambda: gaussian_forecast(*steps[1]))


def gate_by_rerunning(forecast: Forecaster, tasks: Tasks) -> Forecasts:
    """The forecasts of any model, gated by running it again after each outlier.

    Only a task's first `MAX_RERUNS` outliers are skipped, which bounds the cost.
    """
    plain = forecast(tasks, torch.ones_like(tasks.y, dtype=torch.bool))
    return Forecasts(plain, lambda: _rerun(forecast, tasks, plain))


def _rerun(forecast: Forecaster, tasks: Tasks, plain: Forecast) -> Forecast:
    gated = Forecast(*(column.clone() for column in plain))
    kept = torch.ones_like(tasks.y, dtype=torch.bool)
    undecided, never = kept.clone(), len(kept)
    for _ in range(MAX_RERUNS):
        far = tasks.position.where(undecided & (gated.residuals.abs() > GATE), never)
        first = torch.full_like(tasks.sizes, never)
        first.scatter_reduce_(0, tasks.task, far, "amin")
        since = tasks.position - first[tasks.task]
        kept &= since != 0
        stale, undecided = since > 0, since > 1  # never two in a row
        if not stale.any():
            break
        again = kept & torch.isin(tasks.task, tasks.task[stale])
        fresh = forecast(tasks.rows(again), stale[again])
        for old, new in zip(gated, fresh, strict=True):
            old[stale] = new[stale[again]]
    return gated
