from copy import deepcopy

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch.testing import assert_close

from botorch_empirical import ExperimentDataset, InputError, pretrain_em_prior
from botorch_empirical.em import layout
from tests.em.histories import draw, held_out, inputs_of, modules, points

PLAIN = {"likelihood_noise": 0.01, "covariance_shrinkage": 0.0}


def in_units(datasets, scale, shift=0.0):
    return [ExperimentDataset(d.X, scale * (d.Y + shift)) for d in datasets]


def curves(count, steps=25):
    """Saturating curves with noise, each cut off at a random step."""
    X = torch.linspace(0, 1, steps, dtype=torch.float64)[:, None]
    Y = (
        80
        + 5 * torch.randn(count, 1, 1)
        - 20 * (-X * (3 + 9 * torch.rand(count, 1, 1))).exp()
    )
    Y += 0.5 * torch.randn_like(Y)
    stops = [steps, *torch.randint(4, steps + 1, (count - 1,)).tolist()]
    return [ExperimentDataset(X[:n], y[:n]) for y, n in zip(Y, stops, strict=True)]


@pytest.mark.parametrize("arrangement", ["grid", "ragged", "scattered", "inducing"])
def test_defaults_are_calibrated_and_beat_the_base_prior(arrangement):
    grid = points(50)
    inputs = {
        "grid": [grid] * 60,
        "ragged": [grid[torch.randperm(50)[:25]] for _ in range(60)],
    }.get(arrangement, [points(20) for _ in range(60)])
    tasks = draw(inputs, noise=0.04, trend=2.0)
    Z = points(20) if arrangement == "inducing" else None
    prior = pretrain_em_prior(tasks[:12], *modules(), inducing_points=Z)
    base = pretrain_em_prior(tasks[:12], *modules(), num_em_iterations=0)
    score, coverage = held_out(tasks[12:], prior)
    assert 0.92 < coverage < 0.98
    assert score > held_out(tasks[12:], base)[0]
    assert 0.02 < prior.likelihood_noise < 0.08


@pytest.mark.parametrize("tolerance", [1e-6, None])
def test_more_iterations_do_not_ruin_the_default(tolerance):
    grid = points(60)
    tasks = draw([grid[torch.randperm(60)[:20]] for _ in range(50)], trend=1.0)

    def score(steps, **options):
        options |= {"num_em_iterations": steps, "em_convergence_tol": tolerance}
        return held_out(
            tasks[10:], pretrain_em_prior(tasks[:10], *modules(), **options)
        )[0]

    assert score(64) > score(1) - 0.1
    assert score(64, **PLAIN) < score(1) - 1


@pytest.mark.parametrize("noise", [None, 1e-4])
def test_curves_start_soundly_from_an_unfitted_smooth_kernel(noise):
    tasks, base = curves(260), (ConstantMean(), ScaleKernel(MaternKernel()))
    prior = pretrain_em_prior(tasks[:200], *base, noise)
    score, coverage = held_out(tasks[200:], prior)
    assert score > -1.4  # the noise alone allows -0.73
    assert 0.9 < coverage < 0.98
    assert noise or 0.15 < prior.likelihood_noise < 0.4


def test_a_diverged_curve_is_left_out():
    tasks = curves(30)
    wild = ExperimentDataset(tasks[0].X, tasks[0].Y * (12 * tasks[0].X).exp())
    clean, spoilt = (
        pretrain_em_prior(h, *modules(d=1)) for h in (tasks, [*tasks, wild])
    )
    assert spoilt.convergence.left_out == (30,)
    assert_close(spoilt.Sigma_inducing, clean.Sigma_inducing)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize(
    "kernel", [ScaleKernel(RBFKernel()), MaternKernel()], ids=["scaled", "bare"]
)
def test_defaults_are_calibrated_in_any_units(scale, kernel):
    tasks = in_units(draw([points(15) for _ in range(70)]), scale, shift=80)
    prior = pretrain_em_prior(tasks[:30], ConstantMean(), kernel)
    assert 0.91 < held_out(tasks[30:], prior)[1] < 0.98


def test_small_units_do_not_pass_for_convergence():
    tasks = in_units(draw(inputs_of("ragged")[0]), 1e-7)
    prior = pretrain_em_prior(
        tasks, *modules(outputscale=1e-14), 1e-16, covariance_shrinkage=0
    )
    assert prior.convergence.iterations == 16


@pytest.mark.parametrize("case", ["one task", "constant", "levels", "one point"])
def test_falls_back_to_the_kernel_with_nothing_to_learn(case):
    X = points(30)
    tasks = {
        "one task": draw([X], 0.2),
        "constant": [ExperimentDataset(X, 0 * X[:, :1] + 3)] * 4,
        "levels": [ExperimentDataset(X, 0 * X[:, :1] + i) for i in range(4)],
        "one point": draw([X[:1]]),
    }[case]
    prior = pretrain_em_prior(tasks, *modules(0.2))
    assert_close(prior.Sigma_inducing, prior.covar_module(prior.X_inducing).to_dense())
    assert prior.Sigma_inducing.diagonal().min() > 0.5
    assert prior.likelihood_noise > 0


@pytest.mark.parametrize("count", [2, 3])
def test_very_few_tasks_are_not_overconfident(count):
    tasks = draw([points(30)] * 40, 0.25)
    assert (
        held_out(tasks[count:], pretrain_em_prior(tasks[:count], *modules(0.25)))[1]
        > 0.9
    )


def test_known_noise_is_passed_on_to_new_tasks():
    tasks = [ExperimentDataset(d.X, d.Y, 0 * d.Y + 0.01) for d in draw([points(9)] * 5)]
    assert pretrain_em_prior(tasks, *modules()).likelihood_noise == pytest.approx(0.01)


def test_zero_noise_keeps_the_covariance_valid():
    prior = pretrain_em_prior(draw([points(12)] * 2), *modules(), likelihood_noise=0.0)
    assert torch.linalg.eigvalsh(prior.Sigma_inducing).min() > 0


def test_tasks_of_one_point():
    grid = torch.tensor([[0.0, 0.0], [0.3, 1.0], [0.8, 0.0]]).double()
    tasks = draw([grid[i % 3, None] for i in range(90)], trend=3.0)
    averages = torch.cat([data.Y for data in tasks]).view(30, 3).mean(0)
    assert_close(
        pretrain_em_prior(tasks, *modules()).mu_inducing, averages, atol=0.3, rtol=0
    )


def test_mean_prior_shrinks_to_the_mean_module():
    tasks = in_units(draw([points(8)] * 3), 1.0, shift=80)
    prior = pretrain_em_prior(
        tasks, *modules(constant=80.0), use_mean_prior=True, **PLAIN
    )
    assert (prior.mu_inducing - 80).abs().max() < 2


def test_reordered_and_near_equal_rows_are_one_grid():
    tasks = draw([points(9)] * 4)
    orders = [torch.randperm(9) for _ in tasks]
    moved = [
        ExperimentDataset(d.X[order] + 1e-14 * points(9), d.Y[order])
        for d, order in zip(tasks, orders, strict=True)
    ]
    exact, near = (pretrain_em_prior(h, *modules(), **PLAIN) for h in (tasks, moved))
    assert_close(near.Sigma_inducing, exact.Sigma_inducing)


def test_float32_is_estimated_in_float64():
    single = [ExperimentDataset(d.X.float(), d.Y.float()) for d in curves(8)]
    double = [ExperimentDataset(d.X.double(), d.Y.double()) for d in single]
    base = ConstantMean(), ScaleKernel(RBFKernel())
    low, high = (pretrain_em_prior(h, *base, **PLAIN) for h in (single, double))
    assert low.Sigma_inducing.dtype == torch.float64
    assert torch.equal(low.Sigma_inducing, high.Sigma_inducing)


def test_leaves_no_graph_and_changes_nothing():
    inputs, Z = inputs_of("inducing")
    tasks, base = in_units(draw(inputs), 100, shift=9), modules()
    before, state = deepcopy([m.state_dict() for m in base]), torch.get_rng_state()
    first, second = (pretrain_em_prior(tasks, *base, None, Z) for _ in range(2))
    assert not (first.mu_inducing.requires_grad or first.Sigma_inducing.requires_grad)
    assert torch.equal(first.Sigma_inducing, second.Sigma_inducing)
    assert torch.equal(state, torch.get_rng_state())
    assert_close([m.state_dict() for m in base], before, atol=0, rtol=0)
    assert first.X_inducing.data_ptr() != Z.data_ptr()


def test_convergence_is_recorded():
    tasks, history = draw([points(4)] * 30), []
    short = pretrain_em_prior(tasks, *modules(), num_em_iterations=2, **PLAIN)
    full = pretrain_em_prior(
        tasks, *modules(), num_em_iterations=500, iteration_history=history, **PLAIN
    )
    assert (short.convergence.converged, short.convergence.iterations) == (False, 2)
    assert (
        full.convergence.converged and len(history) == full.convergence.iterations < 500
    )
    assert_close(history[1], (short.mu_inducing, short.Sigma_inducing))
    assert_close(history[-1], (full.mu_inducing, full.Sigma_inducing))


def test_many_distinct_inputs_get_inducing_points(monkeypatch):
    monkeypatch.setattr(layout, "MAX_UNSHARED_POINTS", 50)
    monkeypatch.setattr(layout, "DEFAULT_INDUCING_POINTS", 12)
    scattered, shared = draw([points(20) for _ in range(4)]), draw([points(60)] * 4)
    assert len(pretrain_em_prior(scattered, *modules()).X_inducing) == 12
    assert len(pretrain_em_prior(shared, *modules(), **PLAIN).X_inducing) == 60


def test_refuses_too_many_reference_points():
    X = points(layout.MAX_POINTS + 1)
    tasks = [ExperimentDataset(X, X[:, :1])]
    with pytest.raises(InputError, match="6,001 distinct inputs.*enable_interpolation"):
        pretrain_em_prior(tasks, *modules(), enable_interpolation=False)
    with pytest.raises(InputError, match="6,001 inducing points"):
        pretrain_em_prior(tasks, *modules(), inducing_points=X)


@pytest.mark.parametrize(
    "name, value",
    [
        ("likelihood_noise", -1.0),
        ("likelihood_noise", torch.nan),
        ("likelihood_noise", torch.ones(2)),
        ("covariance_shrinkage", -0.1),
        ("covariance_shrinkage", 1.5),
        ("covariance_shrinkage", "most"),
        ("num_em_iterations", -1),
        ("num_em_iterations", 2.5),
        ("em_convergence_tol", -1.0),
        ("init_mode", "random"),
        ("iw_nu", 3.0),
        ("inducing_points", torch.rand(4, 3)),
        ("inducing_points", torch.rand(0, 2)),
        ("inducing_points", torch.full((4, 2), torch.nan)),
        ("mean_module", RBFKernel()),
        ("covar_module", ScaleKernel(RBFKernel(ard_num_dims=3))),
        ("covar_module", RBFKernel(batch_shape=torch.Size([2]))),
    ],
)
def test_bad_arguments_are_named(name, value):
    mean, kernel = modules()
    given = {"mean_module": mean, "covar_module": kernel, "use_covar_prior": True}
    with pytest.raises(InputError, match=name):
        pretrain_em_prior(draw([points(6)] * 3), **given | {name: value})


def test_nan_is_located():
    tasks = draw([points(6)] * 3)
    tasks[2].Y[4] = torch.nan
    with pytest.raises(InputError, match="task 2, row 4"):
        pretrain_em_prior(tasks, *modules())


@pytest.mark.parametrize("layout", ["grid", "prefix", "ragged", "inducing"])
def test_runs_with_deterministic_algorithms_only(layout):
    inputs, Z = inputs_of(layout)
    given = draw(inputs), *modules(), 0.05, Z
    expected = pretrain_em_prior(*given).Sigma_inducing
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(pretrain_em_prior(*given).Sigma_inducing, expected)
    finally:
        torch.use_deterministic_algorithms(False)
