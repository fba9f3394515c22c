"""Saved priors, and a version-1 file that every later release must read."""

from pathlib import Path

import pytest
import torch
from gpytorch.kernels import RBFKernel
from safetensors.torch import load_file
from torch.testing import assert_close

from botorch_empirical import EmpiricalPrior, EMPriorContainer, InputError
from botorch_empirical.em.pretrain import pretrain_em_prior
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
