"""Ways to choose the next of a target's candidates."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from botorch.acquisition import (
    AcquisitionFunction,
    LogExpectedImprovement,
    qLogExpectedImprovement,
)
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from benchmarks.datasets import Task
from botorch_empirical import fit_prior, suggest

type Acquire = Callable[[SingleTaskGP, Tensor], AcquisitionFunction]


class Optimiser(Protocol):
    def pick(self, target: Task, seen: list[int]) -> int:
        """The next row. It may read the outcomes of the seen rows alone."""

    def model(self, observed: Task) -> SingleTaskGP: ...


class Suggest:
    """The default workflow."""

    def __init__(self, history: list[Task]) -> None:
        box = torch.tensor([[0.0], [1.0]]).expand(2, history[0].X.shape[1])
        self.prior = fit_prior(
            [task.dataset() for task in history], box, progress=False
        )

    def model(self, observed: Task) -> SingleTaskGP:
        return self.prior.condition(*observed.tensors())

    def pick(self, target: Task, seen: list[int]) -> int:
        X = torch.tensor(target.X)
        x = suggest(self.prior, *target.rows(seen).tensors(), candidates=X)
        return int((X - x).abs().sum(-1).argmin())


class OwnLoop(Suggest):
    """A user's acquisition function on `prior.condition`."""

    def __init__(self, acquire: Acquire, history: list[Task]) -> None:
        super().__init__(history)
        self.acquire = acquire

    def pick(self, target: Task, seen: list[int]) -> int:
        model = self.model(target.rows(seen))
        if not seen:
            return _best(lambda X: model.posterior(X).quantile(0.5), target, seen)
        return _best(
            self.acquire(model, torch.tensor(target.y[seen].max())), target, seen
        )


class PlainGP:
    """BoTorch's default GP: five random rows, then LogEI, refitted every five rows."""

    def __init__(self, history: list[Task]) -> None:
        self.fitted: dict[str, Tensor] = {}

    def model(self, observed: Task) -> SingleTaskGP:
        model = SingleTaskGP(*observed.tensors())
        if len(observed.y) % 5 == 0:
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            self.fitted = dict(model.named_parameters())
        for name, parameter in model.named_parameters():
            parameter.data = self.fitted[name].data
        return model

    def pick(self, target: Task, seen: list[int]) -> int:
        if len(seen) < 5:
            return int(np.setdiff1d(torch.randperm(len(target.y)), seen, True)[0])
        acquisition = LogExpectedImprovement(
            self.model(target.rows(seen)), target.y[seen].max()
        )
        return _best(acquisition, target, seen)


@torch.no_grad()
def _best(score: Callable[[Tensor], Tensor], target: Task, seen: list[int]) -> int:
    values = score(torch.tensor(target.X).unsqueeze(1)).flatten()
    values[seen] = -torch.inf
    return int(values.argmax())


def _on_scores(model: SingleTaskGP, _: Tensor) -> AcquisitionFunction:
    return LogExpectedImprovement(model, model.target_score, model.score_transform)


def _sampled(model: SingleTaskGP, best: Tensor) -> AcquisitionFunction:
    return qLogExpectedImprovement(
        model, best, SobolQMCNormalSampler(torch.Size([128]))
    )


LOOPS = {
    "LogEI on scores": partial(OwnLoop, _on_scores),
    "qLogEI on outcomes": partial(OwnLoop, _sampled),
    "LogEI on outcomes": partial(OwnLoop, LogExpectedImprovement),
}
