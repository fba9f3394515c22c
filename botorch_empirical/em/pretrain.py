"""From a history to an `EMPriorContainer`."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Literal

from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.em.checks import check_modules, check_number, check_points
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.plan import make_plan
from botorch_empirical.em.tuning import Tuner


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
    iteration_history: list[tuple[Tensor, Tensor]] | None = None,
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
        >>> import torch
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
    return make_plan(tasks, tuner, Z, enable_interpolation).run(None, iteration_history)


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
