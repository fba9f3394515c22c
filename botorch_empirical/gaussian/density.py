"""The Gaussian log-density, with its gradient in closed form."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from botorch_empirical.gaussian.dense import (
    cholesky,
    diagonal,
    log_det,
    solve_transposed,
    symmetric_product,
    whiten,
)
from botorch_empirical.gaussian.inverses import inverse_factor, precision

LOG_2PI = math.log(2 * math.pi)


def log_density(residual: Tensor, covariance: Tensor) -> Tensor:
    """`log N(residual | 0, covariance)`, for shapes `... x n` and `... x n x n`.

    The gradient is in closed form, which is several times cheaper than
    differentiating the factorisation. There are no second derivatives.
    """
    if covariance.requires_grad:
        return _LogDensity.apply(residual, covariance)
    L = cholesky(covariance)
    return _density(whiten(L, residual[..., None]), log_det(L))


def normal_log_density(white: Tensor, deviation: Tensor) -> Tensor:
    """The log-density of errors that lie `white` deviations from their mean."""
    return -(white.square() + LOG_2PI) / 2 - deviation.log()


def expected_deviance(mean: Tensor, root: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of `r^T S^-1 r` over r from `N(mean, root root^T)`, and `log det S`.

    There is no batch, and the root is taken as a constant.
    """
    return _ExpectedDeviance.apply(mean, root, S)


def _density(white: Tensor, log_det_S: Tensor) -> Tensor:
    return -0.5 * (white.square().sum((-2, -1)) + log_det_S + white.shape[-2] * LOG_2PI)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, covariance: Tensor) -> Tensor:
        W = inverse_factor(covariance)
        white = W @ residual[..., None]
        ctx.save_for_backward(W, white)
        return _density(white, -log_det(W))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        W, white = ctx.saved_tensors
        alpha, grad = white.mT @ W, grad[..., None, None]
        excess = precision(W).addcmul(alpha.mT, alpha, value=-1)
        return -(grad * alpha)[..., 0, :], excess.mul_(grad / -2)


class _ExpectedDeviance(torch.autograd.Function):
    """Uses solves: an inverse loses too many digits for a kernel without noise."""

    @staticmethod
    def forward(
        ctx: Any, mean: Tensor, root: Tensor, S: Tensor
    ) -> tuple[Tensor, Tensor]:
        L = cholesky(S)
        white = whiten(L, torch.cat([mean[None], root.T]).T)
        ctx.save_for_backward(L, white)
        return torch.linalg.vector_norm(white).square(), log_det(L)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, of_distance: Tensor, of_log_det: Tensor
    ) -> tuple[Tensor, None, Tensor]:
        L, white = ctx.saved_tensors
        solve = partial(solve_transposed, L)
        excess = symmetric_product(white, white.T).mul_(-of_distance)
        diagonal(excess).add_(of_log_det)
        return (
            2 * of_distance * solve(white[:, :1])[:, 0],
            None,
            solve(solve(excess.T).T),
        )
