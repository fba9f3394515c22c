"""Where runs fail. They have no outcome, so a model of outcomes would keep trying."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, one_hot

from botorch_empirical.em.base import matern
from botorch_empirical.gaussian import add_diagonal, diagonal, inverse
from botorch_empirical.storage import storable

MAX_RUNS = 512
MAX_AXES = 16
REACHES, NOISE = (0.3, 0.07), 0.2  # of kernels with unit variance, in the unit cube
SLIP = 0.05  # no run is surer than this to fail, or to finish
NEGLIGIBLE, CONVINCING = 0.01, 0.6  # the weight of one hypothesis, and of all
TOLERATED, SOFTNESS = 0.5, 0.08  # around this chance of failing, a penalty sets in


@storable
@dataclass(frozen=True, eq=False)
class FailureMap:
    """The chance that a run fails, as an average of H kernel regressions.

    Attributes:
        points: The `n x d` inputs of runs that have ended.
        scales: `H x 1 x d` factors on the inputs.
        weights: `H x n x 1` weights of the kernels at the points.
    """

    points: Tensor
    scales: Tensor
    weights: Tensor

    def __call__(self, X: Tensor) -> Tensor:
        """The chances at `c x d` inputs."""
        K = matern(X * self.scales, self.points * self.scales)
        return (K @ self.weights).sum((0, 2))


def map_failures(
    X: Tensor, failed: Tensor, bounds: Tensor, known: FailureMap | None = None
) -> FailureMap | None:
    """How runs at `n x d` inputs correct a known map; None if chance explains them.

    Failures may depend on one input, on several, or on none. Each of these hypotheses
    is weighed by how well it predicts every run from the others.
    """
    evenly = slice(None, None, math.ceil(len(X) / MAX_RUNS) or 1)
    X, failed = X[evenly], failed[evenly].to(X)
    if not len(X) or (known is None and not failed.any()):
        return None
    expected = torch.zeros_like(failed) if known is None else known(X)
    excess, scales = failed - expected, _views(X, failed, bounds)
    precision, _ = inverse(add_diagonal(matern(X * scales, X * scales), NOISE))
    weights = precision @ excess
    by_place = failed - weights / diagonal(precision)
    by_chance = expected + (excess.sum() - excess) / (len(X) + 4)
    chances = torch.cat([by_place, by_chance[None]]).clamp(SLIP, 1 - SLIP)
    losses = binary_cross_entropy(chances, failed.expand_as(chances), reduction="none")
    log_odds = -losses.sum(-1)
    log_odds[-1] += math.log(len(scales))  # chance is as likely as all the others
    shares = log_odds.softmax(0)[:-1]
    if shares.sum() <= CONVINCING:
        return None
    kept = shares > NEGLIGIBLE
    return FailureMap(
        X.clone(), scales[kept], (shares[:, None] * weights)[kept, :, None]
    )


def log_penalty(chance: Tensor) -> Tensor:
    """What a chance of failing costs in log expected improvement.

    It is far steeper than `log(1 - chance)`: where nothing ever finishes, the expected
    improvement never falls.
    """
    return torch.special.log_ndtr((TOLERATED - chance) / SOFTNESS)


def _views(X: Tensor, failed: Tensor, bounds: Tensor) -> Tensor:
    """`H x 1 x d` factors that show single inputs, the telling ones, or all alike."""
    ends = torch.cat([X, bounds])
    width, d = ends.amax(0) - ends.amin(0), X.shape[1]
    unit = width.reciprocal().nan_to_num(posinf=0)
    telling = (failed @ (X - X.mean(0)) * unit).abs()
    single = one_hot(telling.topk(min(d, MAX_AXES)).indices, d).to(X)
    alike = torch.full_like(unit, d**-0.5)
    several = (telling / telling.norm()).nan_to_num(d**-0.5)
    views = torch.cat([single, torch.stack([several, alike])]) * unit
    return torch.cat([views / reach for reach in REACHES])[:, None]
