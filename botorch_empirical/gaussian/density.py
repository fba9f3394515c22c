"""The Gaussian log-density, with its gradient in closed form."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from botorch_empirical.gaussian.dense import (
    cholesky,
    diagonal,
    log_det,
    symmetric_product,
    whiten,
)

LOG_2PI = math.log(2 * math.pi)


def log_density(residual: Tensor, covariance: Tensor) -> Tensor:
    """`log N(residual | 0, covariance)`, for shapes `... x n` and `... x n x n`.

    The gradient is in closed form, which is several times cheaper than
    differentiating the factorisation. There are no second derivatives.
    """
    return _LogDensity.apply(residual, covariance, None)


def expected_log_density(mean: Tensor, root: Tensor, covariance: Tensor) -> Tensor:
    """The mean of `log_density` over residuals from `N(mean, root root^T)`.

    The root is taken as a constant.
    """
    return _LogDensity.apply(mean, covariance, root)


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, covariance: Tensor, root: Tensor | None
    ) -> Tensor:
        L, columns = cholesky(covariance), residual[..., None]
        white = whiten(L, columns if root is None else torch.cat([columns, root], -1))
        ctx.save_for_backward(L, white)
        distance = torch.linalg.vector_norm(white, dim=(-2, -1)).square()
        return -0.5 * (distance + log_det(L) + L.shape[-1] * LOG_2PI)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        L, white = ctx.saved_tensors
        solve, grad = partial(solve_triangular, L.mT, upper=True), grad[..., None]
        excess = symmetric_product(white, white.mT).mul_(grad[..., None] / 2)
        diagonal(excess).sub_(grad / 2)
        return -grad * solve(white[..., :1])[..., 0], solve(solve(excess).mT), None
