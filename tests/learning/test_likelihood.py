import pytest
import torch
from botorch import fit_gpytorch_mll
from gpytorch.kernels import LinearKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import LogNormalPrior
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from botorch_empirical import (
    EMEmpiricalGaussianProcess,
    EMEmpiricalMarginalLogLikelihood,
    EMPriorContainer,
    InputError,
    pretrain_em_prior,
)
from tests.em.histories import (
    draw,
    inputs_of,
    log_likelihood,
    marginal,
    modules,
    naive_em,
    parts_of,
    points,
)

X, Y = torch.zeros(0, 2).double(), torch.zeros(0, 1).double()
OPTIONS = {
    "likelihood_noise": 0.05,
    "num_em_iterations": 3,
    "covariance_shrinkage": 0.1,
}


def likelihood():
    result = GaussianLikelihood().double()
    result.noise = torch.tensor(0.05).double()
    return result


def pretrained(layout="inducing", base=None):
    inputs, Z = inputs_of(layout)
    history = draw(inputs, 0.2)
    return history, pretrain_em_prior(
        history, *(base or modules()), inducing_points=Z, **OPTIONS
    )


def mll_of(prior, datasets=None, **options):
    model = EMEmpiricalGaussianProcess.from_pretrained(
        prior, X, Y, likelihood(), **options
    )
    return EMEmpiricalMarginalLogLikelihood(model.likelihood, model, datasets)


@pytest.mark.parametrize("layout", ["grid", "prefix", "ragged", "inducing"])
def test_value_is_the_likelihood_per_observation(layout):
    history, prior = pretrained(layout)
    assert_close(mll_of(prior)(), log_likelihood(history, *parts_of(prior)))


def test_hyperpriors_count_once():
    (mean, kernel), hyperprior = modules(), LogNormalPrior(0.0, 0.5)
    kernel.register_prior("scale_prior", hyperprior, "outputscale")
    history, prior = pretrained(base=(mean, kernel))
    extra = hyperprior.log_prob(kernel.outputscale) / sum(len(d.X) for d in history)
    found = mll_of(prior, freeze_pretrained=False)()
    assert_close(found, log_likelihood(history, *parts_of(prior)) + extra)


def test_an_additive_kernel_counts():
    (history, prior), extra, total = pretrained("grid"), LinearKernel().double(), 0
    for data in history:
        normal = marginal(data, *parts_of(prior))[0]
        S = normal.covariance_matrix + extra(data.X).to_dense()
        total += MultivariateNormal(normal.mean, S).log_prob(data.Y[:, 0])
    assert_close(mll_of(prior, base_covar_module=extra)(), total / 60)


@pytest.mark.parametrize("layout", ["grid", "inducing"])
def test_gradients_flow_through_em(layout):
    inputs, Z = inputs_of(layout)
    history, (mean, kernel) = draw(inputs), modules()
    model = EMEmpiricalGaussianProcess(
        X, Y, None, history, mean, kernel, likelihood(), inducing_points=Z, **OPTIONS
    )
    found = EMEmpiricalMarginalLogLikelihood(model.likelihood, model)()
    Z = model.X_inducing
    mu, Sigma, _ = naive_em(history, mean, kernel, Z, 0.05, 3, covariance_shrinkage=0.1)
    expected = log_likelihood(history, mean, kernel, Z, mu, Sigma, 0.05)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found, [*model.base_kernel.parameters()]),
        torch.autograd.grad(expected, [*kernel.parameters()]),
    )


def test_a_fit_through_em_updates_the_model():
    history = draw([points(12)] * 8, 0.15)
    model = EMEmpiricalGaussianProcess(X, Y, None, history, *modules(), **OPTIONS)
    mll = EMEmpiricalMarginalLogLikelihood(model.likelihood, model)
    before = mll()
    assert fit_gpytorch_mll(mll)() > before
    options = OPTIONS | {"likelihood_noise": model.likelihood.noise}
    again = pretrain_em_prior(history, model.base_mean, model.base_kernel, **options)
    assert_close(model.posterior(again.X_inducing).mean[:, 0], again.mu_inducing)


def test_a_fit_after_from_pretrained_leaves_the_prior_alone():
    history, prior = pretrained()
    mll = mll_of(prior, freeze_pretrained=False, learnable_inducing_points=True)
    before = mll()
    assert fit_gpytorch_mll(mll)() > before + 0.05
    assert not torch.equal(mll.model.X_inducing, prior.X_inducing)
    assert_close(log_likelihood(history, *parts_of(prior)), before)


def test_a_loaded_prior_takes_the_datasets(tmp_path):
    history, prior = pretrained()
    prior.save(tmp_path / "prior")
    loaded = EMPriorContainer.load(tmp_path / "prior")
    assert_close(mll_of(loaded, history)(), mll_of(prior)())
    with pytest.raises(InputError, match="datasets="):
        mll_of(loaded)
    with pytest.raises(InputError, match="3 columns"):
        mll_of(loaded, draw([points(4, 3)]))


def test_float32_model():
    mll = mll_of(pretrained()[1], freeze_pretrained=False)
    expected = mll().item()
    assert mll.float()().item() == pytest.approx(expected, abs=1e-3)
