import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from botorch_empirical import ExperimentDataset, pretrain_em_prior
from botorch_empirical.data.datasets import pack
from botorch_empirical.em import inducing, low_rank
from botorch_empirical.em.engine import maximize, run_em
from botorch_empirical.em.layout import build_layout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.statistics import Weights
from tests.em.histories import draw, inputs_of, marginal, modules, naive_em, points

LAYOUTS = {
    "grid": "GridLayout",
    "prefix": "PrefixLayout",
    "wider": "PrefixLayout",
    "ragged": "RaggedLayout",
    "patterns": "RaggedLayout",
    "repeats": "RaggedLayout",
    "inducing": "InducingLayout",
}
OPTIONS = [
    {},
    {"use_mean_prior": True},
    {"use_covar_prior": True},
    {"covariance_shrinkage": 0.2},
    {"use_covar_prior": True, "iw_nu": 30.0, "covariance_shrinkage": 0.1},
    {"init_mode": "naive"},
    {"init_mode": "naive", "use_mean_prior": True, "use_covar_prior": True},
]
TIGHT = {"atol": 1e-8, "rtol": 1e-8}


def assert_matches_naive(datasets, Z=None, steps=3, **options):
    base = modules(0.3, constant=0.5)
    options = {"covariance_shrinkage": 0.0} | options
    prior = pretrain_em_prior(datasets, *base, 0.05, Z, steps, **options)
    with torch.no_grad():
        *moments, objective = naive_em(
            datasets, *base, prior.X_inducing, 0.05, steps, **options
        )
    assert_close([prior.mu_inducing, prior.Sigma_inducing], moments, **TIGHT)
    assert prior.convergence.objective == pytest.approx(objective, abs=1e-8)


def layout_of(name, tasks=6):
    inputs, Z = inputs_of(name, tasks)
    datasets = draw(inputs)
    return datasets, build_layout(pack(datasets), *modules(0.3), 0.05, Z)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_naive_em(layout, options):
    inputs, Z = inputs_of(layout)
    assert_matches_naive(draw(inputs), Z, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_known_noise_replaces_the_shared_one(layout):
    inputs, Z = inputs_of(layout)
    first, *others = draw(inputs)
    known = [ExperimentDataset(d.X, d.Y, 0.01 + torch.rand_like(d.Y)) for d in others]
    assert_matches_naive([first, *known], Z)


@pytest.mark.parametrize("layout", ["prefix", "wider"])
def test_summarised_curves_match_naive_em(layout):
    inputs, Z = inputs_of(layout, tasks=30, size=6)
    assert_matches_naive(draw(inputs), Z)


@pytest.mark.parametrize("options", [OPTIONS[i] for i in (0, 2, 3, 4)], ids=str)
def test_low_rank_steps_match_naive_em(options, monkeypatch):
    monkeypatch.setattr(low_rank, "MIN_POINTS", 0)
    monkeypatch.setattr("botorch_empirical.em.engine.dense_steps", None)
    options = options | {"iw_nu": 40.0, "em_convergence_tol": None}
    assert_matches_naive(draw([points(30)] * 3), steps=8, **options)


def test_reductions_that_are_not_kept_give_the_same_result(monkeypatch):
    monkeypatch.setattr(inducing, "KEPT_ELEMENTS", 150)
    inputs, Z = inputs_of("inducing")
    assert_matches_naive(draw(inputs), Z)


def test_tasks_that_span_several_panels_and_batches(monkeypatch):
    monkeypatch.setattr("botorch_empirical.gaussian.panels.MAX_WIDTH", 4)
    monkeypatch.setattr(inducing, "BATCH_ELEMENTS", 250)
    assert_matches_naive(draw([points(11) for _ in range(5)]), points(8))


@pytest.mark.parametrize("tasks", [3, 9])
def test_a_shared_grid_seen_through_inducing_points(tasks):
    assert_matches_naive(draw([points(11)] * tasks), points(5))


def test_long_tasks_of_repeats_are_exact_in_blocks(monkeypatch):
    monkeypatch.setattr("botorch_empirical.em.layout.MAX_EXACT_ROWS", 12)
    monkeypatch.setattr(inducing, "MAX_EXACT_ROWS", 12)
    monkeypatch.setattr(inducing, "BLOCK_ROWS", 7)
    assert_matches_naive(draw([points(5).repeat(6, 1)] * 3))


@given(st.sampled_from(list(LAYOUTS)), st.integers(0, 2**16))
def test_unregularised_likelihood_never_falls(layout, seed):
    torch.manual_seed(seed)
    with torch.no_grad():
        _, record = run_em(layout_of(layout)[1], EMOptions(12))
    assert torch.tensor(record.objective, dtype=torch.float64).diff().min() > -1e-10


@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_distances_are_each_tasks_density(name):
    datasets, layout = layout_of(name)
    assert type(layout).__name__ == LAYOUTS[name]
    moments = run_em(layout, EMOptions(2))[0]
    normals = [
        marginal(d, *modules(0.3), layout.Z, *moments, 0.05)[0] for d in datasets
    ]
    expected = [n.log_prob(d.Y[:, 0]) for n, d in zip(normals, datasets, strict=True)]
    found = layout.distances(moments).log_likelihood(layout.sizes)
    assert_close(found, torch.stack(expected), **TIGHT)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_shifts_are_each_tasks_posterior_mean(name, steps):
    datasets, layout = layout_of(name)
    mu, Sigma = moments = run_em(layout, EMOptions(steps))[0]
    for data, shift in zip(datasets, layout.shifts(moments), strict=True):
        normal, W = marginal(data, *modules(0.3), layout.Z, mu, Sigma, 0.05)
        alpha = normal.precision_matrix @ (data.Y[:, 0] - normal.mean)
        assert_close(shift, Sigma @ W.T @ alpha, **TIGHT)


@pytest.mark.parametrize("name, tasks", [(n, 6) for n in LAYOUTS] + [("prefix", 50)])
@torch.no_grad()
def test_weights_count_like_copies_of_a_task(name, tasks):
    datasets, layout = layout_of(name, tasks)
    counts = torch.arange(len(datasets)) % 3
    copies = [d for d, n in zip(datasets, counts, strict=True) for _ in range(n)]
    copied = build_layout(pack(copies), *modules(0.3), 0.05, layout.Z)
    weighted = run_em(layout, EMOptions(3), weights=counts.double())
    plain = run_em(copied, EMOptions(3))
    assert_close(weighted[0], plain[0], **TIGHT)
    assert weighted[1].objective == pytest.approx(plain[1].objective)


@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_pull_scales_a_tasks_precision(name):
    """With its precision times u, a task is one whose residuals are sqrt(u) larger."""
    datasets, layout = layout_of(name)
    ones = torch.ones(len(datasets), dtype=torch.float64)
    doubled = pack([ExperimentDataset(d.X, 2 * d.Y) for d in datasets])
    other = build_layout(doubled, *modules(0.3), 0.05, layout.Z)
    pulled, plain = (
        maximize(layout.base, which.expect(layout.base, w), w, layout.base, EMOptions())
        for which, w in [
            (layout, Weights(ones, 4 * ones)),
            (other, Weights(ones, ones)),
        ]
    )
    assert_close([2 * pulled.mu, pulled.Sigma], list(plain), **TIGHT)


@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_warm_start_resumes(name):
    layout = layout_of(name)[1]
    halfway = run_em(layout, EMOptions(2))[0]
    resumed = run_em(layout, EMOptions(2), halfway)[0]
    assert_close(resumed, run_em(layout, EMOptions(4))[0], **TIGHT)


@pytest.mark.parametrize("name, tasks", [(n, 5) for n in LAYOUTS] + [("prefix", 26)])
def test_gradients_flow_through_em(name, tasks):
    inputs, Z = inputs_of(name, tasks, size=6)
    datasets, base = draw(inputs), modules(0.3)
    noise = torch.tensor(0.05, dtype=torch.float64, requires_grad=True)
    options = {"use_mean_prior": True, "covariance_shrinkage": 0.1}
    layout = build_layout(pack(datasets), *base, noise, Z)
    leaves = [noise, *base[0].parameters(), *base[1].parameters()]
    ours = run_em(layout, EMOptions(2, **options))[0]
    theirs = naive_em(datasets, *base, layout.Z, noise, 2, **options)
    gradients = [
        torch.autograd.grad(mu.square().sum() + Sigma.square().sum(), leaves)
        for mu, Sigma, *_ in (ours, theirs)
    ]
    assert_close(*gradients, atol=1e-6, rtol=1e-6)
