"""The workloads of `benchmarks.speed`: one module, with `workloads()`, to a section."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

Run = Callable[[], object]


class Workload(NamedTuple):
    """`ours` and `theirs` prepare their inputs, and return the call to be timed."""

    name: str
    size: str
    ours: Callable[[], Run]
    baseline: str = ""
    theirs: Callable[[], Run] | None = None
    same_result: bool = False


class CommandPeak(NamedTuple):
    """What a run returns if its work was done in another process."""

    max_rss: int


def at_sizes(
    name: str,
    label: str,
    sizes: list[tuple],
    ours: Callable[..., Run],
    baseline: str = "",
    theirs: Callable[..., Run] | None = None,
) -> Iterator[Workload]:
    """One workload for each tuple of arguments, which also fill in the label."""
    for size in sizes:
        beside = theirs and partial(theirs, *size)
        yield Workload(
            name, label.format(*size), partial(ours, *size), baseline, beside
        )
