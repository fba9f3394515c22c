"""Forecasts of held-out curves, and the settings under which they are best."""

from __future__ import annotations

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
TARGETS = 6  # steps forecast from each cut
MAX_CURVES = 200
MAX_STEPS = 1024

TRUSTS = (1.0, 0.5, 0.25)
SWITCHES = (0.0, 0.01, 0.03, 0.1, 0.2, 0.3)
INFLATIONS = (0.7, 1.0, 1.4, 2.0, 3.0, 5.0, 10.0)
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
    staggered: Tensor  # whether the outputs were shown up to different steps

    def forecasts(self, **settings: Tensor) -> StudentMixture:
        belief = self.blend._replace(**settings).update(self.evidence)
        rows = torch.arange(len(self.y), device=self.y.device)
        weights, scale, dof = (part[rows, :, self.output] for part in belief)
        return StudentMixture(weights, self.location, scale * self.spread, dof)

    def log_density(self) -> Tensor:
        return self.forecasts().log_prob(self.y).clamp_min(WORST_LOG_DENSITY)


def hold_out(family: CurveFamily, tasks: Tasks, components: int) -> Trial:
    """Forecast the later steps of tasks that are sorted by step, from several cuts.

    The values chosen depend on the most `components` that any family may have,
    so that families can be compared.
    """
    stride = 1 + int(tasks.sizes.max()) // MAX_STEPS
    X, Y, Yvar = padded(tasks.rows(tasks.position % stride == 0))
    count = MAX_CURVES
    if X.ndim > 2 or Yvar is not None or Y.isnan().any(-1).ne(Y.isnan().all(-1)).any():
        count = min(count, max(4, CHUNK_ELEMENTS // (components * Y[0].numel() ** 2)))
    # Half are those that go furthest, since only they test long forecasts.
    longest = tasks.sizes.argsort(descending=True, stable=True)
    rest = longest[count // 2 :]
    rows = torch.cat([longest[: count // 2], rest[:: 1 + 2 * len(rest) // count]])
    X, Y = X.expand(*Y.shape[:-1], 1)[rows], Y[rows]
    Yvar = None if Yvar is None else Yvar[rows]

    m, steps = Y.shape[-1], X[Y.isfinite().any(-1)][:, 0].sort().values
    cuts = steps[[int(cut * len(steps)) for cut in CUTS]]
    parts = []
    for i, stagger in product(range(len(cuts)), (0, 2)[: min(m, 2)]):
        cut = cuts[(i + stagger * torch.arange(m, device=X.device)) % len(cuts)]
        shown = (cut >= X) & (steps[-1] > X)
        later = (~shown & Y.isfinite()).any(-1).any(0).nonzero()[:, 0]
        columns = later.flip(0)[:: 1 + len(later) // TARGETS]
        used = shown.any(-1).any(0)
        model = family.model(
            X[:, used],
            Y.where(shown, torch.nan)[:, used],
            None if Yvar is None else Yvar[:, used],
        )
        noise = True if Yvar is None else Yvar[:, columns]
        posterior = model.posterior(shared(X[:, columns]), observation_noise=noise)
        curve, step, output = (~shown & Y.isfinite())[:, columns].nonzero().T
        entry = step * m + output
        evidence = torch.broadcast_tensors(*model.evidence)
        location, spread = torch.broadcast_tensors(posterior.location, posterior.spread)
        parts.append(
            [
                *(part[curve] for part in evidence),
                location[curve, :, entry],
                spread[curve, :, entry],
                Y[curve, columns[step], output],
                output,
                torch.full_like(output, stagger).bool(),
            ]
        )
    joined = [torch.cat(column) for column in zip(*parts, strict=True)]
    return Trial(family.blend, Evidence(*joined[:3]), *joined[3:])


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

    output = torch.cat([trial.output for trial in trials])
    averaging = torch.nn.functional.one_hot(output, like.shape[-1]).to(like)
    averaging = averaging / averaging.sum(0).clamp_min(1)
    scores = torch.cat(densities, -1).log().clamp_min(WORST_LOG_DENSITY) @ averaging
    if cover:
        inside = (2 * torch.cat(levels, -1) - 1).abs() < COVERAGE
        excess = (inside.to(like) - COVERAGE) @ averaging
        scores = scores - OVERCOVERAGE_COST * excess.relu()
        scores = scores - UNDERCOVERAGE_COST * (-excess).relu()
    scores, inflation = scores.max(1)
    score, pair = scores.mean(-1).max(0)
    trust, switch = pairs[pair]
    return float(score), {
        "trust": like * trust,
        "switch": like * switch,
        "inflation": like.new_tensor(INFLATIONS)[inflation[pair]][None],
    }
