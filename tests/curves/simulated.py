"""Simulated losses: each falls from its own start to its own floor."""

from functools import cache

import torch

from botorch_empirical.curves.fit import fit_curves
from botorch_empirical.data.datasets import ExperimentDataset, pack

STEPS = torch.linspace(0, 1, 20, dtype=torch.float64).unsqueeze(-1)


def losses(count, X=STEPS, seed=0, noise=None):
    """`count x n x 1` values. By default, some are ten times noisier than others."""
    generator = torch.Generator().manual_seed(seed)
    floor, drop, rate, rough = torch.randn(4, count, 1, 1, generator=generator).double()
    shocks = torch.randn(count, X.shape[-2], 1, generator=generator).double()
    curve = 1 + 0.3 * floor + (1 + 0.3 * drop) * (-4 * X * (0.2 * rate).exp()).exp()
    noise = torch.where(rough > 0.5, 0.05, 0.005) if noise is None else noise
    return curve + noise * shocks


def cut_off(Y, longest=20):
    """A history in which curve i stops after 4 to `longest` steps."""
    stops = [4 + 7 * i % (longest - 3) for i in range(len(Y))]
    return [ExperimentDataset(STEPS[:n], y[:n]) for y, n in zip(Y, stops, strict=True)]


def two_outputs(count, seed=0):
    """The second output follows the first closely, in other units."""
    first = losses(count, seed=seed)
    return torch.cat([first, 90 - 20 * first + losses(count, seed=seed + 1)], -1)


def fit(history):
    return fit_curves(pack(history, True), torch.Generator().manual_seed(0))


@cache
def family():
    return fit(cut_off(losses(120)))


@cache
def joint_family():
    return fit(cut_off(two_outputs(45)))


def error_and_coverage(family, X=STEPS, shown=7, unit=1.0):
    """Of forecasts for new curves. The error is relative to the last value's."""
    Y = unit * losses(200, X, seed=99)
    model = family.condition(X[:shown], Y[:, :shown])
    posterior, rest = model.posterior(X[shown:], observation_noise=True), Y[:, shown:]
    error = (posterior.mean - rest).abs().mean() / (
        Y[:, [shown - 1]] - rest
    ).abs().mean()
    inside = (posterior.cdf(rest) - 0.5).abs() < 0.475
    return error.item(), inside.double().mean().item()
