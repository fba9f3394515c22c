"""The kernel and the number of EM steps that predict held-out tasks best."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import permutation
from botorch_empirical.em.subsets import draw_rows, sample_tasks, thin_rows
from botorch_empirical.ranked.calibration import Calibration, HeldOut, assess, calibrate
from botorch_empirical.ranked.modes import ModeFinder
from botorch_empirical.ranked.pooling import Pooled, across_tasks

SAMPLE_ROWS, SAMPLE_TASK_ROWS = 20_000, 2000  # of a history, for all the trials
FOLDS = 8
HELD_OUT_TASKS = 32  # with these and SUBSET_ROWS held out, no more folds are run
SUBSET_SIZE, SUBSET_ROWS = 32, 3000
EM_STEPS = 0, 2, 8
WORTHWHILE = 0.005  # nats per observation that a further trial must gain


class Choice(NamedTuple):
    """EM with this many steps, its calibration, and how that did if it was tested."""

    finder: ModeFinder
    steps: int
    calibration: Calibration
    held_out: HeldOut | None = None

    def beats(self, other: Choice) -> bool:
        assert self.held_out and other.held_out
        return self.held_out.gain >= other.held_out.gain + WORTHWHILE


def choose(
    scores: Tasks,
    within: ModeFinder,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> Choice:
    """The better of the two kernels, with more steps of EM while they pay."""
    plain = within.pooled
    if len(scores) == 1:
        return Choice(within, 0, Calibration.cautious(plain.kernel, plain.noise))
    sample = thin_rows(scores, SAMPLE_TASK_ROWS)
    sample = sample_tasks(sample, SAMPLE_ROWS * len(sample) // len(sample.X), generator)
    folds = _Folds(sample, plain, generator, tick)
    trials = folds.trials(within if sample is scores else ModeFinder(sample, plain))
    others = folds.trials(ModeFinder(sample, across_tasks(sample, generator)))
    best, rival = next(trials), next(others)
    if rival.beats(best):
        best, trials = rival, others
    for longer in trials:
        if not longer.beats(best):
            break
        best = longer
    pooled = best.finder.pooled
    if sample is scores:
        return best
    return best._replace(
        finder=within if pooled is plain else ModeFinder(scores, pooled)
    )


class _Folds:
    """Subsets of the held-out tasks, on which every trial meets the same plain GP."""

    def __init__(
        self,
        scores: Tasks,
        plain: Pooled,
        generator: torch.Generator,
        tick: Callable[[], object],
    ) -> None:
        K, self.plain, self.tick = len(scores), plain, tick
        count = min(K, FOLDS)
        fold = permutation(K, generator, scores.X) % count
        share = max(HELD_OUT_TASKS / K, SUBSET_ROWS / len(scores.X))
        count = min(count, math.ceil(count * share))
        self.seen = [fold != f for f in range(count)]
        held = fold < count
        rows = scores.select(held)
        self.subsets = draw_rows(rows, SUBSET_SIZE, SUBSET_ROWS, generator)
        self.owner, self.tasks = fold[held][self.subsets.task], len(rows)

    def trials(self, finder: ModeFinder) -> Iterator[Choice]:
        """The finder's result after each number of steps in turn."""
        kernel, noise, _ = finder.pooled
        x, estimates = self.subsets.X, [finder.start(use) for use in self.seen]
        features = finder.basis(x)
        for steps in EM_STEPS:
            modes = []
            for f, use in enumerate(self.seen):
                estimates[f] = finder.advance(estimates[f], steps, use)
                modes.append(finder.modes(estimates[f], use))
                self.tick()
            at_x = features @ torch.stack(modes)[self.owner]
            unseen = self.subsets._replace(X=torch.cat([x, at_x], -1))
            fit = calibrate(unseen, kernel, noise)
            result = assess(unseen, fit, self.plain, self.tasks)
            yield Choice(finder, steps, fit, result)
