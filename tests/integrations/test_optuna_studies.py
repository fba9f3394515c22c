import sqlite3
from contextlib import closing

import optuna
import pytest

from botorch_empirical import InputError, read_history
from botorch_empirical.integrations.optuna import history_from_studies


def study_of(objective, trials=6):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, trials)
    return study


def test_parameters_may_have_any_name():
    names = ["K", "k", "task", "value", "state"]
    study = study_of(lambda trial: sum(trial.suggest_float(n, 0, 1) for n in names))
    history = history_from_studies(study)
    assert history.space.names == names
    assert history[0].X.tolist() == [list(t.params.values()) for t in study.trials]


def test_a_parameter_of_two_kinds_can_be_ignored():
    studies = [
        study_of(lambda t: t.suggest_float("x", 0, 1) + t.suggest_int("mode", 0, 3)),
        study_of(
            lambda t: (
                t.suggest_float("x", 0, 1)
                + len(t.suggest_categorical("mode", ["a", "b"]))
            )
        ),
    ]
    with pytest.raises(InputError, match="'mode'.*ignore="):
        history_from_studies(studies)
    assert history_from_studies(studies, ignore=["mode"]).space.names == ["x"]
    with pytest.raises(InputError, match="tune no parameter"):
        history_from_studies(studies, ignore=["mode", "x"])


def test_a_misspelt_name_to_ignore_is_reported(caplog):
    study = study_of(lambda t: t.suggest_float("x", 0, 1) + t.suggest_int("mode", 0, 3))
    assert history_from_studies([study], ignore=["mood"]).space.names == ["x", "mode"]
    assert "no parameter 'mood'" in caplog.text


def test_another_database_is_refused_and_left_as_it_was(tmp_path):
    path = tmp_path / "other.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("create table runs (loss)")
    before = path.read_bytes()
    with pytest.raises(InputError, match="not an Optuna storage"):
        history_from_studies(f"sqlite:///{path}")
    with pytest.raises(InputError, match="Give a storage URL"):
        history_from_studies(path)
    assert path.read_bytes() == before


def test_an_export_keeps_trials_that_a_rule_on_two_parameters_spares(tmp_path):
    def objective(trial):
        a, b = trial.suggest_float("a", 0, 1), trial.suggest_float("b", 0, 1)
        return a + (trial.suggest_float("c", 0, 1) if a > b else b)

    study = study_of(objective, trials=20)
    study.trials_dataframe().to_csv(tmp_path / "study.csv")
    exported = read_history(tmp_path / "study.csv", minimize="value")
    assert exported.space.names == ["a", "b", "c"]
    assert len(exported[0].X) == len(history_from_studies(study)[0].X) == 20

    table = study.trials_dataframe()
    table["task"] = table["params_c"].isna().map({True: "without", False: "with"})
    with pytest.raises(InputError, match="'c' is missing from task 'without'"):
        read_history(table, minimize="value")
