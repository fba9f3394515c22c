"""Fitting a `RankedFamily`: ranks, a pooled kernel, EM, and a held-out calibration."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.container import Convergence
from botorch_empirical.em.subsets import sample_tasks
from botorch_empirical.ranked.calibration import Calibration
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.ranked.hypotheses import hypotheses
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.modes import ModeFinder
from botorch_empirical.ranked.pooling import Pooled, within_tasks
from botorch_empirical.ranked.scores import Ranking
from botorch_empirical.ranked.shapes import KNOTS, Shapes
from botorch_empirical.ranked.validation import EM_STEPS, choose

MAX_TASKS = 4096  # beyond this, more tasks no longer change the leading modes
MAX_SHAPES = 64
LEAST_ROWS_TO_RANK = 5
CLEAR_SIGNAL = 0.04  # nats per observation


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
    finder = ModeFinder(scores, within_tasks(scores, generator))
    tick()
    log_odds = finder.structure()
    if not (keep := _has_signal(log_odds)).all():
        scores = scores.select(keep)
        finder = ModeFinder(scores, within_tasks(scores, generator))
    per_row = float(log_odds[keep].sum() / len(scores.X))

    finder, steps, fit, held_out = choose(scores, finder, generator, tick)
    pooled, everything = finder.pooled, scores.sizes > 0
    # Short tasks show no structure one by one, but can still agree with each other.
    evidence = max(per_row, held_out.gain - 0.1 if held_out else per_row)
    signal = min(max(evidence / CLEAR_SIGNAL + 0.5, 0), 1)
    estimate = finder.advance(finder.start(everything), steps, everything)
    modes = fit.scaled(finder.modes(estimate, everything))
    return RankedFamily(
        sign,
        finder.layout.Z,
        pooled.kernel,
        modes,
        *hypotheses(fit, pooled, Materns.generic(tasks.X), signal, finder.sparse),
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


def _has_signal(log_odds: Tensor) -> Tensor:
    """Which tasks to keep. Only where others are clear can one be told to be noise."""
    clear = log_odds.quantile(0.75)
    return (log_odds > (clear / 10).clamp_max(2.5)) | (clear < 5)


def _uninformed(tasks: Tasks, sign: float) -> RankedFamily:
    """A plain GP, for a history that shows no more than the size of the outcomes."""
    levels, kernel = tasks.y[tasks.starts[:MAX_SHAPES]], Materns.generic(tasks.X)
    sizes = [levels.std(correction=0), levels.abs().mean(), levels.new_ones(())]
    scale = next(size for size in sizes if size > 1e-12 * sizes[1])
    shapes = Shapes(levels.new_empty(0, len(KNOTS)), levels, scale.repeat(len(levels)))
    noise = levels.new_tensor(0.03)
    fit = Calibration.cautious(kernel, noise)._replace(residual=kernel)
    Z, modes = tasks.X[:1].clone(), levels.new_zeros(1, 2)
    bank = hypotheses(fit, Pooled(kernel, noise), kernel, 0.0, sparse=False)
    return RankedFamily(sign, Z, kernel, modes, *bank, shapes, 0, Convergence(), None)
