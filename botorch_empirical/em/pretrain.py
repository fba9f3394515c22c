"""From a history to an `EMPriorContainer`."""

from __future__ import annotations

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Literal

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.em.checks import check_modules, check_points
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.engine import run_em
from botorch_empirical.em.inducing import InducingLayout
from botorch_empirical.em.layout import build_layout
from botorch_empirical.em.options import EMOptions, check_number
from botorch_empirical.em.scaling import diverged, is_flat, match_units, scaled
from botorch_empirical.em.tuning import Choice, Tuner, start_with_nugget

History = list[tuple[Tensor, Tensor]]


def pretrain_em_prior(
    datasets: Iterable[ExperimentDataset] | Tasks,
    mean_module: Mean,
    covar_module: Kernel,
    likelihood_noise: Tensor | float | None = None,
    inducing_points: Tensor | None = None,
    num_em_iterations: int = 16,
    use_mean_prior: bool = False,
    use_covar_prior: bool = False,
    iw_nu: float | None = None,
    em_convergence_tol: float | None = 1e-6,
    enable_interpolation: bool = True,
    init_mode: str = "kernel",
    iteration_history: History | None = None,
    covariance_shrinkage: float | Literal["auto"] | None = "auto",
) -> EMPriorContainer:
    """Learn the mean and covariance of a family of tasks by EM.

    The work is done in float64, without gradients, on copies of the modules.

    Args:
        datasets: The past tasks, each with one outcome column.
        mean_module: The base mean m.
        covar_module: The base kernel k.
        likelihood_noise: The noise variance of rows without `Yvar`. None chooses it
            on held-out tasks.
        inducing_points: `M x d` reference points Z. None takes the distinct inputs,
            or 256 of them if there are too many.
        num_em_iterations: The most steps to take.
        use_mean_prior: Whether mu has the prior `N(m(Z), k(Z, Z))`.
        use_covar_prior: Whether Sigma has an inverse-Wishart prior at `k(Z, Z)`.
        iw_nu: That prior's degrees of freedom, above `M - 1`; by default `M + 2`.
        em_convergence_tol: Stop once no entry of mu or Sigma moves by this much.
            None always takes `num_em_iterations` steps.
        enable_interpolation: Whether the prior may be queried outside Z.
        init_mode: "kernel" starts from `m(Z), k(Z, Z)`, and "naive" from `0, I`.
        iteration_history: A list that receives `(mu, Sigma)` after each step.
        covariance_shrinkage: The share, from 0 to 1, of Sigma that each step
            replaces by a multiple of `k(Z, Z)`. "auto" chooses it on held-out tasks,
            along with the scale of Sigma and when to stop. It also leaves out
            diverged tasks, and keeps the base prior if there is nothing to learn.

    Example:
        >>> from gpytorch.kernels import MaternKernel, ScaleKernel
        >>> from gpytorch.means import ConstantMean
        >>> X = torch.linspace(0, 1, 12)[:, None]
        >>> history = [ExperimentDataset(X, (a * X).sin()) for a in range(1, 6)]
        >>> kernel = ScaleKernel(MaternKernel())
        >>> pretrain_em_prior(history, ConstantMean(), kernel).Sigma_inducing.shape
        torch.Size([12, 12])
    """
    options = EMOptions(
        num_em_iterations,
        use_mean_prior,
        use_covar_prior,
        iw_nu,
        em_convergence_tol,
        init_mode,
    )
    tasks = pack(datasets)
    check_modules(mean_module, covar_module, tasks.X)
    mean, kernel = (deepcopy(m).to(tasks.X) for m in (mean_module, covar_module))
    tuner = checked_tuner(mean, kernel, options, likelihood_noise, covariance_shrinkage)
    Z = check_points(inducing_points, tasks.X)
    return estimate_prior(tasks, tuner, Z, enable_interpolation, iteration_history)


def checked_tuner(
    mean: Mean, kernel: Kernel, options: EMOptions, noise: object, shrinkage: object
) -> Tuner:
    """The user's noise and shrinkage, checked, with None for those to be learned."""
    auto = shrinkage is None or (isinstance(shrinkage, str) and shrinkage == "auto")
    return Tuner(
        mean,
        kernel,
        options,
        None if noise is None else check_number("likelihood_noise", noise),
        None if auto else check_number("covariance_shrinkage", shrinkage, most=1),
    )


@torch.no_grad()
def estimate_prior(
    tasks: Tasks,
    tuner: Tuner,
    inducing_points: Tensor | None,
    interpolate: bool,
    history: History | None = None,
) -> EMPriorContainer:
    """`pretrain_em_prior` on checked arguments. The result keeps the modules."""
    options, left_out = tuner.options, []
    if tuner.shrinkage is None and (strays := diverged(tasks)).any():
        tasks, left_out = tasks.select(~strays), strays.nonzero()[:, 0].tolist()
    mean, kernel = tuner.mean, tuner.kernel
    learning = tuner.noise is None or tuner.shrinkage is None
    if learning:
        kernel = scaled(kernel, match_units(tasks, mean, kernel), tasks.X)
    layout = build_layout(tasks, mean, kernel, 0.0, inducing_points, interpolate)

    steps = options.num_em_iterations
    choice = Choice(tuner.noise or 0.0, tuner.shrinkage or 0.0, steps)
    if tuner.shrinkage is None and is_flat(tasks):
        small = 1e-4 * float(layout.base.Sigma.diagonal().mean())
        choice = Choice(small if tuner.noise is None else tuner.noise, 1.0, 0)
    elif learning:
        Z = layout.Z if isinstance(layout, InducingLayout) else None
        choice = replace(tuner, kernel=kernel).choose(tasks, Z)

    (mu, Sigma), record = run_em(
        layout.with_noise(choice.noise),
        choice.applied_to(options),
        start_with_nugget(layout, options.init_mode, choice.nugget),
        history=history,
    )
    stopped_early = choice.steps < steps and not record.converged
    return EMPriorContainer(
        layout.Z,
        mu,
        choice.rescaled(Sigma, layout.base.Sigma),
        mu.new_tensor(choice.noise),
        mean,
        kernel,
        interpolate,
        choice.shrinkage,
        replace(record, stopped_early=stopped_early, left_out=tuple(left_out)),
        tasks,
    )
