"""The KL divergence between Gaussians, which may be singular."""

import math
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from botorch_empirical.errors import InputError
from botorch_empirical.gaussian.dense import cholesky, diagonal, try_cholesky, whiten

WIDTH = 80  # columns at a time, in a solve that skips the zeros of a triangle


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
    n, count = mu_p.shape[-1], math.prod(batch)
    shift = (mu_p.double() - mu_q.double()).expand(*batch, n).reshape(count, n)
    p, q = (S.expand(*batch, n, n).reshape(count, n, n) for S in (Sigma_p, Sigma_q))
    (L_p, sound_p), (L_q, sound_q) = _factor(p, eps), _factor(q, eps)
    sound = sound_p & sound_q
    if sound.all():
        return _kl_of_factors(shift, L_p, L_q).view(batch).to(dtype)
    cases = zip(shift, p.double(), q.double(), sound.tolist(), strict=True)
    values = [
        _kl_of_pair(d, p, q) if regular else _kl_on_support(d, p, q, eps)
        for d, p, q, regular in cases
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
    """The float64 factors of `b x n x n` matrices, and which are far from singular."""
    L, failed = try_cholesky(Sigma.double())
    return L, ~failed & (diagonal(L).square() > eps**0.5 * diagonal(Sigma)).all(-1)


def _kl_of_factors(shift: Tensor, L_p: Tensor, L_q: Tensor) -> Tensor:
    """The divergence as a sum of terms that are each zero for p = q."""
    ratio, (b, n) = diagonal(L_p) / diagonal(L_q), shift.shape
    total = 2 * (ratio - 1 - ratio.log()).clamp_min(0).sum(-1)
    rest = shift.new_empty(b, n, n + 1)  # becomes L_q^-1 [shift, L_p - L_q]
    rest[..., 0] = shift
    for i in range(0, n, WIDTH):
        j = i + WIDTH
        p, q = L_p[:, i:, i:j], L_q[:, i:, i:j]
        rest[:, i:, i + 1 : j + 1].copy_(p).sub_(q)
        white = whiten(q[:, :WIDTH], rest[:, i:j, : j + 1])
        if j < n:
            rest[:, j:, : j + 1].baddbmm_(q[:, WIDTH:], white, alpha=-1)
        total = total + white.square().sum((1, 2))
    return total / 2


def _kl_of_pair(shift: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return _kl_of_factors(shift[None], *(cholesky(S[None]) for S in (p, q)))[0]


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
    return _kl_of_pair(shift, p, q)
