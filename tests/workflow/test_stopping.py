import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from botorch_empirical import (
    EmpiricalPrior,
    ExperimentDataset,
    InputError,
    StopRule,
    fit_prior,
)
from botorch_empirical.curves.family import CurveFamily
from tests.curves.simulated import STEPS, family, joint_family, losses, two_outputs
from tests.tuning import random_curves

EPOCHS = torch.arange(1.0, 21.0, dtype=torch.float64)
BOUNDS = EPOCHS[[0, -1], None]
WINNER = 0.6 + torch.exp(-4 * STEPS[:, 0])
BEST = 0.7


@pytest.fixture
def rule():
    return StopRule(EmpiricalPrior(family(), BOUNDS, BOUNDS, False, 0, 0))


def ever_stopped(rule, run, best=BEST):
    prefixes = [run[:n] for n in range(1, 20)]
    return bool(rule.should_stop(EPOCHS, prefixes, best).any())


def test_a_study_spends_little_and_keeps_the_best(rule):
    runs, best, spent = losses(40, seed=11)[..., 0], None, 0
    for run in runs:
        stops = rule.should_stop(EPOCHS, [run[:n] for n in range(1, 20)], best)
        spent += int(stops.nonzero()[0]) + 1 if stops.any() else 20
        if not stops.any():
            best = min(best or math.inf, run[-1].item())
    assert best == runs[:, -1].min() and spent < 0.4 * 40 * 20


@pytest.mark.parametrize("maximize", [False, True])
def test_probabilities_are_calibrated(rule, maximize):
    runs, rule = losses(600, seed=12)[..., 0], replace(rule, maximize=maximize)
    chance = rule.probability_of_beating(EPOCHS[:3], runs[:, :3], 1.0)
    won = ((runs[:, -1] > 1.0) == maximize).double()
    for group in chance.argsort().chunk(4):
        assert (chance[group].mean() - won[group].mean()).abs() < 0.08


def test_unequal_lengths_gaps_and_order_equal_single_runs(rule):
    steps = [[1, 2, 3], [5, 1, 3, 2], [1], []]
    values = [[1.6, 1.4, 1.3], [1.1, 1.7, math.nan, 1.5], [1.8], []]
    singles = [
        ([1, 2, 3], values[0]),
        ([1, 2, 5], [1.7, 1.5, 1.1]),
        ([1], [1.8]),
        ([], []),
    ]
    expected = torch.stack([rule.probability_of_beating(*run, BEST) for run in singles])
    assert_close(rule.probability_of_beating(steps, values, BEST), expected)
    means = torch.stack([rule.final_value(*run).mean for run in singles])
    assert_close(rule.final_value(steps, values).mean, means)


@pytest.mark.parametrize("size", [0.3, 5.0, 1e6, -0.5])
def test_one_spike_does_not_kill_the_best_run(rule, size):
    for epoch in (2, 5, 10, 16, 18):
        run = WINNER.clone()
        run[epoch] += size
        assert not ever_stopped(rule, run)


def test_a_late_winner_survives_and_a_steady_loser_does_not(rule):
    late = 0.6 + 1.5 * torch.exp(-3.2 * STEPS[:, 0])
    steady = BEST + 0.6 * torch.exp(-5 * STEPS[:, 0])
    assert (late > steady)[:15].all() and not ever_stopped(rule, late)
    assert rule.should_stop(EPOCHS[:6], 0.4 + WINNER[:6], BEST)


def test_missing_and_diverged_reports(rule):
    run = WINNER.clone()
    run[[0, 4, 5]] = math.nan
    assert not ever_stopped(rule, run)
    runs = [[math.nan] * 3, [1.6, 1.4, math.inf], [1.6, 1e9, 1e12], [1e9, 1e3, 50.0]]
    assert rule.should_stop([1, 2, 3], runs, BEST).tolist() == [
        False,
        True,
        True,
        False,
    ]
    assert not rule.should_stop([1, 2, 3], runs, None).any()


def test_a_higher_risk_only_stops_more(rule):
    runs = losses(200, seed=13)[:, :3, 0]
    few, many = (
        replace(rule, risk=r).should_stop(EPOCHS, runs, BEST) for r in (0.01, 0.2)
    )
    assert many[few].all() and 0 < few.sum() < many.sum()
    assert (rule.probability_of_beating(EPOCHS, runs, BEST)[many] < 0.2).all()


def test_final_step_and_output_choose_what_is_forecast(rule):
    early = replace(rule, final_step=8).final_value(EPOCHS[:6], WINNER[:6])
    assert early.mean.item() == pytest.approx(WINNER[7].item(), abs=0.03)
    prior = replace(rule.prior, family=joint_family(), maximize=True)
    run = two_outputs(1, seed=4)[0, :, 1]
    chance = StopRule(prior, output=1).probability_of_beating
    assert chance(EPOCHS[:9], run[:9], run[-1] - 8) > 0.9
    assert chance(EPOCHS[:9], run[:9], run[-1] + 8) < 0.1


@pytest.mark.parametrize("output", [0, 1])
def test_a_history_too_small_for_a_curve_prior_still_serves(output):
    Y = torch.cat([100 * losses(3, seed=1)] * output + [losses(3)], -1)
    history = [ExperimentDataset(EPOCHS[:, None], y) for y in Y]
    rule = StopRule(fit_prior(history, maximize=False), output=output)
    with_gap = rule.final_value([1, 2, 3], [1.6, math.nan, 1.3])
    assert_close(with_gap.mean, rule.final_value([1, 3], [1.6, 1.3]).mean)
    runs = [WINNER[:12], 2 + WINNER[:15]]
    assert rule.should_stop(EPOCHS, runs, BEST).tolist() == [False, True]


def test_mistakes_are_named(rule):
    for options in {"risk": 0}, {"output": 1}, {"final_step": math.nan}:
        with pytest.raises(InputError, match=next(iter(options))):
            replace(rule, **options)
    with pytest.raises(InputError, match="2 inputs"):
        StopRule(replace(rule.prior, bounds=BOUNDS.repeat(1, 2)))
    with pytest.raises(InputError, match="needs a finite step"):
        rule.should_stop([1, 2], [1.0, 0.9, 0.8], BEST)
    with pytest.raises(InputError, match="lists of numbers"):
        rule.should_stop([1], ["low"], BEST)


def test_a_rule_needs_a_fitted_prior():
    with pytest.raises(InputError, match="must come from fit_prior"):
        StopRule("tuning.prior")


@pytest.mark.parametrize("seed", range(4))
def test_a_few_complete_curves_share_one_scale(seed):
    epochs, curves = torch.arange(20.0)[:, None], torch.tensor(random_curves(8, seed))
    prior = fit_prior([ExperimentDataset(epochs, y[:, None]) for y in curves])
    assert isinstance(prior.family, CurveFamily)


def test_one_early_report_stops_nothing_but_infinity():
    epochs, curves = torch.arange(20.0)[:, None], torch.tensor(random_curves(12))
    history = [ExperimentDataset(epochs, y[:, None]) for y in curves]
    rule = StopRule(fit_prior(history, maximize=False))
    runs = [[2.0], [2.0, 1.9], [math.inf]]
    assert rule.should_stop([0, 1], runs, best=-5.0).tolist() == [False, True, True]
    assert rule.should_stop([10], [1.3], best=-5.0)
