"""Gaussian-process priors learned from past experiments, for BoTorch."""

import sys
from types import ModuleType
from typing import Any

# Names load on first use, so that the command line's help does not wait for torch.
lazy from botorch_empirical.curves.low_rank import LowRankPrior
lazy from botorch_empirical.curves.windows import sliding_windows
lazy from botorch_empirical.data.datasets import ExperimentDataset
lazy from botorch_empirical.data.history import History, read_history
lazy from botorch_empirical.data.parameters import Categorical, Float, Integer
lazy from botorch_empirical.data.space import SearchSpace
lazy from botorch_empirical.em.container import EMPriorContainer
lazy from botorch_empirical.em.pretrain import pretrain_em_prior
lazy from botorch_empirical.errors import InputError
lazy from botorch_empirical.gaussian import kl_divergence_mvn
lazy from botorch_empirical.learning.ascent import coordinate_ascent_em
lazy from botorch_empirical.learning.kl_fit import KLPriorFitMLL, fit_kernel_to_em_prior
lazy from botorch_empirical.learning.likelihood import EMEmpiricalMarginalLogLikelihood
lazy from botorch_empirical.learning.pooled import fit_pooled
lazy from botorch_empirical.models.em_gp import EMEmpiricalGaussianProcess
lazy from botorch_empirical.selection.check import check_paths, check_prior
lazy from botorch_empirical.selection.coding import coding_rate, coding_rate_reduction
lazy from botorch_empirical.selection.compare import compare_priors
lazy from botorch_empirical.selection.groups import compare_groups, prior_size
lazy from botorch_empirical.selection.kernels import select_kernel
lazy from botorch_empirical.selection.mkmmd import MkMmdLoss
lazy from botorch_empirical.selection.two_sample import mmd_test
lazy from botorch_empirical.workflow.fit import fit_prior
lazy from botorch_empirical.workflow.prior import EmpiricalPrior
lazy from botorch_empirical.workflow.stopping import StopRule
lazy from botorch_empirical.workflow.suggest import suggest

__all__ = [
    "Categorical",
    "EMEmpiricalGaussianProcess",
    "EMEmpiricalMarginalLogLikelihood",
    "EMPriorContainer",
    "EmpiricalPrior",
    "ExperimentDataset",
    "Float",
    "History",
    "InputError",
    "Integer",
    "KLPriorFitMLL",
    "LowRankPrior",
    "MkMmdLoss",
    "SearchSpace",
    "StopRule",
    "check_paths",
    "check_prior",
    "coding_rate",
    "coding_rate_reduction",
    "compare_groups",
    "compare_priors",
    "coordinate_ascent_em",
    "fit_kernel_to_em_prior",
    "fit_pooled",
    "fit_prior",
    "kl_divergence_mvn",
    "mmd_test",
    "pretrain_em_prior",
    "prior_size",
    "read_history",
    "select_kernel",
    "sliding_windows",
    "suggest",
]


class _Package(ModuleType):
    """Serves programs that collect names with `vars`, which resolves no lazy import."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        for name in __all__:
            getattr(self, name)
        return globals()


sys.modules[__name__].__class__ = _Package
