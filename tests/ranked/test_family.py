from dataclasses import replace

import pytest
import torch

from botorch_empirical import ExperimentDataset, fit_prior
from tests.bowls import bowl, bowl_prior, error_and_coverage, forecast


@pytest.mark.parametrize("seen", [0, 1, 3, 20])
def test_intervals_are_honest_from_the_start(seen):
    assert 0.88 < error_and_coverage(bowl_prior(), seen)[1] <= 1


def test_rounding_does_not_move_the_forecast_without_data():
    prior = bowl_prior()
    bank, expected = prior.family.hypotheses, forecast(prior, bowl(100), seen=0)
    for shift in 0.1, 0.2, 0.3, 0.7:  # the same odds, rounded differently
        shifted = bank._replace(log_prior=bank.log_prior + shift)
        other = replace(prior, family=replace(prior.family, hypotheses=shifted))
        torch.testing.assert_close(forecast(other, bowl(100), seen=0), expected)


def test_error_falls_as_observations_come():
    few, many = (error_and_coverage(bowl_prior(), seen)[0] for seen in (1, 20))
    assert many < few < 0.7


def test_a_batch_is_its_tasks_one_by_one():
    tasks, X = [bowl(100, 7), bowl(101, 7)], bowl(102, 4).X
    batch = (torch.stack([getattr(t, name) for t in tasks]) for name in "XY")
    together = bowl_prior().condition(*batch).posterior(X, observation_noise=True)
    for i, task in enumerate(tasks):
        alone = (
            bowl_prior().condition(task.X, task.Y).posterior(X, observation_noise=True)
        )
        torch.testing.assert_close(together.mean[i], alone.mean)
        torch.testing.assert_close(together.variance[i], alone.variance)


def test_an_inverted_task_is_recognised():
    correlations = []
    for task in (bowl(seed, 80) for seed in range(100, 108)):
        inverted = ExperimentDataset(task.X, 100 - task.Y)
        middle = forecast(bowl_prior(), inverted, seen=10)[1]
        correlations.append(torch.cat([middle, inverted.Y[10:]], -1).T.corrcoef()[0, 1])
    assert min(correlations) > 0.8
    assert sum(correlations) / 8 > 0.93


def test_an_unrelated_task_is_learned_from_its_own_data():
    X = bowl(100, 140).X
    task = ExperimentDataset(X, (9 * X[:, :1]).sin() * (4 * X[:, 1:]).cos())
    middle = forecast(bowl_prior(), task, seen=60)[1]
    assert (middle - task.Y[60:]).abs().mean() < 0.25 * task.Y.std()


@pytest.mark.parametrize("value", [-1e4, -1e30])
def test_a_diverged_run_leaves_the_good_region_alone(value):
    task = bowl(100, 80)
    spoiled = ExperimentDataset(task.X, task.Y.clone())
    spoiled.Y[task.Y[:15].argmin()] = value
    good = task.Y[15:] > task.Y.median()
    errors = (forecast(bowl_prior(), spoiled, seen=15)[1] - task.Y[15:]).abs()
    assert errors[good].mean() < 0.3 * task.Y.std()


def test_known_noise_decides_how_much_a_row_counts():
    task, Yvar = bowl(100, 12), torch.full((12, 1), 1e-8).double()
    Y = task.Y.clone()
    Y[0], Yvar[0] = 5000, 1e8
    middle = bowl_prior().condition(task.X, Y, Yvar).posterior(task.X).quantile(0.5)
    torch.testing.assert_close(middle[1:], Y[1:], atol=0.01, rtol=0)
    assert (middle[0] - task.Y[0]).abs() < task.Y.std()


def test_many_observations_are_all_used():
    task = bowl(100, 700)
    assert len(bowl_prior().condition(task.X, task.Y).train_targets) == 700
    middle = forecast(bowl_prior(), task, seen=600)[1]
    assert (middle - task.Y[600:]).abs().mean() < 0.2 * task.Y.std()


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-6, 1e-3])
def test_a_near_tie_does_not_shrink_the_scale(gap):
    task = bowl(100, 60)
    task.Y[1] = task.Y[0] + gap
    low, _, high = forecast(bowl_prior(), task, seen=2)
    assert (high - low).mean() > task.Y.std()


def test_known_noise_keeps_the_intervals_honest():
    prior, covered = fit_prior([bowl(seed, 20, noise=0) for seed in range(5)]), []
    for task in (bowl(seed, 60, noise=0) for seed in range(100, 110)):
        Yvar = torch.full((20, 1), 1e-6).double()
        low, _, high = forecast(prior, task, seen=20, train_Yvar=Yvar)
        covered.append((low < task.Y[20:]) & (task.Y[20:] < high))
    assert torch.cat(covered).double().mean() > 0.88
