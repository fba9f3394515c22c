"""The base mean and kernel, evaluated as dense tensors."""

from __future__ import annotations

from typing import NamedTuple

from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor


class Moments(NamedTuple):
    """A Gaussian at the reference points: `M` means and an `M x M` covariance."""

    mu: Tensor
    Sigma: Tensor


def gram(kernel: Kernel, X1: Tensor, X2: Tensor | None = None) -> Tensor:
    """The dense `... x n1 x n2` matrix `k(X1, X2)`."""
    return kernel(X1, X2).to_dense()


def base_moments(mean: Mean, kernel: Kernel, Z: Tensor) -> Moments:
    """`m(Z)` and `k(Z, Z)`."""
    return Moments(mean(Z), gram(kernel, Z))
