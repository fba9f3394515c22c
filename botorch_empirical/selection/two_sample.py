"""A two-sample test that fits its kernel on one half and tests the other."""

import numpy as np
import torch
from torch import Tensor

from botorch_empirical.draws import permutation, seeded, shuffles
from botorch_empirical.selection.mkmmd import (
    DEFAULT_GAMMAS,
    MkMmdLoss,
    check_samples,
    median_distance,
    require_finite,
)
from botorch_empirical.selection.pairwise import distance_tiles
from botorch_empirical.selection.resampling import (
    SmallestP,
    check_resamples,
)
from botorch_empirical.selection.results import TwoSampleTest

MIN_ROWS = 4
MAX_FITTING_ROWS = 1000  # more would not change the weights


@torch.no_grad()
def mmd_test(
    X: Tensor, Y: Tensor, permutations: int = 999, seed: int = 0
) -> TwoSampleTest:
    """Test whether two independent samples come from one distribution.

    A random half of each sample, up to 1000 rows, sets the bandwidths and weights of
    an MK-MMD. The other rows are compared by a permutation test, so the level is exact.

    Args:
        X: An `n x d` sample.
        Y: An `m x d` sample.
        permutations: The number of shuffles; the smallest p-value is one in one more.
        seed: Fixes the split and the shuffles.

    Example:
        >>> mmd_test(torch.randn(100, 3), 2 * torch.randn(120, 3)).p_value < 0.01
        True
    """
    check_samples(X, Y, MIN_ROWS)
    require_finite(X, Y)
    check_resamples(permutations, len(X) + len(Y))
    generator = seeded(seed)
    (fit_X, X), (fit_Y, Y) = (_split(rows.double(), generator) for rows in (X, Y))
    squared_median = float(median_distance(fit_X, fit_Y)) ** 2
    loss = MkMmdLoss([gamma * squared_median for gamma in DEFAULT_GAMMAS])
    loss.optimize_betas(fit_X, fit_Y)
    statistics = _permuted_statistics(loss, X, Y, permutations, generator)
    observed, null = np.split(statistics[:, None].cpu().numpy(), [1])
    p_value = SmallestP(null).p_value(observed)
    return TwoSampleTest(p_value, float(loss(X, Y)))


def _split(rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    rows = rows[permutation(len(rows), generator, rows)]
    cut = min(len(rows) // 2, MAX_FITTING_ROWS)
    return rows[:cut], rows[cut:]


def _permuted_statistics(
    loss: MkMmdLoss, X: Tensor, Y: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """The biased MMD, less a constant, of the true division and of `count` others."""
    X, Y, bandwidths = loss.prepare(X, Y)
    n, m = len(X), len(Y)
    true = torch.arange(n + m, device=X.device)
    in_X = torch.cat([true[None] < n, shuffles(count, n + m, generator, X) < n]).T
    signs = in_X.to(X).mul_(1 / n + 1 / m).sub_(1 / m)
    betas = loss.betas.tolist()
    statistics = X.new_zeros(count + 1)
    for i, j, copies, distances in distance_tiles(torch.cat([X, Y])):
        K = bandwidths.mixture(distances, betas)
        statistics.add_((K @ signs[j]).mul_(signs[i]).sum(0), alpha=copies)
    return statistics
