"""Optuna's samplers beside ours, on tuning tasks that none of them has seen.

    python -m benchmarks.samplers [--suite SUITE] [--history KIND] [--seeds N]
    python -m benchmarks.samplers --scaling

`mlp` trains the networks of `make_example_history` for real, and `boosting` trains
boosted trees on the same tasks. `lcbench` replaces training by a gradient-boosted fit
to each task's 2000 recorded runs, and `lcbench-nearest` by the nearest of those runs.

A task's history is one study of 50 trials on each task that derives from another data
set. They are random trials or, with `--history tpe`, those of Optuna's default sampler.
`--history pruned` adds Optuna's default pruner, in the suites that train for real.

Regret is 0 at the best value that any run found and 1 at the median random trial.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import optuna
import pandas as pd
import torch
from optuna.samplers import GPSampler, RandomSampler, TPESampler
from sklearn.base import RegressorMixin
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss
from sklearn.neighbors import KNeighborsRegressor

from benchmarks import make_example_history as mlp
from benchmarks.datasets import LCBENCH_INPUTS, lcbench_tasks
from benchmarks.tables import print_header, print_row
from botorch_empirical import Categorical, Float, Integer, SearchSpace, read_history
from botorch_empirical.examples import MLP_TUNING
from botorch_empirical.integrations.optuna import EmpiricalSampler, prior_from_studies

TRIALS = 30
PAST_TRIALS = 50
ENQUEUED = 5
REPORTS = 0.1, 0.25, 0.5  # the shares of its training after which a trial may be pruned
OURS = "EmpiricalSampler"
BOOSTING = SearchSpace(
    [
        Float("learning_rate", 0.01, 1, log=True),
        Integer("n_estimators", 4, 40, log=True),
        Integer("max_depth", 1, 8),
        Integer("min_samples_leaf", 1, 40, log=True),
        Float("subsample", 0.3, 1),
        Float("max_features", 0.05, 0.7, log=True),
    ]
)


@dataclass(frozen=True)
class Problem:
    """A loss to minimise, the median of random trials on it, and a past study of it."""

    source: object  # the data set that it derives from
    space: SearchSpace
    loss: Callable[..., float]  # of the settings and, if it trains, a share of that
    median: float
    study: optuna.Study


def distributions(space: SearchSpace) -> dict:
    def convert(p):
        if isinstance(p, Categorical):
            return optuna.distributions.CategoricalDistribution(p.choices)
        if isinstance(p, Integer):
            return optuna.distributions.IntDistribution(p.low, p.high, p.log)
        return optuna.distributions.FloatDistribution(p.low, p.high, p.log)

    return {p.name: convert(p) for p in space}


def recorded_study(space: SearchSpace, rows: pd.DataFrame, values) -> optuna.Study:
    study, ranges = optuna.create_study(), distributions(space)
    study.add_trials(
        optuna.create_trial(params=params, distributions=ranges, value=float(value))
        for params, value in zip(rows.to_dict("records"), values, strict=True)
    )
    return study


def mlp_problems(seed: int, data: str | None) -> Iterator[Problem]:
    history = read_history(MLP_TUNING, minimize="log_loss", parameters=mlp.SPACE)
    random = np.random.default_rng(seed)
    for name, X, y in mlp.tasks():
        task, loss = history[name], partial(mlp.held_out_loss, X, y)
        rows = random.permutation(len(task.X))[:PAST_TRIALS]
        study = recorded_study(mlp.SPACE, mlp.SPACE.decode(task.X[rows]), task.Y[rows])
        yield Problem(_source(name), mlp.SPACE, loss, task.Y.median().item(), study)


def boosting_problems(seed: int, data: str | None) -> Iterator[Problem]:
    random = np.random.default_rng(seed)
    for name, X, y in mlp.tasks():
        loss = partial(_boosting_loss, X, y)
        rows = BOOSTING.quantile(random.random((PAST_TRIALS, len(BOOSTING))))
        values = list(map(loss, rows.to_dict("records")))
        study = recorded_study(BOOSTING, rows, values)
        yield Problem(_source(name), BOOSTING, loss, np.median(values), study)


def lcbench_problems(nearest: bool, seed: int, data: str | None) -> Iterator[Problem]:
    space = SearchSpace([Float(name, 0, 1) for name in LCBENCH_INPUTS])
    random = np.random.default_rng(seed)
    for i, task in enumerate(lcbench_tasks(data)):
        X, y = task.sample(PAST_TRIALS, random)
        study = recorded_study(space, pd.DataFrame(X, columns=space.names), -y)
        loss = partial(_predict, _surrogate(nearest, i, data))
        yield Problem(i, space, loss, np.median(-task.y), study)


def with_tpe_study(problem: Problem, seed: int, reports=()) -> Problem:
    study = optuna.create_study(sampler=TPESampler(seed=seed))
    for _ in range(PAST_TRIALS):
        trial = study.ask(distributions(problem.space))
        for step, share in enumerate(reports):
            trial.report(problem.loss(trial.params, share), step)
            if trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, problem.loss(trial.params))
    return replace(problem, study=study)


def _source(name: str) -> str:
    return name.partition("_")[0]


def _boosting_loss(
    X: np.ndarray, y: np.ndarray, params: dict, share: float = 1.0
) -> float:
    X_train, X_test, y_train, y_test = mlp.split(X, y)
    params = params | {"n_estimators": math.ceil(share * params["n_estimators"])}
    model = GradientBoostingClassifier(**params, random_state=0).fit(X_train, y_train)
    return log_loss(y_test, model.predict_proba(X_test))


@cache
def _surrogate(nearest: bool, task: int, data: str | None) -> RegressorMixin:
    X, y = lcbench_tasks(data)[task]
    model = (
        KNeighborsRegressor(1)
        if nearest
        else HistGradientBoostingRegressor(random_state=0)
    )
    return model.fit(X, -y)


def _predict(model: RegressorMixin, params: dict) -> float:
    return model.predict([[params[name] for name in LCBENCH_INPUTS]]).item()


def run(
    space: SearchSpace, loss: Callable, sampler, enqueued=()
) -> tuple[np.ndarray, float]:
    """The best loss after each trial, and the median seconds of trials 11 onwards."""
    study, ranges = optuna.create_study(sampler=sampler), distributions(space)
    for params in enqueued:
        study.enqueue_trial(params)
    losses, seconds = [], []
    for _ in range(TRIALS):
        start = time.perf_counter()
        trial = study.ask(ranges)
        seconds.append(time.perf_counter() - start)
        losses.append(loss(trial.params))
        study.tell(trial, losses[-1])
    return np.fmin.accumulate(losses), float(np.median(seconds[10:]))


def compare(
    problem: Problem, past: list[optuna.Study], seed: int
) -> dict[str, tuple[np.ndarray, float]]:
    picked = np.random.default_rng(seed).permutation(len(past))[:ENQUEUED]
    best_past = [past[i].best_params for i in picked]
    prior = prior_from_studies(past, progress=False)
    tune = partial(run, problem.space, problem.loss)
    return {
        OURS: tune(EmpiricalSampler(prior, seed=seed)),
        "TPESampler": tune(TPESampler(seed=seed)),
        "GPSampler": tune(GPSampler(seed=seed)),
        f"GPSampler, {ENQUEUED} past best enqueued": tune(
            GPSampler(seed=seed), best_past
        ),
        "RandomSampler": tune(RandomSampler(seed=seed)),
    }


def print_regrets(suite: Callable, args: argparse.Namespace) -> None:
    losses, seconds, medians, seeds = [], [], [], args.seeds
    for seed in range(seeds):
        problems = list(suite(seed, args.data))
        if args.history != "random":
            first = 1000 * seed + 500  # no past study shares a seed with a new one
            reports = REPORTS if args.history == "pruned" else ()
            problems = [
                with_tpe_study(p, i, reports) for i, p in enumerate(problems, first)
            ]
        for task, problem in enumerate(problems[: args.tasks]):
            past = [p.study for p in problems if p.source != problem.source]
            results = compare(problem, past, 1000 * seed + task)
            losses.append([curve for curve, _ in results.values()])
            seconds.append([time for _, time in results.values()])
            medians.append(problem.median)
    curves = np.reshape(losses, (seeds, -1, len(results), TRIALS))
    best = np.nanmin(curves, axis=(0, 2, 3), keepdims=True)
    regret = (curves - best) / (np.reshape(medians, (seeds, -1, 1, 1)) - best)
    regret = np.median(np.nan_to_num(regret, nan=np.inf), axis=(0, 1))
    print(f"Median regret over {curves.shape[1]} tasks and {seeds} seed(s)")
    print_header("Sampler", "1", "5", "10", "30 trials", "We match that at", "ms each")
    for name, curve, each in zip(results, regret, np.median(seconds, 0), strict=True):
        reached = np.flatnonzero(regret[0] <= curve[-1]) + 1
        matched = "" if name == OURS else next(iter(reached), f"over {TRIALS}")
        figures = (f"{curve[n - 1]:.3f}" for n in (1, 5, 10, 30))
        print_row(name, *figures, matched, f"{1000 * each:.0f}")


def print_scaling() -> None:
    """The time of a suggestion against the number of past studies of 30 trials."""
    space = SearchSpace([Float(f"x{i}", 0, 1) for i in range(5)])
    random = np.random.default_rng(0)

    def new_loss() -> Callable:
        centre, weights = random.normal(0.6, 0.1, 5), random.lognormal(0, 0.5, 5)
        return lambda X: np.sqrt((np.asarray(X) - centre) ** 2 @ weights)

    target, priors, fits = new_loss(), {}, {}
    for count in 10, 100, 1000:
        tables = [space.quantile(random.random((30, 5))) for _ in range(count)]
        past = [recorded_study(space, rows, new_loss()(rows)) for rows in tables]
        start = time.perf_counter()
        priors[count] = prior_from_studies(past, progress=False)
        fits[count] = time.perf_counter() - start

    seconds: dict[int, list[float]] = {count: [] for count in priors}
    for seed in range(7):  # the sizes take turns, so that a busy spell slows them alike
        for count, prior in priors.items():
            sampler = EmpiricalSampler(prior, seed=seed)
            seconds[count].append(
                run(space, lambda p: target([*p.values()]), sampler)[1]
            )
    print_header("Past studies", "Fit, s", "Suggestion, ms")
    for count, fit in fits.items():
        print_row(count, f"{fit:.1f}", f"{1000 * np.median(seconds[count]):.0f}")


def main() -> None:
    suites = {
        "mlp": mlp_problems,
        "boosting": boosting_problems,
        "lcbench": partial(lcbench_problems, False),
        "lcbench-nearest": partial(lcbench_problems, True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=suites, default="mlp")
    parser.add_argument(
        "--history", choices=["random", "tpe", "pruned"], default="random"
    )
    parser.add_argument("--tasks", type=int, help="by default all")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--data", help="a folder that holds LCBenchLite")
    parser.add_argument("--scaling", action="store_true")
    args = parser.parse_args()
    if args.history == "pruned" and args.suite.startswith("lcbench"):
        parser.error("the LCBench suites have no intermediate values to prune by")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    torch.set_num_threads(1)
    if args.scaling:
        print_scaling()
    else:
        print_regrets(suites[args.suite], args)


if __name__ == "__main__":
    main()
