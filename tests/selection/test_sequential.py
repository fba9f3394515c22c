import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.known_priors import (
    NOISE,
    covariance,
    draw_tasks,
    gp_prior,
    with_outliers,
)
from botorch_empirical import ExperimentDataset, InputError
from botorch_empirical.data.datasets import pack
from botorch_empirical.selection.candidates import as_candidate
from botorch_empirical.selection.sequential import gate_by_rerunning


def naive_steps(task, gate):
    """A fresh solve for every point."""
    noise = NOISE if task.Yvar is None else task.Yvar[:, 0]
    K, y = covariance("matern52", task.X, noise), task.Y[:, 0]
    kept, skipped, steps = [], False, []
    for i in range(len(y)):
        gain = torch.linalg.solve(K[kept][:, kept], K[kept, i])
        error, variance = y[i] - gain @ y[kept], K[i, i] - gain @ K[kept, i]
        steps.append(torch.stack([error, variance]))
        skipped = gate and not skipped and error.abs() > 4 * variance.sqrt()
        kept += [] if skipped else [i]
    return torch.stack(steps)


@given(
    sizes=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    share=st.sampled_from([0, 0.05, 0.5]),
    grid=st.booleans(),
)
def test_ragged_tasks_match_a_solve_for_each_point(sizes, share, grid):
    tasks = [t for n in sizes for t in draw_tasks(count=2, n=n, grid=grid)]
    tasks = with_outliers(tasks, share)
    if not grid:
        X, Y = tasks[0].X, tasks[0].Y
        tasks[0] = ExperimentDataset(X, Y, 0.01 + torch.rand_like(Y))
    forecasts = as_candidate(gp_prior()).forecasts(pack(tasks))
    for forecast, gate in (forecasts.plain, False), (forecasts.gated(), True):
        expected = torch.cat([naive_steps(task, gate) for task in tasks])
        found = torch.cat([forecast.errors, forecast.variances], -1)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_repeated_inputs_without_noise():
    X = torch.tensor([[0.2], [0.2], [0.7], [0.7]])
    task = ExperimentDataset(X, torch.tensor([[1.0], [1], [0], [2]]), 0 * X)
    plain, gated = as_candidate(gp_prior()).forecasts(pack(task))
    for forecast in plain, gated():
        assert forecast.log_density.isfinite().all()


def test_an_overlong_task_is_refused():
    task = ExperimentDataset(torch.rand(9000, 1), torch.rand(9000, 1))
    with pytest.raises(InputError, match="Task 0 has 9000 rows"):
        as_candidate(gp_prior()).forecasts(pack(task))


def test_rerunning_is_the_same_gate():
    tasks = draw_tasks(count=3, n=20)
    tasks[0].Y[[0, 7, 19]] += 20
    tasks[2].Y[11] -= 20
    candidate, packed = as_candidate(gp_prior()), pack(tasks)
    rerun = gate_by_rerunning(lambda part, _: candidate.forecasts(part).plain, packed)
    torch.testing.assert_close(rerun.gated(), candidate.forecasts(packed).gated())
