"""The base mean and kernel, evaluated as dense tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel, ScaleKernel
from gpytorch.means import Mean
from torch import Tensor

LOG2_E = math.log2(math.e)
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
    return gram_against(kernel, X1 if X2 is None else X2)(X1)


def gram_against(kernel: Kernel, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """`k(., Z)` at the kernel's present parameters, with the work on Z done once."""
    inner = _stationary_part(kernel, Z)
    if inner is None:
        return partial(_through_gpytorch, kernel, Z)
    factor, centre = inner.lengthscale.reciprocal(), Z.detach().mean(-2, keepdim=True)
    scale = Z.new_ones(()) if inner is kernel else kernel.outputscale
    is_matern = type(inner) is MaternKernel
    return _Scaled(Z, (Z - centre) * factor, centre, factor, scale, is_matern)


def _through_gpytorch(kernel: Kernel, Z: Tensor, X: Tensor) -> Tensor:
    return kernel(X, None if X is Z else Z).to_dense()


@dataclass(frozen=True, eq=False)
class _Scaled:
    Z: Tensor
    B: Tensor  # Z at a lengthscale of 1, centred so that distances keep their digits
    centre: Tensor
    factor: Tensor
    scale: Tensor
    is_matern: bool

    def __call__(self, X: Tensor) -> Tensor:
        A = self.B if X is self.Z else (X - self.centre) * self.factor
        return _Stationary.apply(A, self.B, self.scale, self.is_matern)


def variances(kernel: Kernel, X: Tensor) -> Tensor:
    """The `... x n` diagonal of `k(X, X)`."""
    inner = _stationary_part(kernel, X)
    if inner is None:
        return kernel(X, diag=True)
    ones = X.new_ones(X.shape[:-1])
    return ones if inner is kernel else kernel.outputscale * ones


def matern(A: Tensor, B: Tensor, variance: Tensor | None = None) -> Tensor:
    """The Matern 5/2 kernel of `... x n x d` inputs, at a lengthscale of 1."""
    scale = A.new_ones(()) if variance is None else variance
    return _Stationary.apply(A, B, scale, True)


def _stationary_part(kernel: Kernel, X: Tensor) -> Kernel | None:
    """The Matern 5/2 or RBF kernel that `kernel` is or scales, if it has no options."""
    inner = kernel.base_kernel if type(kernel) is ScaleKernel else kernel
    plain = (
        (type(inner) is RBFKernel or (type(inner) is MaternKernel and inner.nu == 2.5))
        and inner.raw_lengthscale.shape in ((1, 1), (1, X.shape[-1]))
        and (inner is kernel or kernel.raw_outputscale.ndim == 0)
        and kernel.active_dims is None
        and inner.active_dims is None
        and X.numel() > 0
    )
    return inner if plain else None


class _Stationary(torch.autograd.Function):
    """`scale` times `(1 + r + r^2 / 3) exp(-r)` for `r^2 = 5 |a - b|^2`, or times
    `exp(-|a - b|^2 / 2)`. PyTorch's exp2 and rsqrt take half the time of exp and sqrt.
    """

    @staticmethod
    def forward(
        ctx: Any, A: Tensor, B: Tensor, scale: Tensor, is_matern: bool
    ) -> Tensor:
        stretch = 5 if is_matern else 0.5
        a, b = (x.square().sum(-1, keepdim=True) for x in (A, B))
        left = torch.cat([-2 * A, a, torch.ones_like(a)], -1).mul_(stretch)
        squares = left @ torch.cat([B, torch.ones_like(b), b], -1).mT
        if is_matern:
            squares.clamp_(torch.finfo(A.dtype).eps ** 2, MAX_EXPONENT**2)
            r = squares.rsqrt().mul_(squares)
            decay = torch.add(scale.log2(), r, alpha=-LOG2_E).exp2_()
            slope = torch.addcmul(decay, r, decay, out=r)
            K = torch.addcmul(slope, squares, decay, value=1 / 3, out=squares)
        else:
            squares.clamp_(0, MAX_EXPONENT)
            K = slope = torch.add(scale.log2(), squares, alpha=-LOG2_E).exp2_()
        ctx.save_for_backward(A, B, scale, K, slope)
        ctx.factor = -5 / 3 if is_matern else -1  # dK/da = factor * slope * (a - b)
        return K

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        A, B, scale, K, slope = ctx.saved_tensors
        G, needed = grad * slope, ctx.needs_input_grad
        return (
            ctx.factor * (G.sum(-1)[..., None] * A - G @ B) if needed[0] else None,
            ctx.factor * (G.sum(-2)[..., None] * B - G.mT @ A) if needed[1] else None,
            grad.flatten() @ K.flatten() / scale if needed[2] else None,
            None,
        )
