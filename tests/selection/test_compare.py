import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import MultivariateNormal

from benchmarks.known_priors import covariance, draw_tasks, gp_prior, with_outliers
from botorch_empirical import (
    ExperimentDataset,
    Float,
    InputError,
    check_prior,
    compare_priors,
    read_history,
)
from botorch_empirical.selection.compare import closed_form_mmd
from botorch_empirical.selection.sequential import Forecast
from tests.tuning import runs, tuning_prior

NAMES = ["rbf", "matern12", "matern52", "periodic"]


@pytest.mark.parametrize("weights", [[1.0], [0.2, 0.5, 0.3]])
def test_closed_form_matches_sampling(weights):
    w = torch.tensor([weights])
    errors, variances = torch.randn_like(w), 0.1 + torch.rand_like(w)
    part = torch.multinomial(w[0], 400_000, replacement=True)
    a, b = torch.normal(errors[0, part], variances[0, part].sqrt()).chunk(2)
    sampled = 1 + torch.exp(-((a - b) ** 2) / 0.5) - 2 * torch.exp(-(a**2) / 0.5)
    found = closed_form_mmd(Forecast(w, errors, variances, None, None), 0.5)
    assert float(found) == pytest.approx(float(sampled.mean()), abs=0.005)


@pytest.mark.parametrize("share", [0, 0.02])
def test_picks_the_true_kernel(share):
    priors = {name: gp_prior(name) for name in NAMES}
    hits = [
        compare_priors(priors, with_outliers(draw_tasks(name), share)).best == name
        for name in NAMES * 10
    ]
    assert np.mean(hits) >= 0.95


@pytest.mark.parametrize("spread", [0.1, 0.5, 2, 10])
def test_the_truth_beats_a_wider_or_narrower_prior(spread):
    result = compare_priors(
        {"off": gp_prior(spread=spread), "true": gp_prior()}, draw_tasks()
    )
    assert (result.best, result.tied) == ("true", ())


def test_columns_match_independent_figures():
    tasks = draw_tasks(count=30)
    result = compare_priors({"a": gp_prior(), "b": gp_prior("rbf")}, tasks)
    table, scores = result.to_dataframe(), result.task_scores.to_numpy()
    X, Y = torch.stack([t.X for t in tasks]), torch.stack([t.Y[:, 0] for t in tasks])
    joint = MultivariateNormal(0 * Y, covariance("matern52", X)).log_prob(Y)
    assert table.log_likelihood["a"] == pytest.approx(float(joint.mean()) / 40)
    assert table.coverage["a"] == pytest.approx(0.95, abs=0.02)
    np.testing.assert_allclose(table.mmd_se, scores.std(0, ddof=1) / 30**0.5)
    assert table.gap_se["b"] == pytest.approx(np.diff(scores).std(ddof=1) / 30**0.5)


def test_units_do_not_matter():
    tasks = draw_tasks()
    scaled = [ExperimentDataset(t.X, 1e-6 * t.Y + 1e-3) for t in tasks]
    one = compare_priors({"a": gp_prior()}, tasks)
    other = compare_priors({"a": gp_prior(spread=1e-6, shift=1e-3)}, scaled)
    np.testing.assert_allclose(one.task_scores, other.task_scores, rtol=1e-5)


@pytest.mark.parametrize(("count", "n"), [(1, 1), (1, 40), (10, 1), (10, 40)])
def test_says_when_the_leaders_tie(count, n):
    priors = {"a": gp_prior(), "b": gp_prior()}
    result = compare_priors(priors, draw_tasks(count=count, n=n))
    assert result.tied == ("b",)
    assert "cannot be told apart from 'b'" in str(result)


def test_one_task_can_decide():
    (task,) = draw_tasks(count=1, n=100)
    result = compare_priors({"wide": gp_prior(spread=10), "true": gp_prior()}, task)
    assert (result.best, result.tied) == ("true", ())


def test_constant_outcomes():
    task = ExperimentDataset(torch.rand(9, 1), torch.full((9, 1), 3.0))
    assert compare_priors({"0": gp_prior(), "3": gp_prior(shift=3.0)}, task).best == "3"


def test_names_stay_text_in_a_notebook():
    page = compare_priors({"<b>a</b>": gp_prior()}, draw_tasks())._repr_html_()
    assert "<table" in page
    assert "<b>" not in page


def test_bad_input():
    tasks = draw_tasks(count=2)
    with pytest.raises(InputError, match="map names to priors"):
        compare_priors([gp_prior()], tasks)
    with pytest.raises(InputError, match="Prior 'a'.* not str"):
        compare_priors({"a": "prior.safetensors"}, tasks)
    wide = ExperimentDataset(torch.rand(4, 2), torch.rand(4, 1))
    with pytest.raises(InputError, match="Prior 'a': X has 2 columns"):
        compare_priors({"a": gp_prior()}, wide)


def test_new_runs_are_encoded_as_the_prior_encodes_them():
    prior, new = tuning_prior(), runs(0)
    own = read_history(new, minimize="loss", parameters=prior.space)
    # Another order, a linear scale, and a range that does not hold the values.
    parameters = ["solver", Float("rate", 0, 0.01), "depth"]
    other = read_history(new, minimize="loss", parameters=parameters)
    tables = (compare_priors({"a": prior}, data).table for data in (own, other))
    pd.testing.assert_frame_equal(*tables)
    torch.testing.assert_close(*(check_prior(prior, d).residuals for d in (own, other)))
    fewer = read_history(new, minimize="loss", ignore=["depth"])
    with pytest.raises(InputError, match="no column 'depth'.*parameters=prior.space"):
        check_prior(prior, fewer)
