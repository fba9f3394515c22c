"""One-step forecasts for tasks with a level, scale and warp of their own.

Given a hypothesis and a map, a task is a GP, and one factorisation predicts all its
points. So a forecast is a mixture over such pairs, weighted by the earlier points.
The maps are proposed afresh a few times, again from the earlier points alone.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.gaussian import (
    add_diagonal,
    cholesky,
    diagonal,
    normal_log_density,
    whiten,
)
from botorch_empirical.ranked.family import Hypotheses, RankedFamily
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.shapes import CANDIDATES, Maps, systematic_sample
from botorch_empirical.ranked.warp import SCORE_RANGE, softened
from botorch_empirical.selection.mixtures import COMPONENTS, warped_mixture
from botorch_empirical.selection.sequential import (
    Forecast,
    normal_score,
    padded_batches,
)


class Stage(NamedTuple):
    """After `seen` points, the forecasts mix this many hypotheses and maps."""

    seen: int
    hypotheses: int
    maps: int


# The more points have been seen, the fewer pairs still carry weight.
STAGES = (
    Stage(0, 12, 127),  # a power of two would fall in step with the Sobol draws
    Stage(1, 12, 128),
    Stage(2, 12, 96),
    Stage(5, 12, 64),
    Stage(12, 6, 32),
    Stage(32, 3, 16),
    Stage(256, 2, 8),
)


def trusting(family: RankedFamily) -> RankedFamily:
    """Without the hypotheses that drop the history, and so would hide its misfit."""
    bank = family.hypotheses
    bank = Hypotheses(*(column[bank.trust > 0] for column in bank))
    used = bank.variances.any(0)
    bank = bank._replace(
        log_prior=bank.log_prior.log_softmax(0), variances=bank.variances[:, used]
    )
    kernels = Materns(*(values[used] for values in family.kernels.parameters()))
    return replace(family, hypotheses=bank, kernels=kernels)


def ranked_forecast(family: RankedFamily, tasks: Tasks, wanted: Tensor) -> Forecast:
    """The forecasts of the `wanted` rows of tasks whose X is in the unit cube."""
    result = Forecast.empty(tasks, COMPONENTS)
    known = torch.zeros_like(tasks.Y) if tasks.Yvar is None else tasks.Yvar.nan_to_num()
    index = torch.arange(len(known), device=known.device)
    H, ends = len(family.hypotheses.trust), [s.seen for s in STAGES[1:]] + [len(index)]
    for stage, end in zip(STAGES, ends, strict=True):
        new = wanted & (tasks.position >= stage.seen) & (tasks.position < end)
        if not new.any():
            continue
        used = torch.isin(tasks.task, tasks.task[new]) & (tasks.position < end)
        part = tasks.rows(used)
        n = int(part.sizes.max())
        width = max(2 * stage.hypotheses * n, H * CANDIDATES * stage.seen // n)
        for rows, real in padded_batches(part, width):
            rows = index[used][rows]
            gains = family.sign * tasks.y[rows]
            block = _forecast(family, stage, tasks.X[rows], gains, known[rows, 0])
            result.fill(rows[:, stage.seen :], real[:, stage.seen :], block)
    return result._replace(
        errors=family.sign * result.errors, residuals=family.sign * result.residuals
    )


def _forecast(
    family: RankedFamily, stage: Stage, x: Tensor, gains: Tensor, Yvar: Tensor
) -> Forecast:
    """The forecasts of `b x n` gains from row `stage.seen` on."""
    seen = stage.seen
    # Known noise is put into scores by a spread that the later rows have no say in.
    unit = gains[:, :seen].std(-1, keepdim=True) if seen > 2 else 0 * gains[:, :1]
    unit = unit.where(unit > 0, family.shapes.scales.median())
    known = (Yvar / unit.square())[:, None]
    maps, log_joint = family.evidence(x[:, :seen], gains[:, :seen], known[..., :seen])
    chosen, maps, log_weights = _shortlist(stage, maps, log_joint)
    own = Hypotheses(*(column[chosen] for column in family.hypotheses))
    mean, covariance, noise = family.moments(x, own)
    L = cholesky(add_diagonal(covariance, noise + known))

    # From here on, shapes are b x hypotheses x maps x new rows.
    scores, log_slope = (
        part[:, None] for part in softened(*maps.scores(gains[:, None]))
    )
    white = whiten(L, (scores - mean[:, :, None]).mT).mT[..., seen:]
    deviation = diagonal(L)[:, :, None, seen:]
    log_density = log_slope[..., seen:] + normal_log_density(white, deviation)
    earlier = torch.cat([log_weights[..., None], log_density[..., :-1]], -1).cumsum(-1)
    earlier -= earlier.logsumexp((1, 2), keepdim=True)
    weights = earlier.clamp_min(-60).exp()

    expected, of_map = scores[..., seen:] - deviation * white, weights.sum(1)
    centre = (weights * expected).sum(1) / of_map
    squares = deviation.square() + (expected - centre[:, None]).square()
    shares, means, variances = warped_mixture(
        of_map,
        centre,
        (weights * squares).sum(1) / of_map,
        lambda nodes: maps.gains(nodes.clamp(*SCORE_RANGE))[0],
    )
    return Forecast(
        shares,
        gains[:, seen:, None] - means,
        variances,
        normal_score((weights * ndtr(white)).sum((1, 2))),
        (earlier + log_density).logsumexp((1, 2)),
    )


def _shortlist(
    stage: Stage, maps: Maps, log_joint: Tensor
) -> tuple[Tensor, Maps, Tensor]:
    """The likeliest hypotheses, a sample of maps, and their pairs' log-weights."""
    count = min(stage.hypotheses, log_joint.shape[1])
    chosen = log_joint.logsumexp(-1).topk(count).indices
    log_joint = log_joint.take_along_dim(chosen[..., None], 1)
    # The square root keeps maps that later points may yet favour.
    log_chance = (log_joint.logsumexp(1) / 2).log_softmax(-1)
    drawn = systematic_sample(log_chance.exp(), stage.maps)
    log_weights = (log_joint - log_chance[:, None]).take_along_dim(drawn[:, None], -1)
    return chosen, maps.take(drawn), log_weights
