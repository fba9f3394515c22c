"""One mean, kernel and noise for all tasks, by their joint marginal likelihood."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.draws import seeded
from botorch_empirical.em.base import gram
from botorch_empirical.em.checks import check_count, check_modules, check_number
from botorch_empirical.em.scaling import (
    match_lengthscales,
    match_units,
    outcome_unit,
    scaled,
)
from botorch_empirical.em.search import Optimiser
from botorch_empirical.em.subsets import draw_rows
from botorch_empirical.em.tuning import learned_noise
from botorch_empirical.learning.parameters import log_hyperprior, variables_of

MAX_SUBSET_SIZE = 6000


class PooledFit(NamedTuple):
    """Fitted float64 modules, and the log-likelihood per observation they reach."""

    mean_module: Mean
    covar_module: Kernel
    noise: Tensor
    log_likelihood: float


def fit_pooled(
    datasets: Iterable[ExperimentDataset] | Tasks,
    mean_module: Mean,
    covar_module: Kernel,
    noise: Tensor | float | None = None,
    max_iter: int = 50,
    max_points: int = 4096,
    subset_size: int = 64,
    seed: int = 0,
) -> PooledFit:
    """Fit copies of the modules to all tasks, as independent draws from one GP.

    Hyperpriors, constraints and frozen parameters hold, and the data may have any
    units. The cost does not grow with the history: each task is dealt at random into
    subsets that count as independent, and only some of those are used.

    Args:
        datasets: The past tasks.
        mean_module: The mean to start from.
        covar_module: The kernel to start from. One that lacks an output scale and
            is far from the outcomes' variance gets a `ScaleKernel` around it.
        noise: The noise variance of rows without `Yvar`. None learns it.
        max_iter: The most L-BFGS iterations.
        max_points: About how many observations to use.
        subset_size: The most rows in a subset. Tasks this short stay whole.
        seed: Picks the subsets.

    Example:
        >>> from gpytorch.kernels import RBFKernel, ScaleKernel
        >>> from gpytorch.means import ConstantMean
        >>> X = torch.linspace(0, 1, 12)[:, None]
        >>> history = [ExperimentDataset(X, 80 + (6 * X + a).sin()) for a in range(6)]
        >>> fit = fit_pooled(history, ConstantMean(), ScaleKernel(RBFKernel()))
        >>> round(fit.mean_module.constant.item())
        80
    """
    tasks = pack(datasets)
    check_modules(mean_module, covar_module, tasks.X)
    check_count("max_iter", max_iter, least=0)
    check_count("max_points", max_points)
    check_count("subset_size", subset_size)
    check_number("subset_size", subset_size, most=MAX_SUBSET_SIZE)
    fixed = None if noise is None else check_number("noise", noise)
    mean, kernel = (deepcopy(m).to(tasks.X) for m in (mean_module, covar_module))
    match_lengthscales(tasks.X, kernel)
    kernel = scaled(kernel, match_units(tasks.X, tasks.y, mean, kernel), tasks.X)

    generator = seeded(seed)
    subsets = draw_rows(tasks, subset_size, max_points, generator)
    rows, spread = subsets.real.sum(), outcome_unit(tasks)
    learned = learned_noise(0.1 * spread**2, spread**2, rows)
    variance = learned.parameter if fixed is None else rows.new_tensor(fixed)
    variables = variables_of(mean, spread) + variables_of(kernel, spread)
    if fixed is None:
        variables.append(learned)

    def likelihood() -> Iterator[Tensor]:
        for part in subsets.split():
            K = gram(kernel, part.X)
            yield part.log_likelihood(mean(part.X), K, variance) / rows

    def objective() -> Iterator[Tensor]:
        yield from likelihood()
        yield log_hyperprior(mean, kernel) / rows + math.log(spread)  # free of units

    Optimiser(objective, variables).lbfgs(max_iter, tolerance=1e-4)
    with torch.no_grad():
        return PooledFit(mean, kernel, variance.detach(), float(sum(likelihood())))
