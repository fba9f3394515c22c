"""Priors with known kernels, and tasks drawn from them by torch.distributions."""

import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch.distributions import MultivariateNormal

from botorch_empirical import ExperimentDataset
from botorch_empirical.em.container import EMPriorContainer

NOISE = 0.01


def kernel_named(name, variance=1.0):
    base = {
        "rbf": RBFKernel(),
        "matern12": MaternKernel(0.5),
        "matern52": MaternKernel(2.5),
        "periodic": PeriodicKernel(),
    }[name].double()
    base.lengthscale = 1.0 if name == "periodic" else 0.2
    if name == "periodic":
        base.period_length = 0.3
    kernel = ScaleKernel(base).double()
    kernel.outputscale = variance
    return kernel.requires_grad_(False)


def gp_prior(name="matern52", spread=1.0, shift=0.0, noise=NOISE):
    """An EM prior that equals its base GP."""
    kernel, mean = kernel_named(name, spread**2), ConstantMean().double()
    mean.constant = shift
    Z = torch.tensor([[0.1], [0.5]], dtype=torch.float64)
    noise = torch.tensor(noise * spread**2, dtype=torch.float64)
    moments = mean(Z).detach(), kernel(Z).to_dense()
    return EMPriorContainer(Z, *moments, noise, mean, kernel)


def covariance(name, X, noise=NOISE):
    return kernel_named(name)(X).to_dense() + noise * torch.eye(X.shape[-2]).double()


def draw_tasks(name="matern52", count=10, n=40, grid=False):
    X = torch.rand(count, n, 1, dtype=torch.float64)
    if grid:
        X = torch.linspace(0, 1, n, dtype=torch.float64)[:, None].expand_as(X)
    Y = MultivariateNormal(torch.zeros_like(X[..., 0]), covariance(name, X)).sample()
    return [ExperimentDataset(x, y[:, None]) for x, y in zip(X, Y, strict=True)]


def with_outliers(tasks, share=0.02):
    return [
        ExperimentDataset(t.X, t.Y + 10 * (torch.rand_like(t.Y) < share)) for t in tasks
    ]
