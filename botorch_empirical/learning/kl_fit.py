"""The base mean and kernel that lie closest to an EM prior, by KL divergence."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from botorch_empirical.em.base import gram
from botorch_empirical.em.checks import check_modules
from botorch_empirical.em.layout import refuse_too_many
from botorch_empirical.em.scaling import match_lengthscales, match_units
from botorch_empirical.em.search import Objective, Optimiser
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import (
    LOG_2PI,
    add_diagonal,
    diagonal,
    expected_deviance,
    log_det,
    try_cholesky,
)
from botorch_empirical.learning.base import SelfFittingMLL
from botorch_empirical.learning.parameters import log_hyperprior, variables_of

JITTER = 1e-9  # on both sides, so that a singular kernel matrix can be matched
TOLERANCE = 1e-7  # in nats for each point


class Target:
    """A checked Gaussian `N(mu, Sigma)` at the points X, factorised once.

    Attributes:
        root: `M x r`, with `root root^T = Sigma`; thin if Sigma has a low rank.
        entropy: The Gaussian's entropy, or zero if it is singular.
        regular: Whether Sigma is far from singular.
    """

    def __init__(self, X: Tensor, mu: Tensor, Sigma: Tensor) -> None:
        given = X, mu, Sigma
        if not all(isinstance(x, Tensor) and x.isfinite().all() for x in given):
            raise InputError("X_ref, mu_em and Sigma_em must be finite tensors.")
        if (
            X.ndim != 2
            or mu.shape != X.shape[:1]
            or Sigma.shape != mu.shape * 2
            or not len(X)
        ):
            raise InputError(
                "X_ref, mu_em and Sigma_em must be M x d, M and M x M, but their "
                f"shapes are {[tuple(x.shape) for x in given]}."
            )
        refuse_too_many(len(X), "rows in X_ref", "Fit to some of them.")
        self.X, self.mu, S = (x.detach().to(torch.float64, copy=True) for x in given)
        self.variance = diagonal(S).mean()
        self.unit = float((self.variance + self.mu.var(correction=0)).sqrt())
        self.jitter = JITTER * self.variance
        L, failed = try_cholesky(add_diagonal(S, self.jitter))
        least = -math.inf if failed else diagonal(L).min().square()
        self.regular = bool(least > 1e5 * self.jitter)
        if least > 100 * self.jitter:
            self.root, self.entropy = L, (log_det(L) + len(L) * (1 + LOG_2PI)) / 2
            return
        values, vectors = torch.linalg.eigh(S)
        if values[0] < -1e-5 * values[-1] or values[-1] <= 0:
            raise InputError("Sigma_em must be positive semi-definite, and not zero.")
        kept = values > self.jitter / 100
        self.root = vectors[:, kept] * values[kept].sqrt()
        self.entropy = S.new_zeros(())

    def negative_kl(self, mean: Mean, kernel: Kernel, like: Tensor) -> Tensor:
        """`-KL(N(mu, Sigma) || N(m(X), k(X, X)))`; `like` has the modules' dtype."""
        return self._negative_kl(*self._deviance(mean, kernel, like))

    def fit(self, mean: Mean, kernel: Kernel) -> None:
        def objective() -> Iterator[Tensor]:
            yield self._objective(self.negative_kl(mean, kernel, self.X), mean, kernel)

        with _in_float64(self.X, mean, kernel):
            match_lengthscales(self.X, kernel)
            match_units(self.X, self.mu, mean, kernel, self.variance)
            if self.regular and _has_free_scale(kernel):
                start = deepcopy([module.state_dict() for module in (mean, kernel)])
                if self._fit_solving_for_scale(mean, kernel):
                    return
                mean.load_state_dict(start[0])
                kernel.load_state_dict(start[1])
            self._maximise(objective, mean, kernel)

    def _fit_solving_for_scale(self, mean: Mean, kernel: Kernel) -> bool:
        """A fit in a third fewer steps, and whether its result holds.

        The best factor on the kernel is known in closed form. But it scales the
        jitter too, which matters if the kernel's matrix is nearly singular.
        """
        M, factor = len(self.X), self.X.new_ones(())

        def objective() -> Iterator[Tensor]:
            distance, log_det_K = self._deviance(mean, kernel, self.X)
            factor.copy_(distance.detach() / M)
            total = self._negative_kl(M, log_det_K + M * (distance / M).log())
            yield self._objective(total, mean, kernel)

        promised = self._maximise(objective, mean, kernel)
        with torch.no_grad():
            if not 0 < factor < math.inf:
                return False
            kernel.outputscale = factor * kernel.outputscale
            total = self.negative_kl(mean, kernel, self.X)
            reached = self._objective(total, mean, kernel).item()
            return abs(reached - promised) < TOLERANCE

    def _maximise(self, objective: Objective, mean: Mean, kernel: Kernel) -> float:
        variables = variables_of(mean, self.unit) + variables_of(kernel, self.unit)
        return Optimiser(objective, variables).lbfgs(200, TOLERANCE)

    def _objective(self, negative_kl: Tensor, mean: Mean, kernel: Kernel) -> Tensor:
        offset = math.log(self.unit) if self.entropy == 0 else 0.0  # free of units
        return (negative_kl + log_hyperprior(mean, kernel)) / len(self.X) + offset

    def _deviance(
        self, mean: Mean, kernel: Kernel, like: Tensor
    ) -> tuple[Tensor, Tensor]:
        X = self.X.to(like)
        K = add_diagonal(gram(kernel, X).to(self.X), self.jitter)
        return expected_deviance(self.mu - mean(X).to(self.X), self.root, K)

    def _negative_kl(self, distance: Tensor | float, log_det_K: Tensor) -> Tensor:
        return self.entropy - (distance + log_det_K + len(self.X) * LOG_2PI) / 2


def _has_free_scale(kernel: Kernel) -> bool:
    """Whether any multiple of the kernel is allowed, and as probable as any other."""
    return (
        type(kernel) is ScaleKernel
        and kernel.raw_outputscale.requires_grad
        and type(kernel.raw_outputscale_constraint) is Positive
        and not kernel._priors
    )


def fit_kernel_to_em_prior(
    mean_module: Mean,
    covar_module: Kernel,
    X_ref: Tensor,
    mu_em: Tensor,
    Sigma_em: Tensor,
) -> None:
    """Update the modules to minimise `KL(N(mu_em, Sigma_em) || N(m(X), k(X, X)))`.

    Hyperpriors, constraints and frozen parameters hold, at any outcome scale.

    Args:
        mean_module: The mean m, changed in place.
        covar_module: The kernel k, changed in place.
        X_ref: `M x d` points X.
        mu_em: `M` means.
        Sigma_em: An `M x M` covariance, which may be singular.
    """
    target = Target(X_ref, mu_em, Sigma_em)
    check_modules(mean_module, covar_module, target.X)
    target.fit(mean_module, covar_module)


class KLPriorFitMLL(SelfFittingMLL):
    """The objective of `fit_kernel_to_em_prior`, for `fit_gpytorch_mll`.

    Its value is the log-hyperprior of the model's `mean_module` and `covar_module`
    minus the divergence. For a singular `Sigma_em` the entropy, which is constant and
    infinite, is left out. The model's training data and noise play no part. Of an
    `EMEmpiricalGaussianProcess`, the base mean and kernel are fitted.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        model: ExactGP,
        X_ref: Tensor,
        mu_em: Tensor,
        Sigma_em: Tensor,
    ) -> None:
        super().__init__(likelihood, model)
        self.target = Target(X_ref, mu_em, Sigma_em)
        check_modules(*self._base_modules(), self.target.X)

    def forward(self, *ignored: Any, **also_ignored: Any) -> Tensor:
        mean, kernel = self._base_modules()
        like = next(self.parameters(), self.target.X)
        total = self.target.negative_kl(mean, kernel, like)
        return total + log_hyperprior(mean, kernel)

    def fit(self) -> None:
        self.target.fit(*self._base_modules())

    def _base_modules(self) -> tuple[Mean, Kernel]:
        if hasattr(self.model, "em_prior"):
            return self.model.base_mean, self.model.base_kernel
        return self.model.mean_module, self.model.covar_module


@contextmanager
def _in_float64(like: Tensor, *modules: nn.Module) -> Iterator[None]:
    """Hold the user's modules in the dtype and on the device of `like` for a while."""
    before = [
        next(chain(m.parameters(), m.buffers(), [like])).detach() for m in modules
    ]
    for module in modules:
        module.to(like)
    try:
        yield
    finally:
        for module, original in zip(modules, before, strict=True):
            module.to(
                original.device,
                original.dtype if original.is_floating_point() else None,
            )
