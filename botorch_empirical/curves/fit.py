"""Learn a curve prior, with every setting chosen on held-out curves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.curves import assembly
from botorch_empirical.curves.calibration import Trial, calibrate, hold_out
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.mixture import Mixture, MixtureEM
from botorch_empirical.curves.table import (
    Table,
    by_step,
    centre_and_reach,
    standardised,
    subsample,
    tabulate,
    task_maximum,
)
from botorch_empirical.data.datasets import Tasks

FOLDS = 3
MIN_TASKS = 6
MAX_OUTPUTS = 12
STEPS = 8  # of EM; more fit the history better and held-out curves no better
STRENGTHS = (1.0, 0.15, 8.0)  # of the shrinkage, in curves for each knot
JOINT_SHARES = (0.0, 0.25, 0.5, 0.75, 0.95)
HARM = 5.0  # how much more one output's loss counts than the mean gain
CHANCE_GAIN = 0.25  # in nats, over the root of the number of curves


class _Fit(NamedTuple):
    """The final family, and for each fold the one that has not seen it."""

    family: CurveFamily
    folds: list[CurveFamily]


@torch.no_grad()
def fit_curves(
    tasks: Tasks, generator: torch.Generator, tick: Callable[[], object] = lambda: None
) -> CurveFamily | None:
    """A prior for curves with X in the unit interval, or None if they cannot give one.

    Each output needs `MIN_TASKS` curves that are not all equal. `tick` marks progress.
    """
    if tasks.X.shape[1] != 1 or tasks.Y.shape[1] > MAX_OUTPUTS:
        return None
    tasks = by_step(subsample(tasks, generator))
    centre, reach = centre_and_reach(tasks)
    usable = standardised(tasks, centre, reach)
    diverged = int(usable.Y.isnan().sum() - tasks.Y.isnan().sum())
    tasks = usable.rows(usable.Y.isfinite().any(-1))
    seen = task_maximum(tasks, tasks.Y.isfinite().double()) if len(tasks) else tasks.Y
    if seen.sum(0).min() < MIN_TASKS or tasks.X.min() == tasks.X.max():
        return None

    table, fold = tabulate(tasks), _folds(seen.bool())
    seed = int(torch.randint(2**62, (), generator=generator))
    fits = []
    for output in range(table.grid.outputs):
        Yvar = None if tasks.Yvar is None else tasks.Yvar[:, [output]]
        own = Tasks(tasks.X, tasks.Y[:, [output]], Yvar, tasks.sizes)
        fits.append(_Search(table.of_output(output), own, fold, seed, tick).run())
    family = fits[0].family
    if len(fits) > 1:
        family = _with_joint(fits, _Search(table, tasks, fold, seed, tick))
    family = replace(family, noise=family.noise + _typical(table), diverged=diverged)
    return assembly.in_units(family, centre, reach)


def _folds(seen: Tensor) -> Tensor:
    """Each task's fold, from `K x m` marks on the outputs that it has.

    Folds are runs of neighbours, because windows of one series overlap. The rarest
    outputs are dealt first, so that every fold has some of each.
    """
    fold = torch.full_like(seen[:, 0], -1, dtype=torch.long)
    for output in seen.sum(0).argsort():
        new = seen[:, output] & (fold < 0)
        fold = fold.where(~new, (new.cumsum(0) - 1) * FOLDS // new.sum().clamp_min(1))
    return fold


def _typical(table: Table) -> Tensor | float:
    """Each knot's median known noise, which the fit has left out of its own."""
    if table.Yvar is None:
        return 0.0
    return table.Yvar.nanmedian(0).values.nan_to_num()


class _Search:
    """Chooses the number of components, then the shrinkage, then the calibration."""

    def __init__(
        self,
        table: Table,
        tasks: Tasks,
        fold: Tensor,
        seed: int,
        tick: Callable[[], object],
    ) -> None:
        self.grid, self.fold, self.seed, self.tick = table.grid, fold, seed, tick
        self.em = MixtureEM(table)
        self.held_out = [
            tasks.rows((fold == f)[tasks.task] & tasks.Y.isfinite().any(-1))
            for f in range(FOLDS)
        ]
        curves, knots = int(self.em.present.sum()), len(table.grid.steps)
        rows = int(tasks.sizes.max()) * table.grid.outputs
        # A component costs knots^3 to fit and rows^3 to condition.
        limit = min(curves // 4, 1500 // knots, 2**21 // rows**2)
        self.most = max(1, min(limit, 14 if self.em.nested else 5))
        self.judges = range(FOLDS if curves < 300 else 1)
        steps = STEPS if self.em.nested else 3 * STEPS  # gaps slow EM down
        self.pooled = [
            self.em.pooled(fold != f, knots * STRENGTHS[0], steps) for f in range(FOLDS)
        ]
        self.trials: dict[tuple[int, int, float], Trial] = {}
        self.mixtures: dict[tuple[int, int, float], Mixture] = {}

    def run(self) -> _Fit:
        counts = sorted({1, min(3, self.most), self.most})
        scores = {(c, STRENGTHS[0]): self.score(c, STRENGTHS[0]) for c in counts}
        count, _ = max(scores, key=scores.__getitem__)
        scores |= {(count, s): self.score(count, s) for s in STRENGTHS[1:]}
        count, strength = max(scores, key=scores.__getitem__)

        mixtures = [self.mixture(f, count, strength) for f in range(FOLDS)]
        trials = [self.trial(f, count, strength) for f in range(FOLDS)]
        _, settings = calibrate(trials, cover=True)
        # Each fold's mixture then sees all curves. They still differ, and so their
        # pool forecasts better than any one of them.
        everything, curves = self.fold >= 0, strength * len(self.grid.steps)
        final = [self.em.improve(m, everything, curves, STEPS // 2) for m in mixtures]
        members = [self.family(m, **settings) for m in final]
        return _Fit(
            assembly.pool(members, [1.0] * len(members)),
            [self.family(mixture, **settings) for mixture in mixtures],
        )

    def score(self, count: int, strength: float) -> float:
        trials = [self.trial(f, count, strength) for f in self.judges]
        return calibrate(trials, cover=False)[0]

    def trial(self, f: int, count: int, strength: float) -> Trial:
        if (key := (f, count, strength)) not in self.trials:
            family = self.family(self.mixture(*key))
            self.trials[key] = hold_out(family, self.held_out[f], self.most)
        return self.trials[key]

    def family(self, mixture: Mixture, **settings: Tensor) -> CurveFamily:
        mixture, white = self.em.in_grid_order(mixture)
        return assembly.as_family(self.grid, mixture, white, **settings)

    def mixture(self, f: int, count: int, strength: float) -> Mixture:
        """Fitted without fold f. Other strengths start from the fit at the first."""
        key, use = (f, count, strength), self.fold != f
        if key not in self.mixtures:
            curves = strength * len(self.grid.steps)
            if strength != STRENGTHS[0]:
                start, steps = self.mixture(f, count, STRENGTHS[0]), STEPS // 2
            elif count == 1:
                start, steps = self.pooled[f], STEPS // 2
            else:
                generator = torch.Generator().manual_seed(self.seed + f)
                start = self.em.split(self.pooled[f], use, curves, count, generator)
                steps = STEPS
            self.mixtures[key] = self.em.improve(start, use, curves, steps)
            self.tick()
        return self.mixtures[key]


def _with_joint(fits: list[_Fit], search: _Search) -> CurveFamily:
    """Independent outputs, pooled with as much of a joint fit as helps each of them."""
    grid, joint = search.grid, search.run()
    gains, groups = [], []
    for f, tasks in enumerate(search.held_out):
        apart = assembly.independent(grid, [fit.folds[f] for fit in fits])
        alone, together = (
            hold_out(family, tasks, search.most) for family in (apart, joint.folds[f])
        )
        ratio = (together.log_density() - alone.log_density()).exp()
        shares = ratio.new_tensor(JOINT_SHARES)[:, None]
        gains.append((1 - shares + shares * ratio).log())
        groups.append(3 * alone.output + alone.lead + 1)
    group = torch.nn.functional.one_hot(torch.cat(groups)).to(gains[0])
    gain = torch.cat(gains, -1) @ group / group.sum(0).clamp_min(1)
    merit = gain.mean(-1) - HARM * (-gain).relu().amax(-1)
    convincing = merit.max() > CHANCE_GAIN / len(search.fold) ** 0.5
    share = JOINT_SHARES[merit.argmax()] if convincing else 0.0
    family = assembly.independent(grid, [fit.family for fit in fits])
    return (
        assembly.pool([family, joint.family], [1 - share, share]) if share else family
    )
