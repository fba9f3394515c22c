"""From a history to an `EMPriorContainer`."""

from __future__ import annotations

from copy import deepcopy

import torch

from botorch_empirical.data.datasets import pack
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.engine import EMOptions, run_em
from botorch_empirical.em.layout import build_layout


@torch.no_grad()
def pretrain_em_prior(
    datasets,
    mean_module,
    covar_module,
    likelihood_noise=None,
    inducing_points=None,
    num_em_iterations=16,
    use_mean_prior=False,
    use_covar_prior=False,
    iw_nu=None,
    em_convergence_tol=1e-6,
    enable_interpolation=True,
    init_mode="kernel",
    iteration_history=None,
    covariance_shrinkage="auto",
):
    tasks = pack(datasets)
    mean, kernel = (deepcopy(m).to(tasks.X) for m in (mean_module, covar_module))
    noise = (
        0.02 * float(tasks.y.var())
        if likelihood_noise is None
        else float(likelihood_noise)
    )
    shrinkage = 0.1 if covariance_shrinkage == "auto" else covariance_shrinkage
    options = EMOptions(
        num_em_iterations,
        use_mean_prior,
        use_covar_prior,
        iw_nu,
        em_convergence_tol,
        init_mode,
        shrinkage,
    )
    Z = (
        None
        if inducing_points is None
        else inducing_points.detach().to(tasks.X).clone()
    )
    layout = build_layout(tasks, mean, kernel, noise, Z, enable_interpolation)
    moments, record = run_em(layout, options, history=iteration_history)
    return EMPriorContainer(
        layout.Z,
        *moments,
        tasks.X.new_tensor(noise),
        mean,
        kernel,
        enable_interpolation,
        shrinkage,
        record,
        tasks,
    )
