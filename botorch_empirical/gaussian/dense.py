"""Factorisations and products of dense covariance matrices."""

import torch
from torch import Tensor

from botorch_empirical.errors import InputError

BLOCK = 128  # rows at a time, where symmetry or a triangle saves work


def diagonal(A: Tensor) -> Tensor:
    """A `... x n` view of the diagonals of `... x n x n` matrices."""
    return A.diagonal(dim1=-2, dim2=-1)


def add_diagonal(A: Tensor, values: Tensor | float) -> Tensor:
    """`A + diag(values)`, for values that broadcast to `... x n`."""
    A = A.clone()
    diagonal(A).add_(values)
    return A


def try_cholesky(A: Tensor) -> tuple[Tensor, Tensor]:
    """Lower factors, and which of them failed."""
    U, info = torch.linalg.cholesky_ex(A, upper=True)  # LAPACK's faster routine
    return U.mT, info > 0


def cholesky(A: Tensor) -> Tensor:
    """Lower factors of `... x n x n` covariances.

    A matrix that rounding has made indefinite gets the least jitter that cures it,
    relative to its own diagonal. The others in its batch stay exact.
    """
    L, failed = try_cholesky(A)
    if not failed.any():
        return L
    if not A.isfinite().all():
        raise InputError(
            "A covariance matrix holds NaN or infinity. Check the kernel's parameters."
        )
    scale = diagonal(A.detach()).mean(-1).clamp_min(torch.finfo(A.dtype).tiny ** 0.5)
    jitter = torch.zeros_like(scale)
    for exponent in range(-12 if A.dtype == torch.float64 else -6, -2):
        jitter = torch.where(failed, 10.0**exponent * scale, jitter)
        L, failed = try_cholesky(add_diagonal(A, jitter[..., None]))
        if not failed.any():
            return L
    raise InputError("A covariance matrix is not positive semi-definite.")


def interpolation_root(K: Tensor) -> Tensor:
    """The lower factor of an `M x M` kernel matrix, safe to solve with twice.

    A nearly singular matrix gets a jitter of 1e-8 of its diagonal. Without it,
    `L^-1 Sigma L^-T` would be made of rounding errors.
    """
    L, failed = try_cholesky(K)
    scale = diagonal(K).mean()
    if failed or diagonal(L).min().square() < 1e-8 * scale:
        return cholesky(add_diagonal(K, 1e-8 * scale))
    return L


def whiten(L: Tensor, B: Tensor) -> Tensor:
    """`L^-1 B`, for lower factors `... x n x n` and `B` of shape `... x n x k`."""
    return torch.linalg.solve_triangular(L, B, upper=False)


def solve_transposed(L: Tensor, B: Tensor) -> Tensor:
    """`L^-T B`, for the same shapes."""
    return torch.linalg.solve_triangular(L.mT, B, upper=True)


def whiten_covariance(L: Tensor, S: Tensor) -> Tensor:
    """`L^-1 S L^-T`, for symmetric S."""
    return whiten(L, whiten(L, S).mT)


def whitener(L: Tensor) -> Tensor:
    """`L^-1`."""
    return whiten(L, torch.eye(L.shape[-1], dtype=L.dtype, device=L.device))


def log_det(L: Tensor) -> Tensor:
    """`log det(L L^T)`."""
    return 2 * diagonal(L).log().sum(-1)


def symmetric_product(A: Tensor, B: Tensor) -> Tensor:
    """`A @ B` where that is symmetric. One large product costs little over half."""
    n = len(A)
    if A.ndim > 2 or n < 2 * BLOCK:
        return A @ B
    product = A.new_empty(n, n)
    for start in range(0, n, BLOCK):
        stop = start + BLOCK
        rows = A[start:stop] @ B[:, :stop]
        product[start:stop, :stop], product[:start, start:stop] = rows, rows.T[:start]
    return product
