"""Small priors, and a function for each kind of model that conditions them."""

import copy
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from botorch.models.transforms import Log, Normalize
from gpytorch.kernels import ConstantKernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean

from botorch_empirical.curves.fit import fit_curves
from botorch_empirical.curves.low_rank import LowRankPrior
from botorch_empirical.data.datasets import ExperimentDataset, pack
from botorch_empirical.em.pretrain import pretrain_em_prior
from botorch_empirical.models.em_gp import EMEmpiricalGaussianProcess, prior_modules
from botorch_empirical.models.gp import PriorGP
from botorch_empirical.workflow.fit import fit_prior

BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)


def points(n, seed=0, d=2):
    return torch.quasirandom.SobolEngine(d, True, seed).draw(n, dtype=torch.float64)


def task(X, seed):
    """A positive outcome, from a family with a shared shape."""
    generator = torch.Generator().manual_seed(seed)
    a, b, c = torch.randn(3, generator=generator, dtype=X.dtype)
    noise = 0.05 * torch.randn(X.shape[:-1], generator=generator, dtype=X.dtype)
    u, v = X[..., 0], X[..., -1]
    y = 6 + (1 + 0.3 * a) * torch.sin(5 * u) + 0.5 * b * v + 0.3 * c + noise
    return y.unsqueeze(-1)


def history(tasks=12, n=20, d=2):
    X = points(n, d=d)
    return [ExperimentDataset(X, task(X, seed)) for seed in range(tasks)]


def observations(n=6, seed=100, d=2):
    X = points(max(n, 1), seed, d)[:n]
    return X, task(X, seed)


def base_modules():
    mean, kernel = ConstantMean().double(), ScaleKernel(MaternKernel()).double()
    mean.constant, kernel.base_kernel.lengthscale = 6.0, 0.5
    return mean, kernel


@cache
def _em_prior():
    return pretrain_em_prior(history(), *base_modules(), 0.01, covariance_shrinkage=0.1)


def em_prior():
    return copy.deepcopy(_em_prior())


def em_model(train_X, train_Y, train_Yvar=None, **options):
    return EMEmpiricalGaussianProcess(
        train_X, train_Y, _em_prior(), train_Yvar=train_Yvar, **options
    )


def em_model_with_additive_kernel(train_X, train_Y, train_Yvar=None):
    extra = ScaleKernel(RBFKernel()) + ConstantKernel()
    return em_model(train_X, train_Y, train_Yvar, base_covar_module=extra)


def transformed_model(train_X, train_Y, train_Yvar=None):
    """The generic path: a sum of kernels, and a transform on either side."""
    mean, kernel = prior_modules(_em_prior())
    mean.base.constant = 2.0
    return PriorGP(
        train_X,
        train_Y,
        train_Yvar,
        mean_module=mean,
        covar_module=(ScaleKernel(kernel) + ConstantKernel()).requires_grad_(False),
        noise=0.01,
        input_transform=Normalize(2, bounds=1.2 * BOUNDS - 0.1),
        outcome_transform=Log(),
    )


@cache
def _curve_family():
    return fit_curves(pack(history(d=1)), torch.Generator().manual_seed(0))


def curve_model(train_X, train_Y, train_Yvar=None):
    transform = Normalize(1, bounds=1.2 * BOUNDS[:, :1] - 0.1)
    return _curve_family().condition(train_X, train_Y, train_Yvar, transform)


@cache
def _low_rank_prior():
    X = torch.linspace(0, 1, 20, dtype=torch.float64).unsqueeze(-1)
    return LowRankPrior.fit([ExperimentDataset(X, task(X, seed)) for seed in range(12)])


def low_rank_model(train_X, train_Y, train_Yvar=None):
    return _low_rank_prior().condition(train_X, train_Y, train_Yvar)


@cache
def _default_prior():
    return fit_prior(history(), BOUNDS)


def default_model(train_X, train_Y, train_Yvar=None):
    return _default_prior().condition(train_X, train_Y, train_Yvar)


class Case(NamedTuple):
    """A function from observations to a model, and its number of inputs."""

    build: Callable
    d: int = 2

    @property
    def bounds(self):
        return BOUNDS[:, : self.d]

    @property
    def test_X(self):
        return self.points(5, 7)

    def points(self, n, seed):
        return points(n, seed, self.d)

    def observations(self, n=6):
        return observations(n, d=self.d)


CASES = [
    Case(em_model),
    Case(em_model_with_additive_kernel),
    Case(transformed_model),
    Case(default_model),
    Case(curve_model, d=1),
    Case(low_rank_model, d=1),
]
