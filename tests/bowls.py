"""Noisy bowls with nearby optima, each on a level and scale of its own."""

from functools import cache

import torch

from botorch_empirical import ExperimentDataset, fit_prior

BOX = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
OPTIMUM = torch.tensor([0.7, 0.3], dtype=torch.float64)


def bowl(seed, n=30, noise=0.02):
    generator = torch.Generator().manual_seed(seed)
    X = torch.rand(n, 2, generator=generator, dtype=torch.float64)
    shift, level, scale = torch.randn(3, generator=generator, dtype=torch.float64)
    y = -(X - OPTIMUM - 0.05 * shift).square().sum(-1, keepdim=True)
    y += noise * torch.randn(n, 1, generator=generator, dtype=torch.float64)
    return ExperimentDataset(X, 50 + 3 * level + 10 * (0.3 * scale).exp() * y)


def bowls(count=8, n=30):
    return [bowl(seed, n) for seed in range(count)]


@cache
def bowl_prior():
    return fit_prior(bowls(), BOX, progress=False)


def forecast(prior, task, seen=8, **options):
    """The median and the 95% interval of the rows after the seen ones."""
    model = prior.condition(task.X[:seen], task.Y[:seen], **options)
    posterior = model.posterior(task.X[seen:], observation_noise=True)
    return posterior.quantile(torch.tensor([0.025, 0.5, 0.975]))


def error_and_coverage(prior, seen=8):
    """Over ten new bowls. The error is relative to each one's spread."""
    errors, covered = [], []
    for task in (bowl(seed, 60) for seed in range(100, 110)):
        low, middle, high = forecast(prior, task, seen)
        Y = task.Y[seen:]
        errors.append((middle - Y).abs().mean() / Y.std())
        covered.append(((low < Y) & (high > Y)).double().mean())
    return torch.stack(errors).mean(), torch.stack(covered).mean()
