import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.priors import LogNormalPrior
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from botorch_empirical import (
    EMEmpiricalGaussianProcess,
    InputError,
    KLPriorFitMLL,
    fit_kernel_to_em_prior,
    fit_pooled,
    pretrain_em_prior,
)
from tests.em.histories import draw, held_out, modules, points

TRUTH = [0.15, 1.2]


def target(scale=1.0):
    X, (mean, kernel) = points(40), modules(TRUTH, 2 * scale**2, 5 * scale)
    return X, mean(X).detach(), kernel(X).to_dense().detach()


def moments(prior):
    return prior.X_inducing, prior.mu_inducing, prior.Sigma_inducing


def lengthscales(kernel):
    return kernel.base_kernel.lengthscale[0].tolist()


def mll_for(mean, kernel, X, mu, Sigma):
    model = SingleTaskGP(
        X, torch.randn_like(X[:, :1]), mean_module=mean, covar_module=kernel
    )
    return KLPriorFitMLL(model.likelihood, model, X, mu, Sigma)


FITTERS = [fit_kernel_to_em_prior, lambda *given: fit_gpytorch_mll(mll_for(*given))]


@pytest.mark.parametrize("fit", FITTERS)
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3, 1e6])
def test_finds_the_exact_kernel_at_any_scale(fit, scale):
    mean, kernel = modules(0.7)
    fit(mean, kernel, *target(scale))
    assert lengthscales(kernel) == pytest.approx(TRUTH, rel=1e-2)
    assert kernel.outputscale.item() / scale**2 == pytest.approx(2, rel=2e-2)
    assert mean.constant.item() / scale == pytest.approx(5, rel=1e-2)


def test_solving_for_the_output_scale_reaches_the_same_minimum():
    X, A = points(30), torch.randn(30, 60, dtype=torch.float64)
    Sigma = modules(TRUTH, 3.0)[1](X).to_dense().detach() + A @ A.T / 600
    free, bounded = modules(0.7), modules(0.7)
    bounded[1].register_constraint("raw_outputscale", GreaterThan(1e-9))
    for mean, kernel in free, bounded:
        fit_kernel_to_em_prior(mean, kernel, X, X[:, 0], Sigma)
    assert_close(*(k(X).to_dense() for _, k in (free, bounded)), atol=5e-3, rtol=0)


@pytest.mark.parametrize("size", [15, 40])
@pytest.mark.parametrize("nugget", [1e-3, 0.1])
def test_a_smooth_kernel_cannot_use_the_jitter_as_a_nugget(size, nugget):
    X = torch.linspace(0, 1, size, dtype=torch.float64)[:, None]
    Sigma = (-(X - X.T).square() / 0.32).exp() + nugget * torch.eye(size)
    values = []
    for constraint in None, GreaterThan(1e-9):
        kernel = ScaleKernel(RBFKernel(), outputscale_constraint=constraint).double()
        mll = mll_for(ConstantMean().double(), kernel, X, X[:, 0], Sigma)
        values.append(fit_gpytorch_mll(mll)().item())
    assert values[0] == pytest.approx(values[1], rel=0.01)


def test_recovers_lengthscales_from_a_shared_grid():
    mean, kernel = modules(0.7)
    history = draw([points(50)] * 30, TRUTH, noise=1e-4)
    prior = pretrain_em_prior(history, mean, kernel, 1e-4, covariance_shrinkage=0)
    fit_kernel_to_em_prior(mean, kernel, *moments(prior))
    assert lengthscales(kernel) == pytest.approx(TRUTH, rel=0.4)


@pytest.mark.parametrize("start", ["pooled fit", "three rounds"])
def test_recovers_lengthscales_from_scattered_inputs(start):
    history, (mean, kernel) = draw([points(50) for _ in range(30)], TRUTH), modules(0.7)
    Z = torch.quasirandom.SobolEngine(2, True, 0).draw(25)
    base = fit_pooled(history, mean, kernel)[:2] if start == "pooled fit" else None
    for _ in range(1 if base else 3):
        prior = pretrain_em_prior(history, *(base or (mean, kernel)), inducing_points=Z)
        fit_kernel_to_em_prior(mean, kernel, *moments(prior))
    assert lengthscales(kernel) == pytest.approx(TRUTH, rel=0.4)


@pytest.mark.parametrize("fit", FITTERS)
def test_accepts_a_covariance_of_low_rank(fit):
    X, (mean, kernel) = points(60), modules(0.7)
    Y = torch.cat([d.Y for d in draw([X] * 12, TRUTH, noise=1e-10)], 1)
    fit(mean, kernel, X, Y.mean(1), Y.cov())
    assert lengthscales(kernel) == pytest.approx(TRUTH, rel=0.4)


def test_matches_a_numerically_singular_kernel():
    X, truth, kernel = points(60, 1), RBFKernel().double(), RBFKernel()
    truth.lengthscale = 0.3
    fit_kernel_to_em_prior(ConstantMean(), kernel, X, 0 * X[:, 0], truth(X).to_dense())
    assert kernel.lengthscale.item() == pytest.approx(0.3, rel=0.1)
    assert kernel.lengthscale.dtype == torch.float32


@pytest.mark.parametrize("fit", FITTERS)
def test_respects_hyperpriors_constraints_and_frozen_parameters(fit):
    pinned = ScaleKernel(MaternKernel(lengthscale_prior=LogNormalPrior(0.0, 0.002)))
    bounded = ScaleKernel(
        MaternKernel(lengthscale_constraint=GreaterThan(0.5, None, None, 0.7))
    )
    mean = ConstantMean().requires_grad_(False)
    for kernel in pinned, bounded:
        fit(mean, kernel, *target())
    assert lengthscales(pinned)[0] > 0.9 and 0.5 <= lengthscales(bounded)[0] < 0.501
    assert mean.constant == 0


def test_value_is_the_hyperprior_minus_the_divergence():
    (X, mu, Sigma), (mean, kernel), hyperprior = (
        target(),
        modules(0.2),
        LogNormalPrior(0, 1),
    )
    kernel.register_prior("scale_prior", hyperprior, "outputscale")
    mll = mll_for(mean, kernel, X, mu, Sigma)
    base = MultivariateNormal(mean(X), kernel(X).to_dense())
    expected = hyperprior.log_prob(kernel.outputscale) - kl_divergence(
        MultivariateNormal(mu, Sigma), base
    )
    assert_close(mll(mll.model(X), mu), expected, rtol=1e-3, atol=0)


def test_botorchs_own_optimiser_on_request():
    mean, kernel = modules(0.3)
    mll = mll_for(mean, kernel, *target())
    fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 80}})
    assert lengthscales(kernel) == pytest.approx(TRUTH, rel=0.05) and not mll.training


def test_fits_the_base_kernel_of_an_empirical_model():
    history = draw([points(15)] * 4)
    prior = pretrain_em_prior(history, *modules(), 0.01, covariance_shrinkage=0.1)
    model = EMEmpiricalGaussianProcess(
        history[0].X, history[0].Y, prior, freeze_pretrained=False
    )
    fit_gpytorch_mll(KLPriorFitMLL(model.likelihood, model, *target()))
    assert lengthscales(model.base_kernel) == pytest.approx(TRUTH, rel=1e-2)


def test_a_prior_keeps_its_own_modules():
    history, base = draw([points(15)] * 8, TRUTH), modules()
    prior = pretrain_em_prior(history, *base)
    before = held_out(history, prior)
    fit_kernel_to_em_prior(*base, *moments(prior))
    assert held_out(history, prior) == before


def test_refuses_bad_targets():
    X, mu, Sigma = target()
    for given, message in [
        ((X, mu[:5], Sigma), "shapes"),
        ((X, mu * torch.nan, Sigma), "finite"),
        ((X, mu, -Sigma), "semi-definite"),
    ]:
        with pytest.raises(InputError, match=message):
            fit_kernel_to_em_prior(*modules(), *given)
