"""From a table to the next experiment."""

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
from benchmarks.workloads import Run, Workload, at_sizes, naive
from benchmarks.workloads.estimators import INDUCING, pickled, save_and_load
from benchmarks.workloads.histories import (
    D,
    bowls,
    modules,
    points,
    standardised,
    table,
)
from benchmarks.workloads.protocol import NOISE, PEER, PEER_NAME

PLAIN = "SingleTaskGP, refitted"


def fitted_prior(tasks: int = 10, rows: int = 30) -> be.EmpiricalPrior:
    return fit(tasks, rows)()


def named_prior() -> be.EmpiricalPrior:
    history = be.read_history(table(10, 30), maximize="score")
    return be.fit_prior(history, progress=False)


def plain_gp(data: be.ExperimentDataset) -> SingleTaskGP:
    model = SingleTaskGP(data.X, data.Y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


def read(reader, tasks: int, rows: int) -> Run:
    table(tasks, rows).to_csv("runs.csv", index=False)
    return partial(reader, "runs.csv")


def fit(tasks: int, rows: int) -> Run:
    return partial(be.fit_prior, bowls(tasks, rows), progress=False)


def peer_fit(tasks: int, rows: int) -> Run:
    history = standardised(bowls(tasks, rows), PEER)

    def run() -> None:
        mean, kernel = modules()
        naive.fit_pooled(history, mean, kernel, NOISE)
        with torch.no_grad():
            PEER.pretrain_em_prior(history, mean, kernel, NOISE, points(INDUCING))

    return run


def code(rows: int) -> Run:
    runs = table(1, rows)
    space = be.read_history(runs, maximize="score").space
    return lambda: space.decode(space.encode(runs))


def suggest_rows(seen: int, q: int) -> Run:
    return partial(be.suggest, named_prior(), table(1, seen), q=q)


def plain_predict(seen: int, count: int) -> Run:
    (new,), X = bowls(1, seen), points(count, 1)
    return lambda: torch.no_grad()(plain_gp(new).posterior)(X).mean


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


def workloads() -> Iterator[Workload]:
    tasks, candidates = "{:,} tasks of {:,}", "{} seen, {:,} candidates"
    ours = partial(read, partial(be.read_history, maximize="score"))
    theirs = "pandas.read_csv alone", partial(read, pd.read_csv)
    yield from at_sizes("read_history", tasks, [(10, 30), (1000, 200)], ours, *theirs)
    name = "SearchSpace, encode and decode"
    yield from at_sizes(name, "{:,} rows", [(30,), (200_000,)], code)
    theirs = f"pooled fit, then EM ({PEER_NAME}, M = {INDUCING})", peer_fit
    yield from at_sizes("fit_prior", tasks, [(10, 30), (25, 100)], fit, *theirs)
    name, sizes = "condition and posterior", [(5, 100), (200, 10_000)]
    yield from at_sizes(name, candidates, sizes, predict, PLAIN, plain_predict)
    label, sizes = "{} seen, q = {}", [(5, 1), (100, 4)]
    for name, build in {"suggest": suggest, "suggest, by name": suggest_rows}.items():
        yield from at_sizes(name, label, sizes, build, PLAIN, plain_suggest)
    sizes = [(5, 100), (100, 20_000)]
    yield from at_sizes("suggest", candidates, sizes, choose, PLAIN, plain_choose)
    name, sizes = "EmpiricalPrior, save and load", [(10, 30), (20, 100)]
    ours, theirs = (partial(f, fitted_prior) for f in (save_and_load, pickled))
    yield from at_sizes(name, tasks, sizes, ours, "torch.save", theirs)
