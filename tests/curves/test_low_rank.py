import numpy as np
import pandas as pd
import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

from botorch_empirical import (
    ExperimentDataset,
    InputError,
    LowRankPrior,
    pretrain_em_prior,
    sliding_windows,
)
from tests.curves.simulated import STEPS, losses
from tests.models.factories import base_modules


def history(count):
    return [ExperimentDataset(STEPS, y) for y in losses(count)]


def prior_moments(prior, X):
    normal = prior.condition(X[:0], X[:0]).posterior(X).distribution
    return normal.mean, normal.covariance_matrix


@pytest.mark.parametrize("count", [5, 50])
def test_moments_are_those_of_the_interpolated_curves(count):
    X = torch.rand(7, 1, dtype=torch.float64)
    Y = np.stack([np.interp(X[:, 0], STEPS[:, 0], y[:, 0]) for y in losses(count)])
    reversed_rows = [
        ExperimentDataset(t.X.flip(0), t.Y.flip(0)) for t in history(count)
    ]
    actual = prior_moments(LowRankPrior.fit(reversed_rows, noise=0.01), X)
    assert_close(
        actual, (torch.tensor(Y.mean(0)), torch.tensor(np.cov(Y.T, bias=True)))
    )


@pytest.mark.parametrize("count", [5, 50])
def test_rank_keeps_the_leading_modes(count):
    Y = losses(count)[..., 0]
    _, values, modes = torch.linalg.svd((Y - Y.mean(0)) / count**0.5)
    root = LowRankPrior.fit(history(count), rank=2).root
    assert_close(root @ root.T, modes[:2].T * values[:2] ** 2 @ modes[:2])


@pytest.mark.parametrize(("count", "rank"), [(4, None), (10, None), (100, 1)])
def test_few_curves_or_modes_still_give_honest_intervals(count, rank):
    prior, Y = LowRankPrior.fit(history(count), rank), losses(200, seed=9)
    model = prior.condition(STEPS[:8].expand(200, -1, -1), Y[:, :8])
    posterior = model.posterior(STEPS[8:], observation_noise=True)
    inside = (Y[:, 8:] - posterior.mean).abs() < 1.96 * posterior.variance.sqrt()
    assert inside.double().mean() > 0.85


def test_an_additive_kernel_learns_what_the_history_lacks():
    prior, extra = LowRankPrior.fit(history(30)), ScaleKernel(RBFKernel())
    extra.base_kernel.lengthscale, Y = 0.2, losses(1, seed=3)[0] + torch.sin(12 * STEPS)
    model = prior.condition(STEPS[::2], Y[::2], base_covar_module=extra)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert (model.posterior(STEPS[1:-1:2]).mean - Y[1:-1:2]).abs().max() < 0.15
    assert extra.base_kernel.lengthscale.item() == pytest.approx(0.2)


def test_an_em_prior_converts_and_is_saved(tmp_path):
    em_prior = pretrain_em_prior(
        history(30), *base_modules(), 0.01, covariance_shrinkage=0.1
    )
    X = torch.linspace(0, 1.2, 9, dtype=torch.float64).unsqueeze(-1)
    for converted, at in (
        (LowRankPrior.from_em(em_prior), STEPS),
        (LowRankPrior.from_em(em_prior, steps=X), X),
    ):
        assert_close(prior_moments(converted, at), prior_moments(em_prior, at))
    thin = LowRankPrior.from_em(em_prior, rank=2)
    total = thin.root.square().sum() + 20 * (thin.noise - 0.01)
    assert_close(total, em_prior.Sigma_inducing.trace())
    for prior in thin, LowRankPrior.fit(history(8)):
        prior.save(tmp_path / "prior")
        loaded = LowRankPrior.load(tmp_path / "prior")
        assert_close(
            prior_moments(loaded, STEPS), prior_moments(prior, STEPS), rtol=0, atol=0
        )


def test_mistakes_are_named():
    curves = history(6)
    prior = LowRankPrior.fit(curves)
    with pytest.raises(InputError, match="1.5 is outside the history's range, 0 to 1"):
        prior_moments(prior, STEPS[-1:] + 0.5)
    with pytest.raises(InputError, match="outside"):
        prior.condition(STEPS - 1, STEPS)
    with pytest.raises(InputError, match="Curve 6.*use fit_prior"):
        LowRankPrior.fit([*curves, ExperimentDataset(STEPS[:5], STEPS[:5])])
    with pytest.raises(InputError, match="task 6, row 0"):
        LowRankPrior.fit([*curves, ExperimentDataset(STEPS, STEPS.log())])
    with pytest.raises(InputError, match="two or more"):
        LowRankPrior.fit(curves[:1])
    with pytest.raises(InputError, match="rank"):
        LowRankPrior.fit(curves, rank=0)


def test_windows_forecast_a_seasonal_series():
    t = torch.arange(400, dtype=torch.float64)
    series = 0.05 * t + torch.sin(t / 3) + 0.05 * torch.randn_like(t)
    windows = sliding_windows(series[:340], 60)
    model = LowRankPrior.fit(windows).condition(
        windows[0].X[:30], series[340:370, None]
    )
    assert (model.posterior(windows[0].X[30:]).mean[:, 0] - series[370:]).std() < 0.1


def test_windows_end_with_the_series_and_skip_gaps():
    series = pd.Series([9, 1, 2, np.nan, 4, 6])
    windows = sliding_windows(series, 3, stride=2, from_zero=True)
    assert [w.X.flatten().tolist() for w in windows] == [[0, 1], [1, 2]]
    assert [w.Y.flatten().tolist() for w in windows] == [[0, 1], [0, 2]]
    assert sliding_windows(torch.ones(5, 2), 4)[1].Y.shape == (4, 2)
    with pytest.raises(InputError, match="at least 7"):
        sliding_windows(series, 7)
    with pytest.raises(InputError, match="stride"):
        sliding_windows(series, 3, stride=0)
