"""Suggestions as named values, for a prior that has a search space."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from scipy.stats import qmc
from torch import Tensor

from botorch_empirical.data.cells import category, find_column, listing
from botorch_empirical.data.history import outcome_names
from botorch_empirical.data.parameters import Categorical
from botorch_empirical.data.runs import FINISHED, read_outcomes
from botorch_empirical.data.space import Changes, SearchSpace
from botorch_empirical.data.tables import Table, read_table
from botorch_empirical.errors import InputError

if TYPE_CHECKING:
    from botorch_empirical.workflow.prior import EmpiricalPrior

logger = logging.getLogger(__name__)

GRID_LIMIT = 4096  # a finite space up to this size is scored in full
FIRST_POINTS = 1024
NEIGHBOURS = 256
MAX_PENDING = 1000  # older unfinished runs are not repeated, but no longer steer
MAX_BATCH = 1000


class ExhaustedError(InputError):
    """Every valid row has been tried."""


@dataclass(frozen=True)
class Trials:
    """The runs of the new task, with a column for each of the prior's parameters.

    Attributes:
        rows: Every run, finished or not.
        Y: Their `n x m` outcomes; NaN for a pending, failed or pruned run.
    """

    rows: pd.DataFrame
    Y: np.ndarray

    @property
    def finished(self) -> np.ndarray:
        return np.isfinite(self.Y).any(-1)

    def with_pending(self, rows: pd.DataFrame) -> Trials:
        unknown = np.full((len(rows), self.Y.shape[1]), np.nan)
        joined = pd.concat([self.rows.astype(object), rows.astype(object)])
        return Trials(joined, np.concatenate([self.Y, unknown]))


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
            columns. A row without a final value counts as pending.
        candidates: The only rows to choose from. The result keeps their index.
        bounds: Other bounds or choices than the history's, by name.
        pending: Further rows that are still running.
    """
    space = named_space(prior)
    if not isinstance(q, int | np.integer) or not 1 <= q <= MAX_BATCH:
        raise InputError(f"Ask for 1 to {MAX_BATCH} suggestions at a time, not {q!r}.")
    if candidates is not None and bounds is not None:
        raise InputError("Give either candidates or bounds, not both.")
    trials = _read_trials(space, outcome_names(prior.outcome), observed)
    if pending is not None:
        trials = trials.with_pending(_usable(space, space.select(pending)))
    domain: SearchSpace | pd.DataFrame = space.changed({} if bounds is None else bounds)
    if candidates is not None:
        domain = _usable(space, space.select(candidates))
    chosen = []
    for i in range(q):
        chosen.append(next_row(prior, trials, domain, seed + i))
        trials = trials.with_pending(chosen[-1])
    table = pd.concat(chosen, ignore_index=candidates is None)
    if table.index.names == ["source", "row"]:  # a file's cells are still text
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
    if len(outcomes := outcome_names(prior.outcome)) > 1:
        raise InputError(f"This needs a prior of one outcome, not {listing(outcomes)}.")


def next_row(
    prior: EmpiricalPrior,
    trials: Trials,
    domain: SearchSpace | pd.DataFrame,
    seed: int = 0,
    feasible: Callable[[pd.DataFrame], np.ndarray] | None = None,
    repeat: bool = False,
) -> pd.DataFrame:
    """The untried row of a space or a table with the best acquisition value.

    Only valid rows are ever scored, so no optimum is rounded afterwards.

    Args:
        feasible: Says which rows of a table may be chosen.
        repeat: Whether a row that has been tried may be chosen too.
    """
    space = named_space(prior)
    if isinstance(domain, SearchSpace):
        choices = {p.name: p.choices for p in domain if isinstance(p, Categorical)}
        space, grid = space.including(choices), domain.grid(GRID_LIMIT)
    else:
        space, grid = space.including(domain), domain
    space = space.including(trials.rows)
    X, finished = space.encode(trials.rows).to(prior.bounds), trials.finished
    pending = X[~finished][-MAX_PENDING:]
    acquisition = prior.acquisition(
        X[finished],
        torch.from_numpy(trials.Y[finished]).to(X),
        pending=pending if len(pending) else None,
    )

    def score(rows: pd.DataFrame) -> np.ndarray:
        points = space.encode(rows).to(X)
        allowed = repeat | ~_repeats(points, X, space.bounds.to(X))
        if feasible is not None:
            allowed &= feasible(rows)
        values = np.full(len(rows), -np.inf)
        if allowed.any():
            with torch.no_grad():
                chunks = points[allowed, None].split(FIRST_POINTS)
                found = torch.cat([acquisition(chunk) for chunk in chunks])
            # Equal rows must tie, though their last bits vary with the thread count.
            found = found.round(decimals=9)
            values[allowed] = found.nan_to_num(torch.finfo(found.dtype).min).cpu()
        return values

    if grid is None:
        assert isinstance(domain, SearchSpace)
        grid = _search(score, domain, domain.cdf(trials.rows[finished]), seed)
    values = score(grid)
    if not np.isfinite(values).any():
        raise ExhaustedError(
            "No untried row is left to suggest. Ask for fewer, or allow more rows."
        )
    return grid.iloc[[values.argmax()]]


def _search(
    score: Callable[[pd.DataFrame], np.ndarray],
    space: SearchSpace,
    starts: np.ndarray,
    seed: int,
) -> pd.DataFrame:
    """The best row of an evolutionary search over the parameters' quantiles."""
    random, d = np.random.default_rng(seed), len(space)
    unordered = np.array([isinstance(p, Categorical) for p in space])
    U = np.vstack([qmc.Sobol(d, seed=random).random(FIRST_POINTS), starts])
    values = score(space.quantile(U))
    for reach in np.geomspace(0.2, 0.02, 2 + sum(p.count > 1 for p in space) * 2 // 3):
        parents = U[random.choice(np.argsort(-values, kind="stable")[:8], NEIGHBOURS)]
        sizes = reach * np.exp(random.normal(size=(NEIGHBOURS, 1)))
        moved = parents + sizes * random.normal(size=parents.shape)
        moved = np.where(unordered, random.random(parents.shape), moved.clip(0, 1))
        changes = random.random(parents.shape) < np.where(unordered, 0.5 / d, 0.5)
        changes[np.arange(NEIGHBOURS), random.integers(d, size=NEIGHBOURS)] = True
        children = np.where(changes, moved, parents)
        U = np.vstack([U, children])
        values = np.concatenate([values, score(space.quantile(children))])
    return space.quantile(U[[values.argmax()]])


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
        return Trials(space.select(table), np.empty((0, len(outcomes))))
    task = find_column(table, "task")
    if task is not None and "task" not in space.names and table[task].nunique() > 1:
        raise InputError(
            f"The observed rows must be of one task, but column {task!r} has "
            f"{listing(table[task].dropna().unique(), 3)}."
        )
    Y, fate = read_outcomes(table, outcomes)
    Y[fate != FINISHED] = np.nan
    rows = space.select(table.drop(columns=[find_column(table, n) for n in outcomes]))
    return Trials(_usable(space, rows), Y[space.complete(rows)])


def _usable(space: SearchSpace, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that give every parameter. Says what is unusual about them."""
    complete = space.complete(rows)
    if not complete.all():
        lacking = listing(p.name for p in space if space.missing(p, rows).any())
        if not complete.any():
            raise InputError(f"No row has a value for every parameter: see {lacking}.")
        logger.warning("Left out %d rows without %s.", (~complete).sum(), lacking)
    for p in space.including(rows):
        if isinstance(p, Categorical) and p.unseen:
            logger.warning("The history has no %s %s.", p.name, listing(p.unseen))
    return rows[complete]
