import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import truncnorm

from botorch_empirical import EmpiricalPrior, Float, fit_prior, read_history, suggest
from botorch_empirical.workflow.acquisition import mean_below
from botorch_empirical.workflow.failures import map_failures
from tests.tuning import SPACE, loss, past_runs, prior_of, runs, tuning_prior

UNIT = torch.tensor([[0.0] * 4, [1.0] * 4], dtype=torch.float64)
REGIONS = {
    "one input": lambda X: X[:, 2] - 0.7,
    "two inputs together": lambda X: X[:, 0] + X[:, 1] - 1.3,
    "either of two": lambda X: torch.maximum(X[:, 0] - 0.75, 0.25 - X[:, 3]),
}


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_of_failures_is_found_in_any_units(name):
    X, unseen = torch.rand(2, 300, 4, dtype=torch.float64)
    units = torch.tensor([1e4, 1.0, 1e-3, 7.0])
    found = map_failures(X * units, REGIONS[name](X) > 0, UNIT * units)
    depth, chance = REGIONS[name](unseen), found(unseen * units)
    assert ((chance > 0.5) == (depth > 0))[depth.abs() > 0.1].double().mean() > 0.95


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.5])
def test_failures_by_chance_give_no_map(rate):
    X = torch.rand(200, 4, dtype=torch.float64)
    assert map_failures(X, torch.rand(200) < rate, UNIT) is None


def test_mean_below_matches_scipy():
    limits = np.array([-60.0, -3.0, 1.0, 2.0, 40.0])
    expected = truncnorm.mean(-np.inf, (limits - 1) / 2, loc=1, scale=2)
    found = mean_below(*torch.tensor([1.0, 2.0]).double(), torch.tensor(limits))
    np.testing.assert_allclose(found, expected, rtol=1e-8)


def cliff_history(mark=np.inf):
    """Runs get better as x grows, but have no value from 0.6 on."""
    table = pd.DataFrame(np.random.default_rng(0).random((160, 2)), columns=["x", "y"])
    value = ((table.y - 0.5) ** 2 - table.x).where(table.x < 0.6, mark)
    table = table.assign(task=table.index % 4, value=value)
    parameters = [Float("x", 0, 1), Float("y", 0, 1)]
    return read_history(table, minimize="value", parameters=parameters)


def test_a_saved_prior_avoids_where_past_runs_diverged():
    history = cliff_history()
    assert sum(map(len, history.failures.values())) == history.left_out["failed"] > 50
    assert list(history.without("0", "1").failures) == ["2", "3"]
    prior = EmpiricalPrior.from_bytes(fit_prior(history).to_bytes())
    assert 0.45 < suggest(prior).x.item() < 0.62
    assert "past runs failed" in repr(prior)


def test_past_runs_that_failed_by_chance_or_are_garbled_change_nothing():
    lost = runs(50, 12).assign(task="t1", loss=np.inf).astype({"rate": object})
    lost.loc[:2, "rate"] = ["oops", 0, None]
    prior = prior_of(pd.concat([past_runs(), lost]))
    assert suggest(prior, q=2).equals(suggest(tuning_prior(), q=2))


@pytest.mark.parametrize("mark", [np.inf, "diverged"])
def test_a_search_leaves_a_region_where_only_the_new_task_fails(mark):
    observed = pd.DataFrame(columns=[*SPACE.names, "loss"], dtype=object)
    for _ in range(12):
        row = suggest(tuning_prior(), observed)
        value = mark if row.solver.item() == "adam" else float(loss(row).item())
        observed = pd.concat([observed, row.assign(loss=value)])
    assert (observed.solver == "adam").sum() <= 5


def test_pruned_runs_turn_a_search_away():
    best = pd.DataFrame([{"rate": 0.003, "depth": 6, "solver": "adam", "loss": 4.0}])
    lost = pd.DataFrame({"rate": [0.008, 0.012, 0.02], "depth": 6, "solver": "adam"})
    observed = pd.concat([best.assign(state="COMPLETE"), lost.assign(state="PRUNED")])
    pool = best.iloc[[0, 0]].assign(rate=[0.01, 0.002]).reset_index(drop=True)
    assert suggest(tuning_prior(), best, candidates=pool).rate.item() == 0.01
    assert suggest(tuning_prior(), observed, candidates=pool).rate.item() == 0.002


@pytest.mark.parametrize("mark", [np.nan, "", "n/a", "pending"])
def test_runs_that_have_yet_to_happen_are_no_failures(mark):
    assert not cliff_history(mark).failures


def test_new_runs_that_finish_lift_the_map():
    observed = pd.DataFrame({"x": np.linspace(0.62, 1, 8), "y": [0.4, 0.6] * 4})
    observed["value"] = (observed.x - 0.85) ** 2 - 1
    assert 0.7 < suggest(fit_prior(cliff_history()), observed).x.item() < 0.97
