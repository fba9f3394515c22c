"""The workloads of `benchmarks.speed`: one module, with `workloads()`, to a section."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

type Run = Callable[[], object]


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
    first_only: bool = False,
) -> Iterator[Workload]:
    """One workload for each tuple of arguments, which also fill in the label.

    With `first_only`, the baseline is not run on the larger inputs.
    """
    for size in sizes:
        row = Workload(name, label.format(*size), partial(ours, *size))
        if theirs and (size == sizes[0] or not first_only):
            row = row._replace(baseline=baseline, theirs=partial(theirs, *size))
        yield row
