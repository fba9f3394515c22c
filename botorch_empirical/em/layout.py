"""The choice of reference points, and of the cheapest E-step for a history."""

from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import base_moments
from botorch_empirical.em.inducing import MAX_EXACT_ROWS, inducing_layout
from botorch_empirical.em.nested import nested_layout
from botorch_empirical.em.points import (
    distinct_rows,
    greedy_log_det,
    places,
    sorted_rows,
)
from botorch_empirical.em.ragged import ragged_layout
from botorch_empirical.em.statistics import Layout
from botorch_empirical.errors import InputError

MAX_POINTS = 6000  # EM holds about ten M x M matrices, 3 GB at this size
MAX_UNSHARED_POINTS = 2048
DEFAULT_INDUCING_POINTS = 256
VISITS = 4  # to each input, on average, that make a shared grid


def build_layout(
    tasks: Tasks,
    mean: Mean,
    kernel: Kernel,
    noise: Tensor | float,
    inducing_points: Tensor | None = None,
    interpolate: bool = True,
) -> Layout:
    """Arrange a history for EM. The modules must be float64, and are not copied.

    Without inducing points, the distinct inputs serve. If those are too many and
    `interpolate` allows it, a greedy choice among them does.
    """
    if inducing_points is not None:
        refuse_too_many(len(inducing_points), "inducing points", "Give fewer.")
        Z, index = inducing_points, places(tasks.X, inducing_points)
        if Z.requires_grad or (index < 0).any():
            return inducing_layout(tasks, mean, kernel, Z, noise)
        return _selection_layout(tasks, mean, kernel, Z, index, noise)
    Z, index = _distinct_inputs(tasks)
    shared = len(index) >= VISITS * len(Z)
    if interpolate and len(Z) > (MAX_POINTS if shared else MAX_UNSHARED_POINTS):
        Z = greedy_log_det(Z, kernel, DEFAULT_INDUCING_POINTS)
        return inducing_layout(tasks, mean, kernel, Z, noise)
    refuse_too_many(len(Z), "distinct inputs", "Set enable_interpolation=True.")
    return _selection_layout(tasks, mean, kernel, *sorted_rows(Z, index), noise)


def _distinct_inputs(tasks: Tasks) -> tuple[Tensor, Tensor]:
    """`distinct_rows`, of the longest task alone if all tasks begin as it does."""
    longest = tasks.longest_inputs()
    if not tasks.are_prefixes_of(longest):
        return distinct_rows(tasks.X)
    Z, index = distinct_rows(longest)
    return Z, index.take(tasks.position)


def _selection_layout(
    tasks: Tasks,
    mean: Mean,
    kernel: Kernel,
    Z: Tensor,
    index: Tensor,
    noise: Tensor | float,
) -> Layout:
    if tasks.sizes.max() > max(len(Z), MAX_EXACT_ROWS):  # long through repeats
        return inducing_layout(tasks, mean, kernel, Z, noise)
    parts = tasks, Z, index, base_moments(mean, kernel, Z), noise
    return nested_layout(*parts) or ragged_layout(*parts)


def refuse_too_many(count: int, what: str, remedy: str) -> None:
    if count > MAX_POINTS:
        raise InputError(
            f"There are {count:,} {what}, but the limit is {MAX_POINTS:,}. {remedy}"
        )
