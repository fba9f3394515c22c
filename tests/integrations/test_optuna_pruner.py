import math
from functools import cache

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from botorch_empirical import InputError
from botorch_empirical.integrations.optuna import (
    EmpiricalPruner,
    curve_prior_from_studies,
)
from tests.tuning import learning_curve, random_curves

optuna.logging.set_verbosity(optuna.logging.ERROR)


def run(study, curve):
    """Report a curve, and return how many steps it lasted."""
    trial = study.ask()
    for step, value in enumerate(curve):
        trial.report(value, step)
        if trial.should_prune():
            study.tell(trial, state=TrialState.PRUNED)
            return step + 1
    study.tell(trial, curve[-1])
    return len(curve)


@cache
def curve_prior(sign):
    past = optuna.create_study(direction="minimize" if sign > 0 else "maximize")
    past.add_trials(
        optuna.create_trial(
            state=TrialState.PRUNED,
            intermediate_values=dict(enumerate(sign * curve[: (20, 20, 7)[i % 3]])),
        )
        for i, curve in enumerate(random_curves(60))
    )
    return curve_prior_from_studies([past])


def new_study(sign=1, **options):
    direction = "minimize" if sign > 0 else "maximize"
    pruner = EmpiricalPruner(curve_prior(sign))
    study = optuna.create_study(direction=direction, pruner=pruner, **options)
    assert run(study, sign * learning_curve(end=0.5)) == 20
    return study


@pytest.mark.parametrize("sign", [1, -1])
def test_pruning_saves_steps_and_keeps_the_best(sign, tmp_path):
    study = new_study(sign, storage=f"sqlite:///{tmp_path}/study.db")
    curves = random_curves(8, seed=1)
    steps = sum(run(study, sign * curve) for curve in curves)
    assert steps < 0.7 * curves.size
    assert sign * study.best_value == curves[:, -1].min()


def spiked(curve, value):
    curve[6] = value
    return curve


@pytest.mark.parametrize(
    "curve",
    [
        spiked(learning_curve(end=0.3), 50.0),
        spiked(learning_curve(end=0.3), math.nan),
        np.r_[math.nan, math.nan, learning_curve(end=0.3)[2:]],
        learning_curve(end=0.25, rate=0.17),
        learning_curve(end=0.3)[:12],
    ],
    ids=["spike", "NaN", "NaN first", "late winner", "shorter"],
)
def test_the_best_run_survives(curve):
    study = new_study()
    run(study, curve)
    assert study.best_trial.number == 1


def test_nothing_is_pruned_before_a_trial_has_finished():
    study = optuna.create_study(pruner=EmpiricalPruner(curve_prior(1)))
    assert not study.ask().should_prune()
    assert run(study, learning_curve(end=1.5)) == 20


def test_studies_without_reports_are_refused():
    with pytest.raises(InputError, match="trial.report"):
        curve_prior_from_studies([optuna.create_study()])
