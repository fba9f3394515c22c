"""EM on several folds of a history at once, and its view of the held-out tasks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import permutation
from botorch_empirical.em.base import Moments
from botorch_empirical.em.engine import dense_steps
from botorch_empirical.em.layout import build_layout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.probe import Prediction, Probe, make_probe
from botorch_empirical.em.statistics import Layout
from botorch_empirical.em.subsets import Subsets, draw_subsets

FOLDS = 5
ENOUGH_HELD_OUT = 40  # tasks; once folds hold out that many, the others are not run
SUBSET_SIZE = 40


class Fold(NamedTuple):
    layout: Layout
    weights: Tensor | None  # which of the layout's tasks to learn from, if not all
    probe: Probe


@dataclass(frozen=True, eq=False)
class Folds:
    """The folds, and subsets of the tasks that they hold out, in the same order."""

    folds: list[Fold]
    held_out: Subsets

    def steps(self, noise: float, options: EMOptions) -> Iterator[list[Moments]]:
        """Each fold's estimate, after each step of EM."""
        layouts = {fold.layout: fold.layout.with_noise(noise) for fold in self.folds}
        runs = [
            dense_steps(layouts[f.layout], options, None, f.weights) for f in self.folds
        ]
        return ([moments for moments, _ in step] for step in zip(*runs, strict=True))

    def predict(self, estimates: list[Moments]) -> Prediction:
        """The prior of each held-out subset, from the fold that has not seen it."""
        pairs = zip(self.folds, estimates, strict=True)
        parts = [fold.probe.predict(moments) for fold, moments in pairs]
        return Prediction(*map(torch.cat, zip(*parts, strict=True)))


def make_folds(
    tasks: Tasks,
    modules: tuple[Mean, Kernel],
    noise: float,
    inducing_points: Tensor | None,
    subsets: int,
    generator: torch.Generator,
) -> Folds:
    """Folds that hold out at most `subsets` subsets in all."""
    masks = torch.stack(fold_masks(len(tasks), generator, tasks.X))
    held = masks.any(0)
    drawn = draw_subsets(tasks.select(held), SUBSET_SIZE, subsets, generator)
    owner = masks[:, held][:, drawn.task].long().argmax(0)
    shared = None
    if inducing_points is not None:  # the tasks are then reduced once, for all folds
        shared = build_layout(tasks, *modules, noise, inducing_points)
    folds = []
    for f in owner.unique().tolist():
        layout = shared or build_layout(tasks.select(~masks[f]), *modules, noise)
        weights = (~masks[f]).double() if shared else None
        probe = make_probe(layout, drawn.X[owner == f], *modules)
        folds.append(Fold(layout, weights, probe))
    return Folds(folds, drawn.take(owner.argsort(stable=True)))


def fold_masks(K: int, generator: torch.Generator, like: Tensor) -> list[Tensor]:
    """`K` masks of the held-out tasks."""
    folds = min(FOLDS, K)
    fold = permutation(K, generator, like) % folds
    return [
        fold == f for f in range(min(folds, math.ceil(ENOUGH_HELD_OUT * folds / K)))
    ]
