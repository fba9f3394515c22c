import pytest
import torch

from botorch_empirical import (
    EmpiricalPrior,
    ExperimentDataset,
    InputError,
    fit_prior,
    suggest,
)
from tests.bowls import (
    BOX,
    OPTIMUM,
    bowl,
    bowl_prior,
    bowls,
    error_and_coverage,
    forecast,
)


def changed(task, x=1.0, y=1.0, offset=0.0):
    return ExperimentDataset(task.X * x, task.Y * y + offset)


@pytest.mark.parametrize(
    ("x", "y", "offset"), [(1000, 1e6, 0), (1e-3, 1e-6, 0), (1, 1, 1e6)]
)
def test_other_units_give_the_same_result(x, y, offset):
    prior = fit_prior([changed(t, x, y, offset) for t in bowls()], BOX * x)
    actual = (forecast(prior, changed(bowl(100), x, y, offset)) - offset) / y
    torch.testing.assert_close(
        actual, forecast(bowl_prior(), bowl(100)), atol=0.01, rtol=0
    )


def test_minimising_mirrors_maximising():
    prior = fit_prior([changed(t, y=-1) for t in bowls()], BOX, maximize=False)
    task = changed(bowl(100), y=-1)
    torch.testing.assert_close(
        -forecast(prior, task).flip(0),
        forecast(bowl_prior(), bowl(100)),
        atol=1e-5,
        rtol=0,
    )
    assert (suggest(prior) - OPTIMUM).norm() < 0.15


def test_it_is_deterministic_and_changes_nothing():
    history, state = bowls(), torch.get_rng_state()
    prior = fit_prior(history, BOX)
    suggest(prior, history[0].X, history[0].Y, q=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert prior.to_bytes() == bowl_prior().to_bytes()
    assert all(
        torch.equal(a.X, b.X) and torch.equal(a.Y, b.Y)
        for a, b in zip(history, bowls(), strict=True)
    )


def with_diverged_task():
    history = bowls()
    history[0].Y[::3] = -1e12
    return history


def with_odd_tasks():
    first = bowl(0)
    repeated = ExperimentDataset(
        torch.cat([first.X, first.X + 1e-13]), first.Y.repeat(2, 1)
    )
    return [*bowls(), repeated, bowl(20, 1), changed(bowl(21), y=0)]


def with_useless_rows():
    history = []
    for task in bowls():
        Yvar = torch.full_like(task.Y, 1e-4)
        Yvar[:8] = 1e4
        history.append(
            ExperimentDataset(
                task.X, task.Y + Yvar.sqrt() * torch.randn_like(Yvar), Yvar
            )
        )
    return history


HISTORIES = {
    "float32": lambda: [ExperimentDataset(t.X.float(), t.Y.float()) for t in bowls()],
    "diverged": with_diverged_task,
    "repeated, one-point and constant tasks": with_odd_tasks,
    "known noise": with_useless_rows,
    "one task": lambda: bowls(1),
    "two tasks": lambda: bowls(2),
    "three rows each": lambda: bowls(60, 3),
    "one row each": lambda: bowls(40, 1),
    "one row": lambda: bowls(1, 1),
    "constant": lambda: [changed(t, y=0, offset=7) for t in bowls()],
}


@pytest.mark.parametrize("name", HISTORIES)
def test_awkward_histories_give_sound_priors(name):
    prior = EmpiricalPrior.from_bytes(fit_prior(HISTORIES[name](), BOX).to_bytes())
    error, coverage = error_and_coverage(prior, seen=12)
    assert error < 0.35
    assert coverage > 0.87


def test_a_constant_input_column_is_harmless():
    def widened(task):
        return ExperimentDataset(
            torch.nn.functional.pad(task.X, (0, 1), value=5.0), task.Y
        )

    x = suggest(fit_prior([widened(t) for t in bowls()]))[0]
    assert x[2] == 5
    assert (x[:2] - OPTIMUM).norm() < 0.15


def test_printing_tells_how_much_the_history_helped():
    noise = [ExperimentDataset(t.X, torch.randn_like(t.Y)) for t in bowls()]
    assert bowl_prior().held_out.gain > 0.1 > fit_prior(noise).held_out.gain
    assert f"{bowl_prior().held_out.error_ratio - 1:+.0%} error" in str(bowl_prior())


def test_tasks_of_pure_noise_are_left_out():
    noise = [ExperimentDataset(t.X, torch.randn_like(t.Y)) for t in bowls(5, 100)]
    assert fit_prior(bowls(5, 100) + noise).family.used == 5


def test_several_outputs_get_a_prior_each():
    def paired(task):
        Y = torch.cat([task.Y, 1000 * task.X[:, :1]], -1)
        Y[0, 0] = Y[1, 1] = torch.nan
        return ExperimentDataset(task.X, Y)

    prior, task = fit_prior([paired(t) for t in bowls()], BOX), paired(bowl(100))
    mean = prior.condition(task.X[:12], task.Y[:12]).posterior(task.X[12:]).mean
    assert ((mean - task.Y[12:]).abs().mean(0) < 0.3 * task.Y[12:].std(0)).all()
    model = prior.condition(task.X[:4], task.Y[:4])
    updated = model.condition_on_observations([task.X[4:12]] * 2, task.Y[4:12])
    before, after = (
        m.posterior(task.X[4:12]).variance.mean(0) for m in (model, updated)
    )
    assert (after < before / 2).all()
    for seen in (0, 12):  # the trade-off lies between the bowl's top and the right edge
        batch = suggest(prior, task.X[:seen], task.Y[:seen], q=2)
        assert (batch[:, 0] > 0.55).all()
        assert batch.diff(dim=0).norm() > 1e-3


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (BOX.flip(0), "lower bound exceeds"),
        (BOX[:, :1], "2 columns"),
        (BOX.repeat(2, 1), "not 4 rows"),
        (BOX * torch.inf, "NaN or infinite"),
    ],
)
def test_bad_bounds_are_explained(bounds, message):
    with pytest.raises(InputError, match=message):
        fit_prior(bowls(), bounds)


def test_too_many_columns_are_refused():
    with pytest.raises(InputError, match="limit is 2,000"):
        fit_prior([ExperimentDataset(torch.zeros(2, 2001), torch.zeros(2, 1))])


def test_the_bounds_do_not_shape_the_prior():
    wide = fit_prior(bowls(), 100 * BOX)
    assert torch.equal(forecast(wide, bowl(100)), forecast(bowl_prior(), bowl(100)))


def test_small_known_noise_costs_no_task():
    history = [ExperimentDataset(t.X, t.Y, torch.full_like(t.Y, 1e-6)) for t in bowls()]
    assert fit_prior(history).family.used == len(history)


def test_a_direction_for_each_output_is_refused():
    with pytest.raises(InputError, match="negate"):
        fit_prior(bowls(), maximize=[False, False])


def test_inference_mode_changes_nothing():
    with torch.inference_mode():
        task, prior = bowl(100, 4), fit_prior(bowls(), BOX)
        x = suggest(prior, task.X, task.Y)
    assert torch.equal(x, suggest(bowl_prior(), task.X, task.Y))


@pytest.mark.parametrize("rows", [30, 8])
def test_trials_on_a_sample_still_give_a_prior_of_all_tasks(rows, monkeypatch):
    monkeypatch.setattr("botorch_empirical.ranked.validation.SAMPLE_ROWS", 150)
    prior = fit_prior(bowls(30, rows), BOX)
    assert prior.held_out.tasks == 150 // rows
    assert prior.family.modes.shape[1] == 2 + prior.family.used - 1 > 25
    error, coverage = error_and_coverage(prior, seen=12)
    assert error < 0.25
    assert coverage > 0.9


def test_fine_structure_is_expected_only_off_a_shared_grid():
    X = bowl(0).X
    grid = [ExperimentDataset(X, bowl(0).Y + torch.randn(30, 1) / 5) for _ in range(8)]
    assert not fit_prior(grid).family.hypotheses.variances[:, -1].any()
    assert bowl_prior().family.hypotheses.variances[:, -1].any()
