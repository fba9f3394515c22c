"""The acquisition function that suits each kind of model."""

from __future__ import annotations

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction, LogExpectedImprovement
from botorch.acquisition.multi_objective.logei import (
    qLogExpectedHypervolumeImprovement,
)
from botorch.acquisition.multi_objective.objective import WeightedMCMultiOutputObjective
from botorch.models import ModelListGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.sampling.get_sampler import get_sampler
from botorch.utils.multi_objective.box_decompositions import (
    FastNondominatedPartitioning,
)
from torch import Tensor

from botorch_empirical.ranked.model import WarpedGP

SAMPLES = torch.Size([64])


def build_acquisition(
    model: GPyTorchModel, train_X: Tensor, maximize: bool, pending: Tensor | None
) -> AcquisitionFunction:
    """Log expected improvement of one output, or of the hypervolume of several.

    Pending points are taken to turn out as expected. That keeps the function cheap
    and deterministic, however many there are.
    """
    if pending is not None and len(pending):
        pending = pending.to(train_X)
        model = _believing(model, pending)
        train_X = torch.cat([train_X, pending])
    if isinstance(model, WarpedGP):
        return LogExpectedImprovement(model, model.target_score, model.score_transform)
    sign = 1.0 if maximize else -1.0
    return _on_outcomes(model, train_X, sign)


def _believing(model: Any, pending: Tensor) -> Any:
    if isinstance(model, ModelListGP):
        return ModelListGP(*(_believing(part, pending) for part in model.models))
    posterior = model.posterior(pending)
    typical = posterior.quantile(0.5) if isinstance(model, WarpedGP) else posterior.mean
    return model.condition_on_observations(pending, typical)


def _on_outcomes(model: GPyTorchModel, X: Tensor, sign: float) -> AcquisitionFunction:
    """Improvement in the user's units, over the predictions at the tried points."""
    probes = X if len(X) else _centre(model, X)
    posterior: Any = model.posterior(probes.unsqueeze(-2))
    gains, spread = sign * posterior.mean[:, 0], posterior.variance[:, 0].sqrt()
    if model.num_outputs == 1:
        return LogExpectedImprovement(model, sign * gains.max(), maximize=sign > 0)
    reference = (gains - spread).amin(0) - 0.1 * (gains.amax(0) - gains.amin(0))
    front: Any = FastNondominatedPartitioning(reference, gains[: len(X)])
    return qLogExpectedHypervolumeImprovement(
        model,
        reference,
        front,
        get_sampler(posterior, SAMPLES, seed=0),
        WeightedMCMultiOutputObjective(torch.full_like(reference, sign)),
    )


def _centre(model: GPyTorchModel, X: Tensor) -> Tensor:
    transform = getattr(model, "models", [model])[0].input_transform
    return transform.untransform(X.new_full((1, X.shape[-1]), 0.5))
