"""From a history in raw units to a prior."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from botorch_empirical.curves.fit import fit_curves
from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.data.history import History
from botorch_empirical.draws import permutation, seeded
from botorch_empirical.errors import InputError
from botorch_empirical.ranked.fit import fit_ranked
from botorch_empirical.workflow.checks import checked_bounds
from botorch_empirical.workflow.contest import counts_steps, share_one_scale
from botorch_empirical.workflow.failures import FailureMap, map_failures
from botorch_empirical.workflow.outputs import SeparateOutputs, one_output
from botorch_empirical.workflow.prior import EmpiricalPrior, Family

MAX_DIMENSIONS = 2000


@torch.inference_mode(False)
def fit_prior(
    history: Iterable[ExperimentDataset],
    bounds: Tensor | None = None,
    maximize: bool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> EmpiricalPrior:
    """Learn a prior for the next task from past ones. All units are the user's.

    Args:
        history: One dataset for each past task, or the result of `read_history`.
        bounds: The `2 x d` box to search. By default, the one that holds the history.
        maximize: Whether higher outcomes are better. By default they are, unless the
            history came from a table that was read with `minimize`.
        seed: The same seed gives the same prior.
        progress: Whether a fit that takes long shows a bar on standard error.

    Example:
        >>> X = torch.linspace(0, 10, 20, dtype=torch.float64)[:, None]
        >>> history = [ExperimentDataset(X, 80 - a * (X - 7) ** 2) for a in (1, 2, 5)]
        >>> model = fit_prior(history).condition(X[:0], X[:0])
        >>> round(X[model.posterior(X).mean.argmax()].item())
        7
    """
    if not isinstance(maximize, bool | np.bool_ | None):
        raise InputError(
            f"maximize must be True or False, not {maximize!r}. For outputs of "
            "different directions, negate some columns of Y."
        )
    tasks = pack(history, several_outputs=True)
    named: dict[str, Any] = {}
    if isinstance(history, History):
        if maximize not in (None, history.maximize):
            raise InputError(
                f"maximize={maximize} contradicts the direction given to read_history."
            )
        maximize = history.maximize
        named = {"space": history.space, "outcome": history.outcome}
        bounds = history.space.bounds if bounds is None else bounds
    if (d := tasks.X.shape[1]) > MAX_DIMENSIONS:
        raise InputError(
            f"X has {d:,} columns, but the limit is {MAX_DIMENSIONS:,}. Keep fewer."
        )
    seen = torch.stack([tasks.X.amin(0), tasks.X.amax(0)])
    bounds = seen if bounds is None else checked_bounds(bounds, seen)
    if isinstance(history, History) and history.failures:
        named["failures"] = _past_failures(history, tasks.X, bounds, seed)
    counted, extent = d == 1 and counts_steps(tasks), _extent(seen, bounds)
    tasks = replace(tasks, X=(tasks.X - extent[0]).div_(extent.diff(dim=0)))

    maximize = maximize is None or bool(maximize)
    with tqdm(
        desc="Fitting", unit=" steps", delay=3, leave=False, disable=not progress
    ) as bar:
        family = _fit_family(tasks, maximize, counted, seed, bar.update)
    return EmpiricalPrior(
        family, extent, bounds, maximize, len(tasks), len(tasks.X), **named
    )


def _past_failures(
    history: History, finished: Tensor, bounds: Tensor, seed: int
) -> FailureMap | None:
    X = torch.cat([finished, *history.failures.values()])
    order = permutation(len(X), seeded(seed), X)
    return map_failures(X[order], order >= len(finished), bounds)


def _extent(seen: Tensor, bounds: Tensor) -> Tensor:
    """The box around the history. Only where that has no width do the bounds count."""
    low, high = seen
    width = low.abs().where(low != 0, 1)
    for wider in (bounds[1] - bounds[0], high - low):
        width = wider.where(wider > 0, width)
    return torch.stack([low, high.where(high > low, low + width)])


def _fit_family(
    tasks: Tasks, maximize: bool, counted: bool, seed: int, tick: Callable[[], object]
) -> Family:
    generator = seeded(seed)
    outputs = range(tasks.Y.shape[1])
    if tasks.X.shape[1] == 1:
        trials = (one_output(tasks, j) for j in outputs)
        votes = sum(
            share_one_scale(t, maximize, counted, generator, tick) for t in trials
        )
        if 2 * votes >= len(outputs) and (curves := fit_curves(tasks, generator, tick)):
            return curves
    families = [
        fit_ranked(one_output(tasks, j), maximize, generator, tick) for j in outputs
    ]
    return families[0] if len(families) == 1 else SeparateOutputs(tuple(families))
