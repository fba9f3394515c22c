"""A prior from past Optuna studies, and a sampler and a pruner that use it."""

from botorch_empirical.integrations.optuna.pruner import (
    EmpiricalPruner,
    curve_prior_from_studies,
)
from botorch_empirical.integrations.optuna.sampler import EmpiricalSampler
from botorch_empirical.integrations.optuna.studies import (
    history_from_studies,
    prior_from_studies,
)

__all__ = [
    "EmpiricalPruner",
    "EmpiricalSampler",
    "curve_prior_from_studies",
    "history_from_studies",
    "prior_from_studies",
]
