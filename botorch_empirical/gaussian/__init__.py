"""Factorisations, densities and the KL divergence of dense Gaussians."""

from botorch_empirical.gaussian.dense import (
    add_diagonal,
    cholesky,
    diagonal,
    interpolation_root,
    leading_modes,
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
)
from botorch_empirical.gaussian.divergence import kl_divergence_mvn
from botorch_empirical.gaussian.inverses import inverse, inverse_factor
from botorch_empirical.gaussian.panels import factor_panels, pivots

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
    "pivots",
    "solve_transposed",
    "symmetric_product",
    "try_cholesky",
    "whiten",
    "whiten_covariance",
    "whitener",
]
