"""Suggestions as named values, for a prior that has a search space."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from botorch_empirical.data.cells import (
    PLACES,
    category,
    find_column,
    listing,
    require_column,
)
from botorch_empirical.data.history import as_names
from botorch_empirical.data.parameters import Categorical
from botorch_empirical.data.runs import (
    FAILED,
    FINISHED,
    NO_OUTCOME,
    PRUNED,
    read_outcomes,
)
from botorch_empirical.data.space import Changes, SearchSpace
from botorch_empirical.data.tables import Table, read_table
from botorch_empirical.errors import InputError
from botorch_empirical.workflow.acquisition import believing, build_acquisition
from botorch_empirical.workflow.evolution import Rating, best_row
from botorch_empirical.workflow.failures import log_penalty, map_failures
from botorch_empirical.workflow.prior import EmpiricalPrior

logger = logging.getLogger(__name__)

GRID_LIMIT = 4096  # a finite space up to this size is scored in full
CHUNK = 1024
PRUNED_SHORTFALL = 0.7  # in scores
MAX_PENDING = 1000  # older unfinished runs are not repeated, but no longer steer


class ExhaustedError(InputError):
    """Every valid row has been tried."""


@dataclass(frozen=True)
class Trials:
    """The runs of the new task, with a column for each of the prior's parameters.

    Attributes:
        rows: Every run, finished or not.
        Y: Their `n x m` outcomes, which count only for finished runs.
        fate: `FINISHED`, `FAILED` or `PRUNED`. Any other run is pending.
    """

    rows: pd.DataFrame
    Y: np.ndarray
    fate: np.ndarray

    def only(self, keep: np.ndarray) -> Trials:
        return Trials(self.rows[keep], self.Y[keep], self.fate[keep])

    def with_pending(self, rows: pd.DataFrame) -> Trials:
        joined = pd.concat([self.rows.astype(object), rows.astype(object)])
        Y = np.concatenate([self.Y, np.full((len(rows), self.Y.shape[1]), np.nan)])
        return Trials(joined, Y, np.append(self.fate, [NO_OUTCOME] * len(rows)))


def suggest_named(
    prior: EmpiricalPrior,
    observed: Table | None = None,
    *,
    candidates: Table | None = None,
    bounds: Changes | SearchSpace | None = None,
    q: int = 1,
    pending: Table | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The `q` rows to try next. None repeats an observed or a pending row.

    Args:
        observed: The new task's runs, with the history's parameter and outcome
            columns. A row with an empty outcome counts as pending.
        candidates: The only rows to choose from. The result keeps their index.
        bounds: Other bounds or choices than the history's, by name.
        pending: Further rows that are still running.
    """
    space = named_space(prior)
    trials = _read_trials(space, as_names(prior.outcome), observed)
    if pending is not None:
        rows = space.select(pending)
        trials = trials.with_pending(rows[_usable(space, rows)])
    domain: SearchSpace | pd.DataFrame = space.changed({} if bounds is None else bounds)
    if candidates is not None:
        rows = space.select(candidates)
        domain = rows[_usable(space, rows)]
        space.encode(domain)  # refuses a bad cell, which a search would only skip
    chosen = []
    for i in range(q):
        chosen.append(next_row(prior, trials, domain, seed + i))
        trials = trials.with_pending(chosen[-1])
    table = pd.concat(chosen, ignore_index=candidates is None)
    if table.index.names == PLACES:  # a file's cells are still text
        table = table.astype(object).map(category).reset_index(drop=True)
    return table


def named_space(prior: EmpiricalPrior) -> SearchSpace:
    """The prior's search space, which it must have."""
    space = getattr(prior, "space", None)
    if space is None:
        raise InputError(
            "This needs a prior with named parameters: fit_prior(read_history(...))."
        )
    return space


def check_single_outcome(prior: EmpiricalPrior) -> None:
    """Refuse a prior without names, or with several outcomes."""
    named_space(prior)
    if len(outcomes := as_names(prior.outcome)) > 1:
        raise InputError(f"This needs a prior of one outcome, not {listing(outcomes)}.")


def next_row(
    prior: EmpiricalPrior,
    trials: Trials,
    domain: SearchSpace | pd.DataFrame,
    seed: int = 0,
    violation: Rating | None = None,
    repeat: bool = False,
) -> pd.DataFrame:
    """The untried row of a space or a table with the best acquisition value.

    Only valid rows are ever scored, so no optimum is rounded afterwards.

    Args:
        violation: By how much each row of a table breaks the constraints.
        repeat: Whether a row that has been tried may be chosen too.
    """
    space = named_space(prior)
    if isinstance(domain, SearchSpace):
        choices = {p.name: p.choices for p in domain if isinstance(p, Categorical)}
        space, grid = space.including(choices), domain.grid(GRID_LIMIT)
    else:
        space, grid = space.including(domain), domain
    space = space.including(trials.rows)
    X = space.encode(trials.rows).to(prior.bounds)
    promise = _promise(prior, X, trials)

    def score(rows: pd.DataFrame) -> np.ndarray:
        allowed = space.accepts(rows)  # a wider range may reach 0 on a log scale
        if violation is not None:
            allowed &= violation(rows) <= 0
        points = space.encode(rows[allowed]).to(X)
        fresh = repeat | ~_repeats(points, X, space.bounds.to(X))
        values = np.full(len(rows), -np.inf)
        if fresh.any():
            found = torch.cat([*map(promise, points[fresh].split(CHUNK))])
            # Equal rows must tie, though their last bits vary with the thread count.
            found = found.round(decimals=9).nan_to_num(torch.finfo(found.dtype).min)
            values[np.flatnonzero(allowed)[fresh]] = found.cpu()
        return values

    if grid is None:
        assert isinstance(domain, SearchSpace)
        starts = domain.cdf(trials.rows[trials.fate == FINISHED])
        grid = best_row(score, domain, starts, seed, violation)
    values = score(grid)
    if not np.isfinite(values).any():
        space.encode(grid)  # names a value that the prior cannot take
        if violation is not None and violation(grid).min() > 0:
            raise InputError("No setting was found that meets the constraints.")
        raise ExhaustedError(
            "No untried row is left to suggest. Ask for fewer, or allow more rows."
        )
    return grid.iloc[[values.argmax()]]


@torch.no_grad()
def _promise(
    prior: EmpiricalPrior, X: Tensor, trials: Trials
) -> Callable[[Tensor], Tensor]:
    """The acquisition function of `c x d` inputs, less a penalty where runs fail."""
    finished, failed, pruned = (trials.fate == f for f in (FINISHED, FAILED, PRUNED))
    ended = finished | failed | pruned
    model = prior.condition(X[finished], torch.from_numpy(trials.Y[finished]).to(X))
    # A run may fail by chance, but it is pruned for being clearly worse than the best.
    for rows, shortfall in (failed, 0.0), (pruned, PRUNED_SHORTFALL):
        model = believing(model, X[rows][-MAX_PENDING:], shortfall)
    pending = X[~ended][-MAX_PENDING:]
    acquisition = build_acquisition(model, X[finished], prior.maximize, pending)
    labels = torch.from_numpy(failed[ended])
    own = map_failures(X[ended], labels, prior.bounds, prior.failures)
    maps = [found for found in (prior.failures, own) if found is not None]

    @torch.no_grad()
    def promise(points: Tensor) -> Tensor:
        chance = sum((found(points) for found in maps), points.new_zeros(()))
        return acquisition(points[:, None]) + log_penalty(chance)

    return promise


def _repeats(points: Tensor, tried: Tensor, bounds: Tensor) -> np.ndarray:
    """Which points equal a tried one, up to the digits that a file may drop."""
    width = bounds[1] - bounds[0]
    width = width.where(width > 0, 1.0)
    distance = torch.cdist(points / width, tried / width, p=torch.inf)
    return (distance < 1e-6).any(-1).cpu().numpy()


def _read_trials(
    space: SearchSpace, outcomes: list[str], observed: Table | None
) -> Trials:
    table = read_table([] if observed is None else observed)
    if not len(table):
        return Trials(
            space.select(table), np.empty((0, len(outcomes))), np.empty(0, object)
        )
    task = find_column(table, "task")
    if task is not None and "task" not in space.names and table[task].nunique() > 1:
        raise InputError(
            f"The observed rows must be of one task, but column {task!r} has "
            f"{listing(table[task].dropna().unique(), 3)}."
        )
    results = [require_column(table, name) for name in outcomes]
    rows = space.select(table.drop(columns=results))
    return Trials(rows, *read_outcomes(table, outcomes)).only(_usable(space, rows))


def _usable(space: SearchSpace, rows: pd.DataFrame) -> np.ndarray:
    """Which rows give every parameter. Says what is unusual about them."""
    complete = space.complete(rows)
    if not complete.all():
        lacking = listing(p.name for p in space if space.missing(p, rows).any())
        if not complete.any():
            raise InputError(f"No row has a value for every parameter: see {lacking}.")
        logger.warning("Left out %d rows without %s.", (~complete).sum(), lacking)
    for p in space.including(rows):
        if isinstance(p, Categorical) and p.unseen:
            logger.warning("The history has no %s %s.", p.name, listing(p.unseen))
    return complete
