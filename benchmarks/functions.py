"""Continuous search in batches, on shifted and scaled Branin and Hartmann functions."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import pandas as pd
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor

from botorch_empirical import ExperimentDataset, fit_prior, suggest

BATCH, BATCHES = 4, 6
PAST_TASKS = 8
FAMILIES = {
    "Branin": (Branin(negate=True), 24),
    "Hartmann 6": (Hartmann(negate=True), 48),
}

type Step = Callable[[Tensor, Tensor], Tensor]


def draw_task(base: Branin | Hartmann) -> tuple[Callable[[Tensor], Tensor], float]:
    """A function on the unit cube, and its highest value.

    Inputs shift by up to 0.1 of their range, and outcomes by a level and a factor.
    """
    shift = 0.2 * torch.rand(base.dim, dtype=torch.float64) - 0.1
    level, scale = 10 * torch.randn(()).item(), torch.randn(()).mul(0.5).exp().item()

    def evaluate(X: Tensor) -> Tensor:
        raw = torch.lerp(base.bounds[0], base.bounds[1], X - shift)
        return level - scale * base._evaluate_true(raw).unsqueeze(-1)

    return evaluate, level + scale * base.optimal_value


def sobol(n: int, d: int) -> Tensor:
    return torch.quasirandom.SobolEngine(d, scramble=True).draw(n, dtype=torch.float64)


def next_batch(acquisition: qLogExpectedImprovement, d: int) -> Tensor:
    box = torch.tensor([[0.0] * d, [1.0] * d], dtype=torch.float64)
    options = {"maxiter": 30}
    return optimize_acqf(acquisition, box, BATCH, 4, 512, options, sequential=True)[0]


def with_suggest(history: list[ExperimentDataset], box: Tensor) -> Step:
    return partial(suggest, fit_prior(history, box, progress=False), q=BATCH)


def with_own_loop(history: list[ExperimentDataset], box: Tensor) -> Step:
    prior = fit_prior(history, box, progress=False)

    def step(X: Tensor, Y: Tensor) -> Tensor:
        model = prior.condition(X, Y)
        acquisition = qLogExpectedImprovement(
            model, model.target_score, posterior_transform=model.score_transform
        )
        return next_batch(acquisition, X.shape[1])

    return step


def with_botorch(history: list[ExperimentDataset], box: Tensor, transfer: bool) -> Step:
    """A Sobol batch first. For `MultiTaskGP`, each task is standardised by itself."""
    d, fitted = box.shape[1], {}

    def step(X: Tensor, Y: Tensor) -> Tensor:
        if not len(X):
            return sobol(BATCH, d)
        tasks = [ExperimentDataset(X, Y), *(history if transfer else [])]
        values = [(t.Y - t.Y.mean()) / t.Y.std() for t in tasks]
        if transfer:
            rows = [
                torch.nn.functional.pad(t.X, (0, 1), value=i)
                for i, t in enumerate(tasks)
            ]
            model = MultiTaskGP(
                torch.cat(rows), torch.cat(values), -1, output_tasks=[0]
            )
        else:
            model = SingleTaskGP(X, values[0])
        for name, parameter in model.named_parameters():  # a warm start
            parameter.data = fitted.get(name, parameter.data)
        mll = ExactMarginalLogLikelihood(model.likelihood, model)
        fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 50}})
        if transfer:
            fitted.update({name: p.data for name, p in model.named_parameters()})
        return next_batch(qLogExpectedImprovement(model, values[0].max()), d)

    return step


METHODS = {
    "suggest": with_suggest,
    "own loop": with_own_loop,
    "SingleTaskGP": partial(with_botorch, transfer=False),
    "MultiTaskGP": partial(with_botorch, transfer=True),
}


def run(family: str, method: str, seed: int) -> dict[str, float]:
    """Regret is 0 at the optimum, and 1 at the median of the function or below."""
    torch.manual_seed(seed)
    base, rows = FAMILIES[family]
    designs = [sobol(rows, base.dim) for _ in range(PAST_TASKS)]
    history = [ExperimentDataset(X, draw_task(base)[0](X)) for X in designs]
    evaluate, best = draw_task(base)
    median, start = evaluate(sobol(1024, base.dim)).median(), time.perf_counter()
    box = torch.tensor([[0.0] * base.dim, [1.0] * base.dim], dtype=torch.float64)
    step, X = METHODS[method](history, box), box[:0]
    for _ in range(BATCHES):
        X = torch.cat([X, step(X, evaluate(X))])
    found = evaluate(X)[:, 0].cummax(0).values[BATCH - 1 :: BATCH]
    regret = ((best - found) / (best - median)).clamp_max(1)
    return {
        "regret": regret[1:].mean().item(),
        "final regret": regret[-1].item(),
        "seconds": time.perf_counter() - start,
    }


def study(runs: int, methods: list[str]) -> pd.DataFrame:
    """Means and standard errors. `regret` averages the batches after the first."""
    with warnings.catch_warnings(action="ignore"):
        results = {
            (family, method, seed): run(family, method, seed)
            for family in FAMILIES
            for method in methods
            for seed in range(runs)
        }
    table = pd.DataFrame(results).T.groupby(level=[0, 1], sort=False)
    return table.agg(["mean", "sem"]).drop(columns=("seconds", "sem"))
