from .curves.low_rank import LowRankPrior as LowRankPrior
from .curves.windows import sliding_windows as sliding_windows
from .data.datasets import ExperimentDataset as ExperimentDataset
from .data.history import History as History
from .data.history import read_history as read_history
from .data.parameters import Categorical as Categorical
from .data.parameters import Float as Float
from .data.parameters import Integer as Integer
from .data.space import SearchSpace as SearchSpace
from .em.container import EMPriorContainer as EMPriorContainer
from .em.pretrain import pretrain_em_prior as pretrain_em_prior
from .errors import InputError as InputError
from .gaussian import kl_divergence_mvn as kl_divergence_mvn
from .learning.ascent import coordinate_ascent_em as coordinate_ascent_em
from .learning.kl_fit import KLPriorFitMLL as KLPriorFitMLL
from .learning.kl_fit import fit_kernel_to_em_prior as fit_kernel_to_em_prior
from .learning.likelihood import (
    EMEmpiricalMarginalLogLikelihood as EMEmpiricalMarginalLogLikelihood,
)
from .learning.pooled import fit_pooled as fit_pooled
from .models.em_gp import EMEmpiricalGaussianProcess as EMEmpiricalGaussianProcess
from .selection.check import check_paths as check_paths
from .selection.check import check_prior as check_prior
from .selection.coding import coding_rate as coding_rate
from .selection.coding import coding_rate_reduction as coding_rate_reduction
from .selection.compare import compare_priors as compare_priors
from .selection.groups import compare_groups as compare_groups
from .selection.groups import prior_size as prior_size
from .selection.kernels import select_kernel as select_kernel
from .selection.mkmmd import MkMmdLoss as MkMmdLoss
from .selection.two_sample import mmd_test as mmd_test
from .workflow.fit import fit_prior as fit_prior
from .workflow.prior import EmpiricalPrior as EmpiricalPrior
from .workflow.stopping import StopRule as StopRule
from .workflow.suggest import suggest as suggest
