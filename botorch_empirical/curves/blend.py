"""How a curve's observations reweight and rescale the components of a prior."""

from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.curves.mixture import DOF, student_evidence, student_scale
from botorch_empirical.storage import storable


class Evidence(NamedTuple):
    """Sums over the observed values, as `batch x components x m` tensors."""

    mahalanobis: Tensor
    log_det: Tensor
    size: Tensor


class Belief(NamedTuple):
    """The weight, scale and degrees of freedom, as `batch x components x m`."""

    weights: Tensor
    scale: Tensor
    dof: Tensor


@storable
class Blend(NamedTuple):
    """A fixed-weight pool of E mixtures, each of C components, for m outputs.

    Attributes:
        share: The `E` weights of the mixtures.
        joint: `E` flags. In a joint mixture all outputs follow one component and one
            scale; in the others each output has its own.
        prior: The `E x C x m` weights of the components before any observation.
        trust: `E x m` powers on the likelihood.
        switch: `E x m` chances that a curve turns rougher than it has been.
        inflation: `E x m` factors on the variance.
        doubt: `E x m`. After n values, the variance is `1 + doubt / n^2` times larger
            still. Files from before version 0.4 have none.
    """

    share: Tensor
    joint: Tensor
    prior: Tensor
    trust: Tensor
    switch: Tensor
    inflation: Tensor
    doubt: Tensor | None = None

    def coupled(self, evidence: Evidence) -> Evidence:
        """As `batch x E x C x m`, and summed over the outputs in joint mixtures."""
        parts = torch.broadcast_tensors(*evidence)
        parts = [part.unflatten(-2, self.prior.shape[:2]) for part in parts]
        joint = self.joint[:, None, None]
        return Evidence(*(p.sum(-1, keepdim=True).where(joint, p) for p in parts))

    def update(self, evidence: Evidence) -> Belief:
        evidence = self.coupled(evidence)
        trust, switch, inflation = (
            value[:, None] for value in (self.trust, self.switch, self.inflation)
        )
        scale, log_prior = student_scale(*evidence[::2]), self.prior.log()
        staying = (log_prior + trust * student_evidence(*evidence)).softmax(-2)
        # A switch leads only to components that the curve is not too rough for.
        switching = (log_prior - 3 * scale.clamp_min(1).log()).softmax(-2)
        weights = self.share[:, None, None] * staying.lerp(switching, switch)
        if self.doubt is not None:
            fading = (evidence.size > 0) / evidence.size.clamp_min(1).square()
            inflation = inflation * (1 + self.doubt[:, None] * fading)
        parts = weights, inflation * scale, DOF + evidence.size
        return Belief(*(part.flatten(-3, -2) for part in parts))
