"""The BoTorch model of a new task: a GP on scores, seen through a warp."""

from typing import Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.transforms.input import InputTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from botorch_empirical.models.gp import PriorGP, fixed_noise
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean
from botorch_empirical.ranked.calibration import noise_at
from botorch_empirical.ranked.warp import Warp, WarpedPosterior

MARGIN = 1.0  # by how many noise deviations a score must beat the best one
ROUGH_SHARE = 0.5  # the share of the noise that is taken to be fine detail
DETAIL = 0.05  # the reach of that detail, in the unit cube


class WarpedGP(PriorGP):
    """A `PriorGP` whose noise varies with the input, unless `train_Yvar` is given."""

    outcome_transform: Warp
    noise_weights: Tensor

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None,
        modules: tuple[EmpiricalMean, EmpiricalKernel],
        noise_weights: Tensor,
        transforms: tuple[InputTransform, Warp],
    ) -> None:
        known, likelihood = train_Yvar is not None and train_Yvar.numel() > 0, None
        if train_Y.numel() and not known:
            likelihood = fixed_noise(noise_at(transforms[0](train_X), noise_weights))
        super().__init__(
            train_X,
            train_Y,
            train_Yvar,
            mean_module=modules[0],
            covar_module=modules[1],
            noise=noise_weights[..., 0].exp(),
            likelihood=likelihood,
            input_transform=transforms[0],
            outcome_transform=transforms[1],
        )
        self.knows_noise = known
        self.register_buffer("noise_weights", noise_weights)

    @property
    def score_transform(self) -> ScoreTransform:
        """The `posterior_transform` under which acquisition functions work best."""
        return ScoreTransform(self)

    @property
    def target_score(self) -> Tensor:
        """The `best_f` that goes with `score_transform`."""
        if not self.train_targets.numel():
            return self.noise_weights.new_zeros(self.batch_shape)
        # Gains within the noise are not worth an experiment.
        margin = MARGIN * self.noise_weights[..., 0].exp().sqrt()
        return self.train_targets.amax(-1) + margin

    def posterior(self, X: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().posterior(X.to(self.noise_weights.dtype), *args, **kwargs)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Self:
        """A model with more observations, and the same warp and hypothesis weights."""
        X, Y = X.to(self.noise_weights.dtype), Y.to(self.noise_weights.dtype)
        if noise is None and not self.knows_noise:
            noise = noise_at(self.input_transform(X), self.noise_weights)
            noise = noise.unsqueeze(-1).expand_as(Y)
        return super().condition_on_observations(X, Y, noise=noise, **kwargs)

    def _apply_noise(
        self,
        X: Tensor,
        mvn: MultivariateNormal,
        observation_noise: bool | Tensor = False,
    ) -> MultivariateNormal:
        if observation_noise is True and not self.knows_noise:
            return _with_variance(mvn, noise_at(X, self.noise_weights))
        return super()._apply_noise(X, mvn, observation_noise)


class ScoreTransform(PosteriorTransform):
    """Turns the model's posterior into the Gaussian one of scores. Higher is better.

    In raw units a heavy bad tail looks like promise to an analytic acquisition
    function. Part of the noise counts as promise too: much of what a smooth kernel
    calls noise is detail, which an untried input has yet to show.
    """

    def __init__(self, model: WarpedGP) -> None:
        super().__init__()
        self.model = model.eval()

    def evaluate(self, Y: Tensor, X: Tensor | None = None) -> Tensor:
        return self.model.outcome_transform.to_scores(Y).squeeze(-1)

    def forward(self, posterior: Posterior, X: Tensor | None = None) -> Posterior:
        assert isinstance(posterior, WarpedPosterior)
        model = self.model
        if X is None or model.knows_noise:
            return posterior.scores
        # BoTorch passes inputs that the model has already transformed.
        tried = model.train_inputs[0]
        # Without a batch of models, one call serves all the t-batches.
        rows = X.flatten(end_dim=-2) if tried.ndim == 2 else X
        distance = torch.cdist(rows / DETAIL, tried / DETAIL)
        untried = (1 - (-distance.square()).exp()).prod(-1)
        untried = untried.view(X.shape[:-1]) if tried.ndim == 2 else untried
        detail = ROUGH_SHARE * untried * noise_at(X, model.noise_weights)
        return GPyTorchPosterior(_with_variance(posterior.scores.distribution, detail))


def _with_variance(mvn: MultivariateNormal, variance: Tensor) -> MultivariateNormal:
    covariance = mvn.lazy_covariance_matrix.add_diagonal(variance.expand_as(mvn.mean))
    return MultivariateNormal(mvn.mean, covariance)
