"""EM for few tasks on a large shared grid, without any M x M work in its steps.

In the eigenbasis of `k(Z, Z)` the covariance starts diagonal. A step keeps the form
`diag(D) + U^T U` exactly, and adds one row to U for each task.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from botorch_empirical.em.nested import GridLayout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.gaussian import (
    add_diagonal,
    cholesky,
    log_det,
    symmetric_product,
    whiten,
)

MIN_POINTS, MIN_STEPS = 200, 8  # below these the eigendecomposition does not pay


@dataclass(frozen=True, eq=False)
class LowRankMoments:
    """`N(Q m, Q (diag(D) + U^T U) Q^T)`, made dense only on request."""

    Q: Tensor
    m: Tensor
    D: Tensor
    U: Tensor

    @cached_property
    def mu(self) -> Tensor:
        return self.Q @ self.m

    @cached_property
    def Sigma(self) -> Tensor:
        root = torch.cat([self.D.sqrt()[:, None] * self.Q.T, self.U @ self.Q.T])
        return symmetric_product(root.T, root)


def suits_low_rank(layout: GridLayout, options: EMOptions, count: Tensor) -> bool:
    """Whether this form is exact, stable and faster than dense steps."""
    steps, K = options.num_em_iterations, layout.base.Sigma
    inputs = *layout.base, layout.Y, torch.as_tensor(layout.noise), count
    return (
        options.init_mode == "kernel"
        and not options.use_mean_prior
        and not any(x.requires_grad for x in inputs)  # eigh's gradient is unstable
        and steps >= MIN_STEPS
        and len(K) >= max(MIN_POINTS, steps * int(count.count_nonzero()))
        and bool(layout.noise > 1e-6 * max(K.diagonal().max(), layout.Y.var()))
    )


def low_rank_steps(
    layout: GridLayout, options: EMOptions, count: Tensor
) -> Iterator[tuple[LowRankMoments, Tensor]]:
    """Each step's result, with the deviance at its start."""
    (eigenvalues, Q), s = layout.spectrum, layout.noise
    eigenvalues = eigenvalues.clamp_min(0)
    Y, count = layout.Y[count > 0] @ Q, count[count > 0]
    m, D, U = layout.base.mu @ Q, eigenvalues + options.nugget, Y[:0]
    total, strength = count.sum(), options.prior_strength(len(Q))
    share, shrinkage = total / (total + strength), options.covariance_shrinkage
    while True:
        # Woodbury's identity: S^-1 = diag(1 / E) - V^T V.
        E = D + s
        L = cholesky(add_diagonal(symmetric_product(V := U / E, U.T), 1))
        V, residual = whiten(L, V), Y - m
        alpha = residual / E - (residual @ V.T) @ V
        squares = count @ (alpha * residual).sum(-1)
        deviance = squares + total * (E.log().sum() + log_det(L))

        d = residual - s * alpha
        delta = count @ d / total
        m = m + delta
        D = share * s * D / E + (1 - share) * eigenvalues
        U = torch.cat([V.mul_(s), (d - delta) * (count / total).sqrt()[:, None]])
        trace = D.sum() + share * U.norm().square()
        D = torch.lerp(D, trace / eigenvalues.sum() * eigenvalues, shrinkage)
        U *= (share * (1 - shrinkage)).sqrt()
        yield LowRankMoments(Q, m, D, U), deviance
