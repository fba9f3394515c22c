from dataclasses import replace

import numpy as np
import pytest
import torch
from gpytorch.means import LinearMean

from benchmarks.known_priors import draw_tasks, gp_prior
from botorch_empirical import ExperimentDataset, InputError, check_paths, check_prior


def rejections(prior, trials, **sizes):
    p = [check_prior(prior, draw_tasks(**sizes)).p_value for _ in range(trials)]
    return np.mean(np.array(p) <= 0.05)


def test_level():
    assert 0.03 <= rejections(gp_prior(), 500, count=3, n=10) <= 0.07


def test_power_against_a_wide_prior():
    assert rejections(gp_prior(spread=1.15), 100) >= 0.85


def test_power_against_a_shift():
    assert rejections(gp_prior(shift=1.0), 60) >= 0.75


def test_effect_sizes():
    result = check_prior(gp_prior(spread=0.5), draw_tasks(count=50))
    assert result.spread == pytest.approx(2, rel=0.05)
    assert result.coverage == pytest.approx(0.673, abs=0.03)
    assert "The data reject" in str(result)
    low = check_prior(gp_prior(shift=-2.0), draw_tasks(count=400, n=1))
    assert low.bias == pytest.approx(2, abs=0.15)


def test_names_the_worst_tasks():
    tasks = draw_tasks()
    for i, factor in (7, 100), (2, 50), (4, 2):
        tasks[i] = ExperimentDataset(tasks[i].X, factor * tasks[i].Y)
    result = check_prior(gp_prior(), tasks)
    assert result.worst_tasks[:3] == [7, 2, 4]
    assert len(result.to_dataframe()) == 10


def test_one_point():
    task = ExperimentDataset(torch.zeros(1, 1), torch.zeros(1, 1))
    far = ExperimentDataset(task.X, task.Y + 1e9)
    assert (
        check_prior(gp_prior(), far).p_value
        < 0.01
        < check_prior(gp_prior(), task).p_value
    )


def test_paths():
    curves = draw_tasks(count=300, n=20, grid=True)
    assert check_paths(gp_prior(), curves).p_value > 0.05
    assert check_paths(gp_prior("matern12"), curves).p_value < 0.01
    with pytest.raises(InputError, match="same inputs"):
        check_paths(gp_prior(), draw_tasks())


def test_finds_an_inverted_shape_that_leaves_the_residuals_normal():
    """The data have less noise, which makes up for the error of the mean."""
    prior = gp_prior(spread=1e-3, noise=1e6)
    slope = LinearMean(1, bias=False).double().requires_grad_(False)
    slope.weights.fill_(0.6)
    prior = replace(prior, mean_module=slope, mu_inducing=slope(prior.X_inducing))
    X = 2 * torch.rand(30, 10, 1).double() - 1
    Y = -0.6 * X + 0.72 * torch.randn_like(X)
    result = check_prior(prior, list(map(ExperimentDataset, X, Y, strict=True)))
    assert result.spread == pytest.approx(1, abs=0.1)
    assert result.p_value < 0.01


def test_rows_sorted_by_outcome_are_no_misfit():
    def leaderboard(data):
        order = data.Y[:, 0].argsort(descending=True)
        return ExperimentDataset(data.X[order], data.Y[order])

    samples = [[*map(leaderboard, draw_tasks())] for _ in range(20)]
    checks = [check_prior(gp_prior(), tasks) for tasks in samples]
    assert sum(check.p_value <= 0.05 for check in checks) <= 3
