"""The mean of the past tasks' scores, and the few ways in which they differ."""

from dataclasses import replace
from typing import NamedTuple

import torch
from gpytorch.means import ZeroMean
from torch import Tensor
from torch.nn.functional import pad

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.em.base import Moments
from botorch_empirical.em.container import Convergence
from botorch_empirical.em.engine import run_em
from botorch_empirical.em.layout import VISITS, build_layout
from botorch_empirical.em.options import EMOptions
from botorch_empirical.em.points import distinct_rows, greedy_log_det
from botorch_empirical.em.statistics import Weights
from botorch_empirical.gaussian import (
    add_diagonal,
    interpolation_root,
    sample_moments,
    whiten,
    whiten_covariance,
)
from botorch_empirical.models.basis import Basis
from botorch_empirical.ranked.pooling import Pooled

MAX_SHARED_POINTS = 512
INDUCING_POINTS = 256
MAX_RANK = 32
FAINT = 0.3  # a share of the variance
OPTIONS = EMOptions(covariance_shrinkage=0.2, em_convergence_tol=None)


class Estimate(NamedTuple):
    """Where EM stands after some steps."""

    moments: Moments | None = None
    record: Convergence = Convergence()


class ModeFinder:
    """EM over the scores of a history, on any of its tasks."""

    def __init__(self, scores: Tasks, pooled: Pooled) -> None:
        kernel, noise, common = self.pooled = pooled
        if scores.Yvar is not None:
            scores = replace(scores, Yvar=scores.Yvar.fmax(noise))
        Z = distinct_rows(scores.X)[0]
        self.sparse = len(Z) > min(MAX_SHARED_POINTS, len(scores.X) / VISITS)
        if len(Z) > MAX_SHARED_POINTS:
            Z = greedy_log_det(Z, kernel, INDUCING_POINTS)
        layout = build_layout(scores, ZeroMean(), kernel, noise, Z)
        own = Moments(layout.base.mu, (1 - common) * layout.base.Sigma)
        self.layout = replace(layout, base=own)
        self.scores, self.basis = scores, Basis(kernel, self.layout.Z)
        self.rank = min(max(len(scores) - 1, 1), MAX_RANK)

    def structure(self) -> Tensor:
        """`K` log-odds that a task's scores hold at least a faint signal."""
        scores, (mu, K) = self.scores, self.layout.base
        layout = self.layout.with_noise(1 - FAINT)
        noise = torch.full_like(scores.y, 1 - FAINT)
        if scores.Yvar is not None:
            noise = noise.fmax(scores.Yvar[:, 0])
            scores = replace(scores, Yvar=noise[:, None])
            layout = build_layout(scores, ZeroMean(), self.pooled.kernel, 0.0, layout.Z)
        faint = layout.distances(Moments(mu, K * (FAINT / K.diagonal().mean())))
        variance = noise + FAINT
        white = torch.bincount(
            scores.task, scores.y.square() / variance + variance.log()
        )
        return (white - faint.mahalanobis - faint.log_det) / 2

    def start(self, use: Tensor) -> Estimate:
        """Where EM begins, for the tasks under a `K` mask.

        A common function, of covariance `common * k`, is estimated from all of them
        in closed form. EM would need many steps to resolve it.
        """
        own, common, count = self.layout.base, self.pooled.common, use.double()
        if not common:
            return Estimate()
        shift = count @ self.layout.shifts(own)
        unknown = self.layout.expect(own, Weights(count, 0 * count)).scatter
        # Whitened, I - unknown is what a task tells about its mean.
        L = interpolation_root(own.Sigma)
        known = add_diagonal(-whiten_covariance(L, unknown), count.sum())
        precision = add_diagonal(known, (1 - common) / common)
        mu = L @ torch.linalg.solve(precision, whiten(L, shift[:, None]))
        return Estimate(Moments(mu[:, 0], own.Sigma))

    def advance(self, estimate: Estimate, steps: int, use: Tensor) -> Estimate:
        """The estimate after `steps` steps in all, from the tasks under a `K` mask."""
        done = estimate.record.objective
        options = replace(OPTIONS, num_em_iterations=steps - len(done))
        moments, record = run_em(self.layout, options, estimate.moments, use.double())
        return Estimate(moments, replace(record, objective=done + record.objective))

    def modes(self, estimate: Estimate, use: Tensor) -> Tensor:
        """`M x (1 + rank)` basis weights: the mean, then a root of the covariance.

        This is one more EM step that leaves out the tasks' posterior covariances.
        What those stand for is better learned on held-out tasks.
        """
        moments = estimate.moments or self.layout.base
        shift, root = sample_moments(self.layout.shifts(moments)[use], self.rank)
        modes = torch.cat([(moments.mu + shift)[:, None], root], -1)
        return pad(self.basis.whiten(modes), (0, self.rank - root.shape[1]))
