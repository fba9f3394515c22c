"""The BoTorch model of a batch of partly seen curves."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn, Self

import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from botorch_empirical.curves.blend import Belief, Blend, Evidence
from botorch_empirical.curves.posterior import CurvePosterior
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import (
    add_diagonal,
    cholesky,
    diagonal,
    whitener,
)
from botorch_empirical.models.basis import matmul
from botorch_empirical.models.checks import check_observations, check_query
from botorch_empirical.models.gp import PriorGP, joined
from botorch_empirical.models.modules import (
    Embedding,
    EmpiricalKernel,
    EmpiricalMean,
    side_by_side,
)

MAX_ELEMENTS = 2**27  # in one stack of covariance matrices: 1 GB


class Solved(NamedTuple):
    """The N observed values of each curve, whitened under each of C components."""

    train: Embedding
    inverse_factor: Tensor  # batch x C x N x N, often without the batch
    innovations: Tensor  # batch x C x N, and zero where a value is missing
    seen: Tensor  # batch x 1 x N
    evidence: Evidence
    prefixes: bool  # whether curves of unequal length share the factor


class CurveGP(PriorGP):
    """Curves under a mixture prior. Get one from `prior.condition`.

    `mean_module` and `covar_module` have a batch entry for each component, and take
    inputs (step, output). NaN in `train_Y` marks a value that was not observed.

    Args:
        train_X: `batch x n x 1` steps.
        train_Y: `batch x n x m` values.
        train_Yvar: Their noise variances, or NaN where these are unknown.
        mean_module: The components' means.
        covar_module: The components' covariances.
        noise: Their `C x M` noise variances at the knots.
        blend: Their weights.
        input_transform: Maps steps to the units of the modules.
    """

    noise: Tensor
    train_Yvar: Tensor | None
    _supports_cache_root = False

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None,
        mean_module: EmpiricalMean,
        covar_module: EmpiricalKernel,
        noise: Tensor,
        blend: Blend,
        input_transform: InputTransform | None = None,
    ) -> None:
        super().__init__(
            train_X,
            train_Y,
            mean_module=mean_module,
            covar_module=covar_module,
            noise=noise.mean(),
            input_transform=input_transform,
            outcome_transform=_NotGaussian(),
        )
        self.register_buffer("noise", noise.clone())
        self.register_buffer("train_Yvar", train_Yvar, persistent=False)
        self.pool = nn.Module()
        for name, value in blend._asdict().items():
            self.pool.register_buffer(name, None if value is None else value.clone())

    @staticmethod
    def _check(X: Tensor, Y: Tensor, Yvar: Tensor | None) -> None:  # type: ignore[override]
        check_observations(X, Y, Yvar, outputs=Y.shape[-1], missing=True)

    @property
    def blend(self) -> Blend:
        return Blend(**dict(self.pool.named_buffers()))

    @property
    def evidence(self) -> Evidence:
        """How well each component explains the observations."""
        return self.eval()._solved().evidence

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Callable[..., Posterior] | None = None,
    ) -> Any:
        """The `CurvePosterior` at `batch x q x 1` steps, with X's dtype."""
        check_query(X, self.train_inputs[0])
        if output_indices not in (None, list(range(self.num_outputs))):
            raise InputError(
                "A curve model predicts all its outputs. Index the result."
            )
        self.eval()
        steps = self.transform_inputs(X.to(self.noise))
        posterior = self._posterior(steps, observation_noise, X.dtype)
        if posterior_transform is None:
            return posterior
        if isinstance(posterior_transform, ScalarizedPosteriorTransform):
            return posterior_transform(GPyTorchPosterior(posterior.distribution), X=X)
        return posterior_transform(posterior=posterior, X=X)

    def __call__(self, *inputs: Tensor, **_: Any) -> MultivariateNormal:
        """The Gaussian with the moments of the posterior or, in training, the prior."""
        if not self.training:
            return self._posterior(inputs[0], False, inputs[0].dtype).distribution
        X, Y = self._data()
        prior = self._with_data(X[..., :0, :], Y[..., :0, :], None)
        return prior.posterior(inputs[0]).distribution

    def forward(self, x: Tensor) -> NoReturn:
        """Refuses the callers that assume one Gaussian prior."""
        raise UnsupportedError(
            "A curve model is a mixture, so closed forms for one Gaussian, such as "
            "loo_cv, do not apply. To cross-validate, condition the prior on a batch "
            "of copies of the curve, each with one value set to NaN."
        )

    def _posterior(
        self, X: Tensor, noisy: bool | Tensor, dtype: torch.dtype
    ) -> CurvePosterior:
        solved, kernel = self._solved(), self.covar_module
        mean, test = self._embed(self._points(X).unsqueeze(-3))
        gain = matmul(kernel.between(test, solved.train), solved.inverse_factor.mT)
        if not solved.prefixes:
            gain = gain * solved.seen.unsqueeze(-2)
        location = matmul(gain, solved.innovations.unsqueeze(-1)).squeeze(-1).add_(mean)
        variance = kernel.paired(test, test)
        # The small share of the prior variance covers the rounding in the difference.
        noise = torch.finfo(X.dtype).eps ** 0.75 * variance
        if noisy is not False:
            noise = noise + self.noise_at(X, None if noisy is True else noisy)
        explained = matmul(gain.square(), solved.seen.unsqueeze(-1)).squeeze(-1)
        spread = (variance - explained).clamp_min(0) + noise
        padding = slice(None if solved.prefixes else 0)

        def root() -> Tensor:
            _refuse_large(gain.shape[:-1].numel() * gain.shape[-2], "steps to predict")
            covariance = kernel.between(test, test) - gain @ gain.mT
            factor = cholesky(covariance + torch.diag_embed(noise))
            return side_by_side([gain[..., padding], factor])

        belief = self.blend.update(solved.evidence)
        return CurvePosterior(
            self.blend,
            Belief(*(part.to(dtype) for part in belief)),
            location.to(dtype),
            spread.to(dtype),
            root,
            (1 - solved.seen[..., 0, padding]).to(dtype),
        )

    def _solve(self) -> Solved:
        X, Y = self._data()
        X = shared(X)
        points, y = self._points(X), Y.flatten(-2)
        noise = self.noise_at(X, self.train_Yvar)
        seen, prefixes = shared(~y.isnan().unsqueeze(-2)), False
        if points.ndim == 2 and y.numel():
            # With the most often seen first, curves cut off early are prefixes.
            count, order = seen.flatten(0, -2).sum(0).sort(descending=True, stable=True)
            order = order[count > 0]
            points, y, noise = points[order], y[..., order], noise[..., order]
            seen = seen[..., order]
            prefixes = seen.ndim > 2 and bool((seen[..., 1:] <= seen[..., :-1]).all())
        return self.whitened(points, y, noise, seen.to(y), prefixes)

    def whitened(
        self, points: Tensor, y: Tensor, noise: Tensor, seen: Tensor, prefixes: bool
    ) -> Solved:
        """Whiten `batch x N` values at `batch x N x 2` points, in the order given."""
        batches = (
            points[..., None, :, 0].shape,
            noise.shape,
            () if prefixes else seen.shape,
        )
        _refuse_large(
            torch.broadcast_shapes(*batches).numel() * y.shape[-1], "observations"
        )
        mean, train = self._embed(points.unsqueeze(-3) if points.ndim > 2 else points)
        covariance = self.covar_module.between(train, train) + torch.diag_embed(noise)
        if not prefixes:
            both = seen.unsqueeze(-1) * seen.unsqueeze(-2)
            covariance = add_diagonal(covariance * both, 1 - seen)
        factor = cholesky(covariance)
        inverse = whitener(factor)
        residuals = (y.nan_to_num().unsqueeze(-2) - mean) * seen
        innovations = matmul(inverse, residuals.unsqueeze(-1)).squeeze(-1) * seen
        outputs = torch.arange(self.num_outputs, device=y.device)
        of_output = (points[..., 1:] == outputs) * seen.mT
        terms = innovations.square(), 2 * diagonal(factor).log(), torch.ones_like(seen)
        evidence = Evidence(*(matmul(term, of_output) for term in terms))
        return Solved(train, inverse, innovations, seen, evidence, prefixes)

    def _data(self) -> tuple[Tensor, Tensor]:
        """`batch x n x 1` steps and `batch x n x m` values, from BoTorch's layout."""
        X, Y = self.train_inputs[0], self.train_targets
        return (
            (X, Y.unsqueeze(-1)) if self.num_outputs == 1 else (X[..., 0, :, :], Y.mT)
        )

    def _points(self, X: Tensor) -> Tensor:
        """`batch x (n m) x 2` pairs (step, output), in order of step."""
        output = torch.arange(self.num_outputs, dtype=X.dtype, device=X.device)
        return torch.stack(torch.broadcast_tensors(X, output), -1).flatten(-3, -2)

    def noise_at(self, X: Tensor, known: Tensor | None) -> Tensor:
        """`batch x C x (n m)` variances: known, else like the known, else learned."""
        noise = self.covar_module.basis(self._points(X)) @ self.noise.T
        noise = noise.mT.unflatten(-1, (X.shape[-2], self.num_outputs))
        if self.train_Yvar is not None:
            typical = self.train_Yvar.nanmean(-2)[..., None, None, :]
            noise = noise.where(typical.isnan(), typical)
        if known is not None:
            known = known.to(noise).unsqueeze(-3)
            noise = noise.where(known.isnan(), known)
        return noise.flatten(-2)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any
    ) -> Self:
        """A new model with more values, which also reweight the components."""
        self.train()
        old_X, old_Y = self._data()
        self.eval()
        Yvar = None
        if noise is not None or self.train_Yvar is not None:
            parts = (self.train_Yvar, old_Y), (noise, Y)
            Yvar = joined(*(_or_nan(given, like).to(old_Y) for given, like in parts))
        return self._with_data(
            joined(old_X, X.to(old_X)), joined(old_Y, Y.to(old_Y)), Yvar
        )

    def _with_data(self, X: Tensor, Y: Tensor, Yvar: Tensor | None) -> Self:
        batch = torch.broadcast_shapes(X.shape[:-2], Y.shape[:-2])
        modules = (
            self.mean_module,
            self.covar_module,
            getattr(self, "input_transform", None),
        )
        mean, kernel, transform = deepcopy(modules)
        X, Y = X.expand(*batch, -1, -1), Y.expand(*batch, -1, -1)
        return type(self)(X, Y, Yvar, mean, kernel, self.noise, self.blend, transform)

    def _set_transformed_inputs(self) -> None:
        # BoTorch would cut the gradient to the steps of a fantasy.
        fresh = hasattr(self, "input_transform") and not self._has_transformed_inputs
        super()._set_transformed_inputs()
        steps = self._original_train_inputs
        if fresh and steps is not None and steps.requires_grad:
            self.set_train_data(self.transform_inputs(steps))


class _NotGaussian(OutcomeTransform):
    """The identity, not marked linear, so that BoTorch assumes nothing Gaussian."""

    def forward(
        self, Y: Tensor, Yvar: Tensor | None = None, X: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return Y, Yvar

    untransform = forward


def shared(values: Tensor) -> Tensor:
    """The one matrix that a batch repeats, or else the batch."""
    if values.ndim == 2 or values.requires_grad or not values.shape[:-2].numel():
        return values
    first = values[(0,) * (values.ndim - 2)]
    return first if (values == first).all() else values


def _or_nan(given: Tensor | None, like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan) if given is None else given.expand_as(like)


def _refuse_large(elements: int, what: str) -> None:
    if elements > MAX_ELEMENTS:
        raise InputError(
            f"These {what} need {elements * 8 / 2**30:.1f} GB of covariance matrices, "
            "and the limit is 1 GB. Pass fewer curves at a time, or fewer steps."
        )
