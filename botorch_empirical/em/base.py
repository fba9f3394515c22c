"""The base mean and kernel, evaluated as dense tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import Mean
from torch import Tensor

MAX_EXPONENT = 100.0  # smaller correlations end as subnormal numbers, which are slow


class Moments(NamedTuple):
    """A Gaussian at the reference points: `M` means and an `M x M` covariance."""

    mu: Tensor
    Sigma: Tensor


def base_moments(mean: Mean, kernel: Kernel, Z: Tensor) -> Moments:
    """`m(Z)` and `k(Z, Z)`."""
    return Moments(mean(Z).clone(), gram(kernel, Z))


def gram(kernel: Kernel, X1: Tensor, X2: Tensor | None = None) -> Tensor:
    """The dense `... x n1 x n2` matrix `k(X1, X2)`.

    A scaled or plain Matern 5/2 or RBF kernel takes a third of GPyTorch's passes
    over the matrix, and has no second derivatives. Others go through GPyTorch.
    """
    inner = kernel.base_kernel if type(kernel) is ScaleKernel else kernel
    is_matern = type(inner) is MaternKernel and inner.nu == 2.5
    if (
        not (is_matern or type(inner) is RBFKernel)
        or kernel.batch_shape
        or kernel.active_dims is not None
        or inner.active_dims is not None
        or inner.ard_num_dims not in (None, X1.shape[-1])
        or X1.numel() == 0
    ):
        return kernel(X1, X2).to_dense()
    factor = (5 if is_matern else 0.5) ** 0.5 / inner.lengthscale
    centre = X1.detach().mean(-2, keepdim=True)
    A = (X1 - centre) * factor
    B = A if X2 is None else (X2 - centre) * factor
    scale = A.new_ones(()) if inner is kernel else kernel.outputscale
    return _Stationary.apply(A, B, scale, is_matern)


def matern(A: Tensor, B: Tensor) -> Tensor:
    """The Matern 5/2 correlations of `... x n x d` inputs, at a lengthscale of 1."""
    return _Stationary.apply(5**0.5 * A, 5**0.5 * B, A.new_ones(()), True)


class _Stationary(torch.autograd.Function):
    """`scale` times `(1 + r + r^2 / 3) exp(-r)` or `exp(-r^2)`, for r = |a - b|."""

    @staticmethod
    def forward(ctx, A: Tensor, B: Tensor, scale: Tensor, is_matern: bool) -> Tensor:  # type: ignore[no-untyped-def]
        a, b = (x.square().sum(-1, keepdim=True) for x in (A, B))
        left = torch.cat([-2 * A, a, torch.ones_like(a)], -1)
        squares = left @ torch.cat([B, torch.ones_like(b), b], -1).mT
        if is_matern:
            r = squares.clamp_(0, MAX_EXPONENT**2).sqrt()
            decay = torch.rsub(r, scale.log()).exp_()
            slope = r.add_(1).mul_(decay)
            K = torch.addcmul(slope, squares, decay, value=1 / 3, out=squares)
        else:
            K = slope = squares.clamp_(0, MAX_EXPONENT).neg_().exp_().mul_(scale)
        ctx.save_for_backward(A, B, scale, K, slope)
        ctx.factor = -1 / 3 if is_matern else -2  # 2 dK/d(r^2) = factor * slope
        return K

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        A, B, scale, K, slope = ctx.saved_tensors
        G, needed = grad * slope, ctx.needs_input_grad
        return (
            ctx.factor * (G.sum(-1)[..., None] * A - G @ B) if needed[0] else None,
            ctx.factor * (G.sum(-2)[..., None] * B - G.mT @ A) if needed[1] else None,
            grad.flatten() @ K.flatten() / scale if needed[2] else None,
            None,
        )
