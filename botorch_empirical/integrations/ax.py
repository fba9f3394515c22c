"""A prior from past Ax experiments, and a generation node that uses it.

Importing this module registers the node with Ax's JSON storage.
"""

import base64
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from ax.api.client import Client
from ax.core import parameter as ax_parameters
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.core.types import TParameterization
from ax.generation_strategy.external_generation_node import ExternalGenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.transition_criterion import TransitionCriterion
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY

from botorch_empirical.data.cells import listing
from botorch_empirical.data.history import History, as_names
from botorch_empirical.data.parameters import Categorical, Float, Integer, Parameter
from botorch_empirical.errors import InputError
from botorch_empirical.integrations.common import (
    Search,
    history_from_searches,
    next_settings,
)
from botorch_empirical.workflow.fit import fit_prior
from botorch_empirical.workflow.named import check_single_outcome, named_space
from botorch_empirical.workflow.prior import EmpiricalPrior

type Experiments = Iterable[Experiment | Client] | Experiment | Client


def prior_from_experiments(
    experiments: Experiments, ignore: Sequence[str] = (), **options: Any
) -> EmpiricalPrior:
    """A prior for `EmpiricalNode`. The options are those of `fit_prior`."""
    return fit_prior(history_from_experiments(experiments, ignore), **options)


def history_from_experiments(
    experiments: Experiments, ignore: Sequence[str] = ()
) -> History:
    """One task for each experiment or client, in raw units.

    Args:
        ignore: Parameters to leave out.
    """
    listed = experiments if isinstance(experiments, Iterable) else [experiments]
    past = [e._experiment if isinstance(e, Client) else e for e in listed]
    for e in past:
        if not isinstance(e, Experiment):
            raise InputError(
                f"Expected Ax experiments or clients, not {type(e).__name__}."
            )
    searches = [_as_search(e, e.lookup_data()) for e in past]
    searches = [replace(s, parameters=[*map(_stepped, s.parameters)]) for s in searches]
    metrics = _objective(past[0]).metric_names if past else []
    outcome = metrics[0] if len(metrics) == 1 else "objective"
    return history_from_searches(searches, outcome, as_names(ignore))


def empirical_strategy(prior: EmpiricalPrior, seed: int = 0) -> GenerationStrategy:
    """A strategy of one `EmpiricalNode`, for `Client.set_generation_strategy`."""
    return GenerationStrategy(nodes=[EmpiricalNode(prior, seed=seed)])


class EmpiricalNode(ExternalGenerationNode):
    """Generates trials under an empirical prior, from the first one on.

    It works in raw units, outside Ax's transforms, and respects parameter constraints
    and fixed parameters. Failed and stopped trials count as worse than the best one.

    Args:
        prior: From `prior_from_experiments`, or any prior with named parameters. If
            the experiment has the other direction, its values are negated.
    """

    def __init__(
        self,
        prior: EmpiricalPrior,
        seed: int = 0,
        name: str = "EmpiricalPrior",
        transition_criteria: Sequence[TransitionCriterion] | None = None,
    ) -> None:
        check_single_outcome(prior)
        super().__init__(
            name, should_deduplicate=False, transition_criteria=transition_criteria
        )
        self.prior, self.seed = prior, seed
        self._fixed: TParameterization = {}

    def update_generator_state(self, experiment: Experiment, data: Data) -> None:
        config = experiment.optimization_config
        if config is not None and config.outcome_constraints:
            raise InputError("The empirical node does not support outcome constraints.")
        self._search = _as_search(experiment, data)
        self._ax_space = experiment.search_space
        names = named_space(self.prior).names
        given = {p.name: p for p in self._search.parameters}
        if lacking := [name for name in names if name not in given]:
            raise InputError(
                f"The experiment lacks the prior's parameters {listing(lacking)}. Add "
                "them, with a single value if they are not to be tuned."
            )
        if extra := [n for n, p in given.items() if n not in names and p.count > 1]:
            raise InputError(f"The prior lacks the parameters {listing(extra)}.")

    def get_next_candidate(
        self, pending_parameters: list[TParameterization]
    ) -> TParameterization:
        space, search = named_space(self.prior), self._search
        pending = [p for p in pending_parameters if p not in search.settings]
        search = search.with_pending(pending)
        parameters = {p.name: p for p in search.parameters}
        parameters |= {n: Categorical(n, (v,)) for n, v in self._fixed.items()}
        constants = {
            name: p.levels().tolist()[0]
            for name, p in parameters.items()
            if name not in space.names
        }
        constrained = self._ax_space.parameter_constraints
        values = constants | next_settings(
            self.prior,
            search,
            space.changed([parameters[name] for name in space.names]),
            self.seed + len(search.settings),
            partial(self._violation, constants) if constrained else None,
        )
        for name, p in self._ax_space.parameters.items():
            if isinstance(p, ax_parameters.DerivedParameter):
                values[name] = p.compute(values)
        return {n: self._ax_space[n].cast(value) for n, value in values.items()}

    def _gen(self, *args: Any, **kwargs: Any) -> GeneratorRun:
        # The base class drops the fixed parameters that `get_next_trials` was given.
        fixed = kwargs.get("fixed_features")
        self._fixed = {} if fixed is None else fixed.parameters
        return super()._gen(*args, **kwargs)

    def _violation(self, constants: dict[str, Any], rows: pd.DataFrame) -> np.ndarray:
        rows, excesses = rows.assign(**constants), []
        for constraint in self._ax_space.parameter_constraints:
            weights = pd.Series(constraint.constraint_dict)
            totals = rows[weights.index].astype(float) @ weights
            excesses.append(totals.to_numpy() - constraint.bound)
        return np.max(excesses, axis=0)


def _objective(experiment: Experiment) -> Any:
    config = experiment.optimization_config
    if config is None or config.is_moo_problem:
        raise InputError("Each Ax experiment needs exactly one objective.")
    return config.objective


def _as_search(experiment: Experiment, data: Data) -> Search:
    objective = _objective(experiment)
    maximize = objective.is_scalarized_objective or not objective.minimize
    # For a metric that has a curve, `df` holds the last step.
    keys = ["trial_index", "arm_name", "metric_signature"]
    means = data.df.set_index(keys)["mean"].to_dict()
    arms = [(trial, arm) for trial in experiment.trials.values() for arm in trial.arms]

    def final_value(trial: Any, arm: Any) -> float:
        score = sum(
            weight * means.get((trial.index, arm.name, metric), math.nan)
            for metric, weight in objective.metric_weights
        )
        value = score if maximize else -score
        return value if trial.status.is_completed else math.nan

    return Search(
        name=experiment.name if experiment.has_name else "experiment",
        maximize=maximize,
        parameters=_as_parameters(experiment.search_space.parameters.values()),
        settings=[arm.parameters for _, arm in arms],
        values=[final_value(trial, arm) for trial, arm in arms],
        states=[trial.status.name for trial, _ in arms],
    )


def _as_parameters(given: Iterable[ax_parameters.Parameter]) -> list[Parameter]:
    given = list(given)
    conditions: dict[str, tuple[Any, ...]] = {}
    for parent in given:
        if parent.is_hierarchical and parent.cardinality() > 1:
            for value, children in parent.dependents.items():
                for child in children:
                    conditions[child] = (*conditions.get(child, [parent.name]), value)
    parameters: list[Parameter] = []
    for p in given:
        when = conditions.get(p.name, ())
        if isinstance(p, ax_parameters.RangeParameter):
            kind = Integer if p.python_type is int else Float
            parameters.append(kind(p.name, p.lower, p.upper, p.log_scale, when=when))
        elif isinstance(p, ax_parameters.ChoiceParameter):
            parameters.append(Categorical(p.name, tuple(p.values), when=when))
        elif isinstance(p, ax_parameters.FixedParameter):
            parameters.append(Categorical(p.name, (p.value,), when=when))
    return parameters


def _stepped(p: Parameter) -> Parameter:
    """Ax keeps a range with a step as choices, and one-hot columns lose the order."""
    choices = getattr(p, "choices", ())
    if len(choices) < 3 or not all(type(c) in (int, float) for c in choices):
        return p
    low, high = min(choices), max(choices)
    step = (high - low) / (len(choices) - 1)
    if not np.allclose(np.diff(sorted(choices)), step, atol=0):
        return p
    if all(isinstance(c, int) for c in choices):
        return Integer(p.name, low, high, step=round(step), when=p.when)
    return Float(p.name, low, high, step=step, when=p.when)


def _node_to_json(node: EmpiricalNode) -> dict[str, Any]:
    return {
        "__type": EmpiricalNode.__name__,
        "prior": base64.b64encode(node.prior.to_bytes()).decode(),
        "seed": node.seed,
        "name": node.name,
        "transition_criteria": list(node.transition_criteria),
    }


def _node_from_json(prior: str, **options: Any) -> EmpiricalNode:
    return EmpiricalNode(EmpiricalPrior.from_bytes(base64.b64decode(prior)), **options)


CORE_ENCODER_REGISTRY[EmpiricalNode] = _node_to_json
CORE_DECODER_REGISTRY[EmpiricalNode.__name__] = _node_from_json
