"""Forecasts of held-out curves, and the settings under which they are best."""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.curves.blend import Blend, Evidence
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.model import shared
from botorch_empirical.curves.student import StudentMixture
from botorch_empirical.curves.table import padded
from botorch_empirical.data.datasets import CHUNK_ELEMENTS, Tasks

CUTS = (0.05, 0.15, 0.3, 0.5, 0.7)  # the shares of a history's steps that are shown
TARGETS = 9  # the steps that are forecast
MAX_CURVES = 200
MAX_STEPS = 1024

TRUSTS = (1.0, 0.5, 0.25)
SWITCHES = (0.0, 0.01, 0.03, 0.1, 0.2, 0.3)
# None is below 1. Heavy tails cover too much while little is seen, and a factor that
# made up for it would leave later forecasts covering too little.
INFLATIONS = (1.0, 1.4, 2.0, 3.0, 5.0, 10.0)
DOUBTS = (0.0, 1.0, 3.0, 8.0)
COVERAGE = 0.95
UNDERCOVERAGE_COST = 15.0  # nats for each value, times the gap in coverage
OVERCOVERAGE_COST = 3.0
WORST_LOG_DENSITY = -20.0


class Trial(NamedTuple):
    """P held-out values, and what C components made of the steps before each."""

    blend: Blend
    evidence: Evidence  # P x C x m
    location: Tensor  # P x C
    spread: Tensor  # P x C
    y: Tensor
    output: Tensor
    lead: Tensor  # 1, 0 or -1: shown longer than the other outputs, as long, or less

    def forecasts(self, **settings: Tensor) -> StudentMixture:
        belief = self.blend._replace(**settings).update(self.evidence)
        rows = torch.arange(len(self.y), device=self.y.device)
        weights, scale, dof = (part[rows, :, self.output] for part in belief)
        return StudentMixture(weights, self.location, scale * self.spread, dof)

    def log_density(self) -> Tensor:
        return self.forecasts().log_prob(self.y).clamp_min(WORST_LOG_DENSITY)


def hold_out(
    family: CurveFamily, tasks: Tasks, components: int, early: bool = False
) -> Trial:
    """Forecast the later steps of tasks that are sorted by step, from several cuts.

    The values chosen depend on the most `components` that any family may have,
    so that families can be compared. With `early`, the cuts come after a typical
    curve's first and second step.
    """
    stride = 1 + int(tasks.sizes.max()) // MAX_STEPS
    X, Y, Yvar = padded(tasks.rows(tasks.position % stride == 0))
    m, seen = Y.shape[-1], Y.isfinite()
    prefixes = X.ndim == 2 and Yvar is None and seen.any(-1).equal(seen.all(-1))
    affordable = max(4, CHUNK_ELEMENTS // (components * Y[0].numel() ** 2))
    count = MAX_CURVES if prefixes else min(MAX_CURVES, affordable)
    # Half are those that go furthest, since only they test long forecasts.
    longest = tasks.sizes.argsort(descending=True, stable=True)
    rest = longest[count // 2 :]
    rows = torch.cat([longest[: count // 2], rest[:: 1 + 2 * len(rest) // count]])
    X, Y = X.expand(*Y.shape[:-1], 1)[rows], Y[rows]
    Yvar = None if Yvar is None else Yvar[rows]

    steps = X[seen[rows].any(-1)][:, 0].sort().values
    usual = steps[[int(cut * len(steps)) for cut in CUTS]]
    cuts = X[:, :2, 0].median(0).values if early else usual
    level = cuts[:, None].expand(-1, m)
    groups = [level] if prefixes or len(Y) * len(cuts) <= affordable else level.split(1)
    if m > 1 and not early:  # every other output is shown for longer
        staggered = cuts[[0, 2, 1, 4]].view(2, 2).tile(m)[:, :m]
        groups = [*groups, *staggered.split(1), *staggered.roll(1, -1).split(1)]
    parts = [_forecast(family, X, Y, Yvar, group, steps[-1]) for group in groups]
    joined = [torch.cat(column) for column in zip(*parts, strict=True)]
    return Trial(family.blend, Evidence(*joined[:3]), *joined[3:])


def _forecast(
    family: CurveFamily,
    X: Tensor,
    Y: Tensor,
    Yvar: Tensor | None,
    cuts: Tensor,
    end: Tensor,
) -> list[Tensor]:
    """The tensors of a `Trial` that shows each curve up to each of `G x m` cuts."""
    cuts = cuts.repeat_interleave(len(Y), 0)
    copies, m = len(cuts) // len(Y), Y.shape[-1]
    X, Y = X.tile(copies, 1, 1), Y.tile(copies, 1, 1)
    Yvar = None if Yvar is None else Yvar.tile(copies, 1, 1)
    shown = (cuts[:, None] >= X) & (end > X)
    hidden, used = ~shown & Y.isfinite(), shown.any(-1).any(0)
    later = hidden.any(-1).any(0).nonzero()[:, 0]
    columns = later.flip(0)[:: 1 + len(later) // TARGETS]
    known = None if Yvar is None else Yvar[:, used]
    model = family.model(X[:, used], Y.where(shown, torch.nan)[:, used], known)
    noise = True if Yvar is None else Yvar[:, columns]
    posterior = model.posterior(shared(X[:, columns]), observation_noise=noise)
    curve, step, output = hidden[:, columns].nonzero().T
    moments = torch.broadcast_tensors(posterior.location, posterior.spread)
    return [
        *(part[curve] for part in torch.broadcast_tensors(*model.evidence)),
        *(part[curve, :, step * m + output] for part in moments),
        Y[curve, columns[step], output],
        output,
        (cuts[curve, output] - cuts[curve].mean(-1)).round(decimals=9).sign().long(),
    ]


def group_means(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """The `... x groups` means of `... x P` values; zero for a group without any."""
    member = torch.nn.functional.one_hot(group, groups).to(values)
    return values @ member / member.sum(0).clamp_min(1)


def calibrate(trials: list[Trial], cover: bool) -> tuple[float, dict[str, Tensor]]:
    """The best mean log-density, and the `1 x m` settings of `Blend` that give it.

    With `cover`, settings pay for 95% intervals that cover too much or too little.
    """
    like = trials[0].blend.trust
    pairs = list(product(TRUSTS, SWITCHES))
    densities, levels = [], []
    for trial in trials:
        weights = torch.stack(
            [
                trial.forecasts(trust=like * trust, switch=like * switch).weights
                for trust, switch in pairs
            ]
        )
        plain = trial.forecasts()
        inflations = like.new_tensor(INFLATIONS)[:, None, None]
        inflated = plain._replace(squared_scale=plain.squared_scale * inflations)
        density = inflated.component_log_prob(trial.y).exp()
        densities.append(torch.einsum("wpc,ipc->wip", weights, density))
        if cover:
            level = inflated.component_cdf(trial.y)
            levels.append(torch.einsum("wpc,ipc->wip", weights, level))

    scores, inflation = _scores(trials, densities, levels).max(1)
    score, pair = scores.mean(-1).max(0)
    trust, switch = pairs[pair]
    return float(score), {
        "trust": like * trust,
        "switch": like * switch,
        "inflation": like.new_tensor(INFLATIONS)[inflation[pair]][None],
    }


def choose_doubt(trials: list[Trial]) -> Tensor:
    """The best `1 x m` doubt of `Blend`, from trials that were cut early."""
    like, densities, levels = trials[0].blend.trust, [], []
    for trial in trials:
        forecasts = [trial.forecasts(doubt=torch.full_like(like, d)) for d in DOUBTS]
        densities.append(torch.stack([f.log_prob(trial.y).exp() for f in forecasts]))
        levels.append(torch.stack([f.cdf(trial.y) for f in forecasts]))
    return like.new_tensor(DOUBTS)[_scores(trials, densities, levels).argmax(0)][None]


def _scores(
    trials: list[Trial], densities: list[Tensor], levels: list[Tensor]
) -> Tensor:
    """The `... x m` scores of settings, from each trial's `... x P` densities.

    If the values' levels in their forecasts are given too, wrong coverage has a cost.
    """
    output = torch.cat([trial.output for trial in trials])
    m = trials[0].blend.trust.shape[-1]
    scores = torch.cat(densities, -1).log().clamp_min(WORST_LOG_DENSITY)
    scores = group_means(scores, output, m)
    if not levels:
        return scores
    inside = (2 * torch.cat(levels, -1) - 1).abs() < COVERAGE
    excess = group_means(inside.to(scores) - COVERAGE, output, m)
    scores = scores - OVERCOVERAGE_COST * excess.relu()
    return scores - UNDERCOVERAGE_COST * (-excess).relu()
