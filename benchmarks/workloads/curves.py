"""Learning curves and long series."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes
from benchmarks.workloads.histories import curve_values, curves, epochs, modules

STEPS, SEEN = 50, 10


def fit(count: int, steps: int) -> Run:
    return partial(be.fit_prior, curves(count, steps), progress=False)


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


def from_em(count: int, steps: int) -> Run:
    return partial(
        be.LowRankPrior.from_em, be.pretrain_em_prior(curves(count, steps), *modules(1))
    )


def windows(length: int, window: int) -> Run:
    return partial(be.sliding_windows, torch.randn(length).cumsum(0), window)


def workloads() -> Iterator[Workload]:
    history, running = "{:,} curves of {:,}", "{:,} curves, 10 of 50 steps seen"
    yield from at_sizes("fit_prior", history, [(50, 20), (100_000, STEPS)], fit)
    yield from at_sizes(
        "condition and posterior", running, [(1,), (1000,)], extrapolate
    )
    yield from at_sizes("StopRule.should_stop", running, [(1,), (1000,)], stop)
    yield from at_sizes("LowRankPrior.fit", history, [(50, 20), (2000, 1000)], low_rank)
    yield from at_sizes(
        "LowRankPrior.from_em", history, [(50, 20), (500, 200)], from_em
    )
    yield from at_sizes(
        "sliding_windows",
        "{:,} steps, windows of {}",
        [(500, 20), (20_000, 250)],
        windows,
    )
