"""Learning curves and long series."""

from collections.abc import Iterator
from functools import partial

import torch
from gpytorch.likelihoods import GaussianLikelihood

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes
from benchmarks.workloads.histories import (
    curve_values,
    curves,
    epochs,
    modules,
    standardised,
)
from benchmarks.workloads.protocol import NOISE, PEER, PEER_NAME

STEPS, SEEN = 50, 10


def fit(count: int, steps: int) -> Run:
    return partial(be.fit_prior, curves(count, steps), progress=False)


def peer_fit(count: int, steps: int) -> Run:
    history = standardised(curves(count, steps), PEER)
    return torch.no_grad()(
        lambda: PEER.pretrain_em_prior(history, *modules(1), NOISE, None)
    )


def peer_extrapolate(count: int, start: int = SEEN) -> Run:
    prior, X, Y = peer_fit(40, STEPS)(), epochs(STEPS), curve_values(count, STEPS)
    build = partial(PEER.EMEmpiricalGaussianProcess.from_pretrained, prior, X[:SEEN])
    seen, likelihood = (
        ((Y - Y.mean()) / Y.std())[:, :SEEN],
        GaussianLikelihood().double(),
    )
    return torch.no_grad()(
        lambda: [build(y, likelihood).posterior(X[start:]).mean for y in seen]
    )


def extrapolate(count: int) -> Run:
    prior, X, Y = fit(40, STEPS)(), epochs(STEPS), curve_values(count, STEPS)[:, :SEEN]
    return torch.no_grad()(
        lambda: prior.condition(X[:SEEN], Y).posterior(X[SEEN:]).mean
    )


def stop(count: int) -> Run:
    rule, Y = be.StopRule(fit(40, STEPS)()), curve_values(count, STEPS)[:, :SEEN, 0]
    return partial(rule.should_stop, epochs(SEEN)[:, 0], Y, 85.0)


def low_rank(count: int, steps: int) -> Run:
    return partial(be.LowRankPrior.fit, curves(count, steps, stopped=False))


def eigenvectors(count: int, steps: int) -> Run:
    history = curves(count, steps, stopped=False)
    return lambda: torch.linalg.eigh(torch.cat([data.Y for data in history], 1).cov())


def from_em(count: int, steps: int) -> Run:
    return partial(
        be.LowRankPrior.from_em, be.pretrain_em_prior(curves(count, steps), *modules(1))
    )


def windows(length: int, window: int) -> Run:
    return partial(be.sliding_windows, torch.randn(length).cumsum(0), window)


def workloads() -> Iterator[Workload]:
    history, running = "{:,} curves of {:,}", "{:,} curves, 10 of 50 steps seen"
    histories, counts = [(50, 20), (100_000, STEPS)], [(1,), (1000,)]
    em, each = f"{PEER_NAME}, EM", f"{PEER_NAME}, a model each"
    yield from at_sizes("fit_prior", history, histories, fit, em, peer_fit, True)
    yield from at_sizes(
        "condition and posterior", running, counts, extrapolate, each, peer_extrapolate
    )
    final = partial(peer_extrapolate, start=-1)
    yield from at_sizes("StopRule.should_stop", running, counts, stop, each, final)
    dense, plain = [(50, 20), (2000, 1000)], "eigh of the sample covariance"
    yield from at_sizes(
        "LowRankPrior.fit", history, dense, low_rank, plain, eigenvectors
    )
    yield from at_sizes(
        "LowRankPrior.from_em", history, [(50, 20), (500, 200)], from_em
    )
    yield from at_sizes(
        "sliding_windows",
        "{:,} steps, windows of {}",
        [(500, 20), (20_000, 250)],
        windows,
    )
