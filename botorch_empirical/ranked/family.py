"""A fitted prior on scores, and how it adapts to the observations of a new task."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from botorch.models.transforms.input import InputTransform
from torch import Tensor
from torch.nn.functional import pad

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.container import Convergence
from botorch_empirical.gaussian import LOG_2PI, add_diagonal, cholesky, log_det, whiten
from botorch_empirical.models.basis import Basis
from botorch_empirical.models.checks import check_observations
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean
from botorch_empirical.ranked.calibration import Calibration, HeldOut, noise_at
from botorch_empirical.ranked.kernel import FLAT, Materns
from botorch_empirical.ranked.model import WarpedGP
from botorch_empirical.ranked.shapes import KNOTS, Maps, Shapes
from botorch_empirical.ranked.warp import Warp, interpolate, softened
from botorch_empirical.storage import storable

TEMPER = 0.7  # no candidate map is the true one, so evidence counts for less
DOUBT = 1.0  # the variance that a single map and a single Gaussian would leave out
MAX_WEIGHED_ROWS = 256  # enough to settle the warp and the hypothesis


@storable
class Hypotheses(NamedTuple):
    """H ways in which a new task may relate to the history.

    Attributes:
        log_prior: `H` log-probabilities.
        trust: `H` factors on the history's mean.
        spread: `H` factors on the covariance of its modes.
        variances: `H x J` variances of the kernels.
        noise: `H x (1 + 2d)` weights of `noise_at`.
    """

    log_prior: Tensor
    trust: Tensor
    spread: Tensor
    variances: Tensor
    noise: Tensor


def hypotheses(
    fit: Calibration, pooled: Materns, noise: Tensor
) -> tuple[Materns, Hypotheses]:
    """Like the history, its opposite, merely as smooth, or unrelated; and the kernels."""
    flat = Materns.isotropic(pooled.log_lengthscale, FLAT)
    kernels = Materns.sum(
        flat, fit.residual, pooled, Materns.isotropic(flat.log_lengthscale)
    )
    level, (residual, smooth) = (
        fit.log_variances[2].exp(),
        kernels.log_variance[1:3].exp(),
    )
    uniform = pad(noise.new_ones(1), (0, len(fit.noise) - 1))
    rows = []
    for wider, louder in product((1 / 3, 1, 3), (1 / 20, 1 / 3, 1, 3)):
        odds = -(math.log(wider) ** 2 + math.log(louder) ** 2) / 2
        profile = fit.noise + uniform * math.log(louder)
        rows.append((odds, 1, 1, [level, wider * residual, 0, 0], profile))
    rows.append((-2, -1, 1, [level, residual, 0, 0], fit.noise * uniform))
    rows.append((-1, 0, 0, [level, 0, smooth, 0], uniform * (noise + 1e-5).log()))
    for variance in (0.003, 0.03, 0.3):
        rows.append((-2, 0, 0, [level, 0, 0, 1.5], uniform * math.log(variance)))
    *columns, profiles = zip(*rows, strict=True)
    odds_of_each, trust, spread, variances = map(noise.new_tensor, columns)
    return kernels, Hypotheses(
        odds_of_each.log_softmax(0), trust, spread, variances, torch.stack(profiles)
    )


@storable
@dataclass(frozen=True, eq=False, repr=False)
class RankedFamily:
    """Tasks whose normal scores come from one GP, each through a map of its own.

    Attributes:
        sign: 1 if outcomes are maximised, and -1 if not.
        points: The `M x d` reference points, in the unit cube.
        kernel: The kernel that carries the modes from them to other inputs.
        modes: `M x (2 + r)` weights of `basis`: the mean, then a covariance root.
        kernels: The J kernels that the hypotheses add to that.
        hypotheses: How a new task may relate to the history.
        shapes: The maps from scores to outcomes of past tasks.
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
    convergence: Convergence
    held_out: HeldOut | None

    outputs = 1

    @cached_property
    def basis(self) -> Basis:
        return Basis(self.kernel, self.points)

    def describe(self) -> list[str]:
        lines = [
            "each task on a level, scale and warp of its own",
            f"a mean and {self.modes.shape[1] - 2} modes at {len(self.modes)} points, "
            f"from {self.convergence.iterations + 1} EM step(s)",
        ]
        if (held := self.held_out) is None:
            return [*lines, "too few tasks to hold one out, so trust is kept low"]
        return [
            *lines,
            f"on {held.tasks} held-out tasks, against a plain GP: "
            f"{held.error_ratio - 1:+.0%} error, {held.gain:+.2f} nats per observation",
            f"their 95% intervals covered {held.coverage:.0%}",
        ]

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each hypothesis's mean, covariance and noise at `batch x n x d` unit inputs.

        The shapes are `batch x H x n`, `batch x H x n x n` and `batch x H x n`.
        """
        _, trust, spread, variances, noise = self.hypotheses
        modes = (self.basis(x) @ self.modes).unsqueeze(-3)
        covariance = spread[..., None, None] * (modes[..., 1:] @ modes[..., 1:].mT)
        correlations = self.kernels.correlations(x, x)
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

    def log_density(self, tasks: Tasks) -> Tensor:
        """The `K` log-densities of whole tasks, whose X is in the unit cube."""
        densities = tasks.y.new_empty(len(tasks))
        for rows in tasks.batches(2**14):
            log_joint = self.evidence(tasks.X[rows], self.sign * tasks.y[rows])[1]
            densities[tasks.task[rows[:, 0]]] = log_joint.logsumexp((-2, -1))
        return densities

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
            modules, noise = self._blend(weights, shown, widening)
        return WarpedGP(X, Y, Yvar, modules, noise, (input_transform, warp))

    def _weigh(
        self, x: Tensor, Y: Tensor, Yvar: Tensor | None
    ) -> tuple[Tensor, Maps, Tensor]:
        """The hypotheses' posterior weights, the surviving maps, and the gains used."""
        gains, noise = self.sign * Y[..., 0], None
        if Yvar is not None and gains.numel():
            gains, noise = self._denoised(gains, Yvar[..., 0])
        if gains.shape[-1] > MAX_WEIGHED_ROWS:
            evenly = torch.linspace(0, gains.shape[-1] - 1, MAX_WEIGHED_ROWS).long()
            rows = gains.argsort()[..., evenly]
            x, gains = x.take_along_dim(rows[..., None], -2), gains.gather(-1, rows)
            noise = None if noise is None else noise.gather(-1, rows)
        noise = None if noise is None else noise.unsqueeze(-2)
        maps, log_joint = self.evidence(x, gains, noise)
        joint = (TEMPER * log_joint).flatten(-2).softmax(-1).view_as(log_joint)
        return joint.sum(-1), maps.resampled(joint.sum(-2)), gains

    def _denoised(self, gains: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Gains shrunk so that noisy ones cannot set the scale, and the noise in scores."""
        middle = gains.median(-1, keepdim=True).values
        spread = 1.5 * (gains - middle).abs().median(-1, keepdim=True).values
        noise = variance / spread.maximum(self.shapes.scales.median()).square()
        return middle + (gains - middle) / (1 + noise).sqrt(), noise / (1 + noise)

    def _blend(
        self, weights: Tensor, shown: float, widening: float
    ) -> tuple[tuple[EmpiricalMean, EmpiricalKernel], Tensor]:
        """One GP with the moments of the hypotheses' mixture, and its noise weights."""
        _, trust, spread, variances, noise = self.hypotheses
        factor, scale = (weights @ trust)[..., None], shown**2 * widening
        dispute = (weights * (trust - factor).square()).sum(-1, keepdim=True).sqrt()
        mean, others = self.modes[:, 0], self.modes[:, 1:]
        others = (weights @ spread).sqrt()[..., None, None] * others
        root = scale**0.5 * torch.cat([(dispute * mean)[..., None], others], -1)
        variances, noise = scale * weights @ variances, weights @ noise
        variances[..., 0] += 1 - shown**2
        noise[..., 0] += math.log(scale)
        kernels = self.kernels.with_variances(variances)
        basis = Basis(self.kernel, self.points, self.basis.factor)
        return (
            EmpiricalMean(basis, shown * factor * mean),
            EmpiricalKernel(basis, root=root, residual=0.0, additive=kernels),
        ), noise


def _shown(maps: Maps, warp: Warp) -> Tensor:
    """The correlation of a task's own scores with those under the averaged map."""
    own = KNOTS.to(warp.gains)
    gains = maps.gains(own)[0]
    pooled = interpolate(gains, warp.gains[..., None, :], warp.scores[..., None, :])[0]
    return (pooled.mean(-2) @ (own * (-own.square() / 2).softmax(0))).clamp(1e-3, 1)
