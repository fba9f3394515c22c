"""Goodness of fit: could these data have come from this prior?"""

from functools import lru_cache

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.errors import InputError
from botorch_empirical.selection.candidates import (
    Datasets,
    Prior,
    as_candidate,
    fair_order,
    pack_for,
)
from botorch_empirical.selection.compare import Z_95, task_means
from botorch_empirical.selection.resampling import SmallestP
from botorch_empirical.selection.results import PriorCheck, TwoSampleTest
from botorch_empirical.selection.sequential import Forecast
from botorch_empirical.selection.two_sample import MIN_ROWS, mmd_test

BOOTSTRAP_DRAWS = 39_999  # puts the level within about 0.1% of the nominal 5%
FIRST_POINTS = 3  # a wrong mean shows here, before the predictions have adapted
EARLY_POINTS = 10  # a wrong shape shows here
SIDES = 1, 1, 2, 2, 1  # of the tests behind the columns of `misfit`
BANDWIDTHS = np.array([0.25, 0.5, 1, 2, 4])
# Residuals are counted in bins, so the bootstrap costs the same for any amount of data.
CENTRES = np.linspace(-6, 6, 97)
EDGES = (CENTRES[1:] + CENTRES[:-1]) / 2
_SQUARES = np.subtract.outer(CENTRES, CENTRES)[..., None] ** 2
KERNEL = np.exp(-_SQUARES / (2 * BANDWIDTHS**2)).mean(-1)
NORMAL_SHARES = np.diff(special.ndtr(EDGES), prepend=0, append=1)
MIN_DRAWS, MAX_DRAWS = 500, 4000


@torch.no_grad()
def check_prior(prior: Prior, datasets: Datasets, seed: int = 0) -> PriorCheck:
    """Test a prior against tasks that it was not fitted on.

    Under the prior, the normal scores of one-step predictions are independent N(0, 1),
    whatever the shape of the predictions and however the inputs were chosen. The test
    takes the smallest of four p-values, and calibrates it by parametric bootstrap.

    Args:
        prior: An `EmpiricalPrior` or an `EMPriorContainer`.
        datasets: One or many tasks, each in the order in which it was observed.
        seed: Fixes the bootstrap.

    Returns:
        The `.p_value`, the effect sizes and the tasks that fit worst.
    """
    tasks = pack_for(prior, datasets)
    tasks = tasks.reordered(order := fair_order(tasks))
    forecast = as_candidate(prior).forecasts(tasks).plain
    residuals = forecast.residuals
    z, first = residuals.cpu().numpy(), (tasks.position < FIRST_POINTS).cpu().numpy()
    counts = _counts(z[first])[None], _counts(z[~first])[None]
    observed = misfit(*counts, np.array([inversion(forecast, tasks)]))
    null = _bootstrap(int(first.sum()), int((~first).sum()), seed)
    return PriorCheck(
        p_value=null.p_value(observed),
        bias=float(z.mean()),
        spread=float(z.std()),
        coverage=float((abs(z) <= Z_95).mean()),
        residuals=residuals[order.argsort()],
        table=_task_table(residuals, tasks),
    )


@torch.no_grad()
def check_paths(prior: Prior, curves: Datasets, seed: int = 0) -> TwoSampleTest:
    """Test whether whole draws of a prior look like many complete curves.

    Args:
        prior: An `EmpiricalPrior` or an `EMPriorContainer`.
        curves: Tasks on one grid that the prior was not fitted on.
        seed: Fixes the draws and the test.
    """
    tasks = pack_for(prior, curves)
    X = shared_grid(tasks)
    if X is None or len(tasks) < MIN_ROWS:
        raise InputError(
            f"check_paths needs {MIN_ROWS} or more curves with the same inputs in the "
            "same order. check_prior takes any tasks."
        )
    count = min(max(len(tasks), MIN_DRAWS), MAX_DRAWS)
    # Data simulated from the same seed must not share their noise with the draws.
    draws = as_candidate(prior).draws(X, count, seed ^ 0x5DEECE66)
    return mmd_test(tasks.y.view(len(tasks), -1), draws, seed=seed)


def shared_grid(tasks: Tasks) -> Tensor | None:
    """The `n x d` inputs of every task, if all have the same."""
    if (tasks.sizes != tasks.sizes[0]).any():
        return None
    X = tasks.X.view(len(tasks), -1, tasks.X.shape[1])
    return X[0] if (X[0] == X).all() else None


def whitened_mmd(counts: np.ndarray) -> np.ndarray:
    """The squared MMD from N(0, 1) of each row of binned residuals."""
    excess = counts / counts.sum(-1, keepdims=True) - NORMAL_SHARES
    return (excess @ KERNEL * excess).sum(-1)


def inversion(forecast: Forecast, tasks: Tasks) -> float:
    """How far early outcomes fall short where they are predicted to stand out.

    Earlier rows alone decide which residuals to negate, so the null is N(0, 1).
    """
    early = (tasks.position > 0) & (tasks.position < EARLY_POINTS)
    before = tasks.y.cumsum(0) - tasks.y
    average = (before - before[tasks.starts][tasks.task]) / tasks.position.clamp_min(1)
    predicted = tasks.y - (forecast.weights * forecast.errors).sum(-1)
    z = forecast.residuals
    shortfalls = z.where(predicted < average, -z)[early]
    return float(shortfalls.sum()) / max(len(shortfalls), 1) ** 0.5


def misfit(first: np.ndarray, later: np.ndarray, inverted: np.ndarray) -> np.ndarray:
    """`B x 5` statistics: two MMDs, both sides of the log score, and the inversion."""
    both = first + later
    squares = both @ CENTRES**2
    columns = whitened_mmd(both), whitened_mmd(first), squares, -squares, inverted
    return np.stack(columns, -1)


def _counts(residuals: np.ndarray) -> np.ndarray:
    return np.bincount(np.digitize(residuals, EDGES), minlength=len(CENTRES))


@lru_cache(maxsize=8)
def _bootstrap(first: int, later: int, seed: int) -> SmallestP:
    rng = np.random.default_rng(seed % 2**64)
    counts = [
        rng.multinomial(n, NORMAL_SHARES, BOOTSTRAP_DRAWS) for n in (first, later)
    ]
    draws = *counts, rng.standard_normal(BOOTSTRAP_DRAWS)
    blocks = zip(*(np.array_split(part, 80) for part in draws), strict=True)  # in cache
    return SmallestP(np.concatenate([misfit(*block) for block in blocks]), SIDES)


def _task_table(residuals: Tensor, tasks: Tasks) -> pd.DataFrame:
    columns = torch.stack([residuals, residuals.square(), residuals.abs() <= Z_95])
    mean, square, coverage = task_means(columns, tasks).cpu().numpy()
    n = tasks.sizes.cpu().numpy()
    tails = (
        special.ndtr(-abs(mean) * n**0.5),
        special.chdtrc(n, n * square),
        special.chdtr(n, n * square),
    )
    table = pd.DataFrame(
        {
            "points": n,
            "bias": mean,
            "spread": np.sqrt((square - mean**2).clip(0)),
            "coverage": coverage,
            "p_value": (4 * np.min(tails, axis=0)).clip(0, 1),  # two two-sided tests
        }
    )
    return table.rename_axis("task").iloc[np.lexsort((-square, table["p_value"]))]
