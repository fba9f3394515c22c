"""The M-step and the one EM loop that serves every layout."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from botorch_empirical.em.base import Moments
from botorch_empirical.em.container import Convergence
from botorch_empirical.em.inducing import InducingLayout
from botorch_empirical.em.low_rank import LowRankMoments, low_rank_steps, suits_low_rank
from botorch_empirical.em.nested import GridLayout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.statistics import Layout, Statistics, Weights
from botorch_empirical.gaussian import LOG_2PI, add_diagonal, cholesky

type Estimate = Moments | LowRankMoments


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
    count = layout.Z.new_ones(len(layout.sizes)) if weights is None else weights
    if options.noise_factor != 1:
        layout = layout.with_noise(layout.noise * options.noise_factor)
    steps = _fastest_steps(layout, options, start, count)
    estimate: Estimate = start or initial_moments(layout, options)
    deviances, converged = [], False
    for updated, deviance in islice(steps, options.num_em_iterations):
        deviances.append(deviance.detach())
        converged = _settled(estimate, updated, options.em_convergence_tol)
        estimate = updated
        if history is not None:
            history.append((updated.mu.clone(), updated.Sigma.clone()))
        if converged:
            break
    observations = float((count.detach() * layout.sizes).sum())
    objective = tuple(-(float(d) / observations + LOG_2PI) / 2 for d in deviances)
    Sigma = _finished(estimate.Sigma, layout.base.Sigma, options)
    return Moments(estimate.mu, Sigma), Convergence(converged, objective)


def _fastest_steps(
    layout: Layout, options: EMOptions, start: Moments | None, count: Tensor
) -> Iterator[tuple[Estimate, Tensor]]:
    if (
        start is None
        and isinstance(layout, GridLayout)
        and suits_low_rank(layout, options, count)
    ):
        return low_rank_steps(layout, options, count)
    return dense_steps(layout, options, start, count)


def _finished(Sigma: Tensor, K_ZZ: Tensor, options: EMOptions) -> Tensor:
    if options.final_shrinkage:
        Sigma = shrink(Sigma, K_ZZ, options.final_shrinkage)
    if options.final_variance is not None:
        Sigma = Sigma * (options.final_variance / Sigma.diagonal().mean())
    return Sigma


def dense_steps(
    layout: Layout,
    options: EMOptions,
    start: Moments | None,
    count: Tensor | None,
) -> Iterator[tuple[Moments, Tensor]]:
    """Each step's result, with the deviance at its start."""
    moments = start or initial_moments(layout, options)
    count = layout.Z.new_ones(len(layout.sizes)) if count is None else count
    weights = Weights(count, count)
    expect = layout.e_step(weights)
    while True:
        statistics = expect(moments)
        moments = maximize(moments, statistics, weights, layout.base, options)
        yield moments, statistics.deviance


def initial_moments(layout: Layout, options: EMOptions) -> Moments:
    mu, K_ZZ = layout.base
    if options.init_mode == "naive":
        return Moments(torch.zeros_like(mu), torch.diag(torch.ones_like(mu)))
    if options.nugget and not isinstance(layout, InducingLayout):
        return Moments(mu, add_diagonal(K_ZZ, options.nugget))
    return layout.base


def maximize(
    current: Moments,
    statistics: Statistics,
    weights: Weights,
    base: Moments,
    options: EMOptions,
) -> Moments:
    """The M-step. After a naive start, the two priors take I in place of k(Z, Z)."""
    count, pull = weights.totals
    delta = statistics.shift / pull
    mu = current.mu + delta
    scatter = statistics.scatter.addr(statistics.shift, delta, alpha=-1)
    centre = base
    if options.init_mode == "naive":
        centre = Moments(base.mu, torch.diag(torch.ones_like(mu)))
    if options.use_mean_prior:
        mu, average = mean_prior(mu, current.Sigma / pull, centre), mu
        scatter = scatter.addr(pull * (mu - average), mu - average)
    if options.use_covar_prior:
        Sigma = inverse_wishart(
            scatter, count, centre.Sigma, options.prior_strength(len(mu))
        )
    else:
        Sigma = scatter / count
    if options.covariance_shrinkage:
        Sigma = shrink(Sigma, base.Sigma, options.covariance_shrinkage)
    return Moments(mu, (Sigma + Sigma.T).mul_(0.5))


def mean_prior(average: Tensor, covariance: Tensor, base: Moments) -> Tensor:
    """The posterior mean of mu under `N(m(Z), k(Z, Z))`, given a noisy average."""
    L = cholesky(base.Sigma + covariance)
    solved = torch.cholesky_solve((average - base.mu)[:, None], L)
    return base.mu + base.Sigma @ solved[:, 0]


def inverse_wishart(
    scatter: Tensor, count: Tensor, K_ZZ: Tensor, strength: float
) -> Tensor:
    """The most probable covariance under an inverse-Wishart prior with mode `K_ZZ`."""
    return (scatter + strength * K_ZZ) / (count + strength)


def shrink(Sigma: Tensor, K_ZZ: Tensor, amount: float) -> Tensor:
    """Move `Sigma` towards the multiple of `K_ZZ` that has the same trace."""
    return (Sigma * (1 - amount)).addcmul_(K_ZZ, amount * Sigma.trace() / K_ZZ.trace())


@torch.no_grad()
def _settled(old: Estimate, new: Estimate, tolerance: float | None) -> bool:
    """Whether no entry moved by as much as the tolerance.

    Outcomes that spread by less than 0.1 are scaled up to that first, so that small
    units do not pass for convergence.
    """
    if tolerance is None or (moved := (new.mu - old.mu).abs().max()) >= tolerance:
        return False
    unit = (10 * new.Sigma.diagonal().max().sqrt()).clamp_max(1)
    moved = max(moved / unit, (new.Sigma - old.Sigma).abs_().max() / unit**2)
    return bool(moved < tolerance)
