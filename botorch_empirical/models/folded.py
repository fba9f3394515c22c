"""The posterior under an EM prior, with all its solves folded into one matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor
from torch.nn.functional import pad

from botorch_empirical.em.base import gram_against, variances
from botorch_empirical.gaussian import add_diagonal, solve_transposed
from botorch_empirical.models.basis import dense_kernel
from botorch_empirical.models.gp import Solution
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean

WIDTH = 96  # columns at a time; measured to be faster than 64 or 128
ROUNDING = 1e-7  # the most error, as a share of the least noise or prior variance


@dataclass(frozen=True, eq=False)
class Folded:
    """mean(x) = m(x) + k(x, S) w and cov(x, x') = k(x, x') + k(x, S) A k(S, x').

    S holds the reference points and the observed inputs.
    """

    source: Solution
    sound: bool  # False where rounding would spoil the variances
    mean: Mean
    kernel: Kernel
    against: Callable[[Tensor], Tensor]  # k(., S)
    weights: Tensor  # w
    half: Tensor  # T, lower triangular, with T + T^T = A

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance at `batch x q x d` inputs."""
        x = x.to(self.weights)  # a variance is a small difference of large terms
        flat, shape = x.flatten(end_dim=-2), x.shape[:-1]
        cross = self.against(flat)
        if len(flat) < WIDTH:
            left = cross @ self.half
        else:  # the zeros are worth skipping
            starts = range(0, len(self.half), WIDTH)
            parts = [cross[:, i:] @ self.half[i:, i : i + WIDTH] for i in starts]
            left = torch.cat(parts, -1)
        mean = (self.mean(flat) + cross @ self.weights).view(shape)
        if shape[-1] == 1:
            half = torch.linalg.vecdot(left, cross)
            return mean, variances(self.kernel, flat).add(half, alpha=2).view(*shape, 1)
        half = left.unflatten(0, shape) @ cross.unflatten(0, shape).mT
        return mean, dense_kernel(self.kernel, x, x) + half + half.mT


@torch.inference_mode(False)  # the result must also serve later gradients
@torch.no_grad()
def fold(
    mean: EmpiricalMean, kernel: EmpiricalKernel, solved: Solution, noise: Tensor
) -> Folded:
    """Fold a solution for `n x d` observed inputs with `n` noise variances."""
    basis, (train, inverse, innovations), n = kernel.basis, solved, len(noise)
    assert mean.base is not None
    unwhiten = partial(solve_transposed, basis.factor)
    gain = torch.cat([inverse @ unwhiten(train.left.T).T, inverse], -1)
    w = pad(unwhiten(mean.weights[:, None])[:, 0], (0, n)) + innovations[:, 0] @ gain
    C = kernel.whitened_covariance()
    excess = unwhiten(unwhiten(add_diagonal(C, -1)).T)
    A = pad(excess, (0, n, 0, n)).addmm_(gain.T, gain, alpha=-1)

    points = torch.cat([basis.points, train.x])
    largest = variances(basis.kernel, points).max()
    error = torch.finfo(A.dtype).eps * A.norm() * largest**2
    least = torch.cat([noise, (basis.factor @ C * basis.factor).sum(-1)]).min()
    sound = bool(error < ROUNDING * least)
    A.diagonal().div_(2)
    against = gram_against(basis.kernel, points)
    return Folded(solved, sound, mean.base, basis.kernel, against, w, A.tril_())
