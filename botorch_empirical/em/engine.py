"""The M-step and the one EM loop that serves every layout."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from botorch_empirical.em.base import Moments
from botorch_empirical.em.container import Convergence
from botorch_empirical.em.statistics import Layout, Statistics, Weights
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import cholesky


@dataclass(frozen=True)
class EMOptions:
    """The options of `pretrain_em_prior` that steer the loop, checked once."""

    num_em_iterations: int = 16
    use_mean_prior: bool = False
    use_covar_prior: bool = False
    iw_nu: float | None = None
    em_convergence_tol: float | None = 1e-6
    init_mode: str = "kernel"
    covariance_shrinkage: float = 0.0

    def __post_init__(self) -> None:
        check_count("num_em_iterations", self.num_em_iterations, least=0)
        check_number("covariance_shrinkage", self.covariance_shrinkage, most=1)
        for name in ("iw_nu", "em_convergence_tol"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if self.init_mode not in ("kernel", "naive"):
            raise InputError(
                f"init_mode must be 'kernel' or 'naive', not {self.init_mode!r}."
            )


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer from {least} up, not {value!r}.")


def check_number(name: str, value: object, most: float = math.inf) -> float:
    """The value of an option that must be one finite number from 0 to `most`."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(number, Real) and 0 <= float(number) <= min(most, 1e300):
        return float(number)
    allowed = "finite and not negative" if most == math.inf else f"from 0 to {most}"
    raise InputError(f"{name} must be one number, {allowed}, not {value!r}.")


def run_em(
    layout: Layout,
    options: EMOptions,
    start: Moments | None = None,
    weights: Tensor | None = None,
    history: list[tuple[Tensor, Tensor]] | None = None,
) -> tuple[Moments, Convergence]:
    """Iterate EM. Unless gradients are off, they flow through every step.

    Args:
        layout: The history, from `build_layout`.
        options: The number of steps and the regularisers.
        start: A warm start, in place of `options.init_mode`.
        weights: How much each of the `K` tasks counts; 0 holds a task out.
        history: A list that receives the result of each step.
    """
    moments = start or initial_moments(layout.base, options.init_mode)
    count = moments.mu.new_ones(len(layout.sizes)) if weights is None else weights
    both, observations = Weights(count, count), (count * layout.sizes).sum()
    objective, converged, tolerance = [], False, options.em_convergence_tol
    while len(objective) < options.num_em_iterations and not converged:
        statistics = layout.expect(moments, both)
        log_likelihood = count @ statistics.distances.log_likelihood(layout.sizes)
        objective.append(log_likelihood.detach() / observations)
        updated = maximize(moments, statistics, both, layout.base, options)
        converged = tolerance is not None and _change(moments, updated) < tolerance
        moments = updated
        if history is not None:
            history.append(
                (moments.mu.detach().clone(), moments.Sigma.detach().clone())
            )
    return moments, Convergence(converged, tuple(map(float, objective)))


def initial_moments(base: Moments, init_mode: str) -> Moments:
    if init_mode == "kernel":
        return base
    return Moments(torch.zeros_like(base.mu), torch.diag(torch.ones_like(base.mu)))


def maximize(
    current: Moments,
    statistics: Statistics,
    weights: Weights,
    base: Moments,
    options: EMOptions,
) -> Moments:
    """The M-step."""
    count, pull = weights.count.sum(), weights.pull.sum()
    delta = statistics.shift / pull
    mu, centring = current.mu + delta, -pull * delta
    scatter = statistics.scatter.addr(centring, delta)
    if options.use_mean_prior:
        mu, average = mean_prior(mu, current.Sigma / pull, base), mu
        scatter = scatter.addr(pull * (mu - average), mu - average)
    if options.use_covar_prior:
        Sigma = inverse_wishart(scatter, count, base.Sigma, options.iw_nu)
    else:
        Sigma = scatter / count
    if options.covariance_shrinkage:
        Sigma = shrink(Sigma, base.Sigma, options.covariance_shrinkage)
    return Moments(mu, (Sigma + Sigma.T).div_(2))


def mean_prior(average: Tensor, covariance: Tensor, base: Moments) -> Tensor:
    """The posterior mean of mu under `N(m(Z), k(Z, Z))`, given a noisy average."""
    L = cholesky(base.Sigma + covariance)
    solved = torch.cholesky_solve((average - base.mu)[:, None], L)
    return base.mu + base.Sigma @ solved[:, 0]


def inverse_wishart(
    scatter: Tensor, count: Tensor, K: Tensor, nu: float | None
) -> Tensor:
    """The most probable covariance under an inverse-Wishart prior with mode `K`."""
    M = len(K)
    if nu is not None and nu <= M - 1:
        raise InputError(
            f"iw_nu must exceed {M - 1}, the number of reference points less one, "
            f"but it is {nu}."
        )
    strength = (M + 2 if nu is None else nu) + M + 1
    return (scatter + strength * K) / (count + strength)


def shrink(Sigma: Tensor, K: Tensor, amount: float) -> Tensor:
    """Move `Sigma` towards the multiple of `K` that has the same trace."""
    return (Sigma * (1 - amount)).addcmul_(K, amount * Sigma.trace() / K.trace())


@torch.no_grad()
def _change(old: Moments, new: Moments) -> float:
    """The largest move of any entry.

    Outcomes that spread by less than 0.1 are scaled up to that first, so that small
    units do not pass for convergence.
    """
    unit = (10 * new.Sigma.diagonal().max().sqrt()).clamp_max(1)
    mean = (new.mu - old.mu).abs().max() / unit
    return float(mean.maximum((new.Sigma - old.Sigma).abs_().max() / unit**2))
