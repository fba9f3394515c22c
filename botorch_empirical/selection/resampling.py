"""What the permutation and bootstrap tests share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import rankdata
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


def smallest_p_value(statistics: np.ndarray, sides: Sequence[int] = (1,)) -> float:
    """The smallest of several p-values, calibrated so that it is one itself.

    Args:
        statistics: `B x k` values that are large for a misfit. Row 0 is observed, and
            the others are resampled under the null.
        sides: For each column, 2 if it is one side of a two-sided test, else 1.
    """
    size = abs(statistics).max(0).clip(1e-300)
    rounded = (statistics / size).round(11)  # equal resamples must tie
    smallest = (rankdata(-rounded, "max", axis=0) * np.array(sides)).min(-1)
    return float((smallest <= smallest[0]).mean())
