"""Factorisations, densities and the KL divergence of dense Gaussians."""

from botorch_empirical.gaussian.dense import (
    add_diagonal,
    cholesky,
    diagonal,
    interpolation_root,
    log_det,
    solve_transposed,
    symmetric_product,
    try_cholesky,
    whiten,
    whiten_covariance,
    whitener,
)
from botorch_empirical.gaussian.density import (
    LOG_2PI,
    expected_deviance,
    log_density,
    normal_log_density,
)
from botorch_empirical.gaussian.divergence import kl_divergence_mvn
from botorch_empirical.gaussian.inverses import inverse, inverse_factor
from botorch_empirical.gaussian.modes import leading_modes, sample_moments
from botorch_empirical.gaussian.panels import factor_panels, pivots

# glibc returns freed memory to the system, and faults it in again at the next step,
# until it has once freed a block this large. That cost a first fit a sixth of its time.
bytes(31 * 2**20)

__all__ = [
    "LOG_2PI",
    "add_diagonal",
    "cholesky",
    "diagonal",
    "expected_deviance",
    "factor_panels",
    "interpolation_root",
    "inverse",
    "inverse_factor",
    "kl_divergence_mvn",
    "leading_modes",
    "log_density",
    "log_det",
    "normal_log_density",
    "pivots",
    "sample_moments",
    "solve_transposed",
    "symmetric_product",
    "try_cholesky",
    "whiten",
    "whiten_covariance",
    "whitener",
]
