"""Dense curves without EM: a sample mean and a low-rank covariance on a grid."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from botorch_empirical.curves.dense import unexplained
from botorch_empirical.curves.grid import Grid, GridBasis
from botorch_empirical.data.datasets import CHUNK_ELEMENTS, ExperimentDataset, pack
from botorch_empirical.em.base import gram
from botorch_empirical.em.checks import check_count, check_number
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.layout import refuse_too_many
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import leading_modes, sample_moments
from botorch_empirical.models.basis import frozen_copy
from botorch_empirical.models.em_gp import prior_modules
from botorch_empirical.models.gp import PriorGP, noise_near
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean
from botorch_empirical.storage import Storable, storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class LowRankPrior(Storable):
    """A Gaussian prior for curves, interpolated linearly between M steps.

    Attributes:
        steps: The `M` steps, ascending. Queries outside their range are refused.
        mean: The `M` means.
        root: The `M x r` modes, largest first. The covariance is `root @ root.T`.
        noise: The noise variance.
        residual: A kernel for what the modes miss in new curves, if any.
    """

    steps: Tensor
    mean: Tensor
    root: Tensor
    noise: float
    residual: Kernel | None = None

    def __repr__(self) -> str:
        M, rank = self.root.shape
        return f"LowRankPrior(steps={M}, rank={rank}, noise={self.noise:.3g})"

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        curves: Sequence[ExperimentDataset],
        rank: int | None = None,
        noise: float | None = None,
    ) -> Self:
        """The sample moments of curves that all have the same steps.

        Args:
            curves: The history, such as the result of `sliding_windows`.
            rank: How many modes to keep; by default all.
            noise: The noise variance. If given, there is no residual kernel. By
                default both are fitted to curves that the modes have not seen.
        """
        _check_rank(rank)
        steps, Y = _dense_table(curves)
        mean, root = sample_moments(Y, rank)
        if noise is not None:
            return cls(steps, mean, root, check_number("noise", noise))
        return cls(steps, mean, root, *unexplained(steps, Y, rank))

    @classmethod
    @torch.no_grad()
    def from_em(
        cls,
        prior: EMPriorContainer,
        rank: int | None = None,
        steps: Tensor | None = None,
    ) -> Self:
        """An EM prior with one input, at `steps` or else at its reference points.

        The variance of the modes beyond `rank` is added to the noise.
        """
        _check_rank(rank)
        Z = prior.X_inducing
        if Z.shape[-1] != 1:
            raise InputError(
                f"Curves have one input, but this prior has {Z.shape[-1]}."
            )
        steps = (Z if steps is None else steps.to(Z)).unique()
        refuse_too_many(len(steps), "steps", "Give fewer.")
        mean, kernel = prior_modules(prior)
        covariance = gram(kernel, steps[:, None])
        root = leading_modes(covariance, rank)
        lost = (covariance.trace() - root.square().sum()).clamp_min(0) / len(steps)
        return cls(
            steps, mean(steps[:, None]), root, float(prior.likelihood_noise + lost)
        )

    def condition(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        base_covar_module: Kernel | None = None,
        likelihood: Likelihood | None = None,
    ) -> PriorGP:
        """The model of `batch x n x 1` observations.

        `fit_gpytorch_mll` tunes its noise and its copy of `base_covar_module`, a
        kernel that is added to the prior's.
        """
        if train_X.shape[-1:] != (1,):
            raise InputError(
                f"Curves have one input, but train_X has shape {tuple(train_X.shape)}."
            )
        steps = self.steps.to(train_X.device)
        basis = _BoundedBasis(Grid(steps, torch.zeros_like(steps).long()))
        basis.refuse_outside(train_X)
        additive = deepcopy(base_covar_module)
        if self.residual is not None:
            residual = frozen_copy(self.residual)
            additive = residual if additive is None else residual + additive
        if likelihood is None and train_Yvar is None:
            likelihood = noise_near(self.noise, train_X)
        return PriorGP(
            train_X,
            train_Y,
            train_Yvar,
            mean_module=EmpiricalMean(basis, self.mean),
            covar_module=EmpiricalKernel(basis, root=self.root, additive=additive),
            noise=self.noise,
            likelihood=likelihood,
        )


class _BoundedBasis(GridBasis):
    def forward(self, x: Tensor) -> Tensor:
        self.refuse_outside(x)
        return super().forward(x)

    def refuse_outside(self, x: Tensor) -> None:
        first, last = self.steps[0], self.steps[-1]
        outside = (x - x.clamp(first, last)).abs() > 1e-6 * (last - first)
        if outside.any():
            raise InputError(
                f"The step {x[outside][0]:g} is outside the history's range, {first:g} "
                f"to {last:g}. Use longer curves, or fit_prior, which extrapolates."
            )


def _check_rank(rank: int | None) -> None:
    if rank is not None:
        check_count("rank", rank)


def _dense_table(curves: Sequence[ExperimentDataset]) -> tuple[Tensor, Tensor]:
    """The `M` ascending steps and the `K x M` values."""
    curves = list(curves)
    first = pack(curves[:1])
    steps, order = first.X[:, 0].sort()
    if (
        len(curves) < 2
        or first.X.shape[1] != 1
        or len(steps.unique()) < max(2, len(steps))
    ):
        raise InputError("Give two or more curves, with one input and distinct steps.")
    refuse_too_many(len(steps), "steps", "Thin the curves, or use fit_prior.")
    Y = first.Y.new_empty(len(curves), len(steps))
    size = max(1, CHUNK_ELEMENTS // len(steps))
    for start in range(0, len(curves), size):
        part = curves[start : start + size]
        for i, curve in enumerate(part, start):
            X = getattr(curve, "X", None)
            same = X is curves[0].X or (X is not None and X.double().equal(first.X))
            if not same or curve.Y.shape[1] != 1:
                raise InputError(
                    f"Curve {i} does not have the steps and the one output of curve 0. "
                    "For such histories, use fit_prior."
                )
        values = torch.stack([curve.Y[:, 0] for curve in part])
        Y[start : start + size] = values[:, order]
    if not Y.isfinite().all():
        task, row = (~Y.isfinite()).nonzero()[0].tolist()
        raise InputError(f"Y is NaN or infinite in task {task}, row {int(order[row])}.")
    return steps, Y
