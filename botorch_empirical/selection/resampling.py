"""What the permutation and bootstrap tests share."""

from collections.abc import Sequence

import numpy as np

from botorch_empirical.errors import InputError

MAX_RESAMPLES = 100_000
MAX_RESAMPLED_ELEMENTS = 2**28


def check_resamples(count: int, width: int) -> None:
    """Refuse a number of resamples, each of `width` numbers, that cannot be used."""
    most = min(MAX_RESAMPLES, MAX_RESAMPLED_ELEMENTS // width)
    if not isinstance(count, int) or not 1 <= count <= most:
        raise InputError(
            "For data of this size, permutations must be a whole number "
            f"from 1 to {most}, not {count}."
        )


class SmallestP:
    """The smallest of several p-values, calibrated so that it is one itself.

    Args:
        null: `B x k` statistics, resampled under the null, that are large for a misfit.
        sides: For each column, 2 if it is one side of a two-sided test, else 1.
    """

    def __init__(self, null: np.ndarray, sides: Sequence[int] = (1,)) -> None:
        # The slack lets statistics tie that are equal but for rounding.
        self.columns = np.sort(null + 1e-10 * abs(null).max(0), 0).T
        self.sides = np.array(sides)
        self.null = null
        self.ranks = self._ranks(null)

    def p_value(self, observed: np.ndarray) -> float:
        """That of `k` observed statistics, which count as one more resample."""
        beaten = observed + 1e-10 * abs(observed) >= self.null
        own = ((self._ranks(observed.reshape(1, -1)) + 1) * self.sides).min()
        others = ((self.ranks + beaten) * self.sides).min(-1)
        return float((others <= own).sum() + 1) / (len(others) + 1)

    def _ranks(self, statistics: np.ndarray) -> np.ndarray:
        """How many resamples reach each statistic."""
        pairs = zip(self.columns, statistics.T, strict=True)
        return np.stack([len(c) - c.searchsorted(values) for c, values in pairs], -1)
