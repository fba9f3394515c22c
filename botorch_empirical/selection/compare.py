"""Ranking priors by the closed-form MMD of their one-step predictions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import pandas as pd
import torch
from scipy import special  # `stats` is slow to import
from torch import Tensor

from botorch_empirical.data.datasets import Tasks, pack
from botorch_empirical.data.history import History
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import LOG_2PI
from botorch_empirical.selection.candidates import (
    Datasets,
    Prior,
    as_candidate,
    fair_order,
    pack_for,
)
from botorch_empirical.selection.results import LEVEL, PriorComparison
from botorch_empirical.selection.sequential import GATE, Forecast, Forecasts

OCTAVES = range(-6, 2)
Z_95 = float(special.ndtri(0.975))


class PointScores(NamedTuple):
    """`N` scores of one prior. Their means are columns of the comparison."""

    mmd: Tensor
    gated_log_likelihood: Tensor
    log_likelihood: Tensor
    coverage: Tensor


def compare_priors(priors: Mapping[str, Prior], datasets: Datasets) -> PriorComparison:
    """Rank priors by how well they predict each point from the ones before it.

    Args:
        priors: `EmpiricalPrior`s and `EMPriorContainer`s, by name.
        datasets: One or many tasks that none of the priors was fitted on.

    Returns:
        The ranking: `.best` is a name, and `.tied` names those too close to call.
    """
    if not isinstance(datasets, History):
        datasets = pack(datasets)
    return compare_on(priors, lambda prior: pack_for(prior, datasets))


@torch.no_grad()
def compare_on(
    priors: Mapping[str, Prior], tasks_for: Callable[[Any], Tasks]
) -> PriorComparison:
    """Rank priors on the same outcomes, whose inputs each may encode in its own way."""
    check_named(priors, "prior")
    scores: dict[str, PointScores] = {}
    for name, prior in priors.items():
        with blaming(f"Prior {name!r}"):
            tasks = tasks_for(prior)
            if not scores:
                outcomes, scale = tasks.Y, outcome_scale(tasks)
                order = fair_order(tasks)
            if not torch.equal(tasks.Y, outcomes):
                raise InputError(
                    "It predicts another outcome than the first prior, or needs a "
                    "parameter that some rows lack."
                )
            tasks = tasks.reordered(order)
            scores[name] = point_scores(as_candidate(prior).forecasts(tasks), scale)
    return rank(scores, tasks)


def check_named(candidates: object, kind: str) -> None:
    """Refuse anything but one or more candidates by name."""
    if not isinstance(candidates, Mapping) or not candidates:
        raise InputError(f'{kind}s must map names to {kind}s, as in {{"a": {kind}}}.')


@contextmanager
def blaming(candidate: str) -> Iterator[None]:
    """Say which candidate an `InputError` is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{candidate}: {error}") from error


def outcome_scale(tasks: Tasks) -> float:
    """A robust deviation of the outcomes within tasks. No candidate has a say in it."""
    ordered = tasks.y[tasks.order_by(tasks.y)]
    medians = ordered[tasks.starts + (tasks.sizes - 1) // 2]
    # Constant and one-point tasks have no spread of their own.
    for centre in medians[tasks.task], tasks.y.median(), 0:
        deviations = (tasks.y - centre).abs()
        if deviations.any():
            return 1.4826 * float(deviations[deviations > 0].median())
    return 1.0


def expected_kernel(error: Tensor, variance: Tensor, h: float) -> Tensor:
    """The mean of `exp(-x^2 / 2h^2)` for `x ~ N(error, variance)`."""
    precision = (variance + h * h).reciprocal_()
    exponent = (error.square() * precision).mul_(-0.5).clamp_min_(-100)
    return exponent.exp_().mul_(precision.sqrt_()).mul_(h)


def closed_form_mmd(forecast: Forecast, h: float) -> Tensor:
    """`N` squared MMDs between each prediction and its outcome, at bandwidth `h`."""
    w, r, v = forecast.weights, forecast.errors, forecast.variances
    total = 1 - 2 * (w * expected_kernel(r, v, h)).sum(-1)
    for c in range(w.shape[1]):
        own = slice(c, c + 1)
        pairs = w[:, c:] * expected_kernel(
            r[:, c:] - r[:, own], v[:, c:] + v[:, own], h
        )
        total += w[:, c] * (2 * pairs.sum(-1) - pairs[:, 0])
    return total


def point_scores(forecasts: Forecasts, scale: float) -> PointScores:
    """Score each prediction, with bandwidths from `scale / 64` to `2 scale`."""
    plain, gated = forecasts.plain, forecasts.gated()
    mmd = torch.stack([closed_form_mmd(gated, scale * 2.0**k) for k in OCTAVES]).mean(0)
    covered = (gated.residuals.abs() <= Z_95).to(mmd)
    # For a Gaussian, this floor caps the squared residual at that of the gate.
    floor = -0.5 * (GATE**2 + gated.variance.log() + LOG_2PI)
    return PointScores(
        mmd, gated.log_density.maximum(floor), plain.log_density, covered
    )


def task_means(values: Tensor, tasks: Tasks) -> Tensor:
    """`... x K` means of `... x N` values."""
    sums = values.new_zeros(*values.shape[:-1], len(tasks))
    return sums.index_add_(-1, tasks.task, values) / tasks.sizes


def rank(scores: Mapping[str, PointScores], tasks: Tasks) -> PriorComparison:
    """Average the scores over tasks, and find who is too close to the best to call."""
    names = pd.Index(list(scores), name="prior", tupleize_cols=False)
    by_point = torch.stack([torch.stack(columns) for columns in scores.values()])
    by_task = task_means(by_point, tasks).cpu().numpy()
    table = pd.DataFrame(by_task.mean(-1), names, PointScores._fields)
    task_scores = pd.DataFrame(by_task[:, 0].T, columns=names).rename_axis("task")
    table = table.sort_values("mmd", kind="stable")

    # Tasks are the independent units. A lone task has only its points.
    units = task_scores
    if len(tasks) == 1:
        units = pd.DataFrame(by_point[:, 0].T.cpu().numpy(), columns=names)
    gaps = units.sub(units[table.index[0]], axis=0)
    table.insert(1, "mmd_se", units.sem())
    table.insert(2, "gap", gaps.mean())
    table.insert(3, "gap_se", gaps.sem())
    margin = special.stdtrit(len(units) - 1, 1 - LEVEL / 2) * table["gap_se"]
    clear = table["gap"] > margin + 1e-12
    tied = tuple(table.index[~clear][1:])
    return PriorComparison(table, task_scores[table.index], tied)
