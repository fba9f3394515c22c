"""An EmpiricalPrior under compare_priors, check_prior, check_paths and prior_size."""

from dataclasses import replace

import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy.stats import kstest
from torch.distributions import MultivariateNormal

import botorch_empirical as be
from benchmarks.known_priors import with_outliers
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.data.datasets import pack
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.selection.kernels import pretrain
from botorch_empirical.workflow.ranked_forecast import trusting


def bowl(n=30):
    X = 10 * torch.rand(n, 2, dtype=torch.float64)
    loss = ((X - 5 - torch.randn(2)) / 5).square().sum(-1) + 0.1 * torch.randn(n)
    scale = (0.3 * torch.randn(())).exp()
    return be.ExperimentDataset(X, 50 + torch.randn(()) - scale * loss.exp()[:, None])


def curve(n=12):
    X = torch.arange(n, dtype=torch.float64)[:, None]
    rate, top = 0.2 + 0.3 * torch.rand(()), 60 + 30 * torch.rand(())
    return be.ExperimentDataset(
        X, top * (1 - (-rate * X).exp()) + 0.3 * torch.randn(n, 1)
    )


def mapped(tasks, change):
    return [be.ExperimentDataset(task.X, change(task.Y)) for task in tasks]


@pytest.fixture(scope="module")
def history():
    torch.manual_seed(1)
    return [bowl() for _ in range(16)]


@pytest.fixture(scope="module")
def ranked(history):
    prior = be.fit_prior(history)
    assert isinstance(prior.family, RankedFamily)
    return prior


@pytest.fixture(scope="module")
def curves():
    torch.manual_seed(1)
    prior = be.fit_prior([curve() for _ in range(120)])
    assert isinstance(prior.family, CurveFamily)
    return prior


@pytest.fixture(params=["ranked", "curves"])
def case(request):
    return request.getfixturevalue(request.param), {"ranked": bowl}.get(
        request.param, curve
    )


@pytest.mark.parametrize("row", [0, 1, 2, 4, 5, 9])
@pytest.mark.parametrize("known", [False, True])
def test_no_outcome_informs_its_own_or_an_earlier_prediction(case, row, known):
    prior, make = case
    task = make(14)
    task.Y[3] += 1000
    moved = task.Y.clone()
    moved[row:] += 30 * torch.randn_like(moved[row:])
    found = []
    for Y in task.Y, moved:
        Yvar = torch.full_like(Y, 0.01) if known else None
        plain, gated = prior.forecasts(pack(be.ExperimentDataset(task.X, Y, Yvar)))
        parts = [(f.weights, Y - f.errors, f.variances) for f in (plain, gated())]
        found.append([part[: row + 1] for both in parts for part in both])
    torch.testing.assert_close(*found)


def test_a_task_is_scored_alike_in_any_company(case):
    prior, make = case
    tasks = [make(n) for n in (12, 1, 11, 4)]
    alone = torch.cat([be.check_prior(prior, task).residuals for task in tasks])
    torch.testing.assert_close(be.check_prior(prior, tasks).residuals, alone)


def test_density_residual_and_mixture_describe_one_distribution(case):
    prior, make = case
    task = make(8)
    first = prior.forecasts(pack(task)).plain
    centre = task.Y[-1] - first.weights[-1] @ first.errors[-1]
    grid = centre + first.variance[-1].sqrt() * torch.linspace(-1.5, 1.5, 41)
    copies = [replace(task, Y=torch.cat([task.Y[:-1], y.view(1, 1)])) for y in grid]
    w, errors, variances, z, log_density = (
        column[7::8] for column in prior.forecasts(pack(copies)).plain
    )
    cdf = torch.special.ndtr(z)
    integral = torch.cumulative_trapezoid(log_density.exp(), grid)
    torch.testing.assert_close(integral, cdf[1:] - cdf[0], atol=0.01, rtol=0)
    mixed = (w * torch.special.ndtr(errors / variances.sqrt())).sum(-1)
    torch.testing.assert_close(mixed, cdf, atol=0.04, rtol=0)


def test_steps_add_up_to_the_joint_density(ranked):
    tasks = pack([bowl(20) for _ in range(10)])
    x, gains = ranked.to_unit_cube()(tasks.X).view(10, 20, 2), tasks.y.view(10, 20)
    whole, first = (
        trusting(ranked.family).evidence(x[:, :n], gains[:, :n])[1].logsumexp((-2, -1))
        for n in (20, 5)
    )
    steps = ranked.forecasts(tasks).plain.log_density.view(10, 20)[:, 5:].sum(-1)
    assert (first + steps - whole).abs().median() < 0.5


def test_tasks_drawn_from_the_model_have_standard_normal_residuals(ranked):
    family, K = trusting(ranked.family), 150
    X = 10 * torch.rand(K, 10, 2, dtype=torch.float64)
    h = torch.arange(K), torch.multinomial(family.hypotheses.log_prior.exp(), K, True)
    mean, covariance, noise = (m[h] for m in family.moments(ranked.to_unit_cube()(X)))
    scores = MultivariateNormal(mean, covariance + noise.diag_embed()).sample()
    maps, log_weight = family.shapes.propose(X.new_empty(0))
    g = torch.multinomial(log_weight.softmax(-1), K, True)
    Y = maps._make(part[g] for part in maps).gains(scores)[0][..., None]
    result = be.check_prior(ranked, list(map(be.ExperimentDataset, X, Y, strict=True)))
    assert kstest(result.residuals, "norm").statistic < 0.05
    assert result.spread == pytest.approx(1, abs=0.08)


def test_residuals_of_new_tasks_are_near_standard_normal(case):
    prior, make = case
    result = be.check_prior(prior, [make() for _ in range(30)])
    assert abs(result.bias) < 0.2
    assert 0.7 < result.spread < 1.2


@pytest.mark.parametrize("share", [0, 0.02])
def test_ranks_a_mix_of_priors_in_the_same_units(history, ranked, share):
    inverted = be.fit_prior(mapped(history, lambda Y: 2 * Y.median() - Y))
    em = pretrain(
        pack(history), ScaleKernel(MaternKernel()), fit=True, seed=0, quick=True
    )
    far = replace(em, mu_inducing=em.mu_inducing + 100)
    priors = {"far": far, "inverted": inverted, "em": em, "true": ranked}
    tasks = with_outliers([bowl() for _ in range(10)], share)
    mmd = be.compare_priors(priors, tasks).table.mmd
    assert mmd["true"] < mmd["inverted"]
    assert mmd["true"] < mmd["em"] < mmd["far"]
    assert be.check_prior(inverted, tasks).p_value < 0.05


def test_minimising_mirrors_maximising(history, ranked):
    mirrored = be.fit_prior(mapped(history, torch.neg), maximize=False)
    tasks = [bowl(), bowl(7)]
    flipped = be.check_prior(mirrored, mapped(tasks, torch.neg)).residuals
    torch.testing.assert_close(-flipped, be.check_prior(ranked, tasks).residuals)


def test_known_noise_excuses_a_wild_value(ranked):
    task = bowl(20)
    task.Y[15] += 3
    Yvar = torch.zeros_like(task.Y).index_fill(0, torch.tensor(15), 25.0)
    blind, told = (be.check_prior(ranked, t) for t in (task, replace(task, Yvar=Yvar)))
    assert told.residuals[15] < blind.residuals[15] - 1


def test_paths(curves):
    state = torch.get_rng_state()
    slow = [
        be.ExperimentDataset(t.X, t.Y * t.X / 12) for t in (curve() for _ in range(50))
    ]
    assert be.check_paths(curves, slow).p_value < 0.01
    torch.set_rng_state(state)
    X = slow[0].X
    own = [be.ExperimentDataset(X, y[:, None]) for y in curves.draws(X, 100)]
    assert be.check_paths(curves, own).p_value > 0.05
    assert torch.equal(state, torch.get_rng_state())


def test_size(case):
    size = be.prior_size(case[0])
    assert 1 < size.effective_rank < size.bits < 1000


def test_bad_input(ranked):
    with pytest.raises(be.InputError, match="X has 1 columns"):
        be.check_prior(ranked, curve())
    two = be.fit_prior(mapped([bowl(6), bowl(6)], lambda Y: Y.repeat(1, 2)))
    with pytest.raises(be.InputError, match="one output"):
        be.check_prior(two, bowl())
