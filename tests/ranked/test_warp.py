import numpy as np
import pytest
import torch
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import LogNormal

from botorch_empirical.ranked.warp import Warp, interpolate, softened

SCORES = torch.linspace(-6, 6, 2000, dtype=torch.float64)


@given(st.integers(0, 1000))
def test_interpolation_matches_numpy_in_batches(seed):
    rng = np.random.default_rng(seed)
    knots, values = rng.random((3, 6)).cumsum(-1), rng.normal(size=(3, 6))
    x = rng.uniform(knots[:, :1], knots[:, -1:], (2, 3, 5))
    actual = interpolate(*map(torch.tensor, (x, knots, values)))[0]
    for i in range(3):
        np.testing.assert_allclose(
            actual[:, i], np.interp(x[:, i], knots[i], values[i])
        )


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_posterior_of_an_exponential_warp_is_log_normal(sign):
    mean, deviation = torch.tensor([[0.3, -0.5], [0.4, 0.7]], dtype=torch.float64)
    scores = GPyTorchPosterior(MultivariateNormal(mean, deviation.square().diag()))
    posterior = Warp(SCORES.exp(), SCORES, sign).untransform_posterior(scores)
    exact = LogNormal(mean[:, None], deviation[:, None])
    upper = sign * exact.icdf(torch.tensor(0.5 + sign * 0.4))
    close = {"rtol": 2e-3, "atol": 0}
    torch.testing.assert_close(posterior.mean, sign * exact.mean, **close)
    torch.testing.assert_close(posterior.variance, exact.variance, **close)
    torch.testing.assert_close(posterior.quantile(0.9), upper, **close)


def test_untransform_undoes_forward():
    warp = Warp(SCORES.exp(), SCORES, 1.0)
    Y = torch.tensor([[0.5], [2.0], [9.0]], dtype=torch.float64)
    Yvar = torch.tensor([[0.0], [0.1], [4.0]], dtype=torch.float64)
    torch.testing.assert_close(warp.untransform(*warp(Y, Yvar)), (Y, Yvar))


def test_softening_reports_its_own_slope():
    scores = torch.tensor([-40.0, -4.0, 0.5, 9.0], dtype=torch.float64).requires_grad_()
    soft, log_slope = softened(scores, torch.zeros_like(scores))
    torch.testing.assert_close(
        torch.autograd.grad(soft.sum(), scores)[0], log_slope.exp()
    )
