"""Reference points: the distinct inputs of a history, or a well-spread few of them."""

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from botorch_empirical.draws import integers, seeded
from botorch_empirical.em.base import gram

RESOLUTION = 2.0**-30  # inputs this close, as a share of a column's range, are one
MAX_CANDIDATES = 4096
LOOK_AHEAD = 24  # likely pivots, whose kernel rows one call computes


def hash_rows(codes: Tensor) -> Tensor:
    """One well-mixed 64-bit key for each row of an `N x d` integer matrix."""
    factors = integers(codes.shape[-1], 2**62, seeded(), codes) * 2 + 1
    return (codes * factors).sum(-1)


def row_keys(X: Tensor) -> Tensor:
    """`N` keys that are equal where rows of `X` are equal but for rounding."""
    X = X.detach()
    low, high = X.amin(0), X.amax(0)
    step = ((high - low) * RESOLUTION).clamp_min(torch.finfo(X.dtype).tiny)
    chunks = X.split(max(1, 2**20 // X.shape[1]))
    return torch.cat([hash_rows(((x - low) / step).round_().long()) for x in chunks])


def distinct_rows(X: Tensor) -> tuple[Tensor, Tensor]:
    """The `M x d` distinct rows of `X`, and the place of each row among them.

    The order is arbitrary, but does not depend on the order of `X`.
    """
    keys, index = row_keys(X).unique(return_inverse=True)
    rows = torch.arange(len(X), device=X.device)
    first = torch.full_like(keys, len(X)).scatter_reduce_(0, index, rows, "amin")
    return X[first], index


def places(X: Tensor, Z: Tensor) -> Tensor:
    """The place of each row of `X` in `Z`, or -1 where it has none."""
    keys = row_keys(torch.cat([Z, X]))
    known, order = keys[: len(Z)].sort()
    nearest = torch.searchsorted(known, keys[len(Z) :]).clamp_max(len(Z) - 1)
    return torch.where(known[nearest] == keys[len(Z) :], order[nearest], -1)


def sorted_rows(Z: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The result of `distinct_rows`, in lexicographic order."""
    order = torch.arange(len(Z), device=Z.device)
    for column in Z.T.flip(0):
        order = order[column[order].argsort(stable=True)]
    return Z[order], order.argsort().take(index)


@torch.no_grad()
def greedy_log_det(X: Tensor, kernel: Kernel, count: int) -> Tensor:
    """At most `count` rows of `X`, each raising `log det k(Z, Z)` the most.

    This is a pivoted Cholesky factorisation. It ends early once the chosen rows
    explain all but a millionth of the variance at the others. Of very many
    distinct rows, a fixed pseudo-random sample stands as the candidates.
    """
    X = distinct_rows(X)[0]
    X = X[:: max(1, len(X) // max(MAX_CANDIDATES, 2 * count))]
    unexplained = kernel(X, diag=True).clone()
    negligible = 1e-6 * unexplained.max()
    factor = X.new_zeros(min(count, len(X)), len(X))
    chosen: list[int] = []
    rows: dict[int, Tensor] = {}
    for j in range(len(factor)):
        variance, place = unexplained.max(0)
        if j and variance <= negligible:
            break
        if (pivot := int(place)) not in rows:
            likely = [pivot, *unexplained.topk(min(LOOK_AHEAD, len(X)))[1].tolist()]
            rows = dict(zip(likely, gram(kernel, X[likely], X), strict=True))
        factor[j] = (rows[pivot] - factor[:j, pivot] @ factor[:j]) / variance.sqrt()
        unexplained -= factor[j].square()
        chosen.append(pivot)
    return X[chosen]
