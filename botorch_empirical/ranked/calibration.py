"""How far to trust the modes, judged by tasks that they were not learned from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.em.search import Optimiser, linear
from botorch_empirical.em.subsets import Subsets
from botorch_empirical.gaussian import (
    add_diagonal,
    cholesky,
    diagonal,
    normal_log_density,
    whiten,
)
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.pooling import LEAST_NOISE, Pooled
from botorch_empirical.storage import storable


def noise_at(x: Tensor, weights: Tensor) -> Tensor:
    """The `... x n` noise variances. Their log is quadratic in each input."""
    centred = x.clamp(0, 1) - 0.5
    terms = torch.cat([torch.ones_like(x[..., :1]), centred, centred**2 - 1 / 12], -1)
    return (terms @ weights[..., None])[..., 0].clamp_max(5).exp() + LEAST_NOISE


class Calibration(NamedTuple):
    """A new task's scores have mean `trust * mu` and a covariance of four terms.

    Attributes:
        trust: A scalar.
        log_variances: Of the factor on mu, of the factors on the other modes, and of
            a constant.
        residual: The kernel of what the modes miss.
        noise: The weights of `noise_at`.
    """

    trust: Tensor
    log_variances: Tensor
    residual: Materns
    noise: Tensor

    @classmethod
    def cautious(cls, kernel: Materns, noise: Tensor) -> Calibration:
        """What holds where no task can be held out, and where a fit starts."""
        d = kernel.log_lengthscale.shape[-1]
        return cls(
            noise.new_tensor(0.8),
            noise.new_tensor([0.1, 0.7, 0.02]).log(),
            kernel.with_variances(0.3 * kernel.log_variance.exp()),
            torch.cat([(noise + LEAST_NOISE).log()[None], noise.new_zeros(2 * d)]),
        )

    def scaled(self, modes: Tensor) -> Tensor:
        """The mean and a covariance root side by side, of `... x (1 + r)` modes."""
        of_mean, of_others, _ = (self.log_variances / 2).exp()
        mu, others = modes[..., :1], modes[..., 1:]
        return torch.cat([self.trust * mu, of_mean * mu, of_others * others], -1)

    def moments(self, subsets: Subsets) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, covariance and noise of subsets whose X ends with the modes."""
        d = self.residual.log_lengthscale.shape[-1]
        x, modes = subsets.X[..., :d], self.scaled(subsets.X[..., d:])
        covariance = self.residual.forward(x, x) + self.log_variances[2].exp()
        covariance = covariance.baddbmm(modes[..., 1:], modes[..., 1:].mT)
        noise = noise_at(x, self.noise)
        if subsets.Yvar is not None:
            noise = noise.fmax(subsets.Yvar)
        return modes[..., 0], covariance, noise


def calibrate(subsets: Subsets, kernel: Materns, noise: Tensor) -> Calibration:
    """The most probable calibration, given held-out scores and modes."""
    fit, start = (Calibration.cautious(kernel, noise) for _ in range(2))
    lengthscale, d = fit.residual.log_lengthscale, kernel.log_lengthscale.shape[-1]
    free = *fit[:2], fit.noise, fit.residual.log_variance, lengthscale
    rows = subsets.real.sum()
    # One width for all the slopes would let the noise vary more in more dimensions.
    spread = 3.5 * subsets.X[..., :d].flatten(0, 1).std(0, correction=0)
    stiffness = torch.cat([spread.square(), torch.full_like(spread, 1 / 16)]) * d * 0.6

    def objective() -> Iterator[Tensor]:
        for part in subsets.split():
            exact = part._replace(Yvar=None)  # `moments` has used it
            yield exact.log_likelihood(*fit.moments(part)) / rows
        stretch = lengthscale - start.residual.log_lengthscale
        penalty = (stretch - stretch.mean()).square().sum() + stretch.mean() ** 2 / 4
        penalty += stiffness @ fit.noise[1:].square() + (fit.trust - start.trust) ** 2
        penalty += (fit.log_variances - start.log_variances).square().sum() / 8
        penalty += (fit.residual.log_variance - start.residual.log_variance)[0] ** 2 / 8
        yield -penalty / rows

    Optimiser(objective, [linear(p.requires_grad_()) for p in free]).lbfgs(30, 2e-5)
    for parameter in free:
        parameter.requires_grad_(False)
    return fit


@storable
@dataclass(frozen=True, eq=False)
class HeldOut:
    """How well each score of a held-out task was predicted from a few others of it.

    The plain GP has the kernel that suits the history best, and nothing else of it.

    Attributes:
        tasks: How many tasks were held out.
        gain: The log-likelihood per observation, less that of the plain GP.
        error_ratio: The root mean squared error, over that of the plain GP.
        coverage: The share of the scores within their 95% intervals.
        residuals: Evenly spaced quantiles of the errors over their predicted spread.
    """

    tasks: int
    gain: float
    error_ratio: float
    coverage: float
    residuals: Tensor


def assess(subsets: Subsets, fit: Calibration, pooled: Pooled, tasks: int) -> HeldOut:
    """The calibrated prior beside a plain GP with the pooled kernel and noise."""
    kernel, noise, _ = pooled
    x = subsets.X[..., : kernel.log_lengthscale.shape[-1]]
    known = noise if subsets.Yvar is None else subsets.Yvar.fmax(noise)
    white, spread, likelihood = _one_step(subsets, *fit.moments(subsets))
    plain = _one_step(subsets, torch.zeros_like(subsets.y), kernel.forward(x, x), known)
    return HeldOut(
        tasks,
        gain=likelihood - plain[2],
        error_ratio=float((white * spread).norm() / (plain[0] * plain[1]).norm()),
        coverage=float((white.abs() < 1.96).double().mean()),
        residuals=white.quantile((torch.arange(200).to(white) + 0.5) / 200),
    )


def _one_step(
    subsets: Subsets, mean: Tensor, covariance: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor, float]:
    """Whitened errors, their scales, and the mean log-likelihood of the real rows."""
    L, real = cholesky(add_diagonal(covariance, noise)), subsets.real > 0
    white = whiten(L, (subsets.y - mean)[..., None])[..., 0][real]
    spread = diagonal(L)[real]
    return white, spread, float(normal_log_density(white, spread).mean())
