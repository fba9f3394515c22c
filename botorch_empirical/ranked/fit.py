"""Fitting a `RankedFamily`: ranks, a pooled kernel, EM, and a held-out calibration."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from gpytorch.means import ZeroMean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.container import Convergence
from botorch_empirical.em.subsets import draw_rows, permutation, sample_tasks, thin_rows
from botorch_empirical.learning.pooled import fit_pooled
from botorch_empirical.ranked.calibration import (
    LEAST_NOISE,
    Calibration,
    HeldOut,
    assess,
    calibrate,
)
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.ranked.hypotheses import hypotheses
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.modes import Estimate, ModeFinder
from botorch_empirical.ranked.scores import Ranking
from botorch_empirical.ranked.shapes import KNOTS, Shapes

MAX_TASKS = 4096  # beyond this, more tasks no longer change the leading modes
MAX_SHAPES = 64
LEAST_ROWS_TO_RANK = 5
FOLDS = 8
HELD_OUT_TASKS = 96
SUBSET_SIZE, SUBSET_ROWS = 32, 3000
EM_STEPS = 0, 2, 8
CLEAR_SIGNAL = 0.04  # nats per observation
WORTHWHILE = 0.005  # nats per observation that further EM steps must gain


@torch.no_grad()
def fit_ranked(
    tasks: Tasks, maximize: bool, generator: torch.Generator, tick: Callable[[], object]
) -> RankedFamily:
    """Fit tasks of one output, with X in the unit cube. `tick` marks progress."""
    sign = 1.0 if maximize else -1.0
    tasks = sample_tasks(replace(tasks, Y=sign * tasks.Y), MAX_TASKS, generator)
    if tasks.sizes.median() >= LEAST_ROWS_TO_RANK:
        usable = Ranking(tasks).varies & (tasks.sizes > 2)
        tasks = ranked = tasks.select(usable) if usable.any() else tasks
    else:  # ranks within such short tasks say too little, so they share one scale
        ranked = replace(tasks, sizes=tasks.sizes.sum(0, keepdim=True))
    ranking = Ranking(ranked)
    if not ranking.varies.all():
        return _uninformed(tasks, sign)
    shapes = Shapes.fit(Ranking(sample_tasks(ranked, MAX_SHAPES, generator)))
    scores = _scores(tasks, ranking)
    finder = _pooled(scores, generator)
    tick()
    log_odds = finder.structure()
    if not (keep := _has_signal(log_odds)).all():
        finder = _pooled(scores.select(keep), generator)
    per_row = float(log_odds[keep].sum() / len(finder.scores.X))

    kernel, noise, everything = finder.kernel, finder.noise, finder.scores.sizes > 0
    steps, fit, held_out = 0, Calibration.cautious(kernel, noise), None
    if len(everything) > 1:
        steps, fit, held_out = _validate(finder, generator, tick)
    # Short tasks show no structure one by one, but can still agree with each other.
    evidence = max(per_row, held_out.gain - 0.1 if held_out else per_row)
    signal = min(max(evidence / CLEAR_SIGNAL + 0.5, 0), 1)
    estimate = finder.advance(Estimate(), steps, everything)
    modes = fit.scaled(finder.modes(estimate, everything))
    return RankedFamily(
        sign,
        finder.layout.Z,
        kernel,
        modes,
        *hypotheses(fit, kernel, Materns.generic(tasks.X), noise, signal),
        shapes,
        len(everything),
        replace(estimate.record, stopped_early=steps < EM_STEPS[-1]),
        held_out,
    )


def _scores(tasks: Tasks, ranking: Ranking) -> Tasks:
    """The tasks with normal scores for outcomes, and any known noise in those units."""
    Yvar = tasks.Yvar
    if Yvar is not None:
        Yvar = Yvar / ranking.spreads[ranking.tasks.task, None].square()
    return replace(tasks, Y=ranking.scores()[:, None], Yvar=Yvar)


def _pooled(scores: Tasks, generator: torch.Generator) -> ModeFinder:
    """EM, set up with the kernel and the noise that suit all the tasks."""
    known = scores.Yvar
    # Ranking adds noise of its own, which only a large variance outweighs.
    large = None if known is None else known.where(known > 0.5, torch.nan)
    fit = fit_pooled(
        replace(scores, Yvar=large),
        ZeroMean(),
        Materns.trainable(scores.X, generator),
        max_iter=30,
        max_points=SUBSET_ROWS,
        subset_size=50,
        seed=int(torch.randint(2**31, (), generator=generator)),
    )
    (learned,) = (m for m in fit.covar_module.modules() if isinstance(m, Materns))
    kernel = learned.with_variances(fit.covar_module(scores.X[:1], diag=True))
    noise = fit.noise.clamp_min(LEAST_NOISE)
    Yvar = None if known is None else known.fmax(noise)
    return ModeFinder(replace(scores, Yvar=Yvar), kernel, noise)


def _has_signal(log_odds: Tensor) -> Tensor:
    """Which tasks to keep. Only where others are clear can one be told to be noise."""
    clear = log_odds.quantile(0.75)
    return (log_odds > (clear / 10).clamp_max(2.5)) | (clear < 5)


def _validate(
    finder: ModeFinder, generator: torch.Generator, tick: Callable[[], object]
) -> tuple[int, Calibration, HeldOut]:
    """The number of EM steps that predicts held-out tasks best, and its calibration."""
    scores, kernel, noise = finder.scores, finder.kernel, finder.noise
    K = len(scores)
    count = min(K, FOLDS)
    fold = permutation(K, generator, scores.X) % count
    count = min(count, math.ceil(count * HELD_OUT_TASKS / K))
    held = fold < count
    numbered = torch.cat([scores.X, fold[scores.task, None]], -1)
    rows = thin_rows(replace(scores, X=numbered).select(held), SUBSET_ROWS)
    subsets = draw_rows(rows, SUBSET_SIZE, SUBSET_ROWS, generator)
    x, owner = subsets.X[..., :-1], subsets.X[:, 0, -1].long()
    features, estimates = finder.basis(x), [Estimate()] * count

    best = None
    for steps in EM_STEPS:
        modes = []
        for f in range(count):
            estimates[f] = finder.advance(estimates[f], steps, fold != f)
            modes.append(finder.modes(estimates[f], fold != f))
            tick()
        unseen = subsets._replace(
            X=torch.cat([x, features @ torch.stack(modes)[owner]], -1)
        )
        fit = calibrate(unseen, kernel, noise)
        result = assess(unseen, fit, kernel, noise, len(rows))
        if best is not None and result.gain < best[2].gain + WORTHWHILE:
            break
        best = steps, fit, result
    assert best is not None
    return best


def _uninformed(tasks: Tasks, sign: float) -> RankedFamily:
    """A plain GP, for a history that shows no more than the size of the outcomes."""
    levels, kernel = tasks.y[tasks.starts[:MAX_SHAPES]], Materns.generic(tasks.X)
    sizes = [levels.std(correction=0), levels.abs().mean(), levels.new_ones(())]
    scale = next(size for size in sizes if size > 1e-12 * sizes[1])
    shapes = Shapes(levels.new_empty(0, len(KNOTS)), levels, scale.repeat(len(levels)))
    noise = levels.new_tensor(0.03)
    fit = Calibration.cautious(kernel, noise)._replace(residual=kernel)
    Z, modes = tasks.X[:1].clone(), levels.new_zeros(1, 2)
    bank = hypotheses(fit, kernel, kernel, noise, 0.0)
    return RankedFamily(sign, Z, kernel, modes, *bank, shapes, 0, Convergence(), None)
