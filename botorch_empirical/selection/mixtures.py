"""Small Gaussian mixtures that stand for other predictions in the closed-form MMD."""

from collections.abc import Callable

import torch
from torch import Tensor

# Components are merged by their rank in reach. The widest differ most, so their bins
# hold the least weight.
BIN_EDGES = (0.15, 0.45, 0.75, 0.93)
COMPONENTS = 2 * (len(BIN_EDGES) + 1)

type Mixture = tuple[Tensor, Tensor, Tensor]  # weights, means and variances


def warped_mixture(
    weights: Tensor, mean: Tensor, variance: Tensor, warp: Callable[[Tensor], Tensor]
) -> Mixture:
    """`... x n x C` components for `... x K x n` Gaussians under K monotone warps.

    Three bumps add up to a Gaussian, and a warp is nearly linear across each. `warp`
    maps `... x K x m` values.
    """
    sides, shares = mean.new_tensor([-2.1, -0.7, 0.7, 2.1]), [0.13, 0.74, 0.13]
    nodes = mean[..., None] + variance.sqrt()[..., None] * sides
    ends = warp(nodes.flatten(-2)).view_as(nodes)
    low, high = ends[..., :-1], ends[..., 1:]
    weights = weights[..., None] * mean.new_tensor(shares)
    parts = weights, (low + high) / 2, (high - low).square() / 4
    return _merged(*(part.transpose(-3, -2).flatten(-2) for part in parts))


def student_mixture(
    weights: Tensor, location: Tensor, squared_scale: Tensor, dof: Tensor
) -> Mixture:
    """`... x C` components for `... x K` mixtures of Student-t distributions.

    A Student-t is a Gaussian with a gamma precision, which three nodes integrate.
    """
    nodes, shares = dof.new_tensor([[-(3**0.5), 0, 3**0.5], [1 / 6, 2 / 3, 1 / 6]])
    ninth = 2 / (9 * dof[..., None])
    precision = (1 - ninth + nodes * ninth.sqrt()) ** 3  # Wilson and Hilferty
    parts = torch.broadcast_tensors(
        weights[..., None] * shares,
        location[..., None],
        squared_scale[..., None] / precision,
    )
    return _merged(*(part.flatten(-2) for part in parts))


def _merged(weights: Tensor, means: Tensor, variances: Tensor) -> Mixture:
    """Match the moments of components of similar reach on each side of the mean."""
    centre = (weights * means).sum(-1, keepdim=True)
    offsets, bins = means - centre, COMPONENTS // 2
    squares = variances + offsets.square()
    order = squares.argsort()
    ordered = weights.gather(-1, order)
    below = torch.empty_like(weights).scatter_(
        -1, order, ordered.cumsum(-1) - ordered / 2
    )
    edges = weights.new_tensor(BIN_EDGES)
    group = torch.bucketize(below, edges) + bins * (offsets > 0)
    mass, first, second = (
        weights.new_zeros(*weights.shape[:-1], 2 * bins).scatter_add_(-1, group, values)
        for values in (weights, weights * offsets, weights * squares)
    )
    divisor = mass.where(mass > 0, 1)
    offsets = first / divisor
    return mass, centre + offsets, (second / divisor - offsets.square()).clamp_min(0)
