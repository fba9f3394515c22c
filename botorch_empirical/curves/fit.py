"""Learn a curve prior, with every setting chosen on held-out curves."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.curves import assembly
from botorch_empirical.curves.calibration import (
    Trial,
    calibrate,
    choose_doubt,
    group_means,
    hold_out,
)
from botorch_empirical.curves.dense import dense_moments
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.mixture import Components, Mixture, MixtureEM
from botorch_empirical.curves.table import (
    CurveTable,
    by_step,
    centre_and_reach,
    cut_at,
    effective_count,
    standardised,
    subsample,
    tabulate,
    task_maximum,
)
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import new_seed, seeded

FOLDS = 3
MIN_TASKS = 6
MAX_OUTPUTS = 12
STEPS = 8  # of EM; more fit the history better and held-out curves no better
STRENGTHS = (1.0, 0.15, 8.0)  # of the shrinkage, in curves for each knot
JOINT_SHARES = (0.25, 0.5, 0.75, 0.95)
HARM = 5.0  # how much more one output's loss counts than the mean gain
CHANCE_GAIN = 0.25  # in nats, over the root of the number of curves


class _Candidate(NamedTuple):
    components: int
    strength: float


DENSE = _Candidate(1, 0.0)  # no shrinkage: sample moments, plus what they miss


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
    diverged = usable.Y.isnan() & ~tasks.Y.isnan()
    left = usable.Y.isfinite().any(-1)
    onset = tasks.X.where(diverged.any(-1, keepdim=True), torch.inf)
    ends = -task_maximum(tasks, -onset)[tasks.task[left].unique()]
    tasks = usable.rows(left)
    seen = task_maximum(tasks, tasks.Y.isfinite().double()) if len(tasks) else tasks.Y
    if seen.sum(0).min() < MIN_TASKS or tasks.X.min() == tasks.X.max():
        return None

    table, fold = tabulate(tasks), _folds(seen.bool())
    seed = new_seed(generator, 2**62)
    fits = []
    for output in range(table.grid.outputs):
        own = tasks.output(output)
        fits.append(_Search(table.of_output(output), own, fold, seed, tick).run())
    family = fits[0].family
    if len(fits) > 1:
        # Cut where any output diverges, curves stay prefixes, and EM stays fast.
        joint = _Search(*cut_at(table, tasks, ends), fold, seed, tick)
        family = _with_joint(fits, joint)
    noise = family.noise + _typical(table)
    family = replace(family, noise=noise, diverged=int(diverged.sum()))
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


def _typical(table: CurveTable) -> Tensor | float:
    """Each knot's median known noise, which the fit has left out of its own."""
    if table.Yvar is None:
        return 0.0
    return table.Yvar.nanmedian(0).values.nan_to_num()


class _Search:
    """Chooses the number of components, then the shrinkage, then the calibration."""

    def __init__(
        self,
        table: CurveTable,
        tasks: Tasks,
        fold: Tensor,
        seed: int,
        tick: Callable[[], object],
    ) -> None:
        self.table, self.fold, self.seed, self.tick = table, fold, seed, tick
        self.grid = table.grid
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
        effective = effective_count(self.em.filled)
        self.judges = range(FOLDS if effective < 300 else 1)
        self.chance = CHANCE_GAIN / effective**0.5
        steps = STEPS if self.em.nested else 3 * STEPS  # gaps slow EM down
        self.pooled = [
            self.em.pooled(fold != f, knots * STRENGTHS[0], steps) for f in range(FOLDS)
        ]
        self.scores: dict[_Candidate, float] = {}
        self.trials: dict[tuple[int, _Candidate], tuple[CurveFamily, Trial]] = {}
        self.mixtures: dict[tuple[int, _Candidate], Mixture] = {}

    def run(self) -> _Fit:
        counts = sorted({1, min(3, self.most), self.most})
        first = max((_Candidate(c, STRENGTHS[0]) for c in counts), key=self.score)
        candidates = [first._replace(strength=strength) for strength in STRENGTHS]
        best = max(candidates, key=self.score)
        # Having no settings to choose, sample moments get the benefit of the doubt.
        if self.is_dense() and self.score(DENSE) > self.score(best) - self.chance:
            best = DENSE

        folds, trials = zip(*(self.trial(f, best) for f in range(FOLDS)), strict=True)
        _, settings = calibrate(list(trials), cover=True)
        tuned = [replace(f, blend=f.blend._replace(**settings)) for f in folds]
        pairs = zip(tuned, self.held_out, strict=True)
        early = [hold_out(*pair, self.most, early=True) for pair in pairs]
        settings["doubt"] = choose_doubt(early)
        wider = (assembly.with_noisier(self.grid, each) for each in self.refitted(best))
        members = [assembly.as_family(self.grid, each, **settings) for each in wider]
        return _Fit(assembly.pool(members, [1.0] * FOLDS), tuned)

    def is_dense(self) -> bool:
        grid, Y, Yvar = self.table
        plain = grid.outputs == 1 and len(grid.steps) > 1 and Yvar is None
        return plain and bool(Y.isfinite().all())

    def score(self, candidate: _Candidate) -> float:
        if candidate not in self.scores:
            trials = [self.trial(f, candidate)[1] for f in self.judges]
            self.scores[candidate] = calibrate(trials, cover=False)[0]
        return self.scores[candidate]

    def trial(self, f: int, candidate: _Candidate) -> tuple[CurveFamily, Trial]:
        """The family that has not seen fold f, and its forecasts of that fold."""
        if (f, candidate) not in self.trials:
            if candidate == DENSE:
                components = self.dense(self.fold != f, self.pooled[f])
            else:
                components = self.em.components(self.mixture(f, candidate))
            family = assembly.as_family(self.grid, components)
            trial = hold_out(family, self.held_out[f], self.most)
            self.trials[f, candidate] = family, trial
        return self.trials[f, candidate]

    def refitted(self, candidate: _Candidate) -> list[Components]:
        """Each fold's fit, once it has seen all curves.

        Mixtures then still differ, so their pool forecasts better than any one.
        """
        everything, curves = self.fold >= 0, candidate.strength * len(self.grid.steps)
        if candidate == DENSE:
            return [self.dense(everything, self.pooled[0])] * FOLDS
        mixtures = (self.mixture(f, candidate) for f in range(FOLDS))
        final = (self.em.improve(m, everything, curves, STEPS // 2) for m in mixtures)
        return [self.em.components(mixture) for mixture in final]

    def dense(self, use: Tensor, pooled: Mixture) -> Components:
        """Keeps what no structure has, such as seasons. `pooled` tells the noise."""
        mean, covariance = dense_moments(self.grid.steps, self.table.Y[use])
        components = self.em.components(pooled)
        return components._replace(mean=mean[None], covariance=covariance[None])

    def mixture(self, f: int, candidate: _Candidate) -> Mixture:
        """Fitted without fold f. Other strengths start from the fit at the first."""
        (count, strength), use = candidate, self.fold != f
        if (f, candidate) not in self.mixtures:
            curves, steps = strength * len(self.grid.steps), STEPS // 2
            if strength != STRENGTHS[0]:
                start = self.mixture(f, _Candidate(count, STRENGTHS[0]))
            elif count == 1:
                start = self.pooled[f]
            else:
                generator = seeded(self.seed + f)
                start = self.em.split(self.pooled[f], use, curves, count, generator)
                steps = STEPS
            self.mixtures[f, candidate] = self.em.improve(start, use, curves, steps)
            self.tick()
        return self.mixtures[f, candidate]


def _with_joint(fits: list[_Fit], search: _Search) -> CurveFamily:
    """Independent outputs, pooled with a joint fit if they inform one another."""
    joint = search.run()
    gain = _joint_gain(fits, joint, search)
    family = assembly.independent(search.grid, [fit.family for fit in fits])
    # A link shows where another output was seen for longer. Elsewhere its gain is
    # as small as the noise of a few held-out curves, which must not veto it.
    if _merit(gain[0, :, 0]) <= CHANCE_GAIN / len(search.fold) ** 0.5:
        return family
    share = JOINT_SHARES[_merit(gain.flatten(1)).argmax()]
    return assembly.pool([family, joint.family], [1 - share, share])


def _joint_gain(fits: list[_Fit], joint: _Fit, search: _Search) -> Tensor:
    """The `shares x m x 3` held-out log scores of pools, over independent outputs'.

    Each output is seen for less than the others, as long, or longer.
    """
    gains, groups = [], []
    for f, tasks in enumerate(search.held_out):
        apart = assembly.independent(search.grid, [fit.folds[f] for fit in fits])
        alone, together = (
            hold_out(family, tasks, search.most) for family in (apart, joint.folds[f])
        )
        ratio = (together.log_density() - alone.log_density()).exp()
        shares = ratio.new_tensor(JOINT_SHARES)[:, None]
        gains.append((1 - shares + shares * ratio).log())
        groups.append(3 * alone.output + alone.lead + 1)
    means = group_means(torch.cat(gains, -1), torch.cat(groups), 3 * len(fits))
    return means.unflatten(-1, (-1, 3))


def _merit(gains: Tensor) -> Tensor:
    return gains.mean(-1) - HARM * (-gains).relu().amax(-1)
