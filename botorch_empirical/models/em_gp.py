"""The BoTorch model of a prior that EM has learned."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self

import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.em.pretrain import pretrain_em_prior
from botorch_empirical.errors import InputError
from botorch_empirical.models.basis import (
    Basis,
    LookupBasis,
    TrainableBasis,
    frozen_copy,
)
from botorch_empirical.models.folded import Folded, fold
from botorch_empirical.models.gp import PriorGP, noise_near
from botorch_empirical.models.modules import EmpiricalKernel, EmpiricalMean


class EMEmpiricalGaussianProcess(PriorGP):
    """A new task's GP under an EM prior. Nothing done to it changes the prior.

    Args:
        train_X: `batch x n x d` inputs; n may be zero.
        train_Y: `batch x n x 1` outcomes.
        em_prior: The result of `pretrain_em_prior`.
        datasets: In place of `em_prior`, the history to pretrain on. The base
            mean and kernel then stay trainable.
        mean_module: The base mean for that pretraining.
        covar_module: The base kernel for that pretraining.
        likelihood: By default Gaussian, with the prior's noise until it is fitted.
        train_Yvar: `batch x n x 1` known noise variances.
        freeze_pretrained: If False, a fit also tunes the base mean and kernel.
        learnable_inducing_points: If True, a fit also moves the reference points.
        base_covar_module: A kernel to add to the prior's. A fit tunes a copy of it.
        input_transform: Maps inputs to the units of the history.
        outcome_transform: Maps outcomes to the units of the history.
        em_options: Further arguments of `pretrain_em_prior`, with `datasets`.
    """

    _folded: Folded | None = None

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        em_prior: EMPriorContainer | None = None,
        datasets: Iterable[ExperimentDataset] | None = None,
        mean_module: Mean | None = None,
        covar_module: Kernel | None = None,
        likelihood: Likelihood | None = None,
        *,
        train_Yvar: Tensor | None = None,
        freeze_pretrained: bool = True,
        learnable_inducing_points: bool = False,
        base_covar_module: Kernel | None = None,
        input_transform: InputTransform | None = None,
        outcome_transform: OutcomeTransform | None = None,
        **em_options: Any,
    ) -> None:
        history = datasets, mean_module, covar_module
        if em_prior is None:
            if datasets is None or mean_module is None or covar_module is None:
                raise InputError(
                    "Give em_prior, or datasets with mean_module and covar_module."
                )
            em_prior = pretrain_em_prior(
                datasets, mean_module, covar_module, **em_options
            )
        elif em_options or any(given is not None for given in history):
            raise InputError(
                "em_prior is already pretrained, so leave out "
                f"{', '.join(em_options) or 'datasets, mean_module and covar_module'}."
            )
        d = em_prior.X_inducing.shape[-1]
        if input_transform is None and train_X.shape[-1] != d:
            raise InputError(
                f"train_X has {train_X.shape[-1]} columns, but the history has {d}."
            )
        fit_base = datasets is not None or not freeze_pretrained
        mean, kernel = prior_modules(em_prior, fit_base, learnable_inducing_points)
        kernel.additive = deepcopy(base_covar_module)
        noise = float(em_prior.likelihood_noise)
        if likelihood is None and train_Yvar is None:
            likelihood = noise_near(noise, train_X)
        super().__init__(
            train_X,
            train_Y,
            train_Yvar,
            mean_module=mean,
            covar_module=kernel,
            noise=noise,
            likelihood=likelihood,
            input_transform=input_transform,
            outcome_transform=outcome_transform,
        )
        self.em_prior = em_prior
        self.em_options = None if datasets is None else em_prior.options

    @classmethod
    def from_pretrained(
        cls,
        em_prior: EMPriorContainer,
        train_X: Tensor,
        train_Y: Tensor,
        likelihood: Likelihood | None = None,
        freeze_pretrained: bool = True,
        learnable_inducing_points: bool = False,
        base_covar_module: Kernel | None = None,
        **options: Any,
    ) -> Self:
        """The constructor, with the prior first. `options` are its other keywords."""
        return cls(
            train_X,
            train_Y,
            em_prior,
            likelihood=likelihood,
            freeze_pretrained=freeze_pretrained,
            learnable_inducing_points=learnable_inducing_points,
            base_covar_module=base_covar_module,
            **options,
        )

    @property
    def base_mean(self) -> Mean:
        """This model's own copy of the base mean."""
        base = self.mean_module.base
        return frozen_copy(self.em_prior.mean_module) if base is None else base

    @property
    def base_kernel(self) -> Kernel:
        """This model's own copy of the base kernel."""
        return self.covar_module.basis.kernel

    @property
    def X_inducing(self) -> Tensor:
        """This model's own copy of the reference points."""
        return self.covar_module.basis.points

    @torch.no_grad()
    def set_prior(self, mu: Tensor, Sigma: Tensor) -> None:
        """Replace this model's mean and covariance at the reference points."""
        basis = self.covar_module.basis
        if not isinstance(basis, TrainableBasis):
            mu = whitened_mean(basis, mu, self.mean_module.base)
            Sigma = whitened_covariance(basis, Sigma)
        self.mean_module.weights = mu.to(basis.points, copy=True)
        self.covar_module.covariance = Sigma.to(basis.points, copy=True)
        self._clear_cache()

    def _predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Acquisition functions ask for many t-batches, which repay a folding."""
        kernel = self.covar_module
        if (
            x.ndim > 2
            and type(kernel.basis) is Basis
            and kernel.additive is None
            and self.train_targets.shape[-1] <= len(kernel.basis.points)
            and self._caches
            and (solved := self._solved()).innovations.ndim == 2
        ):
            if self._folded is None or self._folded.source is not solved:
                noise = self._train_noise()
                self._folded = fold(self.mean_module, kernel, solved, noise)
            if self._folded.sound:
                return self._folded.predict(x)
        return super()._predict(x)


def prior_modules(
    prior: EMPriorContainer, fit_base: bool = False, fit_points: bool = False
) -> tuple[EmpiricalMean, EmpiricalKernel]:
    """An EM prior's mean and kernel, which share nothing with it.

    Args:
        prior: The EM prior.
        fit_base: Whether the base mean and kernel stay trainable.
        fit_points: Whether the reference points are trainable.
    """
    Z, mu, Sigma = prior.X_inducing, prior.mu_inducing, prior.Sigma_inducing
    if not prior.enable_interpolation:
        basis: Basis = LookupBasis(prior.covar_module, Z)
        return EmpiricalMean(basis, mu), EmpiricalKernel(basis, Sigma)
    if fit_base or fit_points:
        basis = TrainableBasis(prior.covar_module, Z, fit_base, fit_points)
        mean: EmpiricalMean = _MeanAtPoints(basis, mu, prior.mean_module)
        if fit_base:
            mean.base = deepcopy(prior.mean_module).to(Z)
        return mean, _KernelAtPoints(basis, Sigma)
    basis = Basis(prior.covar_module, Z)
    with torch.no_grad():
        weights = whitened_mean(basis, mu, prior.mean_module)
        covariance = whitened_covariance(basis, Sigma)
    mean = EmpiricalMean(basis, weights, prior.mean_module)
    return mean, EmpiricalKernel(basis, covariance)


def whitened_mean(basis: Basis, mu: Tensor, base: Mean | None) -> Tensor:
    """b = L^-1 (mu - m(Z))."""
    shift = mu if base is None else mu - base(basis.points)
    return basis.whiten(shift.unsqueeze(-1)).squeeze(-1)


def whitened_covariance(basis: Basis, Sigma: Tensor) -> Tensor:
    """C = L^-1 Sigma L^-T."""
    C = basis.whiten(basis.whiten(Sigma).mT)
    return (C + C.mT) / 2


class _MeanAtPoints(EmpiricalMean):
    """Holds mu in place of b, so that mu stays fixed while the basis is fitted."""

    def whitened_weights(self) -> Tensor:
        return whitened_mean(self.basis, self.weights, self.base)


class _KernelAtPoints(EmpiricalKernel):
    """Holds Sigma in place of C, for the same reason."""

    def whitened_covariance(self) -> Tensor:
        return whitened_covariance(self.basis, super().whitened_covariance())
