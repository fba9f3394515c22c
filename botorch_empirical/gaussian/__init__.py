"""Factorisations, densities and the KL divergence of dense Gaussians."""

from botorch_empirical.gaussian.dense import (
    add_diagonal,
    cholesky,
    diagonal,
    interpolation_root,
    leading_modes,
    log_det,
    precision,
    symmetric_product,
    try_cholesky,
    whiten,
    whiten_covariance,
    whitener,
)
from botorch_empirical.gaussian.density import (
    LOG_2PI,
    expected_log_density,
    log_density,
)
from botorch_empirical.gaussian.divergence import kl_divergence_mvn
from botorch_empirical.gaussian.panels import factor_panels, pivots

__all__ = [
    "LOG_2PI",
    "add_diagonal",
    "cholesky",
    "diagonal",
    "expected_log_density",
    "factor_panels",
    "interpolation_root",
    "kl_divergence_mvn",
    "leading_modes",
    "log_density",
    "log_det",
    "pivots",
    "precision",
    "symmetric_product",
    "try_cholesky",
    "whiten",
    "whiten_covariance",
    "whitener",
]
