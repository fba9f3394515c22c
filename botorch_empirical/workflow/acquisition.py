"""The acquisition function that suits each kind of model."""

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
from torch.special import log_ndtr

from botorch_empirical.gaussian import normal_log_density
from botorch_empirical.ranked.model import WarpedGP

SAMPLES = torch.Size([64])


def build_acquisition(
    model: GPyTorchModel, train_X: Tensor, maximize: bool, pending: Tensor | None
) -> AcquisitionFunction:
    """Log expected improvement of one output, or of the hypervolume of several.

    Pending points are taken to turn out as expected. That keeps the function cheap
    and deterministic, however many there are.
    """
    if pending is not None:
        pending = pending.to(train_X)
        model = believing(model, pending)
        train_X = torch.cat([train_X, pending])
    built: AcquisitionFunction
    if isinstance(model, WarpedGP):
        built = LogExpectedImprovement(model, model.target_score, model.score_transform)
    else:
        built = _on_outcomes(model, train_X, sign=1.0 if maximize else -1.0)
    return built.to(train_X.device)  # BoTorch puts its buffers on the default device


def believing(model: Any, X: Tensor, shortfall: float | None = None) -> Any:
    """The model after runs at `n x d` inputs have turned out as expected.

    Args:
        shortfall: If given, their scores are known to be this far below the best.
    """
    if not len(X):
        return model
    if isinstance(model, ModelListGP):
        return ModelListGP(*(believing(part, X, shortfall) for part in model.models))
    if not isinstance(model, WarpedGP):
        return model.condition_on_observations(X, model.posterior(X).mean)
    scores = model.posterior(X.unsqueeze(-2), observation_noise=True).scores
    mean = scores.mean[:, 0]
    if shortfall is not None:
        best = model.train_targets.amax() if model.train_targets.numel() else 0.0
        mean = mean_below(mean, scores.variance[:, 0].sqrt(), best - shortfall)
    return model.condition_on_observations(X, model.outcome_transform.to_outcomes(mean))


def mean_below(mean: Tensor, deviation: Tensor, limit: Tensor | float) -> Tensor:
    """The mean of a normal variable that is known to lie below a limit."""
    white = (limit - mean) / deviation
    log_hazard = normal_log_density(white, deviation) - log_ndtr(white)
    return mean - deviation.square() * log_hazard.exp()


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
