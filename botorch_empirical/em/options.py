"""The options that steer EM."""

from dataclasses import dataclass

from botorch_empirical.em.checks import check_count, check_number
from botorch_empirical.errors import InputError


@dataclass(frozen=True)
class EMOptions:
    """The options of `pretrain_em_prior` that steer the loop, checked once.

    The others come from tuning.

    Attributes:
        nugget: Added to the diagonal of the start on a grid. Through a kernel that is
            smoother than the data, the first E-step would extrapolate wildly.
        noise_factor: The steps run with the layout's noise times this.
        final_shrinkage: One more shrinkage, after the last step.
        final_variance: The mean variance at Z that the result is scaled to.
    """

    num_em_iterations: int = 16
    use_mean_prior: bool = False
    use_covar_prior: bool = False
    iw_nu: float | None = None
    em_convergence_tol: float | None = 1e-6
    init_mode: str = "kernel"
    covariance_shrinkage: float = 0.0
    nugget: float = 0.0
    noise_factor: float = 1.0
    final_shrinkage: float = 0.0
    final_variance: float | None = None

    def __post_init__(self) -> None:
        check_count("num_em_iterations", self.num_em_iterations, least=0)
        check_number("covariance_shrinkage", self.covariance_shrinkage, most=1)
        for name in ("iw_nu", "em_convergence_tol"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if self.init_mode not in ("kernel", "naive"):
            raise InputError(
                f"init_mode must be 'kernel' or 'naive', not {self.init_mode!r}."
            )

    @property
    def total_shrinkage(self) -> float:
        """That of the last step and the final one together."""
        a, b = self.covariance_shrinkage, self.final_shrinkage
        return a + b - a * b

    def prior_strength(self, M: int) -> float:
        """The weight, in tasks, of the inverse-Wishart prior on M points."""
        if not self.use_covar_prior:
            return 0.0
        if self.iw_nu is not None and self.iw_nu <= M - 1:
            raise InputError(
                f"iw_nu must exceed {M - 1}, the number of reference points less one, "
                f"but it is {self.iw_nu}."
            )
        return (M + 2 if self.iw_nu is None else self.iw_nu) + M + 1
