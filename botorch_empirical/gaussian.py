"""Factorisations, densities and the KL divergence of dense Gaussians."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from botorch_empirical.errors import InputError

LOG_2PI = math.log(2 * math.pi)


def diagonal(A: Tensor) -> Tensor:
    """A `... x n` view of the diagonals of `... x n x n` matrices."""
    return A.diagonal(dim1=-2, dim2=-1)


def add_diagonal(A: Tensor, values: Tensor | float) -> Tensor:
    """`A + diag(values)`, for values that broadcast to `... x n`."""
    A = A.clone()
    diagonal(A).add_(values)
    return A


def cholesky(A: Tensor) -> Tensor:
    """Lower factors of `... x n x n` covariances.

    A matrix that rounding has made indefinite gets the least jitter that cures it,
    relative to its own diagonal. The others in its batch stay exact.
    """
    L, failed = torch.linalg.cholesky_ex(A)
    if not failed.any():
        return L
    if not A.isfinite().all():
        raise InputError(
            "A covariance matrix holds NaN or infinity. Check the kernel's parameters."
        )
    scale = diagonal(A.detach()).mean(-1).clamp_min(torch.finfo(A.dtype).tiny ** 0.5)
    jitter = torch.zeros_like(scale)
    for exponent in range(-12 if A.dtype == torch.float64 else -6, -2):
        jitter = torch.where(failed > 0, 10.0**exponent * scale, jitter)
        L, failed = torch.linalg.cholesky_ex(add_diagonal(A, jitter[..., None]))
        if not failed.any():
            return L
    raise InputError("A covariance matrix is not positive semi-definite.")


def interpolation_root(K: Tensor) -> Tensor:
    """The lower factor of an `M x M` kernel matrix, safe to solve with twice.

    A nearly singular matrix gets a jitter of 1e-8 of its diagonal. Without it,
    `L^-1 Sigma L^-T` would be made of rounding errors.
    """
    L, failed = torch.linalg.cholesky_ex(K)
    scale = diagonal(K).mean()
    if failed or diagonal(L).min().square() < 1e-8 * scale:
        return cholesky(add_diagonal(K, 1e-8 * scale))
    return L


def whiten(L: Tensor, B: Tensor) -> Tensor:
    """`L^-1 B`, for lower factors `... x n x n` and `B` of shape `... x n x k`."""
    return torch.linalg.solve_triangular(L, B, upper=False)


def log_det(L: Tensor) -> Tensor:
    """`log det(L L^T)`."""
    return 2 * diagonal(L).log().sum(-1)


def log_density(residual: Tensor, covariance: Tensor) -> Tensor:
    """`log N(residual | 0, covariance)`, for shapes `... x n` and `... x n x n`.

    The gradient is in closed form, which is several times cheaper than
    differentiating the factorisation. There are no second derivatives.
    """
    return _LogDensity.apply(residual, covariance)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, residual: Tensor, covariance: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        L = cholesky(covariance)
        white = whiten(L, residual[..., None])
        ctx.save_for_backward(L, white)
        distance = white.square().sum((-2, -1))
        return -0.5 * (distance + log_det(L) + L.shape[-1] * LOG_2PI)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[no-untyped-def]
        L, white = ctx.saved_tensors
        alpha = torch.linalg.solve_triangular(L.mT, white, upper=True)
        score = (alpha * alpha.mT).sub_(torch.cholesky_inverse(L).mT)
        return -grad[..., None] * alpha[..., 0], score.mul_(grad[..., None, None] / 2)


def kl_divergence_mvn(
    mu_p: Tensor, Sigma_p: Tensor, mu_q: Tensor, Sigma_q: Tensor
) -> Tensor:
    """KL(N(mu_p, Sigma_p) || N(mu_q, Sigma_q)), for `... x n` and `... x n x n`."""
    L_p, L_q = cholesky(Sigma_p), cholesky(Sigma_q)
    ratio, shift = whiten(L_q, L_p), whiten(L_q, (mu_p - mu_q)[..., None])
    total = ratio.square().sum((-2, -1)) + shift.square().sum((-2, -1))
    return ((total - ratio.shape[-1] - log_det(ratio)) / 2).clamp_min(0)
