"""What the Optuna and Ax integrations share."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from botorch_empirical.data.cells import listing
from botorch_empirical.data.history import History, read_history
from botorch_empirical.data.parameters import Categorical, Float, Integer, Parameter
from botorch_empirical.data.runs import read_outcomes
from botorch_empirical.data.space import SearchSpace
from botorch_empirical.errors import InputError
from botorch_empirical.workflow.evolution import Rating
from botorch_empirical.workflow.named import (
    ExhaustedError,
    Trials,
    named_space,
    next_row,
)
from botorch_empirical.workflow.prior import EmpiricalPrior

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    """One study or experiment, in terms that do not depend on its library.

    Attributes:
        parameters: Its parameters. A name may recur with other ranges.
        settings: Each trial's parameter values.
        values: Each trial's final value; NaN if it has none, or infinite.
        states: Each trial's state, in its library's words.
    """

    name: str
    maximize: bool
    parameters: Sequence[Parameter]
    settings: Sequence[Mapping[str, Any]]
    values: Sequence[float]
    states: Sequence[str]

    def oriented(self, maximize: bool) -> np.ndarray:
        """The values, negated if need be so that the best is still the best."""
        return np.array(self.values, dtype=float) * (-1) ** (maximize != self.maximize)

    def with_pending(self, settings: Sequence[Mapping[str, Any]]) -> Search:
        return replace(
            self,
            settings=[*self.settings, *settings],
            values=[*self.values, *[np.nan] * len(settings)],
            states=[*self.states, *["running"] * len(settings)],
        )


def history_from_searches(
    searches: Sequence[Search], outcome: str, ignore: Sequence[str]
) -> History:
    """One task for each search, in the direction of the first."""
    if not searches:
        raise InputError("There is no past study or experiment to learn from.")
    maximize, tables = searches[0].maximize, {}
    merged: dict[str, Parameter] = {}
    for i, search in enumerate(searches):
        table = pd.DataFrame(list(search.settings), dtype=object).add_prefix("params_")
        name = f"{search.name} ({i})" if search.name in tables else search.name
        tables[name] = table.assign(
            task=name,
            trial_status=search.states,
            **{outcome: search.oriented(maximize)},
        )
        for p in search.parameters:
            if p.name not in ignore:
                merged[p.name] = _union(merged.get(p.name, p), p)
    tuned = {p.name for search in searches for p in search.parameters}
    if unknown := [name for name in ignore if name not in tuned]:
        logger.warning("There is no parameter %s to ignore.", listing(unknown))
    kept = [p for p in merged.values() if p.count > 1]
    if not kept:
        raise InputError("The past studies or experiments tune no parameter.")
    return read_history(
        tables,
        maximize=outcome if maximize else None,
        minimize=None if maximize else outcome,
        parameters=kept,
    )


def next_settings(
    prior: EmpiricalPrior,
    search: Search,
    domain: SearchSpace,
    seed: int,
    violation: Rating | None = None,
) -> dict[str, Any]:
    """The next trial's values. Once every setting has been tried, one is repeated."""
    space = named_space(prior)
    rows = pd.DataFrame(list(search.settings), columns=space.names, dtype=object)
    results = {"state": search.states, "value": search.oriented(prior.maximize)}
    trials = Trials(rows, *read_outcomes(pd.DataFrame(results), ["value"]))
    trials = trials.only(space.including(rows).accepts(rows))
    try:
        row = next_row(prior, trials, domain, seed, violation)
    except ExhaustedError:
        row = next_row(prior, trials, domain, seed, violation, repeat=True)
    (values,) = row.to_dict("records")
    return {p.name: values[p.name] for p in domain if domain.applies(p, row)[0]}


def _union(a: Parameter, b: Parameter) -> Parameter:
    """The smallest parameter that holds the values of both."""
    if a == b:
        return a
    if isinstance(a, Categorical) and isinstance(b, Categorical):
        new = b.levels()[a.codes(pd.Series(b.levels())) < 0]
        return replace(a, choices=(*a.choices, *new))
    a, b = _as_range(a), _as_range(b)
    low, high = min(a.low, b.low), max(a.high, b.high)
    kind = type(a) if type(a) is type(b) else Float
    return kind(a.name, low, high, (a.log or b.log) and low > 0, when=a.when)


def _as_range(p: Parameter) -> Float:
    if isinstance(p, Float):
        return p
    if not all(isinstance(choice, int | float) for choice in p.choices):
        raise InputError(
            f"Parameter {p.name!r} is a number in some trials and a category in "
            "others. Leave it out with ignore=."
        )
    kind = Integer if all(isinstance(c, int) for c in p.choices) else Float
    return kind(p.name, min(p.choices), max(p.choices), when=p.when)
