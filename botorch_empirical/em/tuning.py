"""Noise, shrinkage and the number of steps, chosen on held-out tasks.

EM's own likelihood cannot choose them: with few tasks it grows without bound as the
noise and the shrinkage go to zero. So EM runs on several folds. After some of its
steps, the noise, a last shrinkage and the scale of Sigma are fitted to the tasks that
the folds hold out. The run on the whole history repeats the best of these trials.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import seeded
from botorch_empirical.em.base import gram
from botorch_empirical.em.folds import FOLDS, SUBSET_SIZE, Folds, make_folds
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.probe import Prediction
from botorch_empirical.em.scaling import outcome_unit
from botorch_empirical.em.search import Optimiser, Variable, positive
from botorch_empirical.em.subsets import (
    Subsets,
    draw_subsets,
    sample_tasks,
    thin_points,
    thin_rows,
)

MAX_TASKS = 2000
MAX_POINTS = 640
MAX_ROWS, MAX_TASK_ROWS = 2**15, 400  # with inducing points
TIE = 0.002  # in held-out log-likelihood per observation
NOISE_FLOOR = 1e-6  # as a share of the outcomes' variance


class Trial(NamedTuple):
    """A run of EM, the finish that suits it, and its held-out score.

    Attributes:
        options: The options of the run, without the finish.
        em_noise: The noise of the run.
        noise: The noise for predictions.
        shrinkage: The last shrinkage.
        scale: `tr Sigma / tr k(Z, Z)` at the end; None leaves Sigma as it is.
        score: The log-likelihood per observation.
    """

    options: EMOptions
    em_noise: float
    noise: float
    shrinkage: float = 0.0
    scale: float | None = None
    score: float = -math.inf

    def finished_options(self, base_variance: float) -> EMOptions:
        return replace(
            self.options,
            noise_factor=self.em_noise / self.noise,
            final_shrinkage=self.shrinkage,
            final_variance=self.scale and self.scale * base_variance,
        )


@dataclass(frozen=True)
class Tuner:
    """The search for whichever of `noise` and `shrinkage` is None."""

    mean: Mean
    kernel: Kernel
    options: EMOptions
    noise: float | None
    shrinkage: float | None

    @property
    def is_open(self) -> bool:
        return self.noise is None or self.shrinkage is None

    def untuned(self, noise: float, **changes: Any) -> Trial:
        """The user's settings, with `noise` where they give none."""
        noise = noise if self.noise is None else self.noise
        shrinkage = self.shrinkage or 0.0
        options = replace(self.options, covariance_shrinkage=shrinkage, **changes)
        return Trial(options, noise, noise)

    def choose(self, tasks: Tasks, inducing_points: Tensor | None) -> Trial:
        generator = seeded()
        tasks = _affordable(tasks, inducing_points is None, generator)
        count = min(512, max(128, len(tasks) // FOLDS))
        variance, steps = outcome_unit(tasks) ** 2, self.options.num_em_iterations
        noise = self._base_noise(
            draw_subsets(tasks, SUBSET_SIZE, count, generator), variance
        )
        if steps == 0 or (len(tasks) == 1 and self.shrinkage is None):
            return self.untuned(noise, num_em_iterations=0)
        trial = self.untuned(noise, nugget=max(0.0, noise - (self.noise or noise)))
        if len(tasks) == 1:
            return trial

        modules = self.mean, self.kernel
        folds = make_folds(
            tasks, modules, trial.noise, inducing_points, count, generator
        )
        (pilot,) = self._trials(folds, trial, {min(2, steps)}, variance)
        trial = self._after_pilot(pilot)
        best = self._best(pilot, folds, trial, variance)
        if self.shrinkage is None and len(tasks) == 2:  # folds of one have no scatter
            return best._replace(shrinkage=1.0)
        return best

    def _base_noise(self, subsets: Subsets, variance: float) -> float:
        """The noise that goes with the best multiple of the base kernel."""
        subsets = subsets._replace(Yvar=None)
        mean, K = self.mean(subsets.X), gram(self.kernel, subsets.X)

        def score(scale: Tensor, noise: Tensor) -> Tensor:
            return subsets.log_likelihood(mean, scale * K, noise) / subsets.real.sum()

        variables = [
            positive(1, 1e-6, 1e6, K),
            learned_noise(variance / 10, variance, K),
        ]
        return _maximum(score, variables, variance)[1][1]

    def _after_pilot(self, pilot: Trial) -> Trial:
        """Half of the pilot's shrinkage acts at every step; the finish adds more."""
        options = pilot.options
        if self.shrinkage is None:
            options = replace(options, covariance_shrinkage=pilot.shrinkage / 2)
        em_noise = max(pilot.noise, pilot.em_noise / 4)
        return pilot._replace(
            options=options, em_noise=em_noise, shrinkage=pilot.shrinkage / 2
        )

    def _best(self, pilot: Trial, folds: Folds, start: Trial, variance: float) -> Trial:
        """The longest trial among those that tie for the best score."""
        steps = self.options.num_em_iterations
        if self.shrinkage is not None or self.options.em_convergence_tol is None:
            return next(self._trials(folds, start, {steps}, variance))
        best, top, previous = pilot, pilot.score, -math.inf
        checkpoints = {2**k for k in range(int(steps).bit_length())} - {2} | {steps}
        for trial in self._trials(folds, start, checkpoints, variance):
            if trial.score < previous - TIE:  # overfitting has begun
                break
            top, previous = max(top, trial.score), trial.score
            best = trial if trial.score >= top - TIE else best
        return best

    def _trials(
        self, folds: Folds, trial: Trial, checkpoints: set[int], variance: float
    ) -> Iterator[Trial]:
        """One run of EM on all folds in step, finished at each checkpoint."""
        run = folds.steps(trial.em_noise, trial.options)
        for step, estimates in enumerate(islice(run, max(checkpoints)), 1):
            if step in checkpoints:
                predicted = folds.predict(estimates)
                trial = self._finished(predicted, folds.held_out, trial, variance)
                options = replace(trial.options, num_em_iterations=step)
                yield trial._replace(options=options)

    def _finished(
        self, p: Prediction, held_out: Subsets, last: Trial, variance: float
    ) -> Trial:
        def score(learned: Tensor, explained: Tensor, free: Tensor) -> Tensor:
            tuned = self.shrinkage is None
            covariance = p.shrunk(learned, explained) if tuned else p.covariance
            noise = free if self.noise is None else self.noise
            total = held_out.log_likelihood(p.mean, covariance, noise)
            return total / held_out.real.sum()

        # On a log scale, a value that starts near zero would stay there.
        like, a = p.mean, min(max(last.shrinkage, 0.05), 0.95)
        scale = last.scale or max(float(p.scale[0]), 0.1)
        variables = [positive(scale * share, 1e-6, 1e3, like) for share in (1 - a, a)]
        variables.append(learned_noise(last.em_noise, variance, like))
        value, (learned, explained, noise) = _maximum(score, variables, variance)
        if self.noise is None:
            last = last._replace(noise=noise)
        if self.shrinkage is None:
            scale = learned + explained
            last = last._replace(shrinkage=explained / scale, scale=scale)
        return last._replace(score=value)


def learned_noise(start: float, variance: float, like: Tensor) -> Variable:
    """A noise variance that stays sensible for outcomes of this variance."""
    return positive(start, NOISE_FLOOR * variance, 10 * variance, like)


def _maximum(
    score: Callable[..., Tensor], variables: list[Variable], variance: float
) -> tuple[float, list[float]]:
    """The best log-likelihood per observation, in units of the spread, and where."""
    values, offset = [v.parameter for v in variables], math.log(variance) / 2
    best = Optimiser(lambda: [score(*values) + offset], variables).lbfgs(25, 1e-4)
    return best, [value.item() for value in values]


def _affordable(tasks: Tasks, on_grid: bool, generator: torch.Generator) -> Tasks:
    """A smaller history of the same kind. Fewer tasks err towards more shrinkage."""
    most = MAX_TASKS
    if not on_grid:
        most = min(most, MAX_ROWS // min(MAX_TASK_ROWS, len(tasks.X) // len(tasks)))
    tasks = sample_tasks(tasks, most, generator)
    if on_grid:
        return thin_rows(thin_points(tasks, MAX_POINTS), MAX_POINTS)
    return thin_rows(tasks, MAX_TASK_ROWS)
