"""Saved priors, and a version-1 file that every later release must read."""

from pathlib import Path

import pytest
import torch
from gpytorch.kernels import RBFKernel
from safetensors.torch import load, load_file
from torch.testing import assert_close

from botorch_empirical import (
    EmpiricalPrior,
    EMPriorContainer,
    Float,
    InputError,
    LowRankPrior,
)
from botorch_empirical.em.pretrain import pretrain_em_prior
from tests.bowls import bowl, bowl_prior, bowls, forecast
from tests.models.factories import base_modules, em_prior, history, observations, points

VERSION_1 = Path(__file__).with_name("em_prior_v1.safetensors")


def predictions(prior):
    posterior = prior.condition(*observations()).posterior(points(2, seed=7))
    return torch.cat([posterior.mean, posterior.variance]).flatten()


def test_an_em_prior_reloads_exactly_and_without_its_history(tmp_path):
    prior, path = em_prior(), tmp_path / "prior"
    prior.save(path)
    for loaded in EMPriorContainer.load(path), prior.from_bytes(prior.to_bytes()):
        assert predictions(loaded).equal(predictions(prior))
        assert loaded.convergence == prior.convergence and loaded.datasets is None
    stored = torch.cat([value.flatten() for value in load_file(path).values()])
    assert not torch.isin(prior.datasets.y, stored).any()
    with pytest.raises(InputError, match="Use EMPriorContainer.load"):
        EmpiricalPrior.load(path)


def test_a_custom_kernel_is_passed_to_load(tmp_path):
    class Doubled(RBFKernel):
        def forward(self, x1, x2, **options):
            return 2 * super().forward(x1, x2, **options)

    kernel = Doubled()
    kernel.lengthscale = 0.2
    prior = pretrain_em_prior(history(), base_modules()[0], kernel, 0.01)
    prior.save(tmp_path / "prior")
    loaded = EMPriorContainer.load(tmp_path / "prior", covar_module=Doubled())
    assert predictions(loaded).equal(predictions(prior))


def test_version_1_still_loads():
    prior = EMPriorContainer.load(VERSION_1)
    model = prior.condition(prior.X_inducing[:2], prior.mu_inducing[:2, None] + 1)
    posterior = model.posterior(torch.tensor([[0.25, 0.5]], dtype=torch.float64))
    actual = posterior.mean.item(), posterior.variance.item()
    assert_close(actual, (7.799691432, 0.035724363))


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("ranked", EmpiricalPrior, (3.417377, 31.109999)),
        ("outputs", EmpiricalPrior, (3.417377, 31.109999)),
        ("curves", EmpiricalPrior, (0.024668, 0.000208)),
        ("low_rank", LowRankPrior, (0.035726, 0.000255)),
    ],
)
def test_version_1_of_the_other_priors_still_loads(name, kind, expected):
    path = VERSION_1.with_name(f"{name}_prior_v1.safetensors")
    prior = kind.load(path)
    X = getattr(prior, "bounds", torch.tensor([[0.0], [1.0]], dtype=torch.float64))
    Y = X.new_ones(1, 2 if name == "outputs" else 1)
    posterior = prior.condition(X[:1], Y).posterior(X[1:])
    actual = posterior.mean[0, 0].item(), posterior.variance[0, 0].item()
    assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert_close(load(prior.to_bytes()), load_file(path))


def test_version_1_keeps_names_offsets_and_the_map_of_failures():
    prior = EmpiricalPrior.load(VERSION_1.with_name("named_prior_v1.safetensors"))
    assert prior.space["decay"] == Float("decay", 0, 1, log=True, offset=1e-5)
    X = prior.space.encode([{"decay": decay, "depth": 2} for decay in (0, 0.2)])
    assert prior.failures(X).round().tolist() == [0, 1]


def test_a_default_prior_reloads_exactly_and_without_its_outcomes(tmp_path):
    bowl_prior().save(tmp_path / "prior")
    loaded = EmpiricalPrior.load(tmp_path / "prior")
    assert forecast(loaded, bowl(100)).equal(forecast(bowl_prior(), bowl(100)))
    assert str(loaded) == str(bowl_prior())
    stored = torch.cat([value.flatten() for value in load(loaded.to_bytes()).values()])
    assert not torch.isin(torch.cat([task.Y for task in bowls()]), stored).any()


def test_damaged_bytes_are_not_reported_as_a_file():
    with pytest.raises(InputError, match=r"^The data is truncated"):
        EMPriorContainer.from_bytes(em_prior().to_bytes()[:100])
