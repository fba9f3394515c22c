"""The result of EM: a Gaussian at the reference points, and how it was reached."""

from dataclasses import dataclass, field

from botorch.models.model import Model
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.options import EMOptions
from botorch_empirical.storage import Storable, storable

# The one upward import: every kind of prior can be conditioned.
lazy from botorch_empirical.models.em_gp import EMEmpiricalGaussianProcess


@storable
@dataclass(frozen=True)
class Convergence:
    """The record of one EM run.

    Attributes:
        converged: Whether the last step moved the estimates by less than the
            tolerance.
        objective: The log-likelihood per observation at the start of each step.
        stopped_early: Whether held-out tasks showed that more steps would do harm.
        left_out: The tasks that were ignored as diverged.
    """

    converged: bool = False
    objective: tuple[float, ...] = ()
    stopped_early: bool = False
    left_out: tuple[int, ...] = ()

    @property
    def iterations(self) -> int:
        return len(self.objective)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class EMPriorContainer(Storable):
    """A prior learned by EM. Its tensors and modules are float64, and its own.

    Attributes:
        X_inducing: `M x d` reference points Z.
        mu_inducing: The `M` means at Z.
        Sigma_inducing: The `M x M` covariance at Z.
        likelihood_noise: The noise variance, a scalar.
        mean_module: The base mean, which carries the prior beyond Z.
        covar_module: The base kernel, which does the same for the covariance.
        enable_interpolation: Whether points outside Z may be queried.
        covariance_shrinkage: The shrinkage that was given or chosen.
        convergence: The record of the run.
        datasets: The history, for the marginal likelihood. It is never saved.
        options: The settings that EM ran with, after tuning. They are not saved.
    """

    X_inducing: Tensor
    mu_inducing: Tensor
    Sigma_inducing: Tensor
    likelihood_noise: Tensor
    mean_module: Mean
    covar_module: Kernel
    enable_interpolation: bool = True
    covariance_shrinkage: float = 0.0
    convergence: Convergence = field(default_factory=Convergence)
    datasets: Tasks | None = field(default=None, metadata={"saved": False})
    options: EMOptions | None = field(default=None, metadata={"saved": False})

    def condition(
        self, train_X: Tensor, train_Y: Tensor, train_Yvar: Tensor | None = None
    ) -> Model:
        """The BoTorch model of a new task with these observations."""
        return EMEmpiricalGaussianProcess(train_X, train_Y, self, train_Yvar=train_Yvar)

    def __repr__(self) -> str:
        M, d = self.X_inducing.shape
        return (
            f"EMPriorContainer(points={M}, dimensions={d}, "
            f"noise={float(self.likelihood_noise):.3g}, "
            f"shrinkage={self.covariance_shrinkage:.3g}, "
            f"iterations={self.convergence.iterations}, "
            f"converged={self.convergence.converged})"
        )
