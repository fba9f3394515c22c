"""A learned prior as an ordinary GPyTorch mean and kernel."""

from typing import Any, NamedTuple

import torch
from gpytorch import settings
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.models.basis import Basis, dense_kernel, frozen_copy, matmul


def side_by_side(parts: list[Tensor]) -> Tensor:
    """Matrices with the same rows, joined after their batches are broadcast."""
    rows = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*rows, -1) for part in parts], -1)


class EmpiricalMean(Mean):
    """mean(x) = m(x) + phi(x)^T b.

    Args:
        basis: The features phi. Give the kernel the same object, and a model
            computes them once for both.
        weights: The `batch x M` weights b. They are copied.
        base: The base mean m, or None for zero. It is copied and frozen.
    """

    weights: Tensor

    def __init__(self, basis: Basis, weights: Tensor, base: Mean | None = None) -> None:
        super().__init__()
        self.basis = basis
        self.base = None if base is None else frozen_copy(base).to(weights)
        self.register_buffer("weights", weights.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.from_features(x, self.basis(x))

    def from_features(self, x: Tensor, features: Tensor) -> Tensor:
        shift = matmul(features, self.whitened_weights().unsqueeze(-1)).squeeze(-1)
        return shift if self.base is None else shift + self.base(x)

    def whitened_weights(self) -> Tensor:
        return self.weights


class Embedding(NamedTuple):
    """Inputs, with factors whose product `left @ right.mT` is phi^T (C - c I) phi."""

    x: Tensor
    left: Tensor
    right: Tensor


class EagerKernel(Kernel):
    """A kernel that is evaluated at once, and whose inputs need not have its batch."""

    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **kwargs: Any
    ) -> Any:
        if diag:  # GPyTorch would mistake a batch of n diagonals for an n x n matrix
            return self.forward(x1, x1 if x2 is None else x2, diag=True)
        # A lazy kernel would be sliced by batch, which shared buffers do not have.
        with settings.lazily_evaluate_kernels(False):
            return super().__call__(x1, x2, **kwargs)


class EmpiricalKernel(EagerKernel):
    """cov(x, x') = phi^T C phi' + c [k(x, x') - phi^T phi'] + additive(x, x').

    Args:
        basis: The features phi, and the base kernel k.
        covariance: The `batch x M x M` matrix C.
        root: In place of `covariance`, a `batch x M x r` matrix R with C = R R^T.
        residual: c, a number or a `batch` tensor.
        additive: A further kernel. Unlike the tensors it is not copied, and a fit
            changes those of its parameters that require gradients.
    """

    covariance: Tensor | None
    root: Tensor | None
    residual: Tensor

    def __init__(
        self,
        basis: Basis,
        covariance: Tensor | None = None,
        root: Tensor | None = None,
        residual: Tensor | float = 1.0,
        additive: Kernel | None = None,
    ) -> None:
        given = [matrix for matrix in (covariance, root) if matrix is not None]
        if len(given) != 1:
            raise ValueError("Give either covariance or root.")
        matrix = given[0].detach().clone()
        residual = torch.as_tensor(residual, dtype=matrix.dtype, device=matrix.device)
        batch_shape = torch.broadcast_shapes(matrix.shape[:-2], residual.shape)
        super().__init__(batch_shape=batch_shape)
        self.basis = basis
        self.additive = additive
        self.register_buffer("covariance", matrix if root is None else None)
        self.register_buffer("root", None if root is None else matrix)
        self.register_buffer("residual", residual.detach().clone())

    @property
    def dtype(self) -> torch.dtype:
        return self.residual.dtype

    @property
    def device(self) -> torch.device:
        return self.residual.device

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        a = self.embed(x1, self.basis(x1))
        b = a if x2 is x1 else self.embed(x2, self.basis(x2))
        return self.paired(a, b) if diag else self.between(a, b)

    def embed(self, x: Tensor, features: Tensor) -> Embedding:
        """All the work that is done once for each input, not once for each pair."""
        if self.root is None:
            left, right = matmul(features, self.whitened_covariance()), features
        else:
            left = right = self.basis.project(x, features, self.root)
        if not self.basis.has_residual:
            return Embedding(x, left, right)
        residual = self.residual[..., None, None]
        if self.root is None:
            return Embedding(x, left.addcmul(residual, features, value=-1), right)
        explained = residual * features
        return Embedding(
            x, side_by_side([left, -explained]), side_by_side([right, features])
        )

    def between(self, a: Embedding, b: Embedding) -> Tensor:
        """The `batch x n1 x n2` covariance of two sets of inputs."""
        covariance = matmul(a.left, b.right.mT)
        if self.basis.has_residual:
            base = dense_kernel(self.basis.kernel, a.x, b.x)
            covariance = covariance.addcmul(self.residual[..., None, None], base)
        if self.additive is not None:
            covariance = covariance + dense_kernel(self.additive, a.x, b.x)
        return covariance

    def paired(self, a: Embedding, b: Embedding) -> Tensor:
        """The `batch x n` diagonal of that covariance."""
        covariance = (a.left * b.right).sum(-1)
        if self.basis.has_residual:
            base = self.basis.kernel(a.x, b.x, diag=True)
            covariance = covariance + self.residual[..., None] * base
        if self.additive is not None:
            covariance = covariance + self.additive(a.x, b.x, diag=True)
        return covariance

    def whitened_covariance(self) -> Tensor:
        if self.root is not None:
            return self.root @ self.root.mT
        assert self.covariance is not None
        return self.covariance
