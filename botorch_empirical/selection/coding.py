"""The coding rate of a sample (Yu et al. 2020), and criteria for separated groups."""

import math
from collections.abc import Hashable, Sequence

import pandas as pd
import torch
from torch import Tensor

from botorch_empirical.data.datasets import CHUNK_ELEMENTS
from botorch_empirical.draws import seeded, shuffles
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import log_det
from botorch_empirical.selection.resampling import check_resamples

type Labels = Tensor | Sequence[Hashable]
MAX_L2_ROWS = 20_000


def coding_rate(Z: Tensor, eps: float) -> Tensor:
    """`R(Z) = 1/2 logdet(I + d / (m eps^2) Z^T Z)` in nats, for `batch x m x d` rows.

    Example:
        >>> round(float(coding_rate(torch.eye(2), eps=1.0)), 4)  # log 2
        0.6931
    """
    _check_rows(Z, batched=True)
    return _like(_rate(Z.double(), _checked_eps(eps)), Z)


def coding_rate_reduction(Z: Tensor, labels: Labels, eps: float) -> Tensor:
    """MCR²: `R(Z) - sum_j (m_j / m) R(Z_j)` in nats, for `m x d` rows in groups `j`.

    With fewer rows in a group than dimensions it is large for any labels.
    `excess_rate_reduction` is not.
    """
    groups = group_rows(Z, labels)
    eps, rows = _checked_eps(eps), Z.double()
    parts = sum(len(group) * _rate(rows[group], eps) for group in groups)
    return _like(_rate(rows, eps) - parts / len(Z), Z)


def excess_rate_reduction(
    Z: Tensor, labels: Labels, eps: float, permutations: int = 20, seed: int = 0
) -> Tensor:
    """MCR² of centred groups, less its mean under shuffled labels, in nats.

    It is zero on average for uninformative labels, in any dimension.
    """
    reductions = shuffled_reductions(Z, labels, eps, permutations, seed)
    return _like(reductions[0] - reductions[1:].mean(), Z)


def shuffled_reductions(
    Z: Tensor, labels: Labels, eps: float, permutations: int, seed: int
) -> Tensor:
    """MCR² of centred groups under the true labels, then under each shuffle."""
    groups = group_rows(Z, labels)
    m, d = Z.shape
    check_resamples(permutations, m)
    eps, rows = _checked_eps(eps), _centred(Z.double())
    if d > m:
        # Rates see only inner products, and m coordinates keep those.
        rows = rows @ torch.linalg.qr(rows.detach().T).Q
        eps *= math.sqrt(m / d)
    shuffled = shuffles(permutations, m, seeded(seed), Z)
    orders = torch.cat([torch.arange(m, device=Z.device)[None], shuffled])
    chunks = orders.split(max(1, CHUNK_ELEMENTS // rows.numel()))
    apart = rows.new_zeros(len(orders))
    for group in groups:
        rates = [_rate(_centred(rows[chunk[:, group]]), eps) for chunk in chunks]
        apart = apart + len(group) / m * torch.cat(rates)
    return _rate(rows, eps) - apart


def fisher_criterion(Z: Tensor, labels: Labels) -> Tensor:
    """Within-group less between-group scatter, per row. Lower is better separated."""
    groups = group_rows(Z, labels)
    rows = Z.double()
    within = sum(_centred(rows[group]).square().sum() for group in groups)
    between = _centred(rows).square().sum() - within
    return _like((within - between) / len(Z), Z)


def l2_criterion(Z: Tensor, labels: Labels) -> Tensor:
    """Mean distance within groups less that of all pairs. Lower is better separated."""
    groups = [group for group in group_rows(Z, labels) if len(group) > 1]
    if not groups:
        raise InputError("No group has two rows, so there is no distance within one.")
    if len(Z) > MAX_L2_ROWS:
        raise InputError(
            f"Z has {len(Z)} rows, but l2_criterion holds all pairs and takes at most "
            f"{MAX_L2_ROWS}. Subsample the rows, or use fisher_criterion."
        )
    rows = _like(Z, Z)
    within = torch.cat([torch.pdist(rows[group]) for group in groups])
    return within.mean() - torch.pdist(rows).mean()


def effective_rank(eigenvalues: Tensor) -> Tensor:
    """The exponential of the entropy of a spectrum (Roy and Vetterli 2007)."""
    return torch.special.entr(eigenvalues / eigenvalues.sum()).sum().exp()


def group_rows(Z: Tensor, labels: Labels) -> tuple[Tensor, ...]:
    """The row indices of each group, after checking the rows and the labels."""
    _check_rows(Z, batched=False)
    names = labels.tolist() if isinstance(labels, Tensor) else list(labels)
    if len(names) != len(Z) or not all(isinstance(n, Hashable) for n in names):
        raise InputError(
            f"labels must hold one name or number for each of the {len(Z)} rows."
        )
    codes = torch.tensor(pd.factorize(pd.Series(names, dtype=object))[0])
    if (codes < 0).any():
        raise InputError(f"Label {int(codes.argmin())} is missing.")
    return codes.argsort(stable=True).to(Z.device).split(codes.bincount().tolist())


def _rate(Z: Tensor, eps: float) -> Tensor:
    m, d = Z.shape[-2:]
    thin = (Z if m >= d else Z.mT) * (math.sqrt(d / m) / eps)
    identity = torch.eye(min(m, d), dtype=Z.dtype, device=Z.device)
    gram = thin.mT @ thin
    if gram.detach().amax() > 1e9:  # rounding in the product would swamp the identity
        return torch.linalg.svdvals(thin).square().log1p().sum(-1) / 2
    return log_det(torch.linalg.cholesky(identity + gram)) / 2


def _centred(Z: Tensor) -> Tensor:
    return Z - Z.mean(-2, keepdim=True)


def _like(value: Tensor, Z: Tensor) -> Tensor:
    return value.to(torch.promote_types(Z.dtype, torch.float32))


def _checked_eps(eps: float) -> float:
    if not 0 < eps < math.inf:
        raise InputError(f"eps must be positive and finite, not {eps}.")
    return float(eps)


def _check_rows(Z: Tensor, batched: bool) -> None:
    if not isinstance(Z, Tensor):
        raise InputError(f"Z must be a torch.Tensor, not {type(Z).__name__}.")
    if Z.ndim < 2 or (Z.ndim > 2 and not batched) or not Z.numel():
        raise InputError(
            f"Z must be m x d and not empty, but its shape is {tuple(Z.shape)}."
        )
    if not Z.isfinite().all():
        raise InputError("Z holds NaN or infinite values.")
