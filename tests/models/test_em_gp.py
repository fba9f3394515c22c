import dataclasses

import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

from botorch_empirical import ExperimentDataset, InputError
from botorch_empirical.em.pretrain import pretrain_em_prior
from botorch_empirical.models.em_gp import EMEmpiricalGaussianProcess as Model
from botorch_empirical.models.em_gp import prior_modules
from tests.models.factories import (
    BOUNDS,
    base_modules,
    em_model,
    em_prior,
    history,
    observations,
    points,
    task,
)

TEST_X = points(5, seed=7)


def naive_prior(prior, X):
    Z, k, m = prior.X_inducing, prior.covar_module, prior.mean_module
    W = k(X, Z).to_dense() @ k(Z).to_dense().inverse()
    residual = k(X).to_dense() - W @ k(Z, X).to_dense()
    mean = m(X) + W @ (prior.mu_inducing - m(Z))
    return mean, residual + W @ prior.Sigma_inducing @ W.T


def rough():
    return ScaleKernel(MaternKernel(0.5)).double()


def moments(model, X=TEST_X):
    posterior = model.posterior(X).distribution
    return posterior.mean, posterior.covariance_matrix


@pytest.mark.parametrize(
    "options",
    [{}, {"freeze_pretrained": False}, {"learnable_inducing_points": True}],
    ids=str,
)
def test_posterior_equals_the_formula(options):
    prior, (X, Y), extra = em_prior(), observations(), RBFKernel().double()
    both = torch.cat([X, TEST_X])
    mean, K = naive_prior(prior, both)
    K = K + extra(both).to_dense()
    gain = K[6:, :6] @ (K[:6, :6] + 0.01 * torch.eye(6, dtype=K.dtype)).inverse()
    expected = mean[6:] + gain @ (Y[:, 0] - mean[:6]), K[6:, 6:] - gain @ K[:6, 6:]
    model = Model.from_pretrained(prior, X, Y, base_covar_module=extra, **options)
    assert_close(moments(model), expected)


@pytest.mark.parametrize("n", [0, 6])
@pytest.mark.parametrize("shape", [(1, 1), (200, 1), (2, 30, 3)])
def test_t_batches_equal_the_formula(n, shape):
    prior = pretrain_em_prior(
        history(n=140), base_modules()[0], rough(), 0.01, covariance_shrinkage=0.1
    )
    (X, Y), query = observations(n), torch.rand(*shape, 2, dtype=torch.float64)
    model = Model(X, Y, prior)
    mean, covariance = moments(model, query)
    assert model._folded.sound
    last = (-1,) * (len(shape) - 1)
    mu, K = naive_prior(prior, torch.cat([X, query[last]]))
    gain = K[n:, :n] @ (K[:n, :n] + 0.01 * torch.eye(n, dtype=K.dtype)).inverse()
    assert_close(mean[last], mu[n:] + gain @ (Y[:, 0] - mu[:n]))
    assert_close(covariance[last], K[n:, n:] - gain @ K[:n, n:])


@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize("lengthscale", [0.1, 0.4, 3.0])
def test_t_batches_keep_small_variances_exact(noise, lengthscale):
    kernel, (X, Y) = RBFKernel().double(), observations(12)
    kernel.lengthscale = lengthscale
    prior = pretrain_em_prior(
        history(), base_modules()[0], kernel, noise, covariance_shrinkage=0.1
    )
    model = Model(X, Y, prior)
    alone, joint = (model.posterior(x).variance.flatten() for x in (X[:, None], X))
    assert_close(alone, joint, atol=0, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-2, 1e-3, 1e-4])
def test_t_batches_keep_small_prior_variances_exact(scale):
    small = [ExperimentDataset(d.X, scale * (d.Y - 6)) for d in history()]
    options = {"likelihood_noise": scale**2 / 100, "covariance_shrinkage": 0.1}
    prior = pretrain_em_prior(small, ZeroMean(), RBFKernel(), **options)
    model, Z = Model(*observations(0), prior), prior.X_inducing
    assert_close(
        moments(model, Z[:, None])[1].flatten(),
        moments(model, Z)[1].diag(),
        atol=0,
        rtol=1e-4,
    )


def test_t_batches_in_float32_and_after_inference_mode():
    prior = pretrain_em_prior(history(), ZeroMean(), rough(), 0.01)
    model = Model(*observations(), prior)
    with torch.inference_mode():
        expected = moments(model, TEST_X[:, None])[0]
    query = TEST_X[:, None].float().requires_grad_()
    found = moments(model, query)[0]
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.autograd.grad(found.sum(), query)[0].any()
    assert_close(
        moments(model, query), moments(model, query.double()), atol=0, rtol=1e-12
    )


def test_t_batches_follow_every_change_of_the_model():
    (X, Y), prior = observations(), em_prior()
    model = em_model(X, Y)
    for change in [
        lambda: model.set_train_data(X[:3], Y[:3, 0], strict=False),
        lambda: model.set_prior(prior.mu_inducing + 1, 2 * prior.Sigma_inducing),
        lambda: fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)),
        lambda: model.load_state_dict(em_model(X, Y).state_dict()),
    ]:
        before = moments(model, TEST_X[None])[0]
        change()
        after = moments(model, TEST_X[None])[0]
        assert_close(after[0], moments(model)[0])
        assert not torch.allclose(before, after)


def test_modules_work_in_a_stock_model():
    X, Y = observations()
    mean, kernel = prior_modules(em_prior())
    Yvar = torch.full_like(Y, 0.01)
    stock = SingleTaskGP(X, Y, Yvar, None, kernel, mean, outcome_transform=None)
    assert_close(moments(stock), moments(em_model(X, Y)))


@pytest.mark.parametrize("noise", [None, 0.3])
def test_adding_observations_equals_starting_with_them(noise):
    X, Y = observations()
    Yvar = torch.full_like(Y, 0.01)
    options = {}
    if noise:
        Yvar[4:] = noise
        options = {"noise": Yvar[4:]}
    added = em_model(X[:4], Y[:4]).condition_on_observations(X[4:], Y[4:], **options)
    assert_close(moments(added), moments(em_model(X, Y, Yvar)))


def test_input_transform_maps_to_the_units_of_the_history():
    X, Y = observations()
    model = em_model(1000 * X, Y, input_transform=Normalize(2, bounds=1000 * BOUNDS))
    assert_close(moments(model, 1000 * TEST_X), moments(em_model(X, Y)))


@pytest.mark.parametrize("noise", [1e-12, 0.3, 1e12])
def test_noise_is_the_priors_at_any_scale(noise):
    prior = dataclasses.replace(em_prior(), likelihood_noise=noise)
    model = Model(*observations(), prior)
    assert model.likelihood.noise.item() == pytest.approx(noise, rel=1e-9, abs=0)


def test_default_intervals_are_calibrated():
    prior = pretrain_em_prior(history(), *base_modules())
    X, inside = points(40, seed=2), []
    for seed in range(100, 130):
        Y = task(X, seed)
        posterior = Model(X[:8], Y[:8], prior).posterior(X[8:], observation_noise=True)
        inside.append((Y[8:] - posterior.mean).abs() < 1.96 * posterior.variance.sqrt())
    assert torch.stack(inside).double().mean() > 0.9


@pytest.mark.parametrize(
    ("options", "moved"),
    [
        ({}, "likelihood"),
        ({"freeze_pretrained": False}, "raw_lengthscale"),
        ({"learnable_inducing_points": True}, "points"),
        ({"base_covar_module": ScaleKernel(RBFKernel())}, "additive"),
    ],
)
def test_fit_moves_what_was_asked_and_never_the_prior(options, moved):
    prior = em_prior()
    model = Model.from_pretrained(prior, *observations(12), **options)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 10}})
    changed = [k for k, v in model.state_dict().items() if not v.equal(before[k])]
    assert any(moved in name for name in changed)
    assert options or all("likelihood" in name for name in changed)
    assert_close(*(naive_prior(p, TEST_X) for p in (prior, em_prior())), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 100.0, 1e6])
def test_lookup_is_exact_and_batched(scale):
    datasets = [ExperimentDataset(scale * data.X, data.Y) for data in history()]
    mean, kernel = base_modules()
    kernel.base_kernel.lengthscale = 0.5 * scale
    prior = pretrain_em_prior(datasets, mean, kernel, 0.01, enable_interpolation=False)
    Z, index = prior.X_inducing, torch.tensor([[3, 1], [0, 19]])
    model = Model(*observations(0), prior)
    Sigma = prior.Sigma_inducing[index[..., None], index[:, None]]
    assert_close(moments(model, Z[index]), (prior.mu_inducing[index], Sigma))
    with pytest.raises(InputError, match="enable_interpolation=True"):
        model.posterior(Z[:1] * 1.001)


def test_pretrains_when_given_datasets():
    mean, kernel = base_modules()
    options = {"likelihood_noise": 0.01, "covariance_shrinkage": 0.1}
    model = Model(*observations(), None, history(), mean, kernel, **options)
    assert_close(moments(model), moments(em_model(*observations())))


def test_mistakes_are_named():
    X, Y = observations()
    with pytest.raises(InputError, match="Give em_prior"):
        Model(X, Y)
    with pytest.raises(InputError, match="leave out iw_nu"):
        Model(X, Y, em_prior(), iw_nu=30)
    with pytest.raises(InputError, match="the history has 2"):
        Model(X[:, :1], Y, em_prior())
