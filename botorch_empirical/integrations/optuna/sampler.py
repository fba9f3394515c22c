"""An Optuna sampler that starts from a prior."""

import logging
import secrets
import threading
from dataclasses import replace
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.search_space import intersection_search_space
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState

from botorch_empirical.data.cells import plain
from botorch_empirical.data.parameters import Categorical, Parameter
from botorch_empirical.integrations.common import next_settings
from botorch_empirical.integrations.optuna.studies import (
    as_parameter,
    as_search,
    check_single_objective,
)
from botorch_empirical.workflow.named import check_single_outcome, named_space
from botorch_empirical.workflow.prior import EmpiricalPrior

logger = logging.getLogger(__name__)

# A trial's whole plan is kept in the storage, so that other workers can avoid it
# before the trial has asked for each of its parameters.
_PLAN = "botorch_empirical:plan"
_PLANNING = threading.Lock()


class EmpiricalSampler(BaseSampler):
    """Bayesian optimisation under an empirical prior, from the first trial on.

    Failed and pruned trials count as worse than the best one, and a region in which
    trials fail is avoided. Their values are not used.

    Args:
        prior: From `prior_from_studies`, or any prior with named parameters. If the
            study has the other direction, its values are negated, so that what was
            best in the history is expected to be best again.
        seed: The same seed, prior and trials give the same suggestion.
        independent_sampler: For parameters that the prior lacks. By default TPE.
    """

    def __init__(
        self,
        prior: EmpiricalPrior,
        *,
        seed: int = 0,
        independent_sampler: BaseSampler | None = None,
    ) -> None:
        check_single_outcome(prior)
        self._prior, self._space, self._seed = prior, named_space(prior), seed
        self._independent = independent_sampler or TPESampler(seed=seed)
        self._warned: set[str] = set()

    def reseed_rng(self) -> None:
        self._seed = secrets.randbits(32)
        self._independent.reseed_rng()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        # Empty at first. Optuna refuses a distribution that differs from the
        # objective's, so the prior's ranges are used in `sample_independent` instead.
        check_single_objective(study)
        shared = intersection_search_space(study.get_trials(deepcopy=False))
        return {n: d for n, d in shared.items() if self._knows(n, d) and not d.single()}

    def sample_relative(
        self,
        study: Study,
        trial: FrozenTrial,
        search_space: dict[str, BaseDistribution],
    ) -> dict[str, Any]:
        known = {n: d for n, d in search_space.items() if self._knows(n, d)}
        asked = known | self._withheld(study, trial, search_space)
        plan = self._plan(study, trial, asked) if known else {}
        return {n: _as_choice(plan[n], d) for n, d in known.items() if n in plan}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        check_single_objective(study)
        if self._knows(param_name, param_distribution):
            plan = self._plan(study, trial, {param_name: param_distribution})
            if param_name in plan:
                return _as_choice(plan[param_name], param_distribution)
        self._warn(f"The prior has no {param_name!r} like this; it is sampled alone.")
        return self._independent.sample_independent(
            study, trial, param_name, param_distribution
        )

    def _withheld(
        self, study: Study, trial: FrozenTrial, asked: dict[str, BaseDistribution]
    ) -> dict[str, BaseDistribution]:
        """What a wrapper such as `PartialFixedSampler` sets, at its latest values."""
        names = self.infer_relative_search_space(study, trial).keys() - asked.keys()
        complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return {n: CategoricalDistribution([complete[-1].params[n]]) for n in names}

    def _knows(self, name: str, distribution: BaseDistribution) -> bool:
        if name not in self._space.names:
            return False
        categorical = isinstance(self._space[name], Categorical)
        if not isinstance(distribution, CategoricalDistribution):
            return not categorical
        return categorical or all(type(c) in (int, float) for c in distribution.choices)

    def _plan(
        self, study: Study, trial: FrozenTrial, asked: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Values for all the prior's parameters, given those that are already set."""
        with _PLANNING:
            trials = study.get_trials(deepcopy=False)
            others = [other for other in trials if other.number != trial.number]
            ranges = self._ranges([*others, trial], asked)
            domain = self._space.changed(list(ranges.values()))
            unused = self._unused(others, ranges)
            enqueued = trial.system_attrs.get("fixed_params", {})
            fixed = {n: plain(v) for n, v in enqueued.items() if n in ranges}
            fixed |= self._settings(trial) | unused

            plan, planned_for = trial.system_attrs.get(_PLAN, ({}, None))
            if planned_for == repr(domain.parameters) and fixed.items() <= plan.items():
                return plan
            settings = [_planned(t) | self._settings(t) | unused for t in others]
            plan = next_settings(
                self._prior,
                replace(as_search(study, others), settings=settings),
                domain.changed([Categorical(n, (v,)) for n, v in fixed.items()]),
                self._seed + trial.number,
            )
            record = plan, repr(domain.parameters)
            study._storage.set_trial_system_attr(trial._trial_id, _PLAN, record)
            return plan

    def _ranges(
        self, trials: list[FrozenTrial], asked: dict[str, BaseDistribution]
    ) -> dict[str, Parameter]:
        """The study's latest range for each of the prior's parameters."""
        latest = {
            n: d for trial in trials for n, d in trial.distributions.items()
        } | asked
        return {n: as_parameter(n, d) for n, d in latest.items() if self._knows(n, d)}

    def _settings(self, trial: FrozenTrial) -> dict[str, Any]:
        return {
            name: plain(value)
            for name, value in trial.params.items()
            if self._knows(name, trial.distributions[name])
        }

    def _unused(
        self, trials: list[FrozenTrial], ranges: dict[str, Parameter]
    ) -> dict[str, Any]:
        """Mid-range values for the prior's parameters that this study does not tune."""
        if not any(trial.state == TrialState.COMPLETE for trial in trials):
            return {}
        unused = [p for p in self._space if p.name not in ranges and not p.when]
        for p in unused:
            self._warn(f"The study does not tune {p.name!r}; assuming {_middle(p)!r}.")
        return {p.name: _middle(p) for p in unused}

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def _middle(parameter: Parameter) -> Any:
    return parameter.quantile(np.array([0.5])).tolist()[0]


def _planned(trial: FrozenTrial) -> dict[str, Any]:
    return trial.system_attrs.get(_PLAN, [{}])[0]


def _as_choice(value: Any, distribution: BaseDistribution) -> Any:
    """The distribution's own object for a planned value."""
    if not isinstance(distribution, CategoricalDistribution):
        return value
    return next(choice for choice in distribution.choices if plain(choice) == value)
