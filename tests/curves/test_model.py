from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.cross_validation import loo_cv
from botorch.exceptions import UnsupportedError
from botorch.sampling.pathwise import get_matheron_path_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from botorch_empirical import InputError
from botorch_empirical.curves.grid import Grid, GridBasis, OffGridKernel
from botorch_empirical.curves.mixture import DOF
from botorch_empirical.curves.student import StudentMixture
from tests.curves.simulated import STEPS, family, joint_family, losses, two_outputs

LATER = STEPS[[9, 14, 19]]


def moments(model, X=LATER):
    posterior = model.posterior(X, observation_noise=True)
    return posterior.mean, posterior.variance


def test_posterior_equals_the_mixture_formula():
    prior, y, shown = family(), losses(1, seed=5)[0, :, 0].numpy(), 6
    prior = replace(prior, blend=prior.blend._replace(doubt=3 + prior.blend.doubt))
    E, C, _ = prior.blend.prior.shape
    weights, trust, switch, inflation, doubt = (
        part.numpy()[..., 0] for part in prior.blend[2:]
    )
    inflation = inflation * (1 + doubt / shown**2)
    evidence, scales, finals = np.zeros((E, C)), np.zeros((E, C)), {}
    for i, (mu, root, noise) in enumerate(
        zip(prior.mean, prior.root, prior.noise, strict=True)
    ):
        mu, S, at = mu.numpy(), (root @ root.T + noise.diag()).numpy(), divmod(i, C)
        r, seen, cross = (y - mu)[:shown], S[:shown, :shown], S[-1, :shown]
        evidence[at] = scipy.stats.multivariate_t(shape=seen, df=DOF).logpdf(r)
        scales[at] = (DOF + r @ np.linalg.solve(seen, r)) / (DOF + shown)
        gain = np.linalg.solve(seen, cross)
        variance = inflation[at[0]] * scales[at] * (S[-1, -1] - gain @ cross)
        finals[at] = scipy.stats.t(DOF + shown, mu[-1] + gain @ r, variance**0.5)
    staying = scipy.special.softmax(np.log(weights) + trust[:, None] * evidence, 1)
    switching = scipy.special.softmax(np.log(weights / scales.clip(1) ** 3), 1)
    weights = (staying + switch[:, None] * (switching - staying)) / E

    model = prior.condition(STEPS[:shown], torch.tensor(y[:shown, None]))
    posterior, value = (
        model.posterior(STEPS[-1:], observation_noise=True),
        torch.tensor(y[-1]),
    )
    for ours, name in (posterior.cdf, "cdf"), (posterior.density, "pdf"):
        expected = sum(
            weights[at] * getattr(t, name)(y[-1]) for at, t in finals.items()
        )
        assert ours(value).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("gaps", ["prefixes", "anywhere", "own steps"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_batch_equals_its_curves_one_by_one(gaps, outputs):
    prior, Y = (
        (family(), joint_family())[outputs - 1],
        two_outputs(4, 7)[:, :8, :outputs],
    )
    X = STEPS[:8].expand(4, -1, -1)
    if gaps == "prefixes":
        Y = Y.where(
            torch.arange(8)[:, None] < torch.tensor([0, 3, 8, 5])[:, None, None],
            torch.nan,
        )
    else:
        Y = Y.where(torch.rand(Y.shape) < 0.6, torch.nan)
        X = X + (gaps == "own steps") * 0.01 * torch.rand_like(X)
    together = prior.condition(X, Y).posterior(LATER)
    for i, rows in enumerate(~Y.isnan().all(-1)):
        alone = prior.condition(X[i, rows], Y[i, rows]).posterior(LATER)
        assert_close(
            (together.mean[i], together.variance[i]), (alone.mean, alone.variance)
        )
        covariance = together.distribution.covariance_matrix[i]
        assert_close(covariance, alone.distribution.covariance_matrix)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("t_batch", [False, True])
def test_draws_follow_the_stated_distribution(outputs, t_batch):
    prior, Y = (
        (family(), joint_family())[outputs - 1],
        two_outputs(2, 7)[:, :8, :outputs],
    )
    Y[0, 5:] = torch.nan
    X = torch.stack([LATER, LATER - 0.1]) if t_batch else LATER
    posterior = prior.condition(STEPS[:8], Y).posterior(X, observation_noise=True)
    draws = posterior.rsample(torch.Size([20_000]))
    levels = STEPS.new_tensor([0.05, 0.5, 0.9])
    for level, quantile in zip(levels, posterior.quantile(levels), strict=True):
        assert_close(posterior.cdf(quantile), level.expand_as(quantile))
        assert ((draws < quantile).double().mean(0) - level).abs().max() < 0.015
    covariance = posterior.distribution.covariance_matrix
    assert_close(covariance.diagonal(0, 1, 2), posterior.variance.flatten(1))
    deviation = posterior.variance.flatten(1).sqrt()
    for i in range(2):
        error = draws[:, i].flatten(1).T.cov() - covariance[i]
        assert (error / deviation[i].outer(deviation[i])).abs().max() < 0.25


def test_more_observations_equal_starting_with_them():
    Y = two_outputs(1)[0, :8]
    Y[2, 0] = torch.nan
    start = joint_family().condition(STEPS[:5], Y[:5])
    added = start.condition_on_observations(STEPS[5:8], Y[5:])
    assert_close(moments(added), moments(joint_family().condition(STEPS[:8], Y)))


@pytest.mark.parametrize("noise", [None, 1e-3])
def test_sequential_forecasts_equal_conditioning_on_each_prefix(noise):
    X, Y = STEPS[torch.tensor([[0, 3, 1, 9], [5, 2, 7, 19]])], losses(2)[:, :4]
    Yvar = noise and torch.full_like(Y, noise)
    forecasts = family().sequential(X, Y, Yvar)
    for n in range(1, 4):
        model = family().condition(X[:, :n], Y[:, :n], noise and Yvar[:, :n])
        posterior = model.posterior(X[:, n, None], observation_noise=True)
        for name in "cdf", "log_prob":
            expected = getattr(posterior.marginals, name)(Y[:, n, None]).flatten()
            assert_close(getattr(forecasts, name)(Y[..., 0])[:, n], expected)


def test_several_outputs_work_in_botorch(monkeypatch):
    monkeypatch.setattr(logei, "_load_attempted", True, raising=False)
    model = joint_family().condition(STEPS[:5], two_outputs(1)[0, :5])
    weights, X = STEPS.new_tensor([1.0, -0.1]), LATER.unsqueeze(1)
    transform = ScalarizedPosteriorTransform(weights)
    combined = model.posterior(X, posterior_transform=transform).mean[..., 0]
    assert_close(combined, model.posterior(X).mean @ weights)
    assert LogExpectedImprovement(model, -6.0, transform)(X).isfinite().all()
    score = logei.qLogNoisyExpectedHypervolumeImprovement(model, [0.0, 0.0], STEPS[:5])
    assert score(X).isfinite().all()
    paths = get_matheron_path_model(model, torch.Size([500]))(LATER)
    assert (model.posterior(LATER).cdf(paths.median(0).values) - 0.5).abs().max() < 0.1


def test_loo_cv_is_refused_and_the_way_that_it_names_works():
    X, Y = STEPS[:6], losses(1)[0, :6]
    with pytest.raises(UnsupportedError, match="loo_cv.*NaN"):
        loo_cv(family().condition(X, Y))
    left_out = torch.eye(6, dtype=torch.bool)
    batch = family().condition(X, Y.where(~left_out[..., None], torch.nan))
    alone = family().condition(X[~left_out[2]], Y[~left_out[2]])
    assert_close(
        [part[2] for part in moments(batch, X[:, None])], moments(alone, X[[2]])
    )


def test_single_precision_data_lose_nothing():
    X, Y = STEPS[:8].float(), losses(1)[0, :8].float()
    actual = moments(family().condition(X, Y), LATER.float())
    expected = moments(family().condition(X.double(), Y.double()))
    assert_close(actual, tuple(part.float() for part in expected))


def test_a_batch_too_large_to_factorise_is_refused():
    X = torch.rand(400, 1000, 1, dtype=torch.float64)
    with pytest.raises(InputError, match="fewer curves"):
        family().condition(X, X).posterior(LATER)


@given(st.lists(st.tuples(st.floats(-2, 3), st.integers(0, 2)), min_size=1, max_size=8))
def test_interpolation_equals_numpy_and_leaves_a_valid_kernel(points):
    steps = STEPS.new_tensor([0.0, 0.3, 1.0, 0.2, 0.5, 0.7])
    grid = Grid(steps, torch.tensor([0, 0, 0, 1, 1, 2]))
    basis, x, values = GridBasis(grid), STEPS.new_tensor(points), steps.cos()
    expected = [
        np.interp(t, steps[grid.output == o], values[grid.output == o])
        for t, o in points
    ]
    assert_close(basis(x) @ values, x.new_tensor(expected))
    assert_close(basis.project(x, basis(x), values[:, None])[:, 0], basis(x) @ values)
    kernel = OffGridKernel(basis, 1 + steps[None], x.new_ones(1, 3, 2), x.new_ones(3))
    covariance = kernel(x).to_dense()
    assert torch.linalg.eigvalsh(covariance).min() > -1e-12
    assert_close(kernel(x, diag=True), covariance.diagonal(0, 1, 2))
    assert not kernel(torch.stack([steps, grid.output], -1)).to_dense().any()


def test_expected_excess_equals_its_integral():
    parts = [0.3, 0.7], [-1.0, 2.0], [4.0, 0.25], [5.0, 9.0]
    mixture = StudentMixture(*map(STEPS.new_tensor, parts))
    pairs = [
        (w, scipy.stats.t(n, m, s**0.5)) for w, m, s, n in zip(*parts, strict=True)
    ]
    excess = sum(w * t.expect(lambda y: y - 1, lb=1) for w, t in pairs)
    assert mixture.expected_excess(torch.tensor(1.0)).item() == pytest.approx(excess)
