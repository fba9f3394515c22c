"""Inverses of covariance matrices, by way of the inverse of their lower factor."""

import torch
from torch import Tensor

from botorch_empirical.gaussian.dense import (
    cholesky,
    diagonal,
    log_det,
    symmetric_product,
    try_cholesky,
    whitener,
)

LEAF = 64  # LAPACK takes a batch one matrix at a time, and loses to products above this
LEAST_PIVOT = 1e-6  # as a share of the diagonal; below it, halving loses digits


def inverse_factor(S: Tensor) -> Tensor:
    """`W = L^-1`, where `L L^T = S`, for `... x n x n` covariances."""
    if _pays_to_halve(S):
        W, failed = _by_halves(S)
        least_pivots = (diagonal(W).square() * diagonal(S)).amax(-1).reciprocal()
        if (~failed & (least_pivots > LEAST_PIVOT)).all():
            return W
    return whitener(cholesky(S))


def inverse(S: Tensor) -> tuple[Tensor, Tensor]:
    """`S^-1` and `log det S`."""
    W = inverse_factor(S)
    return precision(W), -log_det(W)


def precision(W: Tensor) -> Tensor:
    """`W^T W`, for lower triangular W."""
    if not _pays_to_halve(W):
        return symmetric_product(W.mT, W)
    h = W.shape[-1] // 2
    top, bottom = W[:, :h, :h], W[:, h:]
    product = bottom.mT @ bottom
    product[:, :h, :h] += top.mT @ top
    return product


def _pays_to_halve(S: Tensor) -> bool:
    return S.is_cpu and S.ndim == 3 and len(S) > 1 and S.shape[-1] > LEAF


def _by_halves(S: Tensor) -> tuple[Tensor, Tensor]:
    """W from those of the leading block and its Schur complement, and what failed."""
    if S.shape[-1] <= LEAF:
        L, failed = try_cholesky(S)
        return whitener(L), failed
    h = S.shape[-1] // 2
    first, failed = _by_halves(S[:, :h, :h])
    below = S[:, h:, :h] @ first.mT
    second, also = _by_halves(S[:, h:, h:].baddbmm(below, below.mT, alpha=-1))
    W = torch.empty_like(S, memory_format=torch.contiguous_format)
    W[:, :h, :h], W[:, :h, h:] = first, 0
    W[:, h:, :h], W[:, h:, h:] = (second @ (below @ first)).neg_(), second
    return W, failed | also
