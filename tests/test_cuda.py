"""Every entry point gives on a GPU the results that it gives on the CPU."""

import warnings
from functools import cache, partial

import optuna
import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.get_sampler import get_sampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch.testing import assert_close

import botorch_empirical as be
from botorch_empirical import plotting
from botorch_empirical.integrations.optuna import EmpiricalSampler
from tests.bowls import BOX, OPTIMUM, bowl, bowls, forecast
from tests.curves.simulated import STEPS, cut_off, losses, two_outputs
from tests.em.histories import draw, inputs_of, modules, points
from tests.integrations.test_ax import new_client, run
from tests.tuning import ask, excess, loss, past_runs, prior_of, runs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
LAYOUTS = ["grid", "prefix", "ragged", "repeats", "inducing"]


def moved(value, device=GPU):
    if isinstance(value, list | tuple):
        return [moved(part, device) for part in value]
    if isinstance(value, be.ExperimentDataset):
        return be.ExperimentDataset(*moved([value.X, value.Y, value.Yvar], device))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def agree(function, *inputs, tolerance=1e-6):
    """The function's tensors follow its inputs, whatever the default device."""
    expected = function(*inputs)
    for default, device in ("cpu", GPU), (GPU, GPU), (GPU, "cpu"):
        with torch.device(default):
            found = function(*moved(inputs, device))
        for ours, theirs in zip(found, expected, strict=True):
            assert not isinstance(ours, torch.Tensor) or ours.device.type == device
            assert_close(moved(ours, "cpu"), theirs, atol=tolerance, rtol=tolerance)


def copied_to(device, prior, folder):
    prior.save(folder / "prior")
    return type(prior).load(folder / "prior", device=device)


def with_noise(history):
    return [be.ExperimentDataset(d.X, d.Y, 0.01 + 0 * d.Y) for d in history]


def with_second_output(history):
    return [
        be.ExperimentDataset(d.X, torch.cat([d.Y, -d.Y * d.X[:, :1]], 1))
        for d in history
    ]


def off_grid(count):
    X = torch.rand(count, 12, 1, dtype=torch.float64).sort(1).values
    return list(map(be.ExperimentDataset, X, losses(count, X), strict=True))


HISTORIES = {
    "scattered": lambda: bowls(9),
    "many points": lambda: bowls(9, 90),
    "known noise": lambda: with_noise(bowls(9)),
    "two outputs": lambda: with_second_output(bowls(9)),
    "one task": lambda: bowls(2),
    "constant": lambda: [be.ExperimentDataset(d.X, 0 * d.Y) for d in bowls(3)],
    "curves": lambda: cut_off(losses(61)),
    "complete curves": lambda: [be.ExperimentDataset(STEPS, y) for y in losses(61)],
    "irregular curves": lambda: off_grid(41),
    "joint curves": lambda: cut_off(two_outputs(46)),
}


@cache
def fitted(name):
    """A prior from the CPU, its history, and a new task."""
    torch.manual_seed(0)
    *history, new = HISTORIES[name]()
    return be.fit_prior(history, progress=False), history, new


@cache
def em_prior():
    return be.pretrain_em_prior(bowls(), *modules(), 0.05, bowl(0).X)


@pytest.mark.parametrize("estimator", [be.pretrain_em_prior, be.coordinate_ascent_em])
@pytest.mark.parametrize("noise, shrinkage", [(0.05, 0.1), (None, "auto")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_em(estimator, noise, shrinkage, layout):
    def estimate(history, Z):
        options = {"inducing_points": Z, "covariance_shrinkage": shrinkage}
        prior = estimator(history, *modules(), noise, **options)
        return prior.mu_inducing, prior.Sigma_inducing, prior.likelihood_noise

    inputs, Z = inputs_of(layout, tasks=50)
    agree(estimate, draw(inputs), Z, tolerance=1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_em_with_large_matrices(shared):
    def estimate(history, Z):
        prior = be.pretrain_em_prior(
            history, *modules(), 0.05, Z, covariance_shrinkage=0.1
        )
        return prior.mu_inducing, prior.Sigma_inducing

    inputs = [points(300)] * 4 if shared else [points(300) for _ in range(4)]
    agree(estimate, draw(inputs), None if shared else points(20))


def test_moving_inducing_points():
    def estimate(history):
        options = {"optimize_inducing_points": True, "mll_adam_steps": 5}
        return [be.coordinate_ascent_em(history, *modules(), **options).X_inducing]

    agree(estimate, draw([points(8) for _ in range(6)]), tolerance=1e-3)


def test_kernel_fits_and_divergence():
    def fit(history, X, mu, Sigma):
        mean, kernel, noise, _ = be.fit_pooled(history, *modules())
        be.fit_kernel_to_em_prior(mean, kernel, X, mu, Sigma)
        model = SingleTaskGP(X, mu[:, None])
        fit_gpytorch_mll(be.KLPriorFitMLL(model.likelihood, model, X, mu, Sigma))
        K, flat = kernel(X).to_dense(), torch.ones_like(Sigma)
        pairs = (Sigma, K), (flat, 2 * flat)
        divergences = [be.kl_divergence_mvn(mu, p, mu + 1, q) for p, q in pairs]
        return noise, K, model.covar_module.lengthscale, *divergences

    X = points(12)
    Sigma = modules(0.2)[1](X).to_dense().detach()
    agree(fit, bowls(), X, X[:, 0], Sigma, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_em_model_follows_its_data_and_not_its_prior(dtype):
    def predict(X, Y):
        model = em_prior().condition(X[:5], Y[:5])
        there = em_prior().condition(*moved([X[:5], Y[:5]], "cpu")).to(X)
        posterior = model.posterior(X[5:, None])
        score = LogExpectedImprovement(model, Y.mean())(X[5:, None])
        return posterior.mean, posterior.variance, there.posterior(X).mean, score.exp()

    agree(predict, bowl(100).X.to(dtype), bowl(100).Y.to(dtype), tolerance=1e-2)


@pytest.mark.parametrize("through_em", [False, True])
def test_marginal_likelihood(through_em):
    def fit(history):
        X, Y, parts = history[0].X, history[0].Y, (history, *modules())
        options = {
            "likelihood_noise": 0.05,
            "num_em_iterations": 2,
            "inducing_points": X,
        }
        if through_em:
            model = be.EMEmpiricalGaussianProcess(X, Y, None, *parts, **options)
        else:
            prior = be.pretrain_em_prior(*parts, **options)
            model = be.EMEmpiricalGaussianProcess(X, Y, prior, freeze_pretrained=False)
        mll = be.EMEmpiricalMarginalLogLikelihood(model.likelihood, model)
        return mll(), fit_gpytorch_mll(mll)()

    agree(fit, draw([points(8) for _ in range(6)]), tolerance=0.02)


@pytest.mark.parametrize("name", HISTORIES)
def test_fit_prior(name):
    def fit(history, new):
        prior = be.fit_prior(history, progress=False)
        return [prior.condition(new.X[:4], new.Y[:4]).posterior(new.X).mean]

    agree(fit, *fitted(name)[1:], tolerance=0.01)


@pytest.mark.parametrize("name", HISTORIES)
def test_a_loaded_prior_predicts_and_suggests(name, tmp_path):
    def use(new):
        prior, X, Y = copied_to(new.X.device, fitted(name)[0], tmp_path), new.X, new.Y
        Yvar = None if new.Yvar is None else new.Yvar[:2]
        posterior = prior.condition(X[:2], Y[:2], Yvar).posterior(
            X, observation_noise=True
        )
        draws = get_sampler(posterior, torch.Size([8]), seed=0)(posterior)
        found = be.suggest(prior, X[:2], Y[:2], q=2, pending=X[2:3])
        assert found.device == draws.device == X.device and draws.isfinite().all()
        chosen = be.suggest(prior, X[:2], Y[:2], candidates=X)
        return (
            posterior.mean,
            posterior.variance,
            prior.condition().posterior(X).mean,
            chosen,
        )

    agree(use, fitted(name)[2], tolerance=1e-4)


@pytest.mark.parametrize("prior_on, data_on", [("cpu", GPU), (GPU, "cpu")])
def test_prior_and_data_on_different_devices(prior_on, data_on, tmp_path):
    for name in "scattered", "curves":
        prior, new = (
            copied_to(prior_on, fitted(name)[0], tmp_path),
            moved(fitted(name)[2], data_on),
        )
        assert be.suggest(prior, new.X[:2], new.Y[:2]).device == new.X.device
        expected = forecast(*fitted(name)[::2], seen=2)
        assert_close(forecast(prior, new, seen=2).cpu(), expected)
        assert prior.condition(new.X, new.Y).train_targets.device == new.X.device
        expected = be.check_prior(fitted(name)[0], [fitted(name)[2]]).spread
        assert be.check_prior(prior, [new]).spread == pytest.approx(expected)
    stop = be.StopRule(prior).should_stop(range(len(new.Y)), new.Y[:, 0], 1.0)
    dense = be.LowRankPrior.fit(moved(fitted("complete curves")[1], prior_on))
    mean = dense.condition(new.X, new.Y).posterior(new.X).mean
    assert stop.device == mean.device == new.X.device


def test_own_loop():
    prior, new = be.fit_prior(moved(bowls()), BOX, progress=False), moved(bowl(100))
    model = prior.condition(new.X, new.Y)
    score = qLogExpectedImprovement(
        model, model.target_score, posterior_transform=model.score_transform
    )
    batch, _ = optimize_acqf(score, prior.bounds, 2, 2, 64)
    for x in be.suggest(prior)[0], batch[0]:
        assert x.device.type == GPU and (x.cpu() - OPTIMUM).norm() < 0.3
    fantasy = model.fantasize(batch, SobolQMCNormalSampler(torch.Size([3])))
    assert fantasy.posterior(batch).mean.shape == (3, 2, 1)
    paths = draw_matheron_paths(model, torch.Size([256]))(new.X)
    assert_close(paths.mean(0), model.posterior(new.X).mean[:, 0], atol=0.3, rtol=0)


def failing(table):
    return table.assign(loss=table["loss"].where(table["rate"] < 0.1))


@pytest.mark.parametrize("default, device", [("cpu", GPU), (GPU, GPU), (GPU, "cpu")])
def test_tables_and_optuna(default, device):
    past, seen, pool = failing(past_runs()), failing(runs(0, 8)), runs(20)
    expected = be.suggest(prior_of(past), seen, candidates=pool)
    with torch.device(default):
        prior = prior_of(past).to(device)
        assert be.suggest(prior, seen, candidates=pool).equals(expected)
        assert excess(be.suggest(prior, seen, q=2)).min() < 0.5
        study = optuna.create_study(sampler=EmpiricalSampler(prior, seed=0))
        study.optimize(lambda trial: loss(ask(trial)), n_trials=4)
    assert excess(study.best_params) < 0.5


@pytest.mark.parametrize("default, device", [("cpu", GPU), (GPU, GPU), (GPU, "cpu")])
def test_ax(default, device, tmp_path):
    with torch.device(default):
        client = new_client(prior=prior_of(past_runs()).to(device))
        tried = run(client, 2)
        client.save_to_json_file(str(tmp_path / "client.json"))
        tried += run(type(client).load_from_json_file(str(tmp_path / "client.json")), 2)
    assert min(map(excess, tried)) < 0.5


@pytest.mark.parametrize("name", ["curves", "irregular curves"])
def test_stopping(name, tmp_path):
    def decide(steps, Y):
        rule = be.StopRule(copied_to(Y.device, fitted(name)[0], tmp_path))
        return rule.probability_of_beating(steps, Y, 1.0), rule.should_stop(
            steps, Y, 1.5
        )

    agree(decide, STEPS[:6, 0], losses(5, seed=1)[:, :6, 0])


def test_low_rank_forecasts():
    def predict(series):
        windows = be.sliding_windows(series, 30)
        X, em = windows[0].X, be.pretrain_em_prior(windows, *modules(d=1))
        priors = be.LowRankPrior.fit(windows, rank=5), be.LowRankPrior.from_em(em)
        return [
            p.condition(X[:20], series[-20:, None]).posterior(X).mean for p in priors
        ]

    agree(
        predict,
        (torch.arange(200) / 5).sin().double() + 0.1 * torch.randn(200),
        tolerance=0.01,
    )


@pytest.mark.parametrize("name", ["scattered", "curves", "em"])
def test_scores_and_checks(name, tmp_path):
    def judge(datasets, on_grid):
        prior = copied_to(datasets[0].X.device, original, tmp_path)
        table = be.compare_priors({"a": prior, "b": prior}, datasets).to_dataframe()
        state = torch.cuda.get_rng_state()
        check, paths = be.check_prior(prior, datasets), be.check_paths(prior, on_grid)
        assert 0 < paths.p_value <= 1 and state.equal(torch.cuda.get_rng_state())
        return table.iloc[0, 0], check.bias, check.spread, be.prior_size(prior).bits

    original, history, _ = fitted(name) if name != "em" else (em_prior(), bowls(), None)
    X = max((data.X for data in history), key=len)
    on_grid = [be.ExperimentDataset(X, torch.randn_like(X[:, :1])) for _ in range(8)]
    agree(judge, history[:6], on_grid, tolerance=1e-3)


def test_kernel_choice_and_groups():
    def choose(history):
        choice = be.select_kernel(
            history, {"rbf": ScaleKernel(RBFKernel()), "matern": modules()[1]}
        )
        groups = be.compare_groups(history, [0, 1] * 4)
        return (
            choice.prior.mu_inducing.mean(),
            float(choice.best == "rbf"),
            groups.p_value,
        )

    agree(choose, bowls(8, 12), tolerance=0.02)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_samples(linear, dtype):
    def compare(X, Y):
        loss, X = (
            be.MkMmdLoss(perform_linear_approximation=linear),
            X.clone().requires_grad_(),
        )
        loss.optimize_betas(X, Y)
        labels, value = torch.arange(len(X), device=X.device) % 3, loss(X, Y)
        rates = be.coding_rate(X, 0.5), be.coding_rate_reduction(X, labels, 0.5)
        return value, *torch.autograd.grad(value, X), be.mmd_test(X, Y).p_value, *rates

    agree(
        compare,
        torch.randn(60, 4, dtype=dtype),
        torch.randn(80, 4, dtype=dtype) + 0.2,
        tolerance=1e-3,
    )


def test_plots(tmp_path):
    from matplotlib.figure import Figure

    ranked, curves, em = (
        copied_to(GPU, p, tmp_path)
        for p in (fitted("scattered")[0], fitted("curves")[0], em_prior())
    )
    for plot in [
        *(partial(plotting.plot_modes, prior) for prior in (ranked, curves, em)),
        partial(plotting.plot_calibration, ranked),
        partial(plotting.plot_calibration, be.check_prior(em, moved(bowls()))),
        partial(plotting.plot_convergence, em),
        partial(
            plotting.plot_extrapolation,
            curves,
            *moved([STEPS[:6, 0], losses(1)[0, :6, 0]]),
        ),
    ]:
        assert plot(ax=Figure().add_subplot()).lines


def synchronisations(function, *inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_em_does_not_synchronise_for_each_task(layout):
    def count(tasks):
        inputs, Z = inputs_of(layout, tasks)
        estimate = partial(be.pretrain_em_prior, covariance_shrinkage=0.1)
        return synchronisations(estimate, moved(draw(inputs)), *modules(), 0.05, Z)

    assert 0 < count(1000) < count(200) + 200


@pytest.mark.parametrize("make", [partial(bowls, n=8), lambda K: cut_off(losses(K))])
def test_fit_prior_does_not_synchronise_for_each_task(make):
    fit = partial(be.fit_prior, progress=False)
    few, many = (synchronisations(fit, moved(make(K))) for K in (500, 4000))
    assert 0 < many < few + 3500 / 2
