"""The ways in which a new task may relate to the history."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from botorch_empirical.ranked.calibration import Calibration
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.pooling import Pooled
from botorch_empirical.storage import storable

# Much of what a smooth kernel calls noise is structure too fine for the history to
# show. A search that gathers near the optimum can follow it.
FINE_SHARE, FINE_REACH = 0.6, 0.2


@storable
class Hypotheses(NamedTuple):
    """H ways in which a new task may relate to the history.

    Attributes:
        log_prior: `H` log-probabilities.
        trust: `H` factors on the history's mean.
        spread: `H` factors on the covariance of its modes.
        variances: `H x J` variances of the kernels.
        noise: `H x (1 + 2d)` weights of `noise_at`.
    """

    log_prior: Tensor
    trust: Tensor
    spread: Tensor
    variances: Tensor
    noise: Tensor


def hypotheses(
    fit: Calibration, pooled: Pooled, generic: Materns, signal: float, sparse: bool
) -> tuple[Materns, Hypotheses]:
    """A constant, the residual, the pooled, a generic and a fine kernel; and the table.

    Args:
        signal: From 0 to 1, how sure it is that the history is more than noise.
        sparse: Whether it may have missed fine structure, as a shared grid has not.
    """
    kernel, noise, _ = pooled
    constant = Materns.isotropic(kernel.log_lengthscale, stretch=1e9)
    kernels = Materns.sum(
        constant, fit.residual, kernel, generic, kernel.finer(FINE_REACH)
    )
    level = fit.log_variances[2].exp()
    residual, smooth = kernels.log_variance[1:3].exp()
    even = pad(noise.new_ones(1), (0, len(fit.noise) - 1))

    doubt = 5 * (signal - 1)
    share = FINE_SHARE if sparse else 0.0
    fine = share * fit.noise[0].exp()
    white = fit.noise + even * math.log(1 - share)

    def alike(wider: float, louder: float) -> tuple:
        log_odds = doubt - (math.log(wider) ** 2 + math.log(louder) ** 2) / 2
        variances = [level, wider * residual, 0, 0, louder * fine]
        return log_odds, 1, 1, variances, white + even * math.log(louder)

    def unrelated(variance: float) -> tuple:
        return -2, 0, 0, [0.5, 0, 0, 1, 0], even * math.log(variance)

    opposite = doubt - 2, -1, 1, [level, residual, 0, 0, fine], even * white
    merely_as_smooth = doubt - 1, 0, 0, [level, 0, smooth, 0, 0], even * noise.log()
    rows = [alike(*f) for f in product((1 / 3, 1, 3), (1 / 20, 1 / 3, 1, 3))]
    rows += [opposite, merely_as_smooth, *map(unrelated, (0.003, 0.03, 0.3))]
    *columns, profiles = zip(*rows, strict=True)
    log_odds, trust, spread, variances = map(noise.new_tensor, columns)
    log_prior = log_odds.log_softmax(0)
    return kernels, Hypotheses(
        log_prior, trust, spread, variances, torch.stack(profiles)
    )
