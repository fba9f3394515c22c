"""The likelihood of the history under an EM prior, as a function of the kernel."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.draws import seeded
from botorch_empirical.em.base import Moments, gram
from botorch_empirical.em.engine import run_em
from botorch_empirical.em.folds import fold_masks
from botorch_empirical.em.inducing import InducingLayout, features_at
from botorch_empirical.em.layout import build_layout, refuse_too_many
from botorch_empirical.em.scaling import outcome_unit
from botorch_empirical.em.search import Optimiser
from botorch_empirical.em.statistics import Layout
from botorch_empirical.em.subsets import Subsets, subsets_at
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import (
    add_diagonal,
    interpolation_root,
    whiten,
    whiten_covariance,
)
from botorch_empirical.learning.base import SelfFittingMLL
from botorch_empirical.learning.parameters import log_hyperprior, variables_of
from botorch_empirical.models.em_gp import EMEmpiricalGaussianProcess

TOLERATED_LOSS = 0.03  # of held-out log-likelihood per observation


def observed_log_likelihoods(
    batches: Iterable[Subsets],
    mean: Mean,
    kernel: Kernel,
    Z: Tensor,
    moments: Moments,
    noise: Tensor | float,
    additive: Kernel | None = None,
) -> Iterator[Tensor]:
    """Each batch's log-density, with `moments` interpolated from Z by the kernel."""
    L = interpolation_root(gram(kernel, Z))
    weights = whiten(L, (moments.mu - mean(Z))[:, None])[:, 0]
    excess = add_diagonal(whiten_covariance(L, moments.Sigma), -1)
    for batch in batches:
        features = features_at(kernel, Z, L, batch.X)
        latent = gram(kernel, batch.X).baddbmm(features @ excess, features.mT)
        if additive is not None:
            latent = latent + gram(additive, batch.X)
        yield batch.log_likelihood(mean(batch.X) + features @ weights, latent, noise)


class EMEmpiricalMarginalLogLikelihood(SelfFittingMLL):
    """The log-likelihood of all past tasks plus the hyperpriors, per observation.

    For a pretrained model, mu and Sigma stay fixed. For one built from `datasets=`,
    every call runs EM again and gradients flow through it; `eval()`, with which
    `fit_gpytorch_mll` ends, then stores the last estimates in the model. The new
    task's observations play no part.

    Args:
        likelihood: The model's likelihood, whose noise the past tasks share.
        model: The model to fit.
        datasets: The past tasks. By default those that the prior was learned from,
            which a prior loaded from a file no longer has.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        model: EMEmpiricalGaussianProcess,
        datasets: Iterable[ExperimentDataset] | None = None,
    ) -> None:
        if not isinstance(model, EMEmpiricalGaussianProcess):
            raise InputError(
                "model must be an EMEmpiricalGaussianProcess, "
                f"not {type(model).__name__}."
            )
        super().__init__(likelihood, model)
        history = model.em_prior.datasets if datasets is None else datasets
        if history is None:
            raise InputError("A loaded prior holds no history. Pass it as datasets=.")
        self.tasks = pack(history)
        d, found = model.X_inducing.shape[-1], self.tasks.X.shape[-1]
        if found != d:
            raise InputError(
                f"The datasets have {found} columns, but the prior has {d}."
            )

    def forward(self, *ignored: Any, **also_ignored: Any) -> Tensor:
        return torch.stack(list(self._terms())).sum()

    def fit(self) -> None:
        """Maximise. Through EM there may be no maximum, as EM can learn each task by
        heart, so steps that harm the prediction of held-out tasks are refused.
        """
        unit = outcome_unit(self.tasks)
        guarded = self.model.em_options is not None and len(self.tasks) > 1
        best = -math.inf

        def objective() -> Iterator[Tensor]:
            nonlocal best
            if guarded:
                score = self._held_out_score()
                best = max(best, score)
                if score < best - TOLERATED_LOSS:
                    yield torch.tensor(-math.inf)
                    return
            yield from self._terms()
            yield torch.tensor(math.log(unit))  # free of units

        if guarded:  # the noise would reach the refusal before the kernel has moved
            noise = set(self.likelihood.parameters())
            others = [v for v in variables_of(self, unit) if v.parameter not in noise]
            Optimiser(objective, others).lbfgs(max_iter=50, tolerance=1e-5)
        Optimiser(objective, variables_of(self, unit)).lbfgs(
            max_iter=100, tolerance=1e-6
        )

    def train(self, mode: bool = True) -> Self:
        if self.training and not mode and self.model.em_options is not None:
            with torch.no_grad():
                self.model.set_prior(*self._moments(self._layout()))
        return super().train(mode)

    @torch.no_grad()
    def _held_out_score(self) -> float:
        layout, total, rows = self._layout(), 0.0, 0
        generator = seeded()
        for mask in fold_masks(len(self.tasks), generator, layout.Z):
            seen = (~mask).to(layout.Z)
            moments, _ = run_em(layout, self.model.em_options, weights=seen)
            each = layout.distances(moments).log_likelihood(layout.sizes)
            total += float(each[mask].sum())
            rows += int(layout.sizes[mask].sum())
        return total / rows

    def _terms(self) -> Iterator[Tensor]:
        model, layout = self.model, self._layout()
        moments, rows = self._moments(layout), len(self.tasks.X)
        additive = model.covar_module.additive
        if additive is None and not isinstance(layout, InducingLayout):
            yield layout.distances(moments).log_likelihood(layout.sizes).sum() / rows
        else:
            tasks = self._history()
            refuse_too_many(int(tasks.sizes.max()), "rows in a task", "Give some.")
            batches = (*subsets_at(tasks, r).split() for r in tasks.batches())
            prior = model.base_mean, model.base_kernel, layout.Z, moments, layout.noise
            for term in observed_log_likelihoods(batches, *prior, additive):
                yield term / rows
        yield layout.Z.new_zeros(()) + log_hyperprior(self) / rows

    def _layout(self) -> Layout:
        model, noise = self.model, self.model.em_prior.likelihood_noise
        if isinstance(self.likelihood, GaussianLikelihood):
            noise = self.likelihood.noise.mean()
        Z = model.X_inducing
        return build_layout(
            self._history(), model.base_mean, model.base_kernel, noise.to(Z), Z
        )

    def _moments(self, layout: Layout) -> Moments:
        prior = self.model.em_prior
        if self.model.em_options is None:
            return Moments(
                prior.mu_inducing.to(layout.Z), prior.Sigma_inducing.to(layout.Z)
            )
        return run_em(layout, self.model.em_options)[0]

    def _history(self) -> Tasks:
        """The tasks in the model's dtype and on its device."""
        tasks, Z = self.tasks, self.model.X_inducing
        Yvar = None if tasks.Yvar is None else tasks.Yvar.to(Z)
        return Tasks(tasks.X.to(Z), tasks.Y.to(Z), Yvar, tasks.sizes.to(Z.device))
