"""What the history says about the unknown map from a new task's scores to its gains.

A gain is an outcome, negated if it is minimised. The map is
`level + scale * sinh(shape(score))`, where the sinh makes room for heavy tails. It is
integrated out over a fixed set of G candidates.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal
from torch.special import ndtr, ndtri

from botorch_empirical.draws import evenly
from botorch_empirical.ranked.scores import Ranking
from botorch_empirical.ranked.warp import SCORE_RANGE, interpolate
from botorch_empirical.storage import storable

KNOTS = torch.linspace(-4, 4, 33, dtype=torch.float64, device="cpu")
CANDIDATES = 512
SMOOTHING = 0.4  # in scores
LEAST_SLOPE = 0.03  # lets a new task pass the plateaus and the best values of old ones
GENERIC_SHARE = 0.2
INHERITING = 7  # one map in this many keeps the scale of a past task
JITTER = 0.7  # the share of the prior's widths by which those are moved
TAIL = -2.5  # below this score and all observed ones, a map goes on straight


class Maps(NamedTuple):
    """G candidate maps for each of a batch of tasks."""

    shape: Tensor  # batch x G x T, at the knots
    level: Tensor  # batch x G x 1
    scale: Tensor  # batch x G x 1

    def gains(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The gains at `batch x G x n` scores, and the log of d gain / d score."""
        bent, slope = interpolate(scores, KNOTS.to(scores), self.shape)
        gains = self.level + self.scale * bent.sinh()
        return gains, (self.scale * bent.cosh() * slope).log()

    def scores(self, gains: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of `batch x G x n` gains, and the log of d score / d gain."""
        relative = (gains - self.level) / self.scale
        radius = relative.hypot(relative.new_ones(()))
        bent = (relative.abs() + radius).log().copysign(relative)  # a faster asinh
        scores, slope = interpolate(bent, self.shape, KNOTS.to(gains))
        return scores, (slope / (self.scale * radius)).log()

    def take(self, index: Tensor) -> Maps:
        """The maps at a `batch x k` index."""
        parts = (part.expand(*index.shape[:-1], -1, -1) for part in self)
        return Maps(*(part.take_along_dim(index[..., None], -2) for part in parts))

    def averaged(self, observed: Tensor) -> tuple[Tensor, Tensor]:
        """The gains and scores at the knots of one map that stands for all of them.

        Among the `batch x n` observed gains it is their average. Beyond those it is
        their mixture, whose tails are as wide as the maps disagree.
        """
        # Staggered, so that maps which survived twice do not repeat a knot.
        stagger = torch.linspace(-0.12, 0.12, self.level.shape[-2], device="cpu")
        knots = (KNOTS + stagger[:, None]).to(observed)
        gains = self.gains(knots)[0].flatten(-2).sort().values
        gains = gains[..., evenly(gains.shape[-1], 160)]
        scores, least = self.scores(gains.unsqueeze(-2))[0], gains.new_tensor([TAIL])
        if observed.shape[-1]:
            inside = gains.clamp(*observed.aminmax(dim=-1, keepdim=True))
            anchors = self.scores(inside.unsqueeze(-2))[0]
            scores = scores - anchors + anchors.mean(-2, keepdim=True)
            least = anchors[..., :1].mean(-2).clamp(SCORE_RANGE[0], TAIL)
        scores = ndtri(ndtr(scores.clamp(-7, 7)).mean(-2)).cummax(-1).values
        even = torch.lerp(
            least, least.new_tensor(4), torch.linspace(0, 1, 128).to(least)
        )
        even = even.expand(*gains.shape[:-1], -1).clone()
        return interpolate(even, scores, gains)[0], even


@storable
@dataclass(frozen=True, eq=False)
class Shapes:
    """The smoothed maps of J past tasks.

    Attributes:
        shapes: `J x T` values at the knots. There are none for a constant history.
        levels: The tasks' median gains.
        scales: The spreads of their gains.
    """

    shapes: Tensor
    levels: Tensor
    scales: Tensor

    @classmethod
    def fit(cls, ranking: Ranking) -> Shapes:
        """The maps of tasks that are not constant."""
        levels, scales = ranking.medians, ranking.spreads
        knots, sizes = KNOTS.to(levels), ranking.tasks.sizes.to(levels)
        seen = ndtri(0.5 / sizes)[:, None] * torch.linspace(1, -1, 41).to(levels)
        relative = (ranking.quantiles(ndtr(seen)) - levels[:, None]) / scales[:, None]
        slopes = relative.asinh().diff() / seen.diff()
        distance = _midpoints(knots)[:, None] - _midpoints(seen)[:, None, :]
        near = (-((distance / SMOOTHING) ** 2) / 2).softmax(-1)
        slopes = (near @ slopes[..., None])[..., 0].clamp_min(LEAST_SLOPE)
        shapes = torch.nn.functional.pad((slopes * knots.diff()).cumsum(-1), (1, 0))
        return cls(shapes - shapes[:, len(knots) // 2, None], levels, scales)

    def propose(self, gains: Tensor) -> tuple[Maps, Tensor]:
        """Maps that suit `batch x n` gains, and their `batch x G` log-weights.

        Each map gives the best gain the score that it has drawn. Most take their scale
        from a second drawn score, for a poor gain; the rest take a past task's, which
        is all there is if the gains are equal. A weight is the prior density over the
        density of both kinds of draw together.
        """
        usual, u, v = self._draws
        if gains.shape[-1] == 0:
            return usual, gains.new_zeros(*gains.shape[:-1], CANDIDATES)
        best, poor = _anchors(gains)
        tied = best - poor <= 1e-6 * best.abs().minimum(self.scales.median())
        top = torch.where(tied, 6.5 * u - 3, 5 * u**0.7 - 1.5)
        unit = Maps(usual.shape, gains.new_zeros(()), gains.new_ones(()))
        ends, log_slopes = unit.gains(torch.cat([top, top - 4 * v**1.5 - 1e-3], -1))
        inherits = tied | (torch.arange(CANDIDATES).to(u)[:, None] % INHERITING == 0)
        scale = torch.where(inherits, usual.scale, (poor - best) / ends.diff())
        maps = Maps(usual.shape, best - scale * ends[..., :1], scale)

        score, log_slope = maps.scores(poor)
        gap = (top - score - 1e-3) / 4
        by_gap = log_slope.exp() * (best - poor) / (6 * gap ** (1 / 3))
        by_gap = by_gap.where(((gap > 0) & (gap < 1)) | ~inherits, 0)
        share = torch.where(tied, 1, 1 / INHERITING)
        of_scale = (1 - share) * by_gap + share * self._scale_density(scale)
        proposal = torch.where(tied, 1 / 6.5, u**0.3 / 3.5) * of_scale
        log_volume = log_slopes[..., :1] + (scale / proposal / CANDIDATES).log()
        return maps, (self._log_prior(maps) + log_volume)[..., 0]

    def _scale_density(self, scale: Tensor) -> Tensor:
        """The density with which `_draws` drew its log scales."""
        drawn = Normal(self.scales.log(), JITTER * self._widths[1], validate_args=False)
        return drawn.log_prob(scale.log()).exp().mean(-1, keepdim=True)

    @cached_property
    def _widths(self) -> tuple[Tensor, Tensor]:
        """How far a new level, and a new log scale, may lie from each past one."""
        scatter = (self.levels - self.levels.median()).abs().median()
        of_scale = 0.7 * self.scales.log().std(correction=0).clamp_min(0.3)
        return (0.3 * self.scales).maximum(scatter), of_scale

    def _log_prior(self, maps: Maps) -> Tensor:
        """A density of level and log scale: a Student-t bump around each past task."""
        of_level, of_scale = self._widths
        distance = ((maps.level - self.levels) / of_level).square()
        distance += ((maps.scale.log() - self.scales.log()) / of_scale).square()
        volume = 2 * math.pi * len(self.levels) * of_level * of_scale
        return (-2.5 * (distance / 3).log1p() - volume.log()).logsumexp(-1, True)

    @cached_property
    def _draws(self) -> tuple[Maps, Tensor, Tensor]:
        """The maps before any data, and two `G x 1` uniform draws."""
        sobol = torch.quasirandom.SobolEngine(4, scramble=True, seed=0)
        draws = sobol.draw(CANDIDATES, dtype=torch.float64).to(self.levels)
        index, knots = torch.arange(CANDIDATES, device=draws.device), KNOTS.to(draws)
        # Straight, or with heavy tails: for a task unlike all past ones.
        straight, heavy = knots.asinh(), 1.2 * knots
        tails = heavy.minimum(straight), heavy.maximum(straight), heavy
        generic = torch.stack([straight, straight, *tails])
        own = int(CANDIDATES * (1 - GENERIC_SHARE)) if len(self.shapes) else 0
        task = (index * len(self.levels) // max(own, 1)) % len(self.levels)
        task[own:] = index[own:] % len(self.levels)
        others = generic[(index[own:] - own) * len(generic) // (CANDIDATES - own)]
        of_level, of_scale = self._widths
        level = self.levels[task] + JITTER * of_level[task] * ndtri(draws[:, 2])
        scale = self.scales[task] * (JITTER * of_scale * ndtri(draws[:, 3])).exp()
        shape = torch.cat([self.shapes[task[:own]], others])
        return Maps(shape, level[:, None], scale[:, None]), draws[:, :1], draws[:, 1:2]


def systematic_sample(weights: Tensor, count: int) -> Tensor:
    """`batch x count` indices, evenly spaced in the sum of `batch x G` weights."""
    marks = (torch.arange(count).to(weights) + 0.5) / count
    marks = marks.expand(*weights.shape[:-1], -1).contiguous()
    return torch.searchsorted(weights.cumsum(-1), marks)


def _anchors(gains: Tensor) -> tuple[Tensor, Tensor]:
    """`batch x 1 x 1`: the best gain, and one 30% of the way up the distinct gains."""
    values = gains.sort().values
    rank = (values.diff(prepend=values[..., :1]) > 0).cumsum(-1)
    poor = values.gather(-1, torch.searchsorted(rank, rank[..., -1:] * 3 // 10))
    return values[..., -1:, None], poor[..., None]


def _midpoints(x: Tensor) -> Tensor:
    return (x[..., 1:] + x[..., :-1]) / 2
