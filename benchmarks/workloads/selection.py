"""The tools that compare and check priors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes
from benchmarks.workloads.estimators import em_prior
from benchmarks.workloads.histories import bowls, points
from benchmarks.workloads.workflow import fitted_prior


def compare(tasks: int, rows: int) -> Run:
    priors = {"fitted": fitted_prior(), "em": em_prior(10, 50)}
    return partial(be.compare_priors, priors, bowls(tasks, rows))


def check(tasks: int, rows: int) -> Run:
    return partial(be.check_prior, fitted_prior(), bowls(tasks, rows))


def paths(tasks: int, rows: int) -> Run:
    return partial(be.check_paths, fitted_prior(), bowls(tasks, rows, shared=True))


def select(tasks: int, rows: int) -> Run:
    return partial(be.select_kernel, bowls(tasks, rows))


def groups(tasks: int, rows: int) -> Run:
    return partial(
        be.compare_groups, bowls(tasks, rows, shared=True), torch.arange(tasks) % 2
    )


def size(tasks: int, rows: int) -> Run:
    return partial(be.prior_size, em_prior(tasks, rows))


def two_samples(function):
    return lambda n, d: partial(function, *points(2, n, d=d))


def rate(n: int, d: int) -> Run:
    return partial(be.coding_rate, points(n, d=d), 0.5)


def reduction(n: int, d: int) -> Run:
    return partial(be.coding_rate_reduction, points(n, d=d), torch.arange(n) % 4, 0.5)


def workloads() -> Iterator[Workload]:
    yield from at_sizes(
        "select_kernel", "{} tasks of {}", [(10, 20), (25, 100)], select
    )
    for name, build in {
        "compare_priors": compare,
        "check_prior": check,
        "check_paths": paths,
        "compare_groups": groups,
        "prior_size": size,
    }.items():
        yield from at_sizes(name, "{} tasks of {}", [(10, 20), (40, 100)], build)
    for name, build in {
        "MkMmdLoss": two_samples(be.MkMmdLoss()),
        "MkMmdLoss.optimize_betas": two_samples(be.MkMmdLoss().optimize_betas),
        "mmd_test": two_samples(be.mmd_test),
        "coding_rate": rate,
        "coding_rate_reduction": reduction,
    }.items():
        yield from at_sizes(name, "{:,} rows of {}", [(100, 10), (2000, 256)], build)
