"""A BoTorch model for a prior that is already known."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any, NamedTuple, Self

import torch
from botorch import settings as botorch_settings
from botorch.fit import _fit_fallback
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.optim.closures import get_loss_closure_with_grads
from gpytorch import settings
from gpytorch.constraints import Positive
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    Likelihood,
)
from gpytorch.means import Mean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.priors import LogNormalPrior, Prior
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from botorch_empirical.gaussian import cholesky, whitener
from botorch_empirical.models import pathwise  # noqa: F401 (registers its rules)
from botorch_empirical.models.basis import dense_kernel, matmul
from botorch_empirical.models.checks import check_observations, check_query
from botorch_empirical.models.modules import (
    Embedding,
    EmpiricalKernel,
    EmpiricalMean,
    side_by_side,
)


class Solution(NamedTuple):
    """What all predictions share. L L^T is the covariance of the observations."""

    train: Embedding
    inverse_factor: Tensor  # L^-1
    innovations: Tensor  # L^-1 (y - mean)


class PriorGP(SingleTaskGP):
    """A `SingleTaskGP` with a given mean and kernel. It needs no data and no fit.

    Its posterior never repeats the training inputs for each t-batch.

    Args:
        train_X: `batch x n x d` inputs; n may be zero.
        train_Y: `batch x n x 1` outcomes.
        train_Yvar: `batch x n x 1` noise variances. They replace `noise`.
        mean_module: The prior mean of the transformed outcome, used as it is.
        covar_module: Its prior covariance, used as it is.
        noise: Its noise variance, a number or a `batch` tensor. No fit changes it.
        likelihood: Replaces both `noise` and `train_Yvar`.
        input_transform: Applied to inputs before the mean and the kernel.
        outcome_transform: May be nonlinear. There is none by default.
    """

    # It holds a `Solution`, because GPyTorch knows when to clear it.
    prediction_strategy: Any
    set_train_data: Callable[..., None]
    _clear_cache: Callable[[], None]
    _check = staticmethod(check_observations)

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        *,
        mean_module: Mean,
        covar_module: Kernel,
        noise: Tensor | float = 1e-4,
        likelihood: Likelihood | None = None,
        input_transform: InputTransform | None = None,
        outcome_transform: OutcomeTransform | None = None,
    ) -> None:
        self._check(train_X, train_Y, train_Yvar)
        if likelihood is None and (train_Yvar is None or train_Yvar.numel() == 0):
            likelihood = constant_noise(noise, train_X).requires_grad_(False)
        with _any_noise(), botorch_settings.validate_input_scaling(False):
            super().__init__(
                train_X,
                train_Y,
                train_Yvar,
                likelihood=likelihood,
                covar_module=covar_module,
                mean_module=mean_module,
                outcome_transform=outcome_transform,
                input_transform=input_transform,
            )

    def __call__(self, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
        if self.training or settings.prior_mode.on():
            return super().__call__(*inputs, **kwargs)
        mean, covariance = self._predict(inputs[0])
        return MultivariateNormal(mean, DenseLinearOperator(covariance))

    def eval(self) -> Self:
        # Every posterior calls this, and setting each part's mode anew is slow.
        if any(part.training for part in self.modules()):
            return super().eval()
        self._set_transformed_inputs()
        return self

    def _predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        solved = self._solved()
        mean, test = self._embed(x)
        gain = matmul(self._between(test, solved.train), solved.inverse_factor.mT)
        mean = mean + matmul(gain, solved.innovations).squeeze(-1)
        covariance = self._between(test, test) - gain @ gain.mT
        batch = torch.broadcast_shapes(mean.shape[:-1], covariance.shape[:-2])
        return mean.expand(*batch, -1), covariance.expand(*batch, -1, -1)

    def posterior(self, X: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The posterior at `batch x q x d` inputs, with `SingleTaskGP`'s options."""
        check_query(X, self.train_inputs[0])
        return super().posterior(X, *args, **kwargs)

    def _embed(self, x: Tensor) -> tuple[Tensor, Embedding]:
        """The prior mean at x, and x made ready for `_between`."""
        mean, kernel = self.mean_module, self.covar_module
        if not isinstance(kernel, EmpiricalKernel):
            return mean(x), Embedding(x, x, x)
        features = kernel.basis(x)
        if isinstance(mean, EmpiricalMean) and mean.basis is kernel.basis:
            return mean.from_features(x, features), kernel.embed(x, features)
        return mean(x), kernel.embed(x, features)

    def _between(self, a: Embedding, b: Embedding) -> Tensor:
        if isinstance(self.covar_module, EmpiricalKernel):
            return self.covar_module.between(a, b)
        return dense_kernel(self.covar_module, a.x, b.x)

    @property
    def _caches(self) -> bool:
        """False where gradients must reach the observations."""
        wanted = (
            self.train_inputs[0].requires_grad or botorch_settings.propagate_grads.on()
        )
        return not (wanted and torch.is_grad_enabled())

    def _solved(self) -> Any:
        if not self._caches:
            return self._solve()
        if self.prediction_strategy is None:
            with torch.inference_mode(False), torch.no_grad():
                self.prediction_strategy = self._solve()
        return self.prediction_strategy

    def _solve(self) -> Any:
        mean, train = self._embed(unexpanded(self.train_inputs[0]))
        noise = torch.diag_embed(self._train_noise())
        inverse = whitener(cholesky(self._between(train, train) + noise))
        residuals = (self.train_targets - mean).unsqueeze(-1)
        return Solution(train, inverse, matmul(inverse, residuals))

    def _train_noise(self) -> Tensor:
        noise = self.likelihood.noise
        return noise.expand(*noise.shape[:-1], self.train_targets.shape[-1])

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """A new model with more observations. Unlike BoTorch's, it works at once."""
        self.eval()
        return super().condition_on_observations(X, Y, noise=noise, **kwargs)

    def get_fantasy_model(
        self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None, **_: Any
    ) -> Self:
        """A copy that also holds these transformed inputs and targets."""
        held: list[Any] = [*self.train_inputs, self._original_train_inputs]
        held += [self.train_targets, self.prediction_strategy, self.likelihood.noise]
        held += [value for value in vars(self).values() if is_dataclass(value)]
        model = deepcopy(self, {id(value): value for value in held})
        Y = joined(self.train_targets.unsqueeze(-1), targets.unsqueeze(-1))
        X = joined(unexpanded(self.train_inputs[0]), inputs)
        batch = torch.broadcast_shapes(X.shape[:-2], Y.shape[:-2])
        X, Y = X.expand(*batch, -1, -1), Y.expand(*batch, -1, -1)
        model.set_train_data(X, Y.squeeze(-1), strict=False)
        if noise is None and isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            noise = self.likelihood.noise.mean(-1, keepdim=True)
        if noise is not None:
            noise = noise.expand(*noise.shape[:-1], targets.shape[-1])
            noise = joined(self._train_noise().detach()[..., None], noise[..., None])
            model.likelihood = fixed_noise(noise.squeeze(-1)).eval()
        return model

    def custom_fit(
        self, mll: MarginalLogLikelihood, closure: Any = None, **options: Any
    ) -> MarginalLogLikelihood:
        """The hook of `fit_gpytorch_mll`, which fails with nothing to fit."""
        free = {name: p for name, p in mll.named_parameters() if p.requires_grad}
        if not free or not self.train_targets.numel():
            return mll.eval()
        batch = self.batch_shape
        if closure is None and any(
            p.shape[: len(batch)] != batch for p in free.values()
        ):
            # Without a closure, BoTorch takes each batch entry to have its own values.
            closure = get_loss_closure_with_grads(mll.train(), free)
        return _fit_fallback(mll, closure=closure, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Analytic acquisition functions call `to` on every evaluation.
        solved = self.prediction_strategy is not None
        if solved and fn(self.train_targets) is self.train_targets:
            return self
        self.prediction_strategy = None
        if self._original_train_inputs is not None:
            self._original_train_inputs = fn(self._original_train_inputs)
        return super()._apply(fn)


def constant_noise(
    variance: Tensor | float, like: Tensor, hyperprior: Prior | None = None
) -> GaussianLikelihood:
    """A likelihood with this variance, however small; GPyTorch's stops at 1e-4."""
    variance = torch.as_tensor(variance, dtype=like.dtype, device=like.device).detach()
    constraint = Positive(transform=torch.exp, inv_transform=torch.log)
    likelihood = GaussianLikelihood(hyperprior, constraint, variance.shape).to(like)
    tiny = torch.finfo(like.dtype).tiny
    likelihood.raw_noise.data = variance.clamp_min(tiny).log().unsqueeze(-1)
    return likelihood


def fixed_noise(variances: Tensor) -> FixedNoiseGaussianLikelihood:
    """A likelihood with these `batch x n` variances, however small."""
    with _any_noise():
        return FixedNoiseGaussianLikelihood(variances)


def noise_near(noise: float, train_X: Tensor) -> GaussianLikelihood:
    """A likelihood that starts at `noise`, which is also the mode of its hyperprior."""
    noise = max(noise, torch.finfo(train_X.dtype).tiny)
    hyperprior = LogNormalPrior(math.log(noise) + 1, 1.0)
    variance = train_X.new_full(train_X.shape[:-2], noise)
    return constant_noise(variance, train_X, hyperprior)


def unexpanded(X: Tensor) -> Tensor:
    """`batch x n x d` inputs without the batch entries that `expand` only repeats."""
    for dim in range(X.ndim - 2):
        if X.stride(dim) == 0:
            X = X.narrow(dim, 0, 1)
    return X


def joined(old: Tensor, new: Tensor) -> Tensor:
    """The rows of both, after their batches are broadcast."""
    return side_by_side([old.mT, new.mT]).mT


def _any_noise() -> settings.min_fixed_noise:
    """Lifts GPyTorch's floor on known noise, which assumes outcomes of unit scale."""
    return settings.min_fixed_noise(float_value=0.0, double_value=0.0)
