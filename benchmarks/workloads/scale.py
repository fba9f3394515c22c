"""`fit_prior` on the largest histories that it is meant for, and on a tenth of each."""

from collections.abc import Iterator
from functools import partial

import botorch_empirical as be
from benchmarks.workloads import Workload, at_sizes
from benchmarks.workloads.histories import bowls, curves


def fit(make, **options):
    return lambda *size: partial(be.fit_prior, make(*size, **options), progress=False)


def workloads() -> Iterator[Workload]:
    for label, sizes, build in [
        (
            "{:,} tasks of {:,}",
            [(100, 200), (1000, 200), (10, 5000), (10, 50_000)],
            fit(bowls),
        ),
        ("{} tasks of {:,} shared", [(27, 200), (27, 2000)], fit(bowls, shared=True)),
        ("{:,} curves of up to {}", [(100_000, 10), (1_000_000, 10)], fit(curves)),
        ("{} tasks of {}, {} inputs", [(30, 200, 10), (30, 200, 100)], fit(bowls)),
    ]:
        yield from at_sizes("fit_prior", label, sizes, build)
