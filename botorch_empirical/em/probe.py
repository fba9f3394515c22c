"""An EM estimate carried from its reference points to held-out points."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.em.base import Moments, gram
from botorch_empirical.em.inducing import InducingLayout
from botorch_empirical.em.points import places
from botorch_empirical.em.statistics import Layout
from botorch_empirical.gaussian import interpolation_root


class Prediction(NamedTuple):
    """The prior at b sets of n points."""

    mean: Tensor  # b x n
    learned: Tensor  # b x n x n, from Sigma
    explained: Tensor  # from k(Z, Z)
    residual: Tensor  # what Z leaves of the base kernel
    scale: Tensor  # b x 1 x 1: tr Sigma / tr k(Z, Z)

    @property
    def covariance(self) -> Tensor:
        return self.learned + self.residual

    def shrunk(self, learned: Tensor, explained: Tensor) -> Tensor:
        """The covariance if Sigma and `k(Z, Z)`, at equal trace, had these weights."""
        covariance = self.residual.addcmul(learned / self.scale, self.learned)
        return covariance.addcmul(explained, self.explained)


@dataclass(frozen=True, eq=False)
class Probe:
    """How the values at a layout's Z carry over to b sets of n other points."""

    base: Moments
    W: Tensor  # b x n x M
    mean: Tensor
    explained: Tensor
    residual: Tensor

    def predict(self, moments: Moments) -> Prediction:
        return Prediction(
            self.mean + self.W @ (moments.mu - self.base.mu),
            self.W @ moments.Sigma @ self.W.mT,
            self.explained,
            self.residual,
            (moments.Sigma.trace() / self.base.Sigma.trace()).expand(len(self.W), 1, 1),
        )


def make_probe(layout: Layout, X: Tensor, mean: Mean, kernel: Kernel) -> Probe:
    Z, flat = layout.Z, X.flatten(0, 1)
    root = interpolation_root(gram(kernel, Z))
    W = torch.cholesky_solve(gram(kernel, Z, flat), root).T.contiguous()
    if not isinstance(layout, InducingLayout):  # select exactly, despite any jitter
        index = places(flat, Z)[:, None]
        W = torch.where(index < 0, W, index == torch.arange(len(Z), device=Z.device))
    W = W.view(*X.shape[:2], -1)
    explained = W @ layout.base.Sigma @ W.mT
    return Probe(layout.base, W, mean(X), explained, gram(kernel, X) - explained)
