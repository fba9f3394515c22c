import copy

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

from benchmarks.known_priors import draw_tasks, kernel_named
from botorch_empirical import (
    EMPriorContainer,
    ExperimentDataset,
    InputError,
    select_kernel,
)
from botorch_empirical.data.datasets import pack
from botorch_empirical.selection.candidates import fair_order
from botorch_empirical.selection.kernels import folds


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("truth", ["rbf", "matern12"])
def test_picks_the_true_kernel_and_changes_no_argument(truth, grid):
    kernels = {
        "rbf": ScaleKernel(RBFKernel()),
        "matern12": ScaleKernel(MaternKernel(0.5)),
    }
    before = copy.deepcopy(kernels)
    tasks = draw_tasks(truth, count=24 if grid else 6, n=40 if grid else 24, grid=grid)
    state = torch.get_rng_state()
    assert select_kernel(tasks, kernels).best == truth
    assert torch.equal(state, torch.get_rng_state())
    for name, kernel in kernels.items():
        torch.testing.assert_close(kernel.state_dict(), before[name].state_dict())


def test_default_kernels_give_a_ready_prior_in_raw_units(tmp_path):
    new, *history = (
        ExperimentDataset(1000 * t.X, 1e6 * t.Y + 3e7)
        for t in draw_tasks("rbf", count=13, n=30, grid=True)
    )
    result = select_kernel(history)
    assert result.to_dataframe().index[-1] == "matern12"
    assert len(result.prior.datasets) == 12
    result.prior.save(tmp_path / "prior")
    for prior in result.prior, EMPriorContainer.load(tmp_path / "prior"):
        mean = prior.condition(new.X[::2], new.Y[::2]).posterior(new.X[1::2]).mean
        assert (mean - new.Y[1::2]).square().mean().sqrt() < 0.25e6


def test_compares_settings_of_one_kernel():
    short = kernel_named("rbf").requires_grad_()
    short.base_kernel.lengthscale = 0.01
    kernels = {"short": short, "right": kernel_named("rbf")}
    result = select_kernel(draw_tasks("rbf", n=30, grid=True), kernels, False)
    assert (result.best, result.tied) == ("right", ())


@pytest.mark.parametrize("grid", [False, True])
def test_folds_hold_out_tasks_and_some_of_their_inputs(grid):
    tasks = pack(draw_tasks(count=7, n=9, grid=grid))
    splits = list(folds(tasks, seed=0))
    assert (sum(test for _, test in splits) == 1).all()
    for train, test in splits:
        assert not torch.isin(tasks.task[test], tasks.task[train]).any()
        unseen = ~torch.isin(tasks.X[test], tasks.X[train])
        assert float(unseen.double().mean()) == pytest.approx(1 / 3 if grid else 1)


def test_two_tiny_tasks():
    result = select_kernel(draw_tasks(count=2, n=1, grid=True))
    assert result.to_dataframe().notna().all(axis=None)


def test_bad_input():
    tasks = draw_tasks(count=3, n=5)
    with pytest.raises(InputError, match="at least two"):
        select_kernel(tasks[:1])
    with pytest.raises(InputError, match="map names to kernels"):
        select_kernel(tasks, [RBFKernel()])
    with pytest.raises(InputError, match="Kernel 'rbf'"):
        select_kernel(tasks, {"rbf": RBFKernel})


def test_rows_sorted_by_outcome_are_scored_as_if_shuffled():
    tasks = pack(draw_tasks("rbf", count=6, n=24))
    leaderboards = tasks.reordered(tasks.order_by(tasks.y))
    shuffled = leaderboards.reordered(fair_order(leaderboards))
    assert not shuffled.y.equal(leaderboards.y)
    kernels = {"rbf": ScaleKernel(RBFKernel())}
    a, b = (select_kernel(t, kernels).to_dataframe() for t in (leaderboards, shuffled))
    assert a.equals(b)
