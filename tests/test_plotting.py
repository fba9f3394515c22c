import base64
import re
from dataclasses import replace
from functools import cache
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from gpytorch.means import ConstantMean
from matplotlib.figure import Figure

from botorch_empirical import (
    ExperimentDataset,
    InputError,
    check_prior,
    compare_priors,
    fit_prior,
    plotting,
    pretrain_em_prior,
    read_history,
)
from botorch_empirical.report import render_report
from botorch_empirical.workflow.tables import read_for
from tests.tuning import curve_table, past_runs, random_curves, runs, tuning_prior


@pytest.fixture
def ax():
    return Figure().add_subplot()


@cache
def curves():
    return read_history(curve_table(40), minimize="loss")


@cache
def curve_prior():
    return fit_prior(curves())


@cache
def em_prior():
    return pretrain_em_prior(curves(), ConstantMean(), MaternKernel(), 1e-4)


def drawn(ax, label):
    return next(a for a in ax.lines if a.get_label().startswith(label)).get_data()


def test_the_mean_peaks_where_past_tasks_were_best(ax):
    assert plotting.plot_modes(tuning_prior(), "rate", ax=ax) is ax
    rates, mean = drawn(ax, "mean")
    assert 0.004 < rates[mean.argmax()] < 0.025 and ax.get_xscale() == "log"


def test_modes_are_the_principal_components_of_the_curves(ax):
    plotting.plot_modes(em_prior(), ax=ax)
    mean, mode = drawn(ax, "mean")[1], drawn(ax, "mode 1")[1]
    variances, vectors = np.linalg.eigh(np.cov(random_curves(40).T, bias=True))
    np.testing.assert_allclose(mean, random_curves(40).mean(0), atol=0.02)
    expected = np.abs(vectors[:, -1]) * variances[-1] ** 0.5
    np.testing.assert_allclose(mode - mean, expected, atol=0.03)


@pytest.mark.parametrize("prior", [curve_prior, em_prior])
def test_an_extrapolation_follows_the_curve(ax, prior):
    (curve,) = random_curves(1, seed=5)
    plotting.plot_extrapolation(prior(), range(9), [*curve[:8], np.nan], ax=ax)
    np.testing.assert_allclose(drawn(ax, "median")[1], curve, atol=0.1)


def test_an_extrapolation_of_one_of_several_separate_outputs(ax):
    X = torch.arange(10.0)[:, None]
    history = [ExperimentDataset(X, torch.cat([X + i, 50 - X], 1)) for i in range(3)]
    prior, values = fit_prior(history), history[1].Y
    plotting.plot_extrapolation(prior, range(10), values, output=1, ax=ax)
    steps, median = drawn(ax, "median")
    np.testing.assert_allclose(median, 50 - steps, atol=1)


def test_calibration_shows_overconfidence_below_the_diagonal(ax):
    check = check_prior(tuning_prior(), read_for(tuning_prior(), runs(0)))
    check = replace(check, residuals=2 * torch.randn(5000))
    levels, covered = drawn(plotting.plot_calibration(check, ax=ax), "held-out")
    assert (levels[95], covered[95]) == pytest.approx((0.95, 0.673), abs=0.02)


def test_convergence_shows_the_record(ax):
    (line,) = plotting.plot_convergence(em_prior(), ax=ax).lines
    assert tuple(line.get_ydata()) == em_prior().convergence.objective


def test_a_comparison_lists_the_best_first(ax):
    new = read_history(curve_table(4, seed=2), minimize="loss")
    comparison = compare_priors({"$a": em_prior(), "b$": curve_prior()}, new)
    plotting.plot_comparison(comparison, ax=ax)
    assert ax.get_yticklabels()[0].get_text() == comparison.best


def test_a_plot_that_does_not_apply_says_why(ax):
    with pytest.raises(InputError, match="no held-out residuals"):
        plotting.plot_calibration(curve_prior(), ax=ax)
    with pytest.raises(InputError, match="one input"):
        plotting.plot_extrapolation(tuning_prior(), [1], [1], ax=ax)


def test_the_report_is_self_contained_and_keeps_names_as_text():
    odd = "<script>$_{$"
    table = past_runs(3).rename(columns={"rate": odd, "loss": f"{odd}y"})
    table = table.replace({"adam": odd, "t1": odd})
    prior = fit_prior(read_history(table, minimize=f"{odd}y"))
    page = render_report({odd: prior, "other": prior}, table)
    assert "<script" not in page and "&lt;script&gt;$_{$" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) > 5 and all(source.startswith("data:") for source in sources)
    image = ElementTree.fromstring(base64.b64decode(sources[1].partition(",")[2]))
    assert odd in image.itertext()


def test_the_report_extrapolates_a_new_curve():
    assert "extrapolated" in render_report({"c": curve_prior()}, curve_table(2, seed=2))


def test_mistakes_are_named():
    with pytest.raises(InputError, match="no parameter 3"):
        plotting.plot_modes(tuning_prior(), 3)
    with pytest.raises(InputError, match="must map names to priors"):
        render_report(tuning_prior())
