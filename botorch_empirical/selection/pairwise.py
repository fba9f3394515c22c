"""Gaussian kernels of many bandwidths over all pairs of rows, one tile at a time."""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement, product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

CPU_TILE = 256  # rows; a tile then stays in the cache
ACCELERATOR_TILE = 2048
MAX_SQUARINGS = 4  # each one doubles the rounding error


class Bandwidths:
    """The kernels `exp(-|x - y|^2 / gamma)`, arranged to need few exponentials.

    Squaring a kernel halves its gamma, so the gammas are put into chains of halves.
    """

    def __init__(self, gammas: list[float]) -> None:
        self.gammas = gammas
        self.chains: list[list[int]] = []
        for k in sorted(range(len(gammas)), key=gammas.__getitem__, reverse=True):
            for chain in self.chains:
                if gammas[chain[-1]] == 2 * gammas[k] and len(chain) <= MAX_SQUARINGS:
                    chain.append(k)
                    break
            else:
                self.chains.append([k])

    def __len__(self) -> int:
        return len(self.gammas)

    def kernels(self, distances: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each kernel's index and values. The next kernel overwrites the values."""
        # Values stay above this floor because subnormal numbers are very slow.
        floor = torch.finfo(distances.dtype).tiny ** (1 / 3)
        offset = distances.new_full((), floor)
        K = torch.empty_like(distances)
        for first, *halves in self.chains:
            torch.mul(distances, -math.log2(math.e) / self.gammas[first], out=K)
            yield first, K.clamp_(math.log2(floor), 0).exp2_()
            for k in halves:
                yield k, torch.addcmul(offset, K, K, out=K)

    def mixture(self, distances: Tensor, weights: list[float]) -> Tensor:
        """The weighted sum of the kernels."""
        total = torch.zeros_like(distances)
        for k, K in self.kernels(distances):
            total.add_(K, alpha=weights[k])
        return total


def lift(A: Tensor) -> tuple[Tensor, Tensor]:
    """Left and right forms of `... x n x d` rows, whose products are squared distances.

    They are accurate only for rows that are centred near the origin.
    """
    norms = A.square().sum(-1, keepdim=True)
    ones = torch.ones_like(norms)
    return torch.cat([A, norms, ones], -1), torch.cat([-2 * A, ones, norms], -1)


def tiles(
    A: Tensor, B: Tensor | None = None, shrink: int = 1
) -> Iterator[tuple[slice, slice, int]]:
    """Rows, columns and multiplicity of the tiles that cover all pairs of `A` and `B`.

    Without `B` the pairs are those within `A`, and a tile stands for its mirror too.
    """
    size = (CPU_TILE if A.is_cpu else ACCELERATOR_TILE) // shrink

    def cuts(rows: Tensor) -> list[slice]:
        return [slice(i, i + size) for i in range(0, len(rows), size)]

    if B is None:
        for i, j in combinations_with_replacement(cuts(A), 2):
            yield i, j, 1 if i == j else 2
    else:
        for i, j in product(cuts(A), cuts(B)):
            yield i, j, 1


def distance_tiles(
    A: Tensor, B: Tensor | None = None
) -> Iterator[tuple[slice, slice, int, Tensor]]:
    """`tiles` with their squared distances. A row is infinitely far from itself."""
    left, right = lift(A) if B is None else (lift(A)[0], lift(B)[1])
    for i, j, count in tiles(A, B):
        distances = left[i] @ right[j].T
        if B is None and i == j:
            distances.fill_diagonal_(math.inf)
        yield i, j, count, distances


class KernelSums(torch.autograd.Function):
    """Each kernel's float64 sum over the pairs of `distance_tiles`.

    The backward pass recomputes the tiles, so memory does not grow with the pairs.
    """

    @staticmethod
    def forward(
        ctx: Any, bandwidths: Bandwidths, A: Tensor, B: Tensor | None
    ) -> Tensor:
        ctx.bandwidths = bandwidths
        ctx.save_for_backward(A, B)
        total = A.new_zeros(len(bandwidths), dtype=torch.float64)
        for _, _, count, distances in distance_tiles(A, B):
            sums = {k: K.sum() for k, K in bandwidths.kernels(distances)}
            total.add_(torch.stack([sums[k] for k in sorted(sums)]), alpha=count)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        A, B = ctx.saved_tensors
        # Unit-size weights keep the products with tiny kernel values normal numbers.
        slopes = -2 * grad / grad.new_tensor(ctx.bandwidths.gammas)
        size = slopes.abs().max().clamp_min(torch.finfo(slopes.dtype).tiny)
        weights = (slopes / size).tolist()
        grad_A = torch.zeros_like(A)
        other, grad_other = (A, grad_A) if B is None else (B, torch.zeros_like(B))
        for i, j, count, distances in distance_tiles(A, B):
            W = ctx.bandwidths.mixture(distances, weights)
            grad_A[i].addcmul_(A[i], W.sum(1, keepdim=True), value=count)
            grad_A[i].addmm_(W, other[j], alpha=-count)
            grad_other[j].addcmul_(other[j], W.sum(0)[:, None], value=count)
            grad_other[j].addmm_(W.T, A[i], alpha=-count)
        return None, size * grad_A, None if B is None else size * grad_other
