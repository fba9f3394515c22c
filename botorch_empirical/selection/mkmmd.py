"""The multi-kernel maximum mean discrepancy of two samples (Gretton et al. 2012)."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import nnls
from torch import Tensor

from botorch_empirical.errors import InputError
from botorch_empirical.selection.pairwise import (
    Bandwidths,
    KernelSums,
    lift,
    tiles,
)

# 2^-3.5 .. 2^1 in quarter steps, written so that octaves are exact halves.
DEFAULT_GAMMAS = [2 ** (k % 4 / 4) * 2.0 ** (k // 4) for k in range(-14, 5)]
MEDIAN_ROWS = 100  # from each sample


class MkMmdLoss(torch.nn.Module):
    """Squared MMD under the kernel `sum_k beta_k exp(-|x - y|^2 / gamma_k)`.

    Args:
        gammas: The bandwidths. By default `2^-3.5 .. 2^1` in quarter steps, times the
            median squared distance, which the gradient treats as a constant.
        betas: The kernels' weights, used as given. Uniform by default.
        minimize_type_two_error: Whether `optimize_betas` seeks the weights that tell
            the samples apart best, or worst.
        normalize_features: Whether to scale each row to unit norm first.
        perform_linear_approximation: Whether to use disjoint pairs of rows only, in
            linear time, rather than all pairs.
        unbiased: Whether to leave out each row's pair with itself. The unbiased
            estimate can be negative.

    Example:
        >>> X, Y = torch.randn(200, 5), torch.randn(300, 5)
        >>> loss = MkMmdLoss()
        >>> bool(loss(X, Y) < 0.01 < loss(X, Y + 1))
        True
    """

    gammas: Tensor | None
    betas: Tensor

    def __init__(
        self,
        gammas: Tensor | Sequence[float] | None = None,
        betas: Tensor | Sequence[float] | None = None,
        minimize_type_two_error: bool = True,
        normalize_features: bool = False,
        perform_linear_approximation: bool = False,
        unbiased: bool = True,
    ) -> None:
        super().__init__()
        if gammas is not None:
            gammas = _vector(gammas)
            if not len(gammas) or not (gammas.isfinite() & (gammas > 0)).all():
                raise InputError("gammas must be one or more positive, finite numbers.")
        k = len(DEFAULT_GAMMAS if gammas is None else gammas)
        betas = _vector([1 / k] * k if betas is None else betas)
        if len(betas) != k:
            raise InputError(f"There are {len(betas)} betas for {k} gammas.")
        if not (betas.isfinite() & (betas >= 0)).all() or not betas.any():
            raise InputError("betas must be finite, non-negative and not all zero.")
        self.register_buffer("gammas", gammas)
        self.register_buffer("betas", betas)
        self.minimize_type_two_error = minimize_type_two_error
        self.normalize_features = normalize_features
        self.perform_linear_approximation = perform_linear_approximation
        self.unbiased = unbiased

    def forward(self, X: Tensor, Y: Tensor) -> Tensor:
        """The estimate, a scalar, for `n x d` and `m x d` samples."""
        A, B, bandwidths = self.prepare(X, Y)
        if self.perform_linear_approximation:
            d = linear_h(A, B, bandwidths).mean(-1)
        else:
            d = quadratic_mmd(A, B, bandwidths, self.unbiased)
        return (self.betas.flatten().to(d) @ d).to(A.dtype)

    @torch.no_grad()
    def optimize_betas(self, X: Tensor, Y: Tensor, lambda_m: float = 1e-5) -> Tensor:
        """Fit the weights to two samples, keep them and return them. They sum to one.

        Args:
            X: An `n x d` sample.
            Y: An `m x d` sample.
            lambda_m: The ridge added to the covariance of the kernels' estimates.
        """
        if not 0 <= lambda_m < math.inf:
            raise InputError(f"lambda_m must be zero or more, not {lambda_m}.")
        A, B, bandwidths = self.prepare(X, Y)
        require_finite(A, B)
        if self.perform_linear_approximation:
            d, Q = linear_moments(linear_h(A, B, bandwidths).double(), self.unbiased)
        else:
            d, Q = quadratic_moments(*_paired(A, B), bandwidths, self.unbiased)
            if len(A) != len(B):
                d = quadratic_mmd(A, B, bandwidths, self.unbiased)
        betas = optimal_betas(d.cpu(), Q.cpu(), lambda_m, self.minimize_type_two_error)
        self.betas = betas.to(self.betas)
        return betas.to(A, copy=True)

    def prepare(self, X: Tensor, Y: Tensor) -> tuple[Tensor, Tensor, Bandwidths]:
        """Checked, centred samples, and the bandwidths in their units."""
        check_samples(
            X, Y, 2 if self.unbiased or self.perform_linear_approximation else 1
        )
        dtype = torch.promote_types(torch.result_type(X, Y), torch.float32)
        X, Y = X.to(dtype), Y.to(dtype)
        if self.normalize_features:
            X, Y = (torch.nn.functional.normalize(rows, dim=-1) for rows in (X, Y))
        centre = _thin(X.detach(), 7).median(0).values
        X, Y = X - centre, Y - centre
        if self.gammas is not None:
            return X, Y, Bandwidths(self.gammas.flatten().tolist())
        unit = median_distance(X.detach(), Y.detach())
        return X / unit, Y / unit, Bandwidths(DEFAULT_GAMMAS)


def median_distance(*samples: Tensor) -> Tensor:
    """The median distance between distinct rows of the samples, or 1 if none differ."""
    # Sorting makes the subsample independent of the order of the rows.
    pool = [rows[_thin(rows.sum(-1).argsort(), MEDIAN_ROWS)] for rows in samples]
    distances = torch.pdist(torch.cat(pool))
    return distances.where(distances > 0, torch.nan).nanmedian().nan_to_num(1.0)


def quadratic_mmd(
    X: Tensor, Y: Tensor, bandwidths: Bandwidths, unbiased: bool
) -> Tensor:
    """Each kernel's mean of `h = k(x,x') + k(y,y') - k(x,y') - k(x',y)`."""
    n, m = len(X), len(Y)
    xx, yy, xy = (
        KernelSums.apply(bandwidths, *pair) for pair in ((X, None), (Y, None), (X, Y))
    )
    if not unbiased:
        return (xx + n) / n**2 + (yy + m) / m**2 - 2 * xy / (n * m)
    if n != m:
        return xx / (n * (n - 1)) + yy / (m * (m - 1)) - 2 * xy / (n * m)
    # Rows with one index may be dependent, such as two embeddings of one input.
    matched = _matched_kernels(X, Y, bandwidths).sum(-1)
    return (xx + yy - 2 * (xy - matched)) / (n * (n - 1))


def linear_h(X: Tensor, Y: Tensor, bandwidths: Bandwidths) -> Tensor:
    """`k x n/2` values of `h` on consecutive, disjoint pairs of rows."""
    X, Y = _paired(X, Y)
    x, x2, y, y2 = X[:-1:2], X[1::2], Y[:-1:2], Y[1::2]
    xx, yy, xy, yx = (
        _matched_kernels(a, b, bandwidths)
        for a, b in ((x, x2), (y, y2), (x, y2), (x2, y))
    )
    return xx + yy - xy - yx


def linear_moments(h: Tensor, unbiased: bool) -> tuple[Tensor, Tensor]:
    """The mean and covariance of `h`.

    The biased form is FL4Health's: the second moment of consecutive differences.
    """
    d, n = h.mean(-1), h.shape[-1]
    if unbiased or n < 2:
        centred = h - d[:, None]
        return d, centred @ centred.T / max(n - 1, 1)
    differences = h[:, :-1:2] - h[:, 1::2]
    return d, differences @ differences.T / (n // 2)


def quadratic_moments(
    X: Tensor, Y: Tensor, bandwidths: Bandwidths, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """The mean and covariance of `h` over all pairs of two samples of equal size."""
    k, n = len(bandwidths), len(X)
    sums = X.new_zeros(k + 1, k + 1, dtype=torch.float64)
    left, right = lift(torch.stack([X, Y]))
    left, right = left[[0, 1, 0, 1]], right[[0, 1, 1, 0]]  # xx', yy', xy', yx'
    signs = X.new_tensor([1, 1, -1, -1])
    for i, j, count in tiles(X, shrink=2):
        distances = left[:, i] @ right[:, j].mT
        if i == j:
            distances.diagonal(dim1=1, dim2=2)[: 4 if unbiased else 2] = 0
        h = X.new_empty(k + 1, distances[0].numel())
        h[k] = 1  # so that one product gives both moments
        for index, K in bandwidths.kernels(distances.flatten(1)):
            torch.mv(K.T, signs, out=h[index])
        sums.add_(h @ h.T, alpha=count)
    pairs = n * (n - 1) if unbiased else n * n
    d = sums[k, :k] / pairs
    return d, (sums[:k, :k] - pairs * d.outer(d)) / max(pairs - 1, 1)


def optimal_betas(d: Tensor, Q: Tensor, ridge: float, minimize: bool) -> Tensor:
    """The `b >= 0` with `d.b = 1` and extreme `b (2Q + ridge I) b`, over its sum."""
    tiny = torch.finfo(torch.float32).tiny
    identity = torch.eye(len(d), dtype=d.dtype, device=d.device)
    if not (d > tiny).any():
        return identity[(d / Q.diagonal().clamp_min(tiny).sqrt()).argmax()]
    cost = 2 * Q + ridge * identity
    if not minimize:
        at_vertices = cost.diagonal() / d.square()
        return identity[at_vertices.where(d > tiny, -math.inf).argmax()]
    # An eigenvalue root, unlike Cholesky's, exists with no ridge and repeated gammas.
    values, vectors = torch.linalg.eigh(cost)
    roots = values.clamp_min(1e-14 * values[-1]).clamp_min(tiny).sqrt()
    root, target = (vectors * roots).T, vectors.T @ d / roots
    betas = torch.from_numpy(
        nnls(root.numpy(), target.numpy(), maxiter=100 * len(d))[0]
    )
    return betas / betas.sum() if betas.any() else identity[d.argmax()]


def check_samples(X: Tensor, Y: Tensor, min_rows: int) -> None:
    """Refuse anything but two matrices of equal width with enough rows."""
    for name, sample in ("X", X), ("Y", Y):
        if not isinstance(sample, Tensor):
            raise InputError(
                f"{name} must be a torch.Tensor, not {type(sample).__name__}."
            )
        if sample.ndim != 2 or len(sample) < min_rows or not sample.shape[1]:
            raise InputError(
                f"{name} must be n x d with at least {min_rows} rows, "
                f"but its shape is {tuple(sample.shape)}."
            )
    if X.shape[1] != Y.shape[1]:
        raise InputError(f"X has {X.shape[1]} columns, but Y has {Y.shape[1]}.")


def require_finite(*samples: Tensor) -> None:
    """Refuse NaN and infinity."""
    if not all(sample.isfinite().all() for sample in samples):
        raise InputError("A sample holds NaN or infinite values.")


def _matched_kernels(A: Tensor, B: Tensor, bandwidths: Bandwidths) -> Tensor:
    gammas = A.new_tensor(bandwidths.gammas)[:, None]
    return torch.exp(-(A - B).square().sum(-1) / gammas)


def _paired(X: Tensor, Y: Tensor) -> tuple[Tensor, Tensor]:
    return _thin(X, len(Y)), _thin(Y, len(X))


def _thin(rows: Tensor, n: int) -> Tensor:
    """At most `n` rows, evenly spaced so that sorted samples stay representative."""
    if len(rows) <= n:
        return rows
    return rows[torch.arange(1, 2 * n, 2, device=rows.device) * len(rows) // (2 * n)]


def _vector(values: Tensor | Sequence[float]) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64).detach().flatten().clone()
