"""Choosing the base kernel of an EM prior on held-out tasks."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks, pack
from botorch_empirical.draws import permutation, seeded
from botorch_empirical.em.checks import check_modules
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.layout import VISITS
from botorch_empirical.em.points import distinct_rows, greedy_log_det
from botorch_empirical.em.pretrain import pretrain_em_prior
from botorch_empirical.em.scaling import diverged
from botorch_empirical.errors import InputError
from botorch_empirical.learning.pooled import fit_pooled
from botorch_empirical.selection.candidates import Datasets, EMCandidate, fair_order
from botorch_empirical.selection.compare import (
    PointScores,
    blaming,
    check_named,
    outcome_scale,
    point_scores,
    rank,
)
from botorch_empirical.selection.results import PriorComparison

FOLDS = 3
QUICK_POINTS, QUICK_ROWS = 64, 1500  # for EM and for the kernel's fit


@dataclass(frozen=True, eq=False, repr=False)
class KernelSelection(PriorComparison):
    """Base kernels ranked on held-out tasks.

    Attributes:
        prior: The EM prior of the best kernel, fitted on all tasks.
    """

    prior: EMPriorContainer


def select_kernel(
    history: Datasets,
    kernels: Mapping[str, Kernel] | None = None,
    fit_hyperparameters: bool = True,
    seed: int = 0,
) -> KernelSelection:
    """Find the base kernel whose EM prior best predicts tasks that it has not seen.

    Args:
        history: Two or more past tasks, in any units.
        kernels: The candidates by name, which are not changed. By default RBF and
            Matérn 1/2, 3/2 and 5/2, with a lengthscale for each input.
        fit_hyperparameters: Whether each candidate is first fitted to the training
            tasks. Turn it off to compare settings of one kernel.
        seed: Fixes the folds.

    Returns:
        The ranking, with the winner's name as `.best` and its prior as `.prior`.
    """
    tasks = pack(history)
    kernels = default_kernels(tasks.X.shape[1]) if kernels is None else kernels
    check_named(kernels, "kernel")
    if len(tasks) < 2:
        raise InputError("select_kernel holds tasks out, so it needs at least two.")
    tasks = tasks.reordered(fair_order(tasks))
    splits, scale = list(folds(tasks, seed)), outcome_scale(tasks)
    scores = {}
    for name, kernel in kernels.items():
        columns = tasks.X.new_empty(len(PointScores._fields), len(tasks.X))
        for train, test in splits:
            with blaming(f"Kernel {name!r}"):
                prior = pretrain(
                    tasks.rows(train), kernel, fit_hyperparameters, seed, quick=True
                )
            with torch.no_grad():
                forecasts = EMCandidate(prior).forecasts(tasks.rows(test))
                columns[:, test] = torch.stack(point_scores(forecasts, scale))
        scores[name] = PointScores(*columns)
    ranking = rank(scores, tasks)
    prior = pretrain(tasks, kernels[ranking.best], fit_hyperparameters, seed)
    return KernelSelection(ranking.table, ranking.task_scores, ranking.tied, prior)


def default_kernels(d: int) -> dict[str, Kernel]:
    """From rough to smooth."""
    kernels = {
        f"matern{int(2 * nu)}2": MaternKernel(nu, ard_num_dims=d)
        for nu in (0.5, 1.5, 2.5)
    }
    kernels["rbf"] = RBFKernel(ard_num_dims=d)
    return {name: ScaleKernel(kernel) for name, kernel in kernels.items()}


def folds(tasks: Tasks, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """`N` masks of training rows and of test rows. Each task is tested once.

    At inputs that it was trained on, an EM prior hardly needs its kernel. So where
    tasks share their inputs, each fold also hides some inputs from training.
    """
    generator, count = seeded(seed), min(FOLDS, len(tasks))

    def deal(n: int) -> Tensor:
        return permutation(n, generator, tasks.X) % count

    Z, index = distinct_rows(tasks.X)
    task_fold, input_fold = deal(len(tasks))[tasks.task], deal(len(Z))[index]
    for fold in range(count):
        test = task_fold == fold
        shared = torch.isin(index[test], index[~test]).double().mean() > 0.5
        fewer = ~test & (input_fold != fold)
        yield fewer if shared and fewer.any() else ~test, test


def pretrain(
    tasks: Tasks, kernel: Kernel, fit: bool, seed: int, quick: bool = False
) -> EMPriorContainer:
    """The EM prior of a base kernel. A `quick` one is coarser, and good for a trial."""
    mean, Z = ConstantMean(), None
    check_modules(mean, kernel, tasks.X)
    if fit:
        sound, rows = tasks.select(~diverged(tasks)), QUICK_ROWS * (1 if quick else 3)
        with torch.enable_grad():
            mean, kernel, *_ = fit_pooled(
                sound, mean, kernel, max_points=rows, seed=seed
            )
    on_grid = len(distinct_rows(tasks.X)[0]) <= max(QUICK_POINTS, len(tasks.X) / VISITS)
    if quick and not on_grid:  # on a grid, EM is cheap as it is
        Z = greedy_log_det(tasks.X, deepcopy(kernel).to(tasks.X), QUICK_POINTS)
    return pretrain_em_prior(tasks, mean, kernel, inducing_points=Z)
