"""Every kind of model must serve wherever BoTorch takes a `SingleTaskGP`."""

import copy
import io

import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    qKnowledgeGradient,
    qLogNoisyExpectedImprovement,
)
from botorch.acquisition.multi_objective import logei
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP, SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete, optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from torch.testing import assert_close

from botorch_empirical import InputError
from tests.models.factories import CASES, points, task

QUICK = {"num_restarts": 2, "raw_samples": 16, "options": {"maxiter": 5}}


@pytest.fixture(params=CASES, ids=lambda case: case.build.__name__)
def case(request):
    return request.param


@pytest.fixture
def model(case):
    return case.build(*case.observations())


def moments(model, X=None, **options):
    X = points(5, 7, model.train_inputs[0].shape[-1]) if X is None else X
    with torch.no_grad():
        posterior = model.posterior(X, **options)
        return posterior.mean, posterior.variance


def sampler(n=16):
    return SobolQMCNormalSampler(torch.Size([n]), seed=0)


def assert_optimises(case, score, q=1):
    x, value = optimize_acqf(score, case.bounds, q=q, **QUICK)
    assert x.shape == (q, case.d) and ((x >= 0) & (x <= 1)).all()
    assert value.isfinite()


def test_is_a_single_task_gp(model):
    assert isinstance(model, SingleTaskGP)


def test_t_batches_equal_separate_calls(case, model):
    X = case.points(24, seed=3).reshape(2, 4, 3, -1)
    for q in (1, 3):
        mean, variance = moments(model, X[..., :q, :])
        assert_close((mean[1, 2], variance[1, 2]), moments(model, X[1, 2, :q]))


def test_log_ei_with_every_optimiser(case, model):
    score = LogExpectedImprovement(model, best_f=6.5)
    assert_optimises(case, score)
    choices = case.points(30, seed=4)
    x, _ = optimize_acqf_discrete(score, q=1, choices=choices)
    assert_close(x[0], choices[score(choices.unsqueeze(1)).argmax()])
    fixed = [{0: 0.0}, {0: 1.0}]
    x, _ = optimize_acqf_mixed(
        score, case.bounds, q=1, fixed_features_list=fixed, **QUICK
    )
    assert x[0, 0].item() in (0.0, 1.0)


def test_acquisition_gradient_is_right(case, model):
    X = case.test_X[:2].unsqueeze(1).clone().requires_grad_()
    assert torch.autograd.gradcheck(LogExpectedImprovement(model, best_f=6.5), X)


def test_noisy_expected_improvement(case, model):
    score = qLogNoisyExpectedImprovement(
        model, case.observations()[0], sampler=sampler()
    )
    assert_optimises(case, score, q=2)


def test_knowledge_gradient(case, model):
    inner = {"inner_sampler": sampler(4)}
    if getattr(getattr(model, "outcome_transform", None), "_is_linear", True):
        inner = {}
    score = qKnowledgeGradient(model, num_fantasies=2, sampler=sampler(2), **inner)
    assert_optimises(case, score)
    X = case.points(3, seed=5).unsqueeze(0).requires_grad_()
    assert torch.autograd.gradcheck(score, X, atol=1e-4)


def test_hypervolume_improvement_through_a_model_list(case, monkeypatch):
    # Otherwise BoTorch spends half a minute compiling an optional extension.
    monkeypatch.setattr(logei, "_load_attempted", True, raising=False)
    X, Y = case.observations()
    models = ModelListGP(case.build(X, Y), case.build(X, task(X, 101)))
    score = logei.qLogNoisyExpectedHypervolumeImprovement(models, [4.0, 4.0], X)
    assert_optimises(case, score)


@pytest.mark.parametrize("n", [0, 6])
def test_sample_paths_match_the_posterior(case, n):
    model = case.build(*case.observations(n))
    with torch.no_grad():
        paths = get_matheron_path_model(model, torch.Size([1024]))(case.test_X)
        draws = model.posterior(case.test_X).rsample(torch.Size([8192]))
    levels = torch.tensor([0.16, 0.5, 0.84], dtype=torch.float64)
    expected = draws.quantile(levels, dim=0)
    error = paths.reshape(1024, 5, 1).quantile(levels, dim=0) - expected
    assert (error.abs() < 0.3 * (expected[2] - expected[0])).all()


def test_thompson_sampling(case, model):
    assert_optimises(case, PathwiseThompsonSampling(model))


def test_more_observations_pull_the_posterior_to_them(case, model):
    mean, variance = moments(model)
    Y = mean[:1] + variance[:1].sqrt()
    updated = model.condition_on_observations(case.test_X[:1], Y)
    new_mean, new_variance = moments(updated)
    assert (new_mean[0] - Y).abs() < (mean[0] - Y).abs()
    assert new_variance[0] < variance[0]
    assert_close(moments(model), (mean, variance), rtol=0, atol=0)
    assert_close(moments(updated.train()), (new_mean, new_variance))


def test_fantasies_have_a_batch_for_each_draw(case, model):
    fantasy = model.fantasize(case.points(6, seed=9).reshape(3, 2, -1), sampler(4))
    assert fantasy.batch_shape == (4, 3)
    assert moments(fantasy)[0].shape == (4, 3, 5, 1)


def test_cross_validation_equals_separate_models(case):
    class Factory:
        def __new__(cls, **data):
            return case.build(**data)

    folds = gen_loo_cv_folds(*case.observations())
    result = batch_cross_validation(Factory, ExactMarginalLogLikelihood, folds)
    assert result.posterior.mean.shape == (6, 1, 1)
    assert result.posterior.mean.isfinite().all()
    batched = moments(case.build(folds.train_X, folds.train_Y), folds.test_X)
    alone = moments(case.build(folds.train_X[2], folds.train_Y[2]), folds.test_X[2])
    assert_close((batched[0][2], batched[1][2]), alone)


@pytest.mark.parametrize("n", [0, 1, 6])
def test_fitting_never_changes_the_prior(case, n):
    before = moments(case.build(*case.observations()))
    model = case.build(*case.observations(n))
    mll = fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    assert not mll.training
    assert moments(model)[0].isfinite().all()
    assert_close(moments(case.build(*case.observations())), before, rtol=0, atol=0)


def test_fitting_a_model_list(case):
    models = ModelListGP(
        case.build(*case.observations()), case.build(*case.observations(0))
    )
    mll = fit_gpytorch_mll(SumMarginalLogLikelihood(models.likelihood, models))
    assert not mll.training
    assert all(moments(model)[0].isfinite().all() for model in models.models)


def test_overwriting_a_model_leaves_the_prior_alone(case, model):
    before = moments(model)
    for value in model.state_dict().values():
        value.copy_(torch.zeros_like(value))
    assert_close(moments(case.build(*case.observations())), before, rtol=0, atol=0)


def test_known_noise_is_used(case):
    if case.build.__name__ == "transformed_model":
        pytest.skip("BoTorch's Log transform takes no noise variances")
    X, Y = case.observations()
    exact, vague = (case.build(X, Y, torch.full_like(Y, v)) for v in (1e-8, 1.0))
    assert_close(moments(exact, X)[0], Y, atol=1e-2, rtol=0)
    assert (moments(exact, X)[1] < moments(vague, X)[1]).all()
    assert exact.fantasize(case.test_X[:2], sampler(4)).batch_shape == (4,)
    empty = case.build(X[:0], Y[:0], Y[:0])
    assert moments(empty, observation_noise=True)[1].isfinite().all()


def test_state_dict_holds_the_whole_prior(case, model):
    other = case.build(*case.observations())
    for name, value in other.state_dict().items():
        if (
            name.startswith(("mean_module", "covar_module"))
            and value.is_floating_point()
        ):
            value.mul_(1.5 if name.endswith(("factor", "steps")) else 0.9)
    assert not torch.allclose(moments(other)[0], moments(model)[0])
    other.load_state_dict(model.state_dict())
    assert_close(moments(other), moments(model))


def test_copies_predict_the_same(model):
    expected = moments(model)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_close(moments(twin), expected, rtol=0, atol=0)


def test_single_precision(case, model):
    expected = moments(model)
    actual = moments(model.to(torch.float32), case.test_X.float())
    assert actual[0].dtype == torch.float32
    assert_close(actual, expected, check_dtype=False, rtol=2e-2, atol=1e-3)
    assert model.train().train_inputs[0].dtype == torch.float32


@pytest.mark.parametrize("n", [0, 1, 4])
def test_zero_one_or_constant_observations(case, n):
    X, Y = case.observations(n)
    model = case.build(X, torch.full_like(Y, 6.0))
    mean, variance = moments(model)
    assert mean.isfinite().all() and variance.isfinite().all() and (variance > 0).all()
    assert_optimises(case, LogExpectedImprovement(model, best_f=6.0))


def test_bad_observations_are_named(case, model):
    X, Y = case.observations()
    with pytest.raises(InputError, match="shape|rows"):
        case.build(X, Y[:-1])
    with pytest.raises(InputError, match="negative"):
        case.build(X, Y, -torch.ones_like(Y))
    with pytest.raises(InputError, match="shape"):
        model.posterior(X.repeat(1, 2))
    with pytest.raises(InputError, match="at most 20000"):
        model.posterior(X[:1].expand(10**6, -1))
    Y[3] = torch.inf
    with pytest.raises(InputError, match="row 3"):
        case.build(X, Y)
