"""From a table to the next experiment."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import pandas as pd
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from gpytorch import ExactMarginalLogLikelihood

import botorch_empirical as be
from benchmarks.workloads import Run, Workload, at_sizes
from benchmarks.workloads.histories import D, bowls, points, table

PLAIN = "SingleTaskGP, refitted"


def fitted_prior() -> be.EmpiricalPrior:
    return be.fit_prior(bowls(10, 30), progress=False)


def plain_gp(data: be.ExperimentDataset) -> SingleTaskGP:
    model = SingleTaskGP(data.X, data.Y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def read(reader, tasks: int, rows: int) -> Run:
    table(tasks, rows).to_csv("runs.csv", index=False)
    return partial(reader, "runs.csv")


def fit(tasks: int, rows: int) -> Run:
    return partial(be.fit_prior, bowls(tasks, rows), progress=False)


def predict(seen: int, count: int) -> Run:
    prior, (new,), X = fitted_prior(), bowls(1, seen), points(count, 1)
    return torch.no_grad()(lambda: prior.condition(new.X, new.Y).posterior(X).mean)


def suggest(seen: int, q: int) -> Run:
    prior, (new,) = fitted_prior(), bowls(1, seen)
    return partial(be.suggest, prior, new.X, new.Y, q=q)


def plain_suggest(seen: int, q: int) -> Run:
    (new,), bounds = bowls(1, seen), torch.tensor([[0.0] * D, [1.0] * D]).double()

    def run() -> None:
        model = plain_gp(new)
        score = (
            LogExpectedImprovement(model, new.Y.max())
            if q == 1
            else qLogNoisyExpectedImprovement(model, new.X)
        )
        optimize_acqf(
            score, bounds, q, num_restarts=10, raw_samples=512, sequential=True
        )

    return run


def choose(seen: int, count: int) -> Run:
    prior, (new,) = fitted_prior(), bowls(1, seen)
    return partial(be.suggest, prior, new.X, new.Y, candidates=points(count))


def plain_choose(seen: int, count: int) -> Run:
    (new,), X = bowls(1, seen), points(count)
    return lambda: optimize_acqf_discrete(
        LogExpectedImprovement(plain_gp(new), new.Y.max()), 1, X
    )


def save_and_load(tasks: int, rows: int) -> Run:
    prior = fit(tasks, rows)()
    return lambda: (prior.save("prior"), be.EmpiricalPrior.load("prior"))


def workloads() -> Iterator[Workload]:
    tasks, candidates = "{:,} tasks of {:,}", "{} seen, {:,} candidates"
    ours, theirs = (
        partial(read, partial(be.read_history, maximize="score")),
        partial(read, pd.read_csv),
    )
    yield from at_sizes(
        "read_history",
        tasks,
        [(10, 30), (1000, 200)],
        ours,
        "pandas.read_csv alone",
        theirs,
    )
    yield from at_sizes("fit_prior", tasks, [(10, 30), (25, 100)], fit)
    yield from at_sizes(
        "condition and posterior", candidates, [(5, 100), (200, 10_000)], predict
    )
    yield from at_sizes(
        "suggest", "{} seen, q = {}", [(5, 1), (100, 4)], suggest, PLAIN, plain_suggest
    )
    yield from at_sizes(
        "suggest", candidates, [(5, 100), (100, 20_000)], choose, PLAIN, plain_choose
    )
    yield from at_sizes(
        "EmpiricalPrior, save and load", tasks, [(10, 30), (20, 100)], save_and_load
    )
