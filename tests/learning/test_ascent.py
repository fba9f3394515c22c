import pytest
import torch
from gpytorch.kernels import MaternKernel
from gpytorch.means import ConstantMean
from torch.testing import assert_close

from botorch_empirical import (
    EMEmpiricalGaussianProcess,
    ExperimentDataset,
    InputError,
    coordinate_ascent_em,
    pretrain_em_prior,
)
from tests.em.histories import draw, held_out, modules, points

TRUTH = [0.15, 1.2]
PLAIN = {"likelihood_noise": 0.01, "covariance_shrinkage": 0.0}


def scattered(tasks=10, size=20):
    return draw([points(size + i % 3) for i in range(tasks)], TRUTH)


def ratio(kernel):
    """The larger factor by which a lengthscale is off."""
    return (
        (kernel.base_kernel.lengthscale / torch.tensor(TRUTH)).log().abs().max().exp()
    )


@pytest.mark.parametrize("layout", ["grid", "scattered"])
def test_recovers_lengthscales(layout):
    history = draw([points(50)] * 30, TRUTH) if layout == "grid" else scattered(30, 50)
    mean, kernel = modules(0.7)
    Z = None if layout == "grid" else points(40)
    prior = coordinate_ascent_em(history, mean, kernel, inducing_points=Z)
    assert ratio(kernel) < 1.5
    assert_close(prior.covar_module.state_dict(), kernel.state_dict())
    assert prior.covar_module is not kernel


@pytest.mark.parametrize("options", [{}, PLAIN], ids=str)
def test_learns_from_scattered_data_without_inducing_points(options):
    mean, kernel = modules(0.7)
    coordinate_ascent_em(scattered(), mean, kernel, **options)
    assert ratio(kernel) < 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        PLAIN,
        {"inducing_points": None},
        {"use_mean_prior": True, "use_covar_prior": True, "init_mode": "naive"},
        {"mll_dataset_subsample": 1},
        {"mll_use_adam": True, "mll_adam_steps": 5, "mll_adam_lr": 3.0},
    ],
    ids=str,
)
def test_no_cycle_makes_the_prior_worse(options):
    history, snapshots = scattered(6), []
    options = {"inducing_points": points(12), "container_history": snapshots} | options
    prior = coordinate_ascent_em(
        history, *modules(0.7), n_coord_ascent_iterations=3, **options
    )
    scores = torch.tensor([held_out(history, snapshot)[0] for snapshot in snapshots])
    assert len(scores) == 4 and scores.diff().min() > -1e-5 and scores[-1] > scores[0]
    assert torch.equal(snapshots[-1].Sigma_inducing, prior.Sigma_inducing)
    kernels = {id(p.covar_module) for p in (*snapshots, prior)}
    assert (
        len(kernels)
        == len({p.Sigma_inducing.data_ptr() for p in (*snapshots, prior)})
        == 5
    )


def test_the_first_snapshot_is_plain_em():
    history, snapshots, options = (
        scattered(),
        [],
        PLAIN | {"inducing_points": points(12)},
    )
    coordinate_ascent_em(history, *modules(), container_history=snapshots, **options)
    expected = pretrain_em_prior(history, *modules(), **options)
    assert_close(snapshots[0].Sigma_inducing, expected.Sigma_inducing)


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("adam", [None, False])
def test_inducing_points_move_within_the_data(given, adam):
    history, snapshots = scattered(6), []
    Z = 0.3 + 0.2 * points(6) if given else None
    options = {"mll_use_adam": adam, "mll_adam_steps": 15, "mll_max_iter": 10}
    prior = coordinate_ascent_em(
        history,
        *modules(),
        inducing_points=Z,
        optimize_inducing_points=True,
        container_history=snapshots,
        **options,
        **PLAIN,
    )
    assert (prior.X_inducing - snapshots[0].X_inducing).abs().max() > 0.01
    assert 0 <= prior.X_inducing.min() < prior.X_inducing.max() <= 1
    assert not prior.X_inducing.requires_grad
    assert Z is None or torch.equal(Z, snapshots[0].X_inducing)


@pytest.mark.parametrize("adam", [False, True])
def test_subsampling_keeps_each_task_with_its_inputs(adam):
    mean, kernel = modules(0.7)
    options = {"mll_dataset_subsample": 8, "mll_use_adam": adam, "mll_adam_steps": 20}
    coordinate_ascent_em(
        scattered(16, 30), mean, kernel, inducing_points=points(15), **options
    )
    assert ratio(kernel) < 2


@pytest.mark.parametrize("scaled", [True, False])
def test_kernel_and_em_share_the_outcomes_scale(scaled):
    raw = [ExperimentDataset(d.X, 1000 * (d.Y + 80)) for d in scattered(50)]
    base = modules() if scaled else (ConstantMean(), MaternKernel(ard_num_dims=2))
    prior = coordinate_ascent_em(raw[:15], *base, inducing_points=points(15))
    assert 0.9 < held_out(raw[15:], prior)[1] < 0.98
    assert base[0].constant.item() == pytest.approx(80_000, rel=0.02)


def test_the_modules_can_be_fitted_again_after_from_pretrained():
    history, base, state = scattered(), modules(0.7), torch.get_rng_state()
    prior = pretrain_em_prior(history, *base, **PLAIN)
    EMEmpiricalGaussianProcess.from_pretrained(prior, history[0].X, history[0].Y)
    coordinate_ascent_em(history, *base, **PLAIN)
    assert ratio(base[1]) < 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "name",
    [
        "n_coord_ascent_iterations",
        "mll_max_iter",
        "mll_dataset_subsample",
        "mll_adam_lr",
    ],
)
def test_bad_arguments_are_named(name):
    with pytest.raises(InputError, match=name):
        coordinate_ascent_em(scattered(2), *modules(), **{name: -1})
