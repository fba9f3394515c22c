"""Complete curves without EM: their sample moments, and what those miss."""

from itertools import product

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, MaternKernel, ScaleKernel
from torch import Tensor

from botorch_empirical.curves.structure import variance_components_step
from botorch_empirical.draws import evenly
from botorch_empirical.em.base import Moments, gram
from botorch_empirical.gaussian import (
    add_diagonal,
    inverse,
    sample_moments,
)

FOLDS = 5
PROBED_STEPS = 192
LENGTHSCALES = (0.01, 0.1, 1.0)  # of the residual kernels, as shares of the range


def dense_moments(steps: Tensor, Y: Tensor) -> Moments:
    """The mean and covariance to expect of a new curve, from `K x M` past ones."""
    (mean, root), (noise, kernel) = sample_moments(Y, None), unexplained(steps, Y, None)
    covariance = root @ root.T + gram(kernel, steps[:, None])
    return Moments(mean, add_diagonal(covariance, noise))


def unexplained(steps: Tensor, Y: Tensor, rank: int | None) -> tuple[float, Kernel]:
    """The noise and Matérn kernels that make held-out runs of curves most likely."""
    span = float(steps[-1] - steps[0])
    kernels = []
    for nu, share in product((0.5, 2.5), LENGTHSCALES):
        kernels.append(MaternKernel(nu).to(Y))
        kernels[-1].lengthscale = Y.new_tensor(share * span)
    if len(steps) > PROBED_STEPS:  # in pairs, which tell noise from a walk
        probed = evenly(len(steps) - 1, PROBED_STEPS // 2)
        probed = torch.cat([probed, probed + 1]).unique()
        steps, Y = steps[probed], Y[:, probed]
    atoms = [
        torch.diag(torch.ones_like(steps)),
        *(gram(k, steps[:, None]) for k in kernels),
    ]
    unit = Y.std().clamp_min(1e-6 * Y.abs().max()).clamp_min(1e-100)
    known, samples = [], []
    for fold in torch.arange(len(Y), device="cpu").tensor_split(min(FOLDS, len(Y))):
        mean, root = sample_moments(
            torch.cat([Y[: fold[0]], Y[fold[-1] + 1 :]]) / unit, rank
        )
        residuals = Y[fold] / unit - mean
        known.append(root @ root.T)
        samples.append(residuals.T @ residuals / len(fold))
    weights = _atom_weights(*map(torch.stack, (atoms, known, samples))) * unit**2
    scaled = [ScaleKernel(kernel).to(Y) for kernel in kernels]
    for kernel, weight in zip(scaled, weights[1:], strict=True):
        kernel.outputscale = weight
    return float(weights[0]), AdditiveKernel(*scaled)


def _atom_weights(atoms: Tensor, known: Tensor, samples: Tensor) -> Tensor:
    """Weights w that fit `known + sum_j w_j atom_j` to the folds' covariances."""
    weights = atoms.new_full((len(atoms), 1, 1), 0.01)
    for _ in range(40):
        precision, _ = inverse(known + (weights * atoms).sum(0))
        seen, expected = (
            (atoms * matrices.sum(0)).sum((1, 2), keepdim=True)
            for matrices in (precision @ samples @ precision, precision)
        )
        weights = variance_components_step(weights, seen, expected).clamp_min(1e-10)
    return weights.flatten()
