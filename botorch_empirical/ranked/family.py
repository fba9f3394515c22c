"""A fitted prior on scores, and how it adapts to the observations of a new task."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from botorch.models.transforms.input import InputTransform
from torch import Tensor

from botorch_empirical.draws import evenly
from botorch_empirical.em.container import Convergence
from botorch_empirical.gaussian import (
    LOG_2PI,
    add_diagonal,
    cholesky,
    log_det,
    solve_transposed,
    whiten,
)
from botorch_empirical.models.basis import Basis, SpanBasis
from botorch_empirical.models.checks import check_observations
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean
from botorch_empirical.ranked.calibration import HeldOut, noise_at
from botorch_empirical.ranked.hypotheses import Hypotheses
from botorch_empirical.ranked.kernel import Materns
from botorch_empirical.ranked.model import DETAIL, ROUGH_SHARE, WarpedGP
from botorch_empirical.ranked.shapes import (
    CANDIDATES,
    KNOTS,
    Maps,
    Shapes,
    systematic_sample,
)
from botorch_empirical.ranked.warp import Warp, interpolate, softened
from botorch_empirical.storage import storable

TEMPER = 0.7  # no candidate map is the true one, so evidence counts for less
DOUBT = 1.0  # the variance that a single map and a single Gaussian would leave out
SURVIVORS = 64  # of the candidate maps
MAX_WEIGHED_ROWS = 256  # enough to settle the warp and the hypothesis


@storable
@dataclass(frozen=True, eq=False, repr=False)
class RankedFamily:
    """Tasks whose normal scores come from one GP, each through a map of its own.

    Attributes:
        sign: 1 if outcomes are maximised, and -1 if not.
        points: The `M x d` reference points, in the unit cube.
        kernel: The kernel that carries the modes from them to other inputs.
        modes: `M x (2 + r)` weights of their `Basis`: the mean, then a covariance root.
        kernels: The J kernels that the hypotheses add to that.
        hypotheses: How a new task may relate to the history.
        shapes: The maps from scores to outcomes of past tasks.
        used: How many tasks the modes come from. Those of pure noise are left out.
        convergence: The record of EM.
        held_out: How much the history helped; None if no task could be held out.
    """

    sign: float
    points: Tensor
    kernel: Materns
    modes: Tensor
    kernels: Materns
    hypotheses: Hypotheses
    shapes: Shapes
    used: int
    convergence: Convergence
    held_out: HeldOut | None

    outputs = 1

    @cached_property
    def _span(self) -> tuple[SpanBasis, Tensor]:
        """`k(Z, x)`, and the modes as weights of that."""
        L = Basis(self.kernel, self.points).factor
        weights = solve_transposed(L, self.modes)
        return SpanBasis(self.kernel, self.points), weights

    def modes_at(self, x: Tensor) -> Tensor:
        """The `batch x n x (2 + r)` values of the modes at unit inputs."""
        basis, weights = self._span
        return basis(x) @ weights

    def describe(self) -> list[str]:
        if not self.used:
            return ["the outcomes never vary within a task, so this is a plain GP"]
        lines = [
            "each task on a level, scale and warp of its own",
            f"a mean and {self.modes.shape[1] - 2} mode(s) at {len(self.modes)} points",
            f"{self.convergence.iterations + 1} EM step(s) on {self.used} task(s)",
        ]
        if (held := self.held_out) is None:
            return [*lines, "too few tasks to hold one out, so trust is kept low"]
        return [
            *lines,
            f"on {held.tasks} held-out tasks, against a plain GP: "
            f"{held.error_ratio - 1:+.0%} error, {held.gain:+.2f} nats per observation",
            f"their 95% intervals covered {held.coverage:.0%}",
        ]

    def moments(
        self, x: Tensor, among: Hypotheses | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each hypothesis's mean, covariance and noise at `batch x n x d` unit inputs.

        The shapes are `batch x H x n`, `batch x H x n x n` and `batch x H x n`.
        """
        _, trust, spread, variances, noise = among or self.hypotheses
        modes = self.modes_at(x).unsqueeze(-3)
        covariance = spread[..., None, None] * (modes[..., 1:] @ modes[..., 1:].mT)
        correlations = self.kernels.correlations(x)
        covariance += torch.einsum("...hj,...jab->...hab", variances, correlations)
        return (
            trust[..., None] * modes[..., 0],
            covariance,
            noise_at(x.unsqueeze(-3), noise),
        )

    def evidence(
        self, x: Tensor, gains: Tensor, noise: Tensor | None = None
    ) -> tuple[Maps, Tensor]:
        """G maps, and the `batch x H x G` log joint density of each with the gains."""
        maps, log_weight = self.shapes.propose(gains)
        scores, log_slope = softened(*maps.scores(gains.unsqueeze(-2)))
        mean, covariance, usual = self.moments(x)
        L = cholesky(
            add_diagonal(covariance, usual if noise is None else usual + noise)
        )
        centred = scores.mT.unsqueeze(-3) - mean.unsqueeze(-1)
        constant = log_det(L) + gains.shape[-1] * LOG_2PI
        log_joint = -(whiten(L, centred).square().sum(-2) + constant[..., None]) / 2
        log_joint += self.hypotheses.log_prior[:, None]
        return maps, log_joint + (log_weight + log_slope.sum(-1)).unsqueeze(-2)

    def condition(
        self, X: Tensor, Y: Tensor, Yvar: Tensor | None, input_transform: InputTransform
    ) -> WarpedGP:
        """The model of `batch x n x 1` outcomes, in float64."""
        check_observations(X, Y, Yvar)
        X, Y = X.to(self.modes), Y.to(self.modes)
        Yvar = None if Yvar is None else Yvar.to(self.modes)
        with torch.no_grad():
            weights, maps, gains = self._weigh(input_transform(X), Y, Yvar)
            warp = Warp(*maps.averaged(gains), self.sign)
            if n := gains.shape[-1]:
                shown, widening = 1.0, 1 + DOUBT / math.sqrt(n + 4)
            else:  # until it is seen, a task's level hides part of its scores
                shown, widening = float(_shown(maps, warp).mean()), 1.0
            modules, noise = self._blend(
                weights, shown, widening, Yvar is not None and n > 0
            )
        return WarpedGP(X, Y, Yvar, modules, noise, (input_transform, warp))

    def _weigh(
        self, x: Tensor, Y: Tensor, Yvar: Tensor | None
    ) -> tuple[Tensor, Maps, Tensor]:
        """The hypotheses' posterior weights, the surviving maps, and the gains used."""
        gains, noise = self.sign * Y[..., 0], None
        if Yvar is not None and gains.numel():
            gains, noise = self._denoised(gains, Yvar[..., 0])
        if gains.shape[-1] > MAX_WEIGHED_ROWS:
            rows = gains.argsort()[..., evenly(gains.shape[-1], MAX_WEIGHED_ROWS)]
            x, gains = x.take_along_dim(rows[..., None], -2), gains.gather(-1, rows)
            noise = None if noise is None else noise.gather(-1, rows)
        noise = None if noise is None else noise.unsqueeze(-2)
        maps, log_joint = self.evidence(x, gains, noise)
        joint = (TEMPER * log_joint).flatten(-2).softmax(-1).view_as(log_joint)
        # Without data the weights are equal; to keep every eighth map would bias them.
        count = SURVIVORS if gains.shape[-1] else CANDIDATES
        return joint.sum(-1), maps.take(systematic_sample(joint.sum(-2), count)), gains

    def _denoised(self, gains: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Gains shrunk so that noisy ones set no scale, and their noise in scores."""
        middle = gains.median(-1, keepdim=True).values
        spread = 1.5 * (gains - middle).abs().median(-1, keepdim=True).values
        noise = variance / spread.maximum(self.shapes.scales.median()).square()
        return middle + (gains - middle) / (1 + noise).sqrt(), noise / (1 + noise)

    def _blend(
        self, weights: Tensor, shown: float, widening: float, known: bool
    ) -> tuple[tuple[EmpiricalMean, EmpiricalKernel], Tensor]:
        """One GP with the moments of the hypotheses' mixture, and its noise weights."""
        _, trust, spread, variances, noise = self.hypotheses
        factor, scale = (weights @ trust)[..., None], shown**2 * widening
        dispute = (weights * (trust - factor).square()).sum(-1, keepdim=True).sqrt()
        mean, others = self._span[1][:, 0], self._span[1][:, 1:]
        others = (weights @ spread).sqrt()[..., None, None] * others
        root = scale**0.5 * torch.cat([(dispute * mean)[..., None], others], -1)
        variances, noise = scale * weights @ variances, weights @ noise
        variances[..., 0] += 1 - shown**2
        noise[..., 0] += math.log(scale)
        kernels = self.kernels
        if known:  # known noise replaces the learned, but not the detail within that
            kernels = Materns.sum(kernels, Materns.isotropic(self.points, DETAIL))
            variances = torch.cat([variances, ROUGH_SHARE * noise[..., :1].exp()], -1)
        kernels = kernels.with_variances(variances)
        basis = SpanBasis(self.kernel, self.points)
        return (
            EmpiricalMean(basis, shown * factor * mean),
            EmpiricalKernel(basis, root=root, additive=kernels),
        ), noise


def _shown(maps: Maps, warp: Warp) -> Tensor:
    """The correlation of a task's own scores with those under the averaged map."""
    own = KNOTS.to(warp.gains)
    gains = maps.gains(own)[0]
    pooled = interpolate(gains, warp.gains[..., None, :], warp.scores[..., None, :])[0]
    return (pooled.mean(-2) @ (own * (-own.square() / 2).softmax(0))).clamp(1e-3, 1)
