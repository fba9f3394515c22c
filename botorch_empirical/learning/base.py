"""A hook through which `fit_gpytorch_mll` runs our own optimiser."""

from typing import Any

from botorch.fit import _fit_fallback
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.module import Module
from torch import Tensor, nn


class SelfFittingMLL(MarginalLogLikelihood):
    """An objective that `fit_gpytorch_mll` hands back to its own `fit`.

    BoTorch asks only the model for a custom fit, so `self.model` is a stand-in that
    answers that call and passes every other on to the user's model.
    """

    def __init__(self, likelihood: Likelihood, model: ExactGP) -> None:
        super().__init__(likelihood, model)
        self.model = _FitHook(model)

    def fit(self) -> None:
        raise NotImplementedError

    def compute_custom_loss(self, **options: Any) -> Tensor:
        return -self()


class _FitHook(Module):
    def __init__(self, wrapped: ExactGP) -> None:
        super().__init__()
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        wrapped = nn.Module.__getattr__(self, "wrapped")
        return wrapped if name == "wrapped" else getattr(wrapped, name)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.wrapped(*inputs, **options)

    def custom_fit(self, mll: SelfFittingMLL, **options: Any) -> MarginalLogLikelihood:
        """Our own optimiser, unless the caller asks something of BoTorch's."""
        if any(value is not None for value in options.values()):
            return _fit_fallback(mll, **options)
        mll.train().fit()
        return mll.eval()
