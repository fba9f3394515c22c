"""Past Optuna studies as a history."""

import math
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState

from botorch_empirical.data.cells import plain
from botorch_empirical.data.history import History, as_names
from botorch_empirical.data.parameters import Categorical, Float, Integer, Parameter
from botorch_empirical.errors import InputError
from botorch_empirical.integrations.common import Search, history_from_searches
from botorch_empirical.workflow.fit import fit_prior
from botorch_empirical.workflow.prior import EmpiricalPrior

type Studies = Iterable[Study] | Study | BaseStorage | str


def prior_from_studies(
    studies: Studies, ignore: Sequence[str] = (), **options: Any
) -> EmpiricalPrior:
    """A prior for `EmpiricalSampler`. The options are those of `fit_prior`."""
    return fit_prior(history_from_studies(studies, ignore), **options)


def history_from_studies(studies: Studies, ignore: Sequence[str] = ()) -> History:
    """One task for each study, with the union of their ranges as the search space.

    Args:
        studies: Studies, or a storage or its URL for all the studies in it.
        ignore: Parameters to leave out.
    """
    searches = [as_search(s, s.get_trials(deepcopy=False)) for s in load(studies)]
    searches = [search for search in searches if search.settings]
    return history_from_searches(searches, "value", as_names(ignore))


def load(studies: Studies) -> list[Study]:
    """The studies themselves, whichever way they are given."""
    if isinstance(studies, str | PathLike):
        studies = str(studies)
        file = studies.removeprefix("sqlite:///").partition("?")[0]
        if "://" not in studies:
            raise InputError(f"Give a storage URL, such as 'sqlite:///{studies}'.")
        if studies.startswith("sqlite:///") and not Path(file).is_file():
            raise InputError(f"There is no database {file}.")  # Optuna would create it
        studies = _open(studies)
    if isinstance(studies, BaseStorage):
        names = optuna.get_all_study_names(studies)
        return [optuna.load_study(study_name=name, storage=studies) for name in names]
    listed = [studies] if isinstance(studies, Study) else list(studies)
    for study in listed:
        if not isinstance(study, Study):
            raise InputError(f"Expected Optuna studies, not {type(study).__name__}.")
    return listed


def _open(url: str) -> BaseStorage:
    """An existing storage. By default, Optuna adds its tables to any database."""
    try:
        return optuna.storages.RDBStorage(url, skip_table_creation=True)
    except StorageInternalError as error:
        cause = getattr(error.__cause__, "orig", error.__cause__)
        raise InputError(f"The database is not an Optuna storage: {cause}.") from error


def check_single_objective(study: Study) -> None:
    if len(study.directions) > 1:
        raise InputError(
            f"Study {study.study_name!r} has several objectives, but only one is "
            "supported."
        )


def maximizes(study: Study) -> bool:
    check_single_objective(study)
    return study.direction == StudyDirection.MAXIMIZE


def as_search(study: Study, trials: Sequence[FrozenTrial]) -> Search:
    distributions = dict.fromkeys(*t.distributions.items() for t in trials)
    return Search(
        name=study.study_name,
        maximize=maximizes(study),
        parameters=[as_parameter(*item) for item in distributions],
        settings=[{k: plain(v) for k, v in t.params.items()} for t in trials],
        values=[_final_value(trial) for trial in trials],
        states=[trial.state.name for trial in trials],
    )


def as_parameter(name: str, distribution: BaseDistribution) -> Parameter:
    match distribution:
        case CategoricalDistribution(choices=choices):
            return Categorical(name, tuple(map(plain, choices)))
        case IntDistribution(low=low, high=high, log=log, step=step):
            return Integer(name, low, high, log, step)
        case FloatDistribution():
            d = distribution
            return Float(name, d.low, d.high, d.log, d.step)
    raise InputError(f"Parameter {name!r} has an unknown kind of distribution.")


def _final_value(trial: FrozenTrial) -> float:
    """A pruned trial has a value too, but not a final one."""
    complete = trial.state == TrialState.COMPLETE
    return trial.value if complete and trial.value is not None else math.nan
