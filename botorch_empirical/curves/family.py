"""A fitted prior for curves."""

from dataclasses import dataclass
from functools import cached_property

import torch
from botorch.models.transforms.input import InputTransform
from torch import Tensor
from torch.nn.functional import pad

from botorch_empirical.curves import paths  # noqa: F401 (registers its rule)
from botorch_empirical.curves.blend import Blend, Evidence
from botorch_empirical.curves.grid import (
    Grid,
    GridBasis,
    OffGridKernel,
    off_grid_variances,
)
from botorch_empirical.curves.model import CurveGP, shared
from botorch_empirical.curves.student import StudentMixture
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import diagonal
from botorch_empirical.models.basis import matmul
from botorch_empirical.models.checks import check_observations
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean
from botorch_empirical.storage import storable


@storable
@dataclass(frozen=True, eq=False, repr=False)
class CurveFamily:
    """Curves on one scale, as a pool of Student-t mixtures with C components in all.

    Attributes:
        grid: The M knots, in the unit interval.
        mean: The components' `C x M` means, in the user's units.
        root: `C x M x M` roots of their covariances without noise.
        noise: Their `C x M` noise variances.
        blend: Their weights, and how observations change them.
        diverged: How many values of the history were ignored as diverged.
    """

    grid: Grid
    mean: Tensor
    root: Tensor
    noise: Tensor
    blend: Blend
    diverged: int = 0

    @property
    def outputs(self) -> int:
        return self.blend.prior.shape[-1]

    def describe(self) -> list[str]:
        members, components, _ = self.blend.prior.shape
        lines = [
            f"curves on a shared scale, at {len(self.grid.steps.unique())} steps",
            f"{members} Student-t mixtures of up to {components} components",
        ]
        if self.outputs > 1:
            share = float(self.blend.share @ self.blend.joint.to(self.mean))
            lines.append(
                f"{self.outputs} outputs, modelled jointly with weight {share:.2f}"
            )
        if self.diverged:
            lines.append(f"{self.diverged} diverged values ignored")
        return lines

    def condition(
        self,
        X: Tensor,
        Y: Tensor,
        Yvar: Tensor | None = None,
        input_transform: InputTransform | None = None,
    ) -> CurveGP:
        """The model of `batch x n x m` values, NaN where missing.

        X is `batch x n x 1`, or `n x 1` for steps that all the curves share.
        """
        if X.ndim == 2:
            X = X.expand(*Y.shape[:-2], -1, -1)
        check_observations(X, Y, Yvar, self.outputs, missing=True)
        if X.shape[-1] != 1:
            raise InputError(
                f"Curves have one input, but train_X has shape {tuple(X.shape)}."
            )
        if Yvar is not None:
            Yvar = Yvar.to(self.mean).where(~Y.isnan(), torch.nan)
        return self.model(X.to(self.mean), Y.to(self.mean), Yvar, input_transform)

    def model(
        self,
        X: Tensor,
        Y: Tensor,
        Yvar: Tensor | None,
        transform: InputTransform | None = None,
    ) -> CurveGP:
        """`condition`, for float64 tensors that are known to be sound."""
        basis = GridBasis(self.grid)
        off_grid = OffGridKernel(basis, *self._off_grid)
        kernel = EmpiricalKernel(basis, root=self.root, additive=off_grid)
        mean = EmpiricalMean(basis, self.mean)
        X = X.expand(*Y.shape[:-1], 1)
        return CurveGP(X, Y, Yvar, mean, kernel, self.noise, self.blend, transform)

    @cached_property
    def _off_grid(self) -> tuple[Tensor, Tensor, Tensor]:
        weights = (self.blend.share[:, None, None] * self.blend.prior).flatten(0, 1)
        return off_grid_variances(self.grid, weights, self.mean, self.root)

    @torch.no_grad()
    def sequential(
        self, X: Tensor, Y: Tensor, Yvar: Tensor | None = None
    ) -> StudentMixture:
        """The forecast of each of `b x n x 1` values from the rows before it."""
        model, y = self.model(X[..., :0, :], Y[..., :0, :], None), Y[..., 0]
        X = shared(X)
        points, noise = pad(X, (0, 1)), model.noise_at(X, Yvar)
        solved = model.whitened(points, y, noise, torch.ones_like(y[:1]), False)
        deviation = 1 / diagonal(solved.inverse_factor)
        terms = (
            solved.innovations.square(),
            2 * deviation.log(),
            torch.ones_like(deviation),
        )
        before = (pad(term.cumsum(-1), (1, -1)).mT.unsqueeze(-1) for term in terms)
        weights, scale, dof = (p[..., 0] for p in self.blend.update(Evidence(*before)))
        # Not y minus its innovation, whose rounding would depend on y.
        mean = model.mean_module(solved.train.x)
        residuals = (y.unsqueeze(-2) - mean).unsqueeze(-1)
        earlier = matmul(solved.inverse_factor.tril(-1), residuals).squeeze(-1)
        location = (mean - deviation * earlier).mT
        return StudentMixture(weights, location, scale * deviation.mT.square(), dof)
