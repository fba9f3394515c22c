"""An Optuna pruner that extrapolates learning curves."""

import math
from typing import Any

import pandas as pd
from optuna.pruners import BasePruner
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from botorch_empirical.data.history import read_history
from botorch_empirical.data.parameters import Float
from botorch_empirical.errors import InputError
from botorch_empirical.integrations.optuna.studies import Studies, load, maximizes
from botorch_empirical.workflow.fit import fit_prior
from botorch_empirical.workflow.prior import EmpiricalPrior
from botorch_empirical.workflow.stopping import StopRule


def curve_prior_from_studies(studies: Studies, **options: Any) -> EmpiricalPrior:
    """A prior for `EmpiricalPruner`, from the reports of every trial, pruned or not.

    The options are those of `fit_prior`.
    """
    studies = load(studies)
    trials = [*study.get_trials(deepcopy=False) for study in studies]
    table = pd.DataFrame(
        [(i, *report) for i, t in enumerate(trials) for report in _reports(t).items()],
        columns=["task", "step", "value"],
    )
    if table["step"].nunique() < 2:
        raise InputError("The studies hold no curves. Trials must call trial.report.")
    directions = {study.direction.name.lower() for study in studies}
    if len(directions) > 1:
        raise InputError("The studies must all report one metric, in one direction.")
    step = Float("step", table["step"].min(), table["step"].max())
    direction: dict[str, Any] = {directions.pop(): "value"}
    return fit_prior(read_history(table, parameters=[step], **direction), **options)


class EmpiricalPruner(BasePruner):
    """Prunes a trial once it is unlikely to end better than the best finished one.

    Trials are compared by their last report. Reports of NaN are skipped.

    Args:
        prior: A prior over curves of the reported metric, in the same steps.
        risk: Prune when the chance of beating the best falls below this.
        final_step: The step at which trials end. By default the history's last.
    """

    def __init__(
        self,
        prior: EmpiricalPrior,
        risk: float = StopRule.risk,
        final_step: float | None = None,
    ) -> None:
        self._rules = {
            maximize: StopRule(prior, risk, final_step, maximize)
            for maximize in (False, True)
        }

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        maximize = maximizes(study)
        complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        curves = filter(None, map(_reports, complete))
        best = (max if maximize else min)((c[max(c)] for c in curves), default=None)
        if best is None or not trial.intermediate_values:
            return False
        steps, values = zip(*sorted(trial.intermediate_values.items()), strict=True)
        return bool(self._rules[maximize].should_stop(steps, values, best))


def _reports(trial: FrozenTrial) -> dict[int, float]:
    return {s: v for s, v in trial.intermediate_values.items() if math.isfinite(v)}
