"""EM for a mixture of Student-t distributions over a table of curves."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.curves.structure import Structure
from botorch_empirical.curves.table import CurveTable, filled
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments
from botorch_empirical.em.nested import nested_layout
from botorch_empirical.em.ragged import ragged_layout
from botorch_empirical.em.statistics import Weights
from botorch_empirical.gaussian import add_diagonal, cholesky, whitener

DOF = 4.0
STAGE_RATIO = 6  # a stage ends where this many times fewer curves are left
LIGHT_SHRINKAGE = 2.0


def student_evidence(mahalanobis: Tensor, log_det: Tensor, count: Tensor) -> Tensor:
    """The log-density of `count` values under a Student-t."""
    half = (DOF + count) / 2
    constant = (
        half.lgamma() - math.lgamma(DOF / 2) - count * math.log(DOF * math.pi) / 2
    )
    return constant - log_det / 2 - half * (mahalanobis / DOF).log1p()


def student_scale(mahalanobis: Tensor, count: Tensor) -> Tensor:
    """The factor on the covariance of what is still unseen."""
    return (DOF + mahalanobis) / (DOF + count)


class Mixture(NamedTuple):
    """C components at M knots, and the weights of the structure behind each."""

    weights: Tensor
    mean: Tensor
    covariance: Tensor
    theta: Tensor


class Components(NamedTuple):
    """A fitted `Mixture`, with the knots in the order of their grid."""

    weights: Tensor
    mean: Tensor
    covariance: Tensor
    white: Tensor  # the part of the covariance that is independent from step to step


class _Sums(NamedTuple):
    """For each of C components and S stages, what its curves add up to."""

    curves: Tensor  # C x S
    mean: Tensor  # C x S x M
    scatter: Tensor  # C x S x M x M


class MixtureEM:
    """Fits mixtures to one table. Inside, the knots are in order of step.

    Where few curves get far, plain EM needs thousands of iterations to learn the
    end. So the steps are cut into stages, and how a stage follows from the steps
    before it is estimated from just the curves that reach it.
    """

    def __init__(self, table: CurveTable) -> None:
        grid, self.order = table.grid, table.grid.steps.argsort(stable=True)
        self.present = table.Y.isfinite().any(1)
        outputs = [table.of_output(output).Y for output in range(grid.outputs)]
        self.filled = torch.cat([filled(Y) for Y in outputs], 1)
        self.filled = self.filled[self.present][:, self.order]
        floors = torch.stack([_resolution(Y) for Y in outputs])
        self.floor = floors[grid.output[self.order]]
        self.structure = Structure(
            grid.steps[self.order], grid.output[self.order], self.floor
        )

        Y = table.Y[self.present][:, self.order]
        seen = Y.isfinite()
        knots = torch.arange(Y.shape[1], device=Y.device)
        index, Z = knots.expand_as(Y)[seen], knots[:, None].to(Y)
        Yvar = table.Yvar
        Yvar = None if Yvar is None else Yvar[self.present][:, self.order][seen, None]
        tasks = Tasks(Z[index], Y[seen, None], Yvar, seen.sum(1))
        parts = tasks, Z, index, Moments(self.floor, self.floor.diag()), 0.0
        nested = nested_layout(*parts)
        self.nested, self.layout = nested is not None, nested or ragged_layout(*parts)
        self.sizes = tasks.sizes.to(Y)

        last = (knots * seen).amax(1)
        reaching = (last >= knots[:, None]).sum(1)
        stage = ((len(Y) / reaching.clamp_min(3)).log() / math.log(STAGE_RATIO)).long()
        self.stage = stage.unique(return_inverse=True)[1]
        stages = self.stage.unique()
        self.reaches = (self.stage[last] >= stages[:, None]).to(Y)

    def pooled(self, use: Tensor, strength: float, steps: int) -> Mixture:
        """One component, fitted to the curves under the `K` mask `use`."""
        values = self.filled[use[self.present]]
        sample = (values.T.cov(correction=0) + self.floor.diag())[None]
        theta = self.structure.fit(self.structure.start(), sample, 10)
        covariance = self.structure.covariance(theta)
        start = Mixture(sample.new_ones(1), values.mean(0)[None], covariance, theta)
        return self.improve(start, use, strength, steps)

    def split(
        self,
        pooled: Mixture,
        use: Tensor,
        strength: float,
        components: int,
        generator: torch.Generator,
    ) -> Mixture:
        """Components from clusters of roughness and shape."""
        counted = use[self.present].to(self.sizes)
        roughness = (self._distances(pooled)[0][0] / self.sizes + 1e-12).log()
        modes = torch.linalg.eigh(pooled.covariance[0]).eigenvectors[:, -2:]
        features = torch.cat([self.filled @ modes, roughness[:, None]], 1)
        features = (features - features.mean(0)) / features.std(0).clamp_min(1e-12)
        features = features.clamp(-4, 4) * features.new_tensor(
            [0.5, 1, 2][-1 - modes.shape[1] :]
        )
        seeds = torch.multinomial(counted.cpu(), components, generator=generator)
        centres = features[seeds]
        for _ in range(3):
            share = (-2 * torch.cdist(centres, features).square()).softmax(0)
            share = (share + 1e-6) * counted
            centres = share @ features / share.sum(1, keepdim=True)
        # Missing values start no rougher than their cluster, since EM is slow to
        # forget a variance that is too large and quick to raise one too small.
        scale = (share @ roughness / share.sum(1)).exp().clamp_max(1)[:, None, None]
        start = Mixture(
            share.sum(1),
            pooled.mean.expand(components, -1),
            add_diagonal(scale * pooled.covariance, self.floor),
            scale[..., None] * pooled.theta,
        )
        return self._step(start, share, share, strength, fitting=12)

    def improve(
        self, mixture: Mixture, use: Tensor, strength: float, steps: int
    ) -> Mixture:
        """EM steps. Each covariance is shrunk by `strength` curves of structure."""
        counted = use[self.present].to(self.sizes)
        for _ in range(steps):
            mahalanobis, log_det = self._distances(mixture)
            evidence = student_evidence(mahalanobis, log_det, self.sizes)
            share = (mixture.weights.log()[:, None] + evidence).softmax(0) * counted
            pull = share / student_scale(mahalanobis, self.sizes)
            mixture = self._step(mixture, share, pull, strength, fitting=2)
        return mixture

    def components(self, mixture: Mixture) -> Components:
        back = self.order.argsort()
        matrices = mixture.covariance, self.structure.white(mixture.theta)
        covariance, white = (part[:, back][:, :, back] for part in matrices)
        return Components(mixture.weights, mixture.mean[:, back], covariance, white)

    def _distances(self, mixture: Mixture) -> tuple[Tensor, Tensor]:
        classes = map(Moments, mixture.mean, mixture.covariance, strict=True)
        parts = map(self.layout.distances, classes)
        mahalanobis, log_det = map(torch.stack, zip(*parts, strict=True))
        return mahalanobis, log_det

    def _step(
        self,
        mixture: Mixture,
        share: Tensor,
        pull: Tensor,
        strength: float,
        fitting: int,
    ) -> Mixture:
        sums = self._expect(mixture, share, pull)
        target = self.structure.covariance(mixture.theta)
        sample = self._maximize(sums, target, LIGHT_SHRINKAGE).Sigma
        theta = self.structure.fit(mixture.theta, sample, fitting)
        moments = self._maximize(sums, self.structure.covariance(theta), strength)
        sizes = share.sum(1) + 0.5
        covariance = add_diagonal(moments.Sigma, self.floor)
        return Mixture(sizes / sizes.sum(), moments.mu, covariance, theta)

    def _expect(self, mixture: Mixture, share: Tensor, pull: Tensor) -> _Sums:
        counts, pulls = (w[:, None] * self.reaches + 1e-12 for w in (share, pull))
        parts = [
            self.layout.expect(Moments(mu, Sigma), Weights(*stage))
            for mu, Sigma, count, pull in zip(
                mixture.mean, mixture.covariance, counts, pulls, strict=True
            )
            for stage in zip(count, pull, strict=True)
        ]
        count, pull = counts.sum(-1), pulls.sum(-1)
        shift = torch.stack([part.shift for part in parts]).unflatten(0, count.shape)
        scatter = torch.stack([part.scatter for part in parts]).unflatten(
            0, count.shape
        )
        # A stage that hardly any curve reaches keeps its mean.
        delta = shift / (pull * (1 + 0.5 / count))[..., None]
        scatter = scatter - shift[..., None] * delta[..., None, :]
        # Dividing by the pull, not the count, is the same estimate reached sooner.
        scatter = scatter * ((count + 0.5) / (pull + 0.5))[..., None, None]
        return _Sums(count, mixture.mean[:, None] + delta, scatter)

    def _maximize(self, sums: _Sums, target: Tensor, strength: float) -> Moments:
        """Each knot's regression on the earlier ones comes from its own stage."""
        Sigma = sums.scatter + strength * target[:, None]
        Sigma = Sigma / (sums.curves + strength)[..., None, None]
        if Sigma.shape[1] == 1:
            return Moments(sums.mean[:, 0], Sigma[:, 0])
        regressions = whitener(cholesky(Sigma))
        offsets = regressions @ sums.mean.unsqueeze(-1)
        knots = torch.arange(len(self.floor), device=self.floor.device)
        root = whitener(regressions[:, self.stage, knots])
        return Moments((root @ offsets[:, self.stage, knots])[..., 0], root @ root.mT)


def _resolution(Y: Tensor) -> Tensor:
    """The least variance allowed, so that rounded values never look exact."""
    changes = filled(Y).diff().abs()
    changes = changes[changes > 1e-9]
    if not len(changes):
        return Y.new_tensor(1e-9)
    smallest = changes.kthvalue(1 + len(changes) // 100).values
    return (smallest.square() / 100).clamp(1e-9, 1e-4)
