import pytest
import torch
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from gpytorch.constraints import Interval
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import LinearMean, ZeroMean
from gpytorch.priors import LogNormalPrior
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from botorch_empirical import ExperimentDataset, InputError, fit_pooled
from tests.em.histories import draw, modules, points

TRUTH = [0.15, 1.2]


@pytest.fixture
def history():
    return draw([points(n) for n in (30, 45, 60) * 6], TRUTH)


def lengthscales(fit):
    return fit.covar_module.base_kernel.lengthscale.detach()[0]


@pytest.mark.parametrize("x_unit, y_unit", [(1, 1), (1000, 1e6), (1e-3, 1e-6)])
def test_recovers_the_truth_in_any_units(history, x_unit, y_unit):
    raw = [ExperimentDataset(x_unit * d.X, y_unit * (d.Y + 80)) for d in history]
    mean, kernel = modules()
    fit = fit_pooled(raw, mean, kernel)
    assert (lengthscales(fit) / x_unit).tolist() == pytest.approx(TRUTH, rel=0.25)
    assert fit.noise / y_unit**2 == pytest.approx(0.01, rel=0.25)
    assert fit.mean_module.constant.item() / y_unit == pytest.approx(80, abs=0.5)
    assert mean.constant == 0 and kernel.outputscale.item() == pytest.approx(1)


def test_reports_the_joint_likelihood_with_known_noise(history):
    known = [ExperimentDataset(d.X, d.Y, 0.01 + 0.1 * d.X[:, :1]) for d in history]
    mean, kernel, _, found = fit_pooled(known, *modules(), max_iter=3)
    normals = [
        MultivariateNormal(mean(d.X), kernel(d.X).to_dense() + d.Yvar[:, 0].diag())
        for d in known
    ]
    total = sum(n.log_prob(d.Y[:, 0]) for n, d in zip(normals, known, strict=True))
    assert found == pytest.approx(total.item() / 810)


def test_subsamples_a_large_history(history):
    fit = fit_pooled(history * 20, *modules(), max_points=900, subset_size=25)
    assert lengthscales(fit).tolist() == pytest.approx(TRUTH, rel=0.4)


def test_respects_constraints_hyperpriors_and_frozen_parameters(history):
    bounded = MaternKernel(lengthscale_constraint=Interval(0.5, 0.9))
    assert (
        0.5
        <= lengthscales(fit_pooled(history, ZeroMean(), ScaleKernel(bounded)))
        < 0.52
    )
    pinned = MaternKernel(lengthscale_prior=LogNormalPrior(0.0, 0.002))
    assert lengthscales(fit_pooled(history, ZeroMean(), ScaleKernel(pinned))) > 0.95
    mean, kernel = modules(outputscale=50.0, constant=9.0)
    mean.requires_grad_(False), kernel.raw_outputscale.requires_grad_(False)
    fit = fit_pooled(history, mean, kernel, noise=0.25)
    assert_close(fit.covar_module.outputscale, kernel.outputscale)
    assert (fit.mean_module.constant, fit.noise) == (9, 0.25)


@pytest.mark.parametrize(
    "kernel",
    [
        get_covar_module_with_dim_scaled_prior(2),
        ScaleKernel(RBFKernel(active_dims=[0])) + LinearKernel(),
        ScaleKernel(MaternKernel(0.5, active_dims=[0])) * RBFKernel(active_dims=[1]),
    ],
)
def test_fits_any_modules(history, kernel):
    start, end = (
        fit_pooled(history, LinearMean(2), kernel, max_iter=n) for n in (0, 30)
    )
    assert end.log_likelihood > start.log_likelihood + 0.2


def test_constant_outcomes_give_a_finite_fit():
    fit = fit_pooled([ExperimentDataset(points(9), torch.ones(9, 1))], *modules())
    assert fit.noise > 0 and lengthscales(fit).isfinite().all()


@pytest.mark.parametrize(
    "name, value", [("noise", -1), ("max_points", 0), ("subset_size", 10**6)]
)
def test_bad_arguments_are_named(history, name, value):
    with pytest.raises(InputError, match=name):
        fit_pooled(history, *modules(), **{name: value})
