import pickle
from functools import cache

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.testing import pytest_samplers
from optuna.trial import TrialState

from botorch_empirical import Float, InputError, fit_prior, read_history
from botorch_empirical.integrations.optuna import (
    EmpiricalSampler,
    history_from_studies,
    prior_from_studies,
)
from botorch_empirical.workflow import evolution, named
from tests.tuning import SPACE, ask, excess, loss, tuning_prior

optuna.logging.set_verbosity(optuna.logging.ERROR)


def new_study(**options):
    return optuna.create_study(sampler=EmpiricalSampler(tuning_prior()), **options)


def random_study(objective, n=10, **options):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(n), **options)
    study.optimize(objective, n, catch=RuntimeError)
    return study


@cache
def xy_prior():
    table = pd.DataFrame(np.random.default_rng(0).random((24, 2)), columns=["x", "y"])
    table = table.assign(task=table.index % 3, value=table.x + table.y)
    return fit_prior(read_history(table, minimize="value", parameters=["x", "y"]))


class TestConformance(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.SingleOnlySamplerTestCase,
):
    @pytest.fixture
    def sampler(self, monkeypatch):
        # These tests ask for thousands of values, and only that they be valid.
        monkeypatch.setattr(evolution, "FIRST_POINTS", 8)
        monkeypatch.setattr(evolution, "NEIGHBOURS", 1)
        monkeypatch.setattr(named, "MAX_PENDING", 1)
        return lambda: EmpiricalSampler(xy_prior())


def test_from_studies_in_sqlite_to_a_warm_start(tmp_path):
    def objective(trial, task):
        value = loss(ask(trial), task)
        if trial.number == 1:
            trial.report(-100, step=0)
            raise optuna.TrialPruned
        if trial.number == 2:
            raise RuntimeError
        return value * (-1) ** (task == 3)

    url, tables = f"sqlite:///{tmp_path}/past.db", []
    for task in range(1, 6):
        direction = "maximize" if task == 3 else "minimize"
        past = random_study(
            lambda trial, task=task: objective(trial, task),
            15 + task,
            storage=url,
            direction=direction,
        )
        tables.append(past.trials_dataframe())

    history = history_from_studies(url)
    assert history.space == SPACE and not history.maximize
    assert history.left_out == {"pruned": 5, "failed": 5}
    assert all((data.Y > 0).all() for data in history)
    exported = read_history(tables, minimize="value")
    assert sorted(exported.space.names) == sorted(SPACE.names)
    assert exported.left_out == history.left_out

    sampler = EmpiricalSampler(prior_from_studies(url))
    study = optuna.create_study(storage=url, sampler=sampler)
    study.optimize(lambda trial: loss(ask(trial)), 3)
    assert excess(study.trials[0].params) < 0.7


def test_both_directions_give_the_same_trials():
    down, up = new_study(direction="minimize"), new_study(direction="maximize")
    down.optimize(lambda trial: loss(ask(trial)), 5)
    up.optimize(lambda trial: -loss(ask(trial)), 5)
    assert [t.params for t in down.trials] == [t.params for t in up.trials]
    assert excess(down.best_params) < 0.15


def test_running_trials_are_avoided_even_before_they_have_all_their_values():
    study = new_study()
    trials = [study.ask() for _ in range(3)]
    for trial in trials:
        trial.suggest_int("depth", 1, 8)
    X = SPACE.encode([ask(trial) for trial in trials]).numpy()
    assert min(np.abs(X[i] - X[i - 1]).max() for i in range(3)) > 0.05


def test_a_new_range_and_new_choices_apply_from_the_first_trial():
    trial = new_study().ask()
    assert trial.suggest_categorical("solver", ["sgd", "lion", "adam"]) == "adam"
    assert trial.suggest_int("depth", 1, 3) == 3
    assert 1e-3 < trial.suggest_float("rate", 0.001, 20) < 0.05


def test_enqueued_extra_and_missing_parameters(caplog):
    def objective(trial):
        rate = trial.suggest_float("rate", 1e-4, 1, log=True)
        depth = trial.suggest_int("depth", 1, 8)
        trial.suggest_float("extra", 0, 1)
        return loss({"rate": rate, "depth": depth, "solver": "adam"})

    study = new_study()
    study.enqueue_trial({"depth": 2})
    study.optimize(objective, 5)
    assert study.trials[0].params["depth"] == 2
    assert excess(study.best_params | {"solver": "adam"}) < 0.3
    assert "no 'extra'" in caplog.text and "does not tune 'solver'" in caplog.text


def test_a_small_space_is_exhausted_before_anything_repeats():
    def objective(trial):
        trial.suggest_float("rate", 0.01, 0.01)
        trial.suggest_categorical("solver", ["adam"])
        return trial.suggest_int("depth", 1, 3)

    study = new_study()
    study.optimize(objective, 4)
    assert sorted(t.value for t in study.trials[:3]) == [1, 2, 3]
    assert study.trials[3].state == TrialState.COMPLETE


def test_a_pickled_sampler_suggests_the_same():
    sampler = pickle.loads(pickle.dumps(EmpiricalSampler(tuning_prior())))
    assert ask(optuna.create_study(sampler=sampler).ask()) == ask(new_study().ask())


def test_ranges_are_joined_and_conditions_found():
    def objective(trial, high):
        if trial.suggest_categorical("kind", ["a", None]) is None:
            return trial.suggest_float("value", 0, high)
        return high

    studies = [random_study(lambda t, h=high: objective(t, h)) for high in (1, 2)]
    history = history_from_studies(studies)
    assert history.space["value"] == Float("value", 0, 2, when=("kind", None))
    assert not history.left_out


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match="no database"):
        history_from_studies(f"sqlite:///{tmp_path}/typo.db")
    assert not list(tmp_path.iterdir())
    full = random_study(lambda trial: loss(ask(trial)))
    partial = random_study(lambda t: t.suggest_int("depth", 1, 8), study_name="short")
    with pytest.raises(InputError, match="'rate' is missing from task 'short'"):
        history_from_studies([full, partial])
    assert len(history_from_studies([full, partial], ignore=["rate", "solver"])) == 2


@pytest.mark.parametrize("outcome", [np.nan, np.inf])
def test_the_sampler_leaves_a_region_where_trials_diverge(outcome):
    def objective(trial):
        settings = ask(trial)
        return outcome if settings["depth"] > 4 else loss(settings)

    study = new_study()
    study.optimize(objective, 14)
    assert sum(trial.params["depth"] > 4 for trial in study.trials) <= 7
    assert excess(study.best_params) < 1.2


def test_a_parameter_that_depends_on_two_others_loses_no_trial():
    def objective(trial):
        a, b = (trial.suggest_categorical(name, ["on", "off"]) for name in "ab")
        return trial.suggest_float("x", 0, 1) if a == b == "on" else -1

    history = history_from_studies([random_study(objective, 30)])
    assert len(history[0].X) == 30 and not history.left_out


def test_a_linear_range_may_start_at_zero_where_the_prior_is_logarithmic():
    study = new_study()
    study.enqueue_trial({"rate": 0.0})
    study.optimize(lambda trial: trial.suggest_float("rate", 0, 0.1), 3)
    assert all(trial.value > 0 for trial in study.trials[1:])


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_wrapper_that_fixes_a_parameter_is_planned_for():
    sampler = EmpiricalSampler(tuning_prior())
    fixing = optuna.samplers.PartialFixedSampler({"depth": 1}, sampler)
    study = optuna.create_study(sampler=fixing)
    study.optimize(lambda trial: loss(ask(trial)), 3)
    plan, _ = study.trials[-1].system_attrs["botorch_empirical:plan"]
    assert plan == study.trials[-1].params
