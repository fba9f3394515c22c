"""Matern kernels that learn their own view of the unit cube."""

import math
from typing import Any

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import (
    GenKernelFeatures,
    gen_kernel_features,
)
from gpytorch.kernels import MaternKernel
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from botorch_empirical.draws import normal
from botorch_empirical.em.base import matern
from botorch_empirical.models.modules import EagerKernel
from botorch_empirical.storage import storable

DIRECTIONS = 3
SWITCH = 3  # how much longer the lengthscale of a 0/1 column is


def bend(x: Tensor, log_powers: Tensor) -> Tensor:
    """The Kumaraswamy warp of each input, continued with slope 1 outside [0, 1]."""
    a, b = log_powers.split(1, -2)
    inside = x.clamp(0, 1)
    rest = -((0.01 + 0.98 * inside).log() * a.exp()).expm1()
    return x - inside - (rest.log() * b.exp()).exp()


@storable
class Materns(EagerKernel):
    """A sum of J Matern 5/2 kernels.

    Each bends the inputs, and then measures distance along the axes and along a few
    oblique directions. Those catch trade-offs, as of learning rate and momentum.

    Args:
        log_variance: `batch x J`.
        log_lengthscale: `J x d`.
        log_powers: `J x 2 x d` parameters of `bend`.
        directions: `J x d x p`.
    """

    def __init__(
        self,
        log_variance: Tensor,
        log_lengthscale: Tensor,
        log_powers: Tensor,
        directions: Tensor,
    ) -> None:
        super().__init__(batch_shape=log_variance.shape[:-1])
        self.log_variance = _frozen(log_variance)
        self.log_lengthscale = _frozen(log_lengthscale)
        self.log_powers = _frozen(log_powers)
        self.directions = _frozen(directions)

    @classmethod
    def isotropic(cls, X: Tensor, stretch: float = 1.0) -> Materns:
        """One kernel of unit variance, with a multiple of the usual lengthscale."""
        d = X.shape[-1]
        usual = math.log(stretch * 0.4 * d**0.5)
        shapes = (1, 2, d), (1, d, DIRECTIONS)
        return cls(X.new_zeros(1), X.new_full((1, d), usual), *map(X.new_zeros, shapes))

    @classmethod
    def generic(cls, X: Tensor) -> Materns:
        """A kernel for any task at inputs like X, whatever the history's outcomes."""
        kernel = cls.isotropic(X)
        # A switch crosses its whole range at once, yet seldom changes everything.
        switches = ((X == 0) | (X == 1)).all(0)
        kernel.log_lengthscale.add_(switches * math.log(SWITCH))
        return kernel

    @classmethod
    def trainable(cls, X: Tensor, generator: torch.Generator) -> Materns:
        """An isotropic start, with hyperpriors that draw a fit back to it."""
        kernel = cls.isotropic(X)
        # At zero the directions have no gradient.
        kernel.directions.add_(0.1 * normal(kernel.directions.shape, generator, X))
        for name, centre, width in [
            ("log_variance", 0.0, 2.0),
            ("log_lengthscale", float(kernel.log_lengthscale[0, 0]), 1.0),
            ("log_powers", 0.0, 0.5),
            ("directions", 0.0, 1.0),
        ]:
            kernel.register_prior(f"{name}_prior", NormalPrior(centre, width), name)
        return kernel.to(X.device).requires_grad_()

    @classmethod
    def sum(cls, *kernels: Materns) -> Materns:
        parts = zip(*(kernel.parameters() for kernel in kernels), strict=True)
        return cls(*map(torch.cat, parts))

    def with_variances(self, variances: Tensor) -> Materns:
        _, *geometry = self.parameters()
        return Materns(variances.clamp_min(1e-30).log(), *geometry)

    def finer(self, factor: float) -> Materns:
        """The same kernel, with its reach in every direction times `factor`."""
        log_lengthscale = self.log_lengthscale + math.log(factor)
        directions = self.directions / factor
        return Materns(self.log_variance, log_lengthscale, self.log_powers, directions)

    def embed(self, x: Tensor) -> Tensor:
        """The `... x J x n x (d + p)` points that stand for `... x n x d` inputs."""
        x = bend(x.unsqueeze(-3), self.log_powers)
        along_axes = x * self.log_lengthscale.neg().exp()[:, None]
        oblique = torch.einsum("...jnd,jdp->...jnp", x, self.directions)
        return torch.cat([along_axes, oblique], -1)

    def correlations(self, x: Tensor) -> Tensor:
        """The `... x J x n x n` values of the kernels at unit variance."""
        a = self.embed(x)
        return matern(a, a)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        variance = self.log_variance.exp()
        if diag and x2 is x1:
            return variance.sum(-1, keepdim=True) * torch.ones_like(x1[..., 0])
        a = self.embed(x1)
        b = a if x2 is x1 else self.embed(x2)
        if variance.shape == (1,):  # as in every fit; this spares five passes over K
            K = matern(a.squeeze(-3), b.squeeze(-3), variance[0])
        else:
            K = (variance[..., None, None] * matern(a, b)).sum(-3)
        return K.diagonal(dim1=-2, dim2=-1) if diag else K


def _frozen(value: Tensor) -> nn.Parameter:
    return nn.Parameter(value.detach().clone(), requires_grad=False)


class _Features(FeatureMap):
    """Random features of `Materns`, from which BoTorch draws sample paths."""

    def __init__(self, kernel: Materns, num_outputs: int, **_: int) -> None:
        super().__init__()
        terms, d, p = kernel.directions.shape
        unit = MaternKernel().to(kernel.directions).requires_grad_(False)
        unit.lengthscale = 1.0
        self.unit = gen_kernel_features(unit, d + p, num_outputs)
        self.kernel = kernel
        self.num_outputs = terms * num_outputs
        self.batch_shape = kernel.batch_shape

    def forward(self, x: Tensor) -> Tensor:
        deviation = (self.kernel.log_variance / 2).exp()[..., None, None]
        return torch.cat((deviation * self.unit(self.kernel.embed(x))).unbind(-3), -1)


GenKernelFeatures.add((Materns,), _Features)
