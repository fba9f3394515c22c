"""What scoring asks of a prior, and how an EM prior answers."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset, Tasks, pack
from botorch_empirical.data.history import History
from botorch_empirical.draws import normal, seeded, uniform
from botorch_empirical.em.container import EMPriorContainer
from botorch_empirical.errors import InputError
from botorch_empirical.gaussian import add_diagonal, cholesky
from botorch_empirical.models.em_gp import prior_modules
from botorch_empirical.selection.sequential import (
    Forecasts,
    MomentsAt,
    gaussian_forecasts,
)

LEAST_SORTED_ROWS = 6  # fewer are often in order by chance


@runtime_checkable
class Candidate(Protocol):
    """A prior that can be scored, such as an `EmpiricalPrior`."""

    def forecasts(self, tasks: Tasks) -> Forecasts:
        """Each row's prediction from the earlier rows of its task alone."""

    def draws(self, X: Tensor, count: int, seed: int) -> Tensor:
        """`count x n` noisy outcomes of new tasks at `n x d` inputs."""

    def spectrum(self) -> Tensor:
        """The eigenvalues of the covariance at the reference points, over the noise."""


type Prior = Candidate | EMPriorContainer
type Datasets = Iterable[ExperimentDataset] | ExperimentDataset | Tasks


class EMCandidate:
    """An `EMPriorContainer` as a `Candidate`."""

    def __init__(self, prior: EMPriorContainer) -> None:
        self.prior = prior

    def forecasts(self, tasks: Tasks) -> Forecasts:
        M, d = self.prior.X_inducing.shape
        check_columns(tasks.X, d)
        return gaussian_forecasts(tasks, self.moments(tasks.X), self.noise(tasks), M)

    def draws(self, X: Tensor, count: int, seed: int) -> Tensor:
        check_columns(X, self.prior.X_inducing.shape[1])
        mean, covariance = self.moments(X)(X)
        root = cholesky(add_diagonal(covariance, self.prior.likelihood_noise.to(X)))
        return mean + normal((count, len(X)), seeded(seed), X) @ root.T

    def spectrum(self) -> Tensor:
        if not self.prior.likelihood_noise > 0:
            raise InputError("A prior without noise has no finite size in bits.")
        values = torch.linalg.eigvalsh(self.prior.Sigma_inducing)
        return values.clamp_min(0) / self.prior.likelihood_noise

    def noise(self, tasks: Tasks) -> Tensor:
        """The `N` noise variances: the known ones, else the prior's."""
        noise = self.prior.likelihood_noise.to(tasks.X).expand_as(tasks.y)
        if tasks.Yvar is None:
            return noise
        return noise.where(tasks.Yvar[:, 0].isnan(), tasks.Yvar[:, 0])

    def moments(self, like: Tensor) -> MomentsAt:
        """The mean and the dense covariance as one function of the inputs."""
        mean, kernel = (module.to(like) for module in prior_modules(self.prior))

        def moments(X: Tensor) -> tuple[Tensor, Tensor]:
            features = kernel.basis(X)
            embedding = kernel.embed(X, features)
            return mean.from_features(X, features), kernel.between(embedding, embedding)

        return moments


def as_candidate(prior: Prior) -> Candidate:
    """The prior behind the one interface that this package uses."""
    if isinstance(prior, EMPriorContainer):
        return EMCandidate(prior)
    if isinstance(prior, Candidate):
        return prior
    raise InputError(
        "A prior must be an EmpiricalPrior or an EMPriorContainer, "
        f"not {type(prior).__name__}."
    )


def pack_for(prior: Prior, datasets: Datasets) -> Tasks:
    """The tasks, with any named parameters encoded as the prior encodes them."""
    tasks, space = pack(datasets), getattr(prior, "space", None)
    if space is None or not isinstance(datasets, History):
        return tasks
    try:
        return replace(tasks, X=datasets.space.recode(tasks.X, space))
    except InputError as error:
        raise InputError(
            f"{error} Read the runs with read_history(..., parameters=prior.space)."
        ) from error


def fair_order(tasks: Tasks) -> Tensor:
    """`N` row indices that shuffle each task which was sorted by its outcome.

    In that order a row's place gives its outcome away. A curve may well only rise.
    """
    shuffle = _monotone(tasks, tasks.y) & (tasks.sizes >= LEAST_SORTED_ROWS)
    if tasks.X.shape[1] == 1:
        shuffle &= ~_monotone(tasks, tasks.X[:, 0])
    return tasks.order_by(
        uniform(len(tasks.X), seeded(), tasks.X) * shuffle[tasks.task]
    )


def _monotone(tasks: Tasks, values: Tensor) -> Tensor:
    steps = (values - values.roll(1)) * (tasks.position > 0)
    least, most = (
        torch.segment_reduce(steps, end, lengths=tasks.sizes) for end in ("min", "max")
    )
    return (least < 0) != (most > 0)


def check_columns(X: Tensor, d: int) -> None:
    """Refuse inputs of another width than the prior's."""
    if X.shape[-1] != d:
        raise InputError(f"X has {X.shape[-1]} columns, but the prior has {d}.")
