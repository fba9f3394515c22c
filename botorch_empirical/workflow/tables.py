"""Scoring priors that have named parameters on a table of runs."""

from collections.abc import Mapping
from typing import Any

from botorch_empirical.data.datasets import pack
from botorch_empirical.data.history import History, Sources, read_history
from botorch_empirical.selection.compare import compare_on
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


def compare_on_table(
    priors: Mapping[str, EmpiricalPrior], source: Sources, task: str | None = None
) -> PriorComparison:
    """`compare_priors` on a table, which is read with each prior's own parameters."""
    return compare_on(priors, lambda prior: pack(read_for(prior, source, task)))
