"""Factorisations, densities and the KL divergence of dense Gaussians."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from botorch_empirical.errors import InputError

LOG_2PI = math.log(2 * math.pi)
BLOCK = 128  # rows at a time, where symmetry or a triangle saves work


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
    L, failed = torch.linalg.cholesky_ex(A.mT)  # LAPACK's order: no transposing copy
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


def leading_modes(covariance: Tensor, rank: int | None = None) -> Tensor:
    """`n x r` eigenvectors times the roots of their eigenvalues, largest first."""
    values, vectors = torch.linalg.eigh(covariance)
    kept = max(1, int((values > 1e-14 * values[-1]).sum()))
    return (vectors * values.clamp_min(0).sqrt()).flip(1)[:, :kept][:, :rank]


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


def log_density(residual: Tensor, covariance: Tensor) -> Tensor:
    """`log N(residual | 0, covariance)`, for shapes `... x n` and `... x n x n`.

    The gradient is in closed form, which is several times cheaper than
    differentiating the factorisation. There are no second derivatives.
    """
    return _LogDensity.apply(residual[..., None], covariance)


def expected_log_density(root: Tensor, covariance: Tensor) -> Tensor:
    """The mean of `log_density` over residuals of second moment `root root^T`."""
    return _LogDensity.apply(root, covariance)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, root: Tensor, covariance: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
        L = cholesky(covariance)
        white = whiten(L, root)
        ctx.save_for_backward(L, white)
        distance = white.square().sum((-2, -1))
        return -0.5 * (distance + log_det(L) + L.shape[-1] * LOG_2PI)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[no-untyped-def]
        L, white = ctx.saved_tensors
        alpha = torch.linalg.solve_triangular(L.mT, white, upper=True)
        score = symmetric_product(alpha, alpha.mT).sub_(torch.cholesky_inverse(L).mT)
        grad = grad[..., None, None]
        return -grad * alpha, score.mul_(grad / 2)


def kl_divergence_mvn(
    mu_p: Tensor, Sigma_p: Tensor, mu_q: Tensor, Sigma_q: Tensor
) -> Tensor:
    """KL(N(mu_p, Sigma_p) || N(mu_q, Sigma_q)), differentiable and never negative.

    Singular Gaussians on the same subspace are compared within it. If their
    supports differ, the divergence is infinite. The work is done in float64.

    Args:
        mu_p: `... x n` means. The batch shapes of all four arguments broadcast.
        Sigma_p: `... x n x n` covariances.
        mu_q: `... x n` means.
        Sigma_q: `... x n x n` covariances.

    Example:
        >>> eye, zero = torch.eye(2), torch.zeros(2)
        >>> kl_divergence_mvn(zero, eye, zero + 1, eye)
        tensor(1.)
    """
    batch = _checked_batch(mu_p, Sigma_p, mu_q, Sigma_q)
    dtype = torch.result_type(Sigma_p, Sigma_q)
    eps = max(torch.finfo(S.dtype).eps for S in (Sigma_p, Sigma_q))
    shift, p, q = mu_p.double() - mu_q.double(), Sigma_p.double(), Sigma_q.double()
    (L_p, weak_p), (L_q, weak_q) = _factor(p, eps), _factor(q, eps)
    if not (weak_p.any() or weak_q.any()):
        return _kl_of_factors(shift, L_p, L_q).to(dtype)
    n = shift.shape[-1]
    cases = zip(
        shift.expand(*batch, n).reshape(-1, n),
        p.expand(*batch, n, n).reshape(-1, n, n),
        q.expand(*batch, n, n).reshape(-1, n, n),
        (weak_p | weak_q).expand(batch).flatten().tolist(),
        strict=True,
    )
    values = [
        _kl_on_support(d, p, q, eps)
        if weak
        else _kl_of_factors(d, cholesky(p), cholesky(q))
        for d, p, q, weak in cases
    ]
    return torch.stack(values).view(batch).to(dtype)


def _checked_batch(
    mu_p: Tensor, Sigma_p: Tensor, mu_q: Tensor, Sigma_q: Tensor
) -> torch.Size:
    given = mu_p, Sigma_p, mu_q, Sigma_q
    if not all(isinstance(x, Tensor) for x in given):
        raise InputError("The means and covariances must be dense tensors.")
    if not (Sigma_p.is_floating_point() and Sigma_q.is_floating_point()):
        raise InputError("The covariances must hold floating-point numbers.")
    if not (mu_p.isfinite().all() and mu_q.isfinite().all()):
        raise InputError("A mean holds NaN or infinity.")
    n = mu_p.shape[-1:]
    if n and mu_q.shape[-1:] == n and Sigma_p.shape[-2:] == Sigma_q.shape[-2:] == n * 2:
        batches = (
            mu_p.shape[:-1],
            Sigma_p.shape[:-2],
            mu_q.shape[:-1],
            Sigma_q.shape[:-2],
        )
        with suppress(ValueError):
            return torch.Size(np.broadcast_shapes(*batches))
    raise InputError(
        "The means must be ... x n and the covariances ... x n x n, with batch shapes "
        f"that broadcast, but the shapes are {[tuple(x.shape) for x in given]}."
    )


def _factor(Sigma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Lower factors, and which of the matrices may be singular."""
    L, failed = torch.linalg.cholesky_ex(Sigma.mT)
    sound = diagonal(L).square() > eps**0.5 * diagonal(Sigma)
    return L, (failed > 0) | ~sound.all(-1)


def _kl_of_factors(shift: Tensor, L_p: Tensor, L_q: Tensor) -> Tensor:
    """The divergence as a sum of terms that are each zero for p = q."""
    ratio = diagonal(L_p) / diagonal(L_q)
    total = 2 * (ratio - 1 - ratio.log()).clamp_min(0).sum(-1)
    total = total + whiten(L_q, shift[..., None]).square().sum((-2, -1))
    for j in range(0, L_q.shape[-1], BLOCK):  # L_q^-1 (L_p - L_q) is triangular too
        difference = L_p[..., j:, j : j + BLOCK] - L_q[..., j:, j : j + BLOCK]
        total = total + whiten(L_q[..., j:, j:], difference).square().sum((-2, -1))
    return total / 2


def _kl_on_support(shift: Tensor, p: Tensor, q: Tensor, eps: float) -> Tensor:
    """The divergence of one pair, within the subspace that either of them spans."""
    if not (p.isfinite().all() and q.isfinite().all()):
        raise InputError("A covariance matrix holds NaN or infinity.")
    tolerance = eps + 4 * len(p) ** 0.5 * torch.finfo(p.dtype).eps
    spread = (diagonal(p) + diagonal(q)).detach().abs().sqrt()
    spread = torch.where(spread > 0, spread, 1)
    shift, p, q = shift / spread, *(S / spread / spread[:, None] for S in (p, q))
    with torch.no_grad():
        spectra = [torch.linalg.eigvalsh(S) for S in (p, q)]
        if any(values[0] < -(eps**0.5) * values[-1] for values in spectra):
            raise InputError("A covariance matrix is not positive semi-definite.")
        top_p, top_q = (values[-1].clamp_min(1e-300) for values in spectra)
        values, vectors = torch.linalg.eigh(p / top_p + q / top_q)
        spanned = values > 8 * tolerance
        outside = (shift @ vectors[:, ~spanned]).norm()
    basis = vectors[:, spanned]
    if outside > tolerance**0.5 * (top_q.sqrt() + 10 * shift.norm()):
        return shift.new_tensor(math.inf)
    shift, p, q = shift @ basis, basis.T @ p @ basis, basis.T @ q @ basis
    for S, top in (p, top_p), (q, top_q):
        if (torch.linalg.eigvalsh(S.detach()) <= tolerance * top).any():
            return shift.new_tensor(math.inf)
    return _kl_of_factors(shift, cholesky(p), cholesky(q))
