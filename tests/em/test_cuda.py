"""The estimators on a GPU give the results that they give on the CPU."""

import pytest
import torch
from torch.testing import assert_close

import botorch_empirical as be
from tests.em.histories import draw, inputs_of, modules

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("estimator", ["pretrain_em_prior", "coordinate_ascent_em"])
@pytest.mark.parametrize("noise, shrinkage", [(0.05, 0.1), (None, "auto")])
@pytest.mark.parametrize("layout", ["grid", "prefix", "ragged", "inducing"])
def test_priors(estimator, noise, shrinkage, layout):
    inputs, Z = inputs_of(layout, tasks=50)
    history = draw(inputs)
    on_gpu = [be.ExperimentDataset(d.X.cuda(), d.Y.cuda()) for d in history]
    options = {"inducing_points": Z, "covariance_shrinkage": shrinkage}
    expected, found = (
        getattr(be, estimator)(h, *modules(), noise, **options)
        for h in (history, on_gpu)
    )
    assert found.Sigma_inducing.is_cuda and found.likelihood_noise.is_cuda
    assert_close(found.Sigma_inducing.cpu(), expected.Sigma_inducing, atol=1e-3, rtol=0)


def test_kl_fit_and_divergence():
    X, (mean, kernel) = inputs_of("grid")[0][0].cuda(), [m.cuda() for m in modules(0.7)]
    mu, Sigma = X.new_ones(len(X)), modules(0.2)[1].cuda()(X).to_dense().detach()
    be.fit_kernel_to_em_prior(mean, kernel, X, mu, Sigma)
    divergence = be.kl_divergence_mvn(mu, Sigma, mean(X), kernel(X).to_dense())
    assert divergence.is_cuda and divergence < 1e-4
