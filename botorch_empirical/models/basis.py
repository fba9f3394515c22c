"""The features phi(x) through which a prior on reference points Z reaches any input."""

from copy import deepcopy

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from botorch_empirical.em.base import gram, variances
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import interpolation_root, whiten


def frozen_copy[AnyModule: nn.Module](module: AnyModule) -> AnyModule:
    """A copy that no fit changes.

    Its hyperpriors go too: BoTorch redraws parameters from them when a fit fails.
    """
    module = deepcopy(module).requires_grad_(False)
    for part in module.modules():
        getattr(part, "_priors", {}).clear()
    return module


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without the copies that `@` makes when batches broadcast."""
    if b.ndim == 2:
        return (a.flatten(end_dim=-2) @ b).unflatten(0, a.shape[:-1])
    return torch.einsum("...ij,...jk->...ik", a, b)


def dense_kernel(kernel: Kernel, x1: Tensor, x2: Tensor) -> Tensor:
    """`batch x n1 x n2` values of k(x1, x2), with t-batches flattened into one call."""
    n1, n2 = x1.shape[-2], x2.shape[-2]
    if n1 == 0 or n2 == 0:
        batches = x1.shape[:-2], x2.shape[:-2], kernel.batch_shape
        return x1.new_zeros(*torch.broadcast_shapes(*batches), n1, n2)
    if x1.ndim > 2 and not _is_batched(kernel):
        flat = x1.flatten(end_dim=-2)
        if x2.ndim == 2:
            return gram(kernel, flat, x2).reshape(*x1.shape[:-1], n2)
        if x1 is x2 and n1 == 1:
            return variances(kernel, flat).reshape(*x1.shape[:-1], 1)
    return gram(kernel, x1, None if x2 is x1 else x2)


def _is_batched(kernel: Kernel) -> bool:
    """`bool(kernel.batch_shape)`, without that property's slow broadcasting."""
    return any(getattr(part, "_batch_shape", None) for part in kernel.modules())


class Basis(nn.Module):
    """phi(x) = L^-1 k(Z, x), where L L^T = k(Z, Z). It owns copies of its arguments.

    Args:
        kernel: The base kernel k, without batch dimensions.
        points: The `M x d` reference points Z.
        factor: L, if it is at hand.
    """

    points: Tensor
    factor: Tensor
    has_residual = True  # whether k - phi^T phi is what Z leaves unexplained

    def __init__(
        self, kernel: Kernel, points: Tensor, factor: Tensor | None = None
    ) -> None:
        super().__init__()
        self.kernel = frozen_copy(kernel).to(points)
        self.register_buffer("points", points.detach().clone())
        factor = self._factorise() if factor is None else factor.detach().clone()
        self.register_buffer("factor", factor)

    def forward(self, x: Tensor) -> Tensor:
        """The `batch x n x M` features of `batch x n x d` inputs."""
        cross = dense_kernel(self.kernel, x.flatten(end_dim=-2), self.points)
        return self.whiten(cross.mT).mT.reshape(*x.shape[:-1], len(self.points))

    def whiten(self, values: Tensor) -> Tensor:
        """L^-1 times `batch x M x r` values at Z."""
        return whiten(self.factor, values)

    def project(self, x: Tensor, features: Tensor, matrix: Tensor) -> Tensor:
        """The features of x times a `batch x M x r` matrix."""
        return matmul(features, matrix)

    def _factorise(self) -> Tensor:
        return interpolation_root(dense_kernel(self.kernel, self.points, self.points))


class TrainableBasis(Basis):
    """A basis whose kernel or points are fitted, so that L is found on each use."""

    def __init__(
        self, kernel: Kernel, points: Tensor, fit_kernel: bool, fit_points: bool
    ) -> None:
        nn.Module.__init__(self)
        self.kernel = (deepcopy if fit_kernel else frozen_copy)(kernel).to(points)
        self.points = nn.Parameter(points.detach().clone(), requires_grad=fit_points)

    @property
    def factor(self) -> Tensor:  # type: ignore[override]
        return self._factorise()


class SpanBasis(Basis):
    """phi(x) = k(Z, x). With no residual, a prior on it needs no solve to predict."""

    has_residual = False

    def __init__(self, kernel: Kernel, points: Tensor) -> None:
        super().__init__(kernel, points, factor=points.new_empty(0))

    def whiten(self, values: Tensor) -> Tensor:
        return values


class LookupBasis(SpanBasis):
    """phi(x) marks the reference point at x. Any other input is refused."""

    def forward(self, x: Tensor) -> Tensor:
        # Wide enough for a round trip through float32, in each column's own units.
        tolerance = 4 * torch.finfo(torch.float32).eps * self.points.abs().amax(0)
        tolerance = tolerance.clamp_min(torch.finfo(x.dtype).tiny)
        flat = x.detach().flatten(end_dim=-2)
        distances = torch.cdist(flat / tolerance, self.points / tolerance, p=torch.inf)
        distance, index = distances.min(-1)
        unknown = ~(distance <= 1)
        if unknown.any():
            raise InputError(
                f"The input {flat[unknown][0].tolist()} is not in the history. "
                "Pretrain with enable_interpolation=True to predict at new inputs."
            )
        marks = nn.functional.one_hot(index, len(self.points)).to(x)
        return marks.reshape(*x.shape[:-1], len(self.points))
