"""Scoring priors that have named parameters on a table of runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from botorch_empirical.data.datasets import pack
from botorch_empirical.data.history import History, Sources, read_history
from botorch_empirical.errors import InputError
from botorch_empirical.selection.candidates import as_candidate
from botorch_empirical.selection.compare import outcome_scale, point_scores, rank
from botorch_empirical.selection.results import PriorComparison
from botorch_empirical.workflow.named import check_single_outcome, named_space
from botorch_empirical.workflow.prior import EmpiricalPrior


def read_for(
    prior: EmpiricalPrior, source: Sources, task: str | None = None
) -> History:
    """New runs, read with the prior's parameters, outcome and direction."""
    check_single_outcome(prior)
    space = named_space(prior)
    direction: dict[str, Any] = {
        "maximize" if prior.maximize else "minimize": prior.outcome
    }
    return read_history(source, task=task, parameters=space, **direction)


@torch.no_grad()
def compare_on_table(
    priors: Mapping[str, EmpiricalPrior], source: Sources, task: str | None = None
) -> PriorComparison:
    """`compare_priors` for priors that may each encode the parameters differently."""
    scores, first = {}, None
    for name, prior in priors.items():
        try:
            tasks = pack(read_for(prior, source, task))
            first = first or tasks
            if not torch.equal(tasks.Y, first.Y):
                raise InputError(
                    "It predicts another outcome than the first prior, or needs a "
                    "parameter that some rows lack."
                )
            forecasts = as_candidate(prior).forecasts(tasks)
        except InputError as error:
            raise InputError(f"Prior {name!r}: {error}") from error
        scores[name] = point_scores(forecasts, outcome_scale(first))
    if first is None:
        raise InputError("There are no priors to compare.")
    return rank(scores, first)
