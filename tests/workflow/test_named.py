import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from botorch_empirical import (
    Categorical,
    EmpiricalPrior,
    ExperimentDataset,
    InputError,
    Integer,
    fit_prior,
    read_history,
    suggest,
)
from tests.tuning import SPACE, excess, loss, past_runs, prior_of, runs, tuning_prior


@pytest.fixture
def prior():
    return tuning_prior()


def assert_valid(rows):
    assert list(rows) == ["rate", "depth", "solver"]
    assert rows.rate.between(1e-4, 1).all()
    assert rows.depth.dtype.kind == "i" and rows.depth.between(1, 8).all()
    assert rows.solver.isin(["adam", "lbfgs", "sgd"]).all()
    assert not rows.duplicated().any()


def test_the_first_suggestion_already_uses_the_history(prior):
    assert excess(suggest(prior)).item() < 0.3


@pytest.mark.parametrize(
    "observed",
    [runs(0, 0), runs(0, 1), runs(0, 4).assign(loss=2.0), runs(0, 3).assign(loss=None)],
    ids=["none", "one", "constant", "all failed"],
)
def test_few_or_constant_observations(prior, observed):
    rows = suggest(prior, observed, q=2)
    assert_valid(rows)
    finished = observed.dropna()
    Y = torch.tensor(finished[["loss"]].to_numpy(dtype=float))
    model = prior.condition(prior.space.encode(finished), Y)
    posterior = model.posterior(prior.space.encode(rows))
    assert posterior.mean.isfinite().all() and (posterior.variance > 0).all()


def test_the_search_finds_the_best_valid_row(prior):
    observed = runs(0, 6)
    X, Y = SPACE.encode(observed), torch.tensor(observed[["loss"]].to_numpy())
    rates = Categorical("rate", tuple(np.geomspace(1e-4, 1, 300)))
    everything = SPACE.changed([rates]).grid(10_000)
    acquisition = prior.acquisition(X, Y)
    found = acquisition(SPACE.encode(suggest(prior, observed))[:, None])
    assert found > acquisition(SPACE.encode(everything)[:, None]).max() - 0.01


def test_column_order_files_and_saving_change_nothing(prior, tmp_path):
    observed = runs(0, 5)
    observed.iloc[:, ::-1].rename(columns=str.title).to_csv(tmp_path / "a.csv", sep=";")
    prior.save(tmp_path / "prior")
    again = suggest(EmpiricalPrior.load(tmp_path / "prior"), tmp_path / "a.csv")
    pd.testing.assert_frame_equal(again, suggest(prior, observed))


def test_other_bounds_and_unseen_categories(prior):
    bounds = {"rate": (2, 5), "depth": 12, "solver": ["lion", "muon"]}
    rows = suggest(prior, runs(0, 4), bounds=bounds, q=2)
    assert rows.rate.between(2, 5).all() and (rows.depth == 12).all()
    assert rows.solver.isin(["lion", "muon"]).all()


def test_a_better_unseen_category_is_found(prior):
    observed = runs(0, 16).assign(solver=["lion", "muon", "adam", "sgd"] * 4)
    observed["loss"] = loss(observed) - 6 * (observed.solver == "muon")
    bounds = {"solver": ["adam", "lion", "muon", "sgd"]}
    assert suggest(prior, observed, bounds=bounds).solver.item() == "muon"


def test_observed_failed_and_pending_rows_are_not_repeated(prior):
    bounds = {"rate": 0.01, "solver": ["adam"]}
    rows = pd.DataFrame({"rate": 0.01, "depth": [6, 5, 7, 4], "solver": "adam"})
    observed = rows[:3].assign(loss=[1, 0, None], state=["COMPLETE", "PRUNED", "FAIL"])
    found = suggest(prior, observed, bounds=bounds, pending=rows[3:], q=4)
    assert sorted(found.depth) == [1, 2, 3, 8]
    with pytest.raises(InputError, match="No untried row"):
        suggest(prior, observed, bounds=bounds, pending=rows[3:], q=5)


def test_a_pruned_value_is_not_used(prior):
    observed = runs(0, 4).assign(state=["PRUNED"] + ["COMPLETE"] * 3)
    tempting = observed.assign(loss=[-100, *observed.loss[1:]])
    pd.testing.assert_frame_equal(suggest(prior, observed), suggest(prior, tempting))


def test_candidates_come_back_as_they_are(prior):
    pool = runs(0, 40)
    rows = suggest(prior, pool[:37], candidates=pool, q=3)
    pd.testing.assert_frame_equal(rows.sort_index(), pool[SPACE.names][37:])


def test_a_conditional_parameter_is_empty_where_it_does_not_apply():
    table = past_runs(4)
    table["depth"] = table.depth.where(table.solver == "sgd")
    prior = fit_prior(read_history(table, minimize="loss"))
    assert suggest(prior, bounds={"solver": ["adam"]}).depth.item() is None
    assert suggest(prior, bounds={"solver": ["sgd"]}).depth.item() in range(1, 9)


def evaluations_to_a_best_row(prior, pool):
    observed = pool[:0]
    while not (observed.loss <= pool.loss.quantile(0.02)).any():
        row = suggest(prior, observed, candidates=pool)
        observed = pool.loc[[*observed.index, *row.index]]
    return len(observed)


@pytest.mark.parametrize("change", [np.negative, np.random.default_rng(0).permutation])
def test_an_inverted_or_unrelated_history_costs_little(change):
    table, pools = past_runs(4), [runs(task, 200) for task in (20, 21, 22)]
    misled = prior_of(table.assign(loss=change(table.loss.to_numpy())))
    plain = prior_of(table.assign(loss=1.0))  # a constant history gives a plain GP
    cost, usual = (
        np.mean([evaluations_to_a_best_row(prior, pool) for pool in pools])
        for prior in (misled, plain)
    )
    assert cost <= usual + 5 and cost < 15  # random search needs 40


def test_the_work_of_a_suggestion_does_not_grow_with_the_history():
    work = []
    for tasks in 12, 300:
        table = runs(0, 25 * tasks)
        prior = prior_of(table.assign(task=table.index % tasks))
        with FlopCounterMode(display=False) as counter:
            suggest(prior, runs(1, 10), candidates=runs(2, 200))
        work.append(counter.get_total_flops())
    assert 0 < work[1] < 2 * work[0]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"train_X": runs(0).drop(columns="depth")}, "no column 'depth'"),
        ({"train_X": runs(0).drop(columns="loss")}, "no column 'loss'"),
        ({"train_X": past_runs(2)}, "must be of one task"),
        ({"candidates": runs(0), "bounds": {"depth": 1}}, "not both"),
        ({"bounds": [Integer("width", 1, 2)]}, "no parameter 'width'"),
        ({"q": 0}, "Ask for 1 to"),
    ],
)
def test_mistakes_are_named(prior, options, message):
    with pytest.raises(InputError, match=message):
        suggest(prior, **options)


def test_a_table_needs_a_prior_with_names():
    X = torch.rand(3, 8, 1, dtype=torch.float64)
    prior = fit_prior([ExperimentDataset(x, x.sin()) for x in X])
    with pytest.raises(InputError, match="named parameters"):
        suggest(prior, runs(0))


def test_the_last_bits_of_the_acquisition_do_not_steer_the_search(prior, monkeypatch):
    tables = [runs(task, n) for task in (2, 3, 4) for n in (6, 25)]
    expected, exact = [suggest(prior, t, q=2) for t in tables], prior.acquisition

    def rounded_otherwise(_, *data, **options):
        score = exact(*data, **options)
        return lambda X: score(X) + 1e-13 * torch.randn(len(X), dtype=X.dtype)

    monkeypatch.setattr(EmpiricalPrior, "acquisition", rounded_otherwise)
    assert pd.concat(suggest(prior, t, q=2) for t in tables).equals(pd.concat(expected))


def test_known_noise_is_refused_with_a_table(prior):
    with pytest.raises(InputError, match="train_Yvar"):
        suggest(prior, runs(0, 5), train_Yvar=torch.ones(5, 1))


def test_a_seed_may_be_negative(prior):
    assert suggest(prior, seed=-1).equals(suggest(prior, seed=2**64 - 1))
