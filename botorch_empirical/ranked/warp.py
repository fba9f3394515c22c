"""A monotone map between outcomes and scores, as a BoTorch outcome transform."""

from functools import cached_property

import torch
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from torch import Tensor

SCORE_RANGE = -3.5, 6.0  # a diverged run counts as very bad, not as infinitely bad


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Values and slopes at `... x n` points of lines through `... x T` rising knots."""
    batch = torch.broadcast_shapes(x.shape[:-1], knots.shape[:-1], values.shape[:-1])
    x = x.expand(*batch, -1).contiguous()
    rows = knots if knots.ndim == 1 else knots.expand(*batch, -1).contiguous()
    piece = (torch.searchsorted(rows, x.detach()) - 1).clamp_(0, knots.shape[-1] - 2)
    slopes = values.diff() / knots.diff().clamp_min(torch.finfo(x.dtype).tiny ** 0.5)
    start, value, slope = (
        table.expand(*batch, -1).gather(-1, piece) for table in (knots, values, slopes)
    )
    return value + slope * (x - start), slope


def softened(scores: Tensor, log_slope: Tensor) -> tuple[Tensor, Tensor]:
    """Scores drawn back to their range, and the log slope of the whole map."""
    inside = scores.clamp(*SCORE_RANGE)
    excess = 8 * (scores - inside)
    damped = excess.abs().log1p()
    return inside + damped.copysign(excess) / 8, log_slope - damped


class Warp(OutcomeTransform):
    """A piecewise linear map from outcomes to scores. Higher scores are better.

    Args:
        gains: `batch x T` rising outcomes, negated if they are minimised.
        scores: Their `batch x T` rising scores.
        sign: 1 if outcomes are maximised, and -1 if not.
    """

    gains: Tensor
    scores: Tensor

    def __init__(self, gains: Tensor, scores: Tensor, sign: float) -> None:
        super().__init__()
        self.register_buffer("gains", gains)
        self.register_buffer("scores", scores)
        self.sign = sign

    def to_scores(self, Y: Tensor) -> Tensor:
        """The scores of `... x batch x n x 1` outcomes."""
        gains = self.sign * Y[..., 0].to(self.gains)
        return interpolate(gains, self.gains, self.scores)[0].unsqueeze(-1)

    def to_outcomes(self, Z: Tensor) -> Tensor:
        """The outcomes of `... x batch x n x 1` scores."""
        gains = interpolate(Z[..., 0], self.scores, self.gains)[0]
        return self.sign * gains.unsqueeze(-1)

    def forward(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        Z = self.to_scores(Y).clamp(*SCORE_RANGE)
        if Yvar is None:
            return Z, None
        return Z, self._reach(Y, Yvar.sqrt()).square()

    def untransform(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        outcomes = self.to_outcomes(Y)
        if Yvar is None:
            return outcomes, None
        target = Yvar.sqrt()
        deviation = (self.to_outcomes(Y + target) - outcomes).abs()
        for _ in range(40):  # to the deviation that `forward` would turn into this one
            correction = target / self._reach(outcomes, deviation)
            deviation = deviation * correction.nan_to_num(1, 1)
        return outcomes, deviation.square()

    def _reach(self, Y: Tensor, deviation: Tensor) -> Tensor:
        """A deviation in scores. A secant, as the slope at an outlier would mislead."""
        return (self.to_scores(Y + deviation) - self.to_scores(Y - deviation)).abs() / 2

    def untransform_posterior(
        self, posterior: Posterior, X: Tensor | None = None
    ) -> WarpedPosterior:
        assert isinstance(posterior, GPyTorchPosterior)
        return WarpedPosterior(posterior, self)


class WarpedPosterior(TransformedPosterior):
    """Outcomes whose scores are jointly Gaussian."""

    def __init__(self, scores: GPyTorchPosterior, warp: Warp) -> None:
        super().__init__(scores, warp.to_outcomes)
        self.scores = scores
        self.warp = warp

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    def quantile(self, value: Tensor | float) -> Tensor:
        """The marginal quantiles. Several levels add a leading dimension."""
        levels = torch.as_tensor(value, dtype=self.dtype, device=self.device).squeeze()
        return self._at(self.warp.sign * torch.special.ndtri(levels))

    def _at(self, deviations: Tensor) -> Tensor:
        mean, spread = self.scores.mean, self.scores.variance.sqrt()
        deviations = deviations.reshape(deviations.shape + (1,) * mean.ndim)
        return self.warp.to_outcomes(mean + spread * deviations)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        nodes = torch.linspace(-5, 5, 61, dtype=self.dtype, device=self.device)
        weights, outcomes = (-nodes.square() / 2).softmax(0), self._at(nodes)
        mean = torch.tensordot(weights, outcomes, 1)
        return mean, torch.tensordot(weights, (outcomes - mean).square(), 1)
