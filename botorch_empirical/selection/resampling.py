"""What the permutation and bootstrap tests share."""

from __future__ import annotations

import torch
from torch import Tensor

from botorch_empirical.errors import InputError

MAX_RESAMPLES = 100_000
MAX_RESAMPLED_ELEMENTS = 2**28


def check_resamples(name: str, count: int, width: int = 1) -> None:
    """Refuse a number of resamples, each of `width` numbers, that cannot be used."""
    most = min(MAX_RESAMPLES, MAX_RESAMPLED_ELEMENTS // width)
    if not isinstance(count, int) or not 1 <= count <= most:
        raise InputError(
            f"For data of this size, {name} must be a whole number "
            f"from 1 to {most}, not {count}."
        )


def seeded(seed: int) -> torch.Generator:
    """A private CPU generator, so that a seed gives one result on every device."""
    return torch.Generator().manual_seed(seed)


def shuffles(count: int, n: int, generator: torch.Generator) -> Tensor:
    """`count x n` random orders."""
    return torch.stack([torch.randperm(n, generator=generator) for _ in range(count)])


def upper_p_value(statistics: Tensor) -> float:
    """The share of statistics as large as the first, which is the observed one."""
    rounding = 1e-10 * statistics.abs().max()
    return float((statistics >= statistics[0] - rounding).double().mean())
