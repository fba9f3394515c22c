"""The directions in which a Gaussian, or a sample, varies the most."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from botorch_empirical.gaussian.dense import symmetric_product

CHUNK_ELEMENTS = 2**22


def leading_modes(covariance: Tensor, rank: int | None = None) -> Tensor:
    """`n x r` eigenvectors times the roots of their eigenvalues, largest first."""
    values, vectors = torch.linalg.eigh(covariance)
    kept = max(1, int((values > 1e-14 * values[-1]).sum()))
    return (vectors * values.clamp_min(0).sqrt()).flip(1)[:, :kept][:, :rank]


def sample_moments(Y: Tensor, rank: int | None) -> tuple[Tensor, Tensor]:
    """The mean of `K x M` samples, and the leading modes of their covariance."""
    (K, M), mean = Y.shape, Y.mean(0)
    if K <= M:  # the K x K problem is the smaller one
        centred = (Y - mean) / K**0.5
        directions = leading_modes(centred @ centred.T, rank)
        return mean, centred.T @ normalize(directions, dim=0, eps=1e-300)
    covariance = Y.new_zeros(M, M)
    for rows in Y.split(max(1, CHUNK_ELEMENTS // M)):
        centred = rows - mean
        covariance += symmetric_product(centred.T, centred)
    return mean, leading_modes(covariance / K, rank)
