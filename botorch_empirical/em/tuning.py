"""Noise, shrinkage and the number of steps, chosen on held-out tasks.

EM's own likelihood cannot choose them: with few tasks it grows without bound as the
noise and the shrinkage go to zero. So EM runs on several folds in step. Every so
often, the values that best predict the folds' held-out tasks replace the current ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments, gram
from botorch_empirical.em.engine import initial_moments, maximize, shrink
from botorch_empirical.em.layout import build_layout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.probe import Prediction, Probe, make_probe
from botorch_empirical.em.scaling import outcome_unit
from botorch_empirical.em.search import Search, Variable, positive
from botorch_empirical.em.statistics import Layout, Weights
from botorch_empirical.em.subsets import (
    Subsets,
    draw_subsets,
    permutation,
    thin_points,
    thin_rows,
)

FOLDS = 5
ENOUGH_HELD_OUT = 40  # tasks; with that many in one fold, the others are not run
MAX_TASKS = 2000
MAX_POINTS = 640
MAX_ROWS, MAX_TASK_ROWS = 2**15, 400  # with inducing points
SUBSET_SIZE = 40
TIE, HOPELESS = 0.002, 0.03  # losses of held-out log-likelihood per observation
NOISE_FLOOR = 1e-6  # as a share of the outcomes' variance


class Choice(NamedTuple):
    """Settings for one run of EM."""

    noise: float
    shrinkage: float
    steps: int
    scale: float | None = None  # tr Sigma / tr k(Z, Z) at the end
    nugget: float = 0.0

    def applied_to(self, options: EMOptions, base_variance: float) -> EMOptions:
        return replace(
            options,
            num_em_iterations=self.steps,
            covariance_shrinkage=self.shrinkage,
            nugget=self.nugget,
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

    def choose(self, tasks: Tasks, inducing_points: Tensor | None) -> Choice:
        generator = torch.Generator().manual_seed(0)
        tasks = _affordable(tasks, inducing_points is None, generator)
        count = min(512, max(128, len(tasks) // FOLDS))
        start = self.without_history(tasks, count, generator)
        steps = self.options.num_em_iterations
        if len(tasks) == 1 or steps == 0:
            return start if self.shrinkage is None else start._replace(steps=steps)

        held_out = _folds(len(tasks), generator, tasks.X)
        modules, each = (self.mean, self.kernel), count // len(held_out)
        layouts = [
            build_layout(tasks.select(~mask), *modules, start.noise, inducing_points)
            for mask in held_out
        ]
        subsets = [
            draw_subsets(tasks.select(mask), SUBSET_SIZE, each, generator)
            for mask in held_out
        ]
        scored = list(
            self._run_folds(layouts, subsets, start, outcome_unit(tasks) ** 2)
        )
        if self.may_stop:
            best = max(score for score, _ in scored)
            scored = [pair for pair in scored if pair[0] >= best - TIE]
        choice = scored[-1][1]
        if self.shrinkage is None and len(tasks) == 2:  # folds of one have no scatter
            return choice._replace(shrinkage=1.0)
        return choice

    @property
    def is_open(self) -> bool:
        return self.noise is None or self.shrinkage is None

    @property
    def may_stop(self) -> bool:
        return self.shrinkage is None and self.options.em_convergence_tol is not None

    def without_history(
        self, tasks: Tasks, count: int, generator: torch.Generator
    ) -> Choice:
        """The noise that goes with the best multiple of the base kernel."""
        subsets = draw_subsets(tasks, SUBSET_SIZE, count, generator)
        variance, rows = outcome_unit(tasks) ** 2, subsets.real.sum()
        mean, K = self.mean(subsets.X), gram(self.kernel, subsets.X)

        def score(scale: Tensor, noise: Tensor) -> Tensor:
            return subsets.log_likelihood(mean, scale * K, noise) / rows

        variables = [
            positive(1, 1e-6, 1e6, K),
            learned_noise(0.1 * variance, variance, K),
        ]
        found = _maximum(score, variables, variance)[1][1]
        noise = found if self.noise is None else self.noise
        nugget = max(0.0, found - noise)
        return Choice(noise, self.shrinkage or 0.0, 0, nugget=nugget)

    def _run_folds(
        self,
        layouts: list[Layout],
        subsets: list[Subsets],
        choice: Choice,
        variance: float,
    ) -> Iterator[tuple[float, Choice]]:
        """The held-out score and the best settings after some of the steps."""
        options = replace(self.options, covariance_shrinkage=0.0, nugget=choice.nugget)
        probes = [
            make_probe(layout, part.X, self.mean, self.kernel)
            for layout, part in zip(layouts, subsets, strict=True)
        ]
        estimates = [initial_moments(layout, options) for layout in layouts]
        if self.shrinkage is None:
            choice = choice._replace(shrinkage=0.5)
        best, checkpoint = -math.inf, 1
        for step in range(1, options.num_em_iterations + 1):
            estimates = list(map(partial(_step, options=options), layouts, estimates))
            if step in (checkpoint, options.num_em_iterations):
                predictions = map(Probe.predict, probes, estimates)
                folds = list(zip(predictions, subsets, strict=True))
                score, choice = self._best_weights(folds, choice, variance)
                yield score, choice._replace(steps=step)
                if self.may_stop and score < best - HOPELESS:
                    return
                best, checkpoint = max(best, score), 2 * checkpoint
                if not math.isclose(choice.noise, layouts[0].noise, rel_tol=0.1):
                    layouts = [layout.with_noise(choice.noise) for layout in layouts]
            estimates = [
                Moments(mu, shrink(Sigma, layout.base.Sigma, choice.shrinkage))
                for layout, (mu, Sigma) in zip(layouts, estimates, strict=True)
            ]

    def _best_weights(
        self, folds: list[tuple[Prediction, Subsets]], last: Choice, variance: float
    ) -> tuple[float, Choice]:
        """The best held-out log-likelihood per observation, and its settings."""
        rows = sum(float(subsets.real.sum()) for _, subsets in folds)

        def score(learned: Tensor, explained: Tensor, free: Tensor) -> Tensor:
            noise = free if self.noise is None else self.noise
            totals = []
            for p, subsets in folds:
                if (a := self.shrinkage) is None:
                    latent = p.shrunk(learned / p.scale, explained)
                else:
                    latent = p.shrunk(1 - a, a * p.scale)
                totals.append(subsets.log_likelihood(p.mean, latent, noise))
            return torch.stack(totals).sum() / rows

        a, scale = last.shrinkage, last.scale or float(folds[0][0].scale)
        like = folds[0][0].mean
        variables = [positive(scale * share, 1e-6, 1e3, like) for share in (1 - a, a)]
        variables.append(learned_noise(last.noise, variance, like))
        value, (learned, explained, noise) = _maximum(score, variables, variance)
        if self.noise is None:
            last = last._replace(noise=noise)
        if self.shrinkage is None:
            scale = learned + explained
            last = last._replace(shrinkage=explained / scale, scale=scale)
        return value, last


def _step(layout: Layout, moments: Moments, options: EMOptions) -> Moments:
    ones = layout.Z.new_ones(len(layout.sizes))
    weights = Weights(ones, ones)
    statistics = layout.expect(moments, weights)
    return maximize(moments, statistics, weights, layout.base, options)


def learned_noise(start: float, variance: float, like: Tensor) -> Variable:
    """A noise variance that stays sensible for outcomes of this variance."""
    return positive(start, NOISE_FLOOR * variance, 10 * variance, like)


def _maximum(
    score: Callable[..., Tensor], variables: list[Variable], variance: float
) -> tuple[float, list[float]]:
    """The best log-likelihood per observation, in units of the spread, and where."""
    values, offset = [v.parameter for v in variables], math.log(variance) / 2
    best = Search(lambda: [score(*values) + offset], variables).lbfgs(25, 1e-4)
    return best, [value.item() for value in values]


def _affordable(tasks: Tasks, on_grid: bool, generator: torch.Generator) -> Tasks:
    """A smaller history of the same kind. Fewer tasks err towards more shrinkage."""
    most = MAX_TASKS
    if not on_grid:
        most = min(most, MAX_ROWS // min(MAX_TASK_ROWS, len(tasks.X) // len(tasks)))
    if len(tasks) > most:
        tasks = tasks.select(permutation(len(tasks), generator, tasks.X) < most)
    if on_grid:
        return thin_rows(thin_points(tasks, MAX_POINTS), MAX_POINTS)
    return thin_rows(tasks, MAX_TASK_ROWS)


def _folds(K: int, generator: torch.Generator, like: Tensor) -> list[Tensor]:
    """`K` masks of the held-out tasks."""
    folds = min(FOLDS, K)
    fold = permutation(K, generator, like) % folds
    return [
        fold == f for f in range(min(folds, math.ceil(ENOUGH_HELD_OUT * folds / K)))
    ]
