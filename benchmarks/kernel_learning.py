"""Ways to learn the base kernel, scored on tasks that none of them has seen.

    python -m benchmarks.kernel_learning [--data FOLDER] [--folds N]

Every task is standardised. Each fold holds out a fifth of the tasks and learns from
100 (LCBench) or 150 (DeepAR) random rows of each other task, with 64 inducing points.
The score is the log-likelihood per observation of ten sets of 50 rows of each held-out
task. Coverage is that of the 95% interval for each row, given those before it.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean

import botorch_empirical as be
from benchmarks.datasets import Task, deepar_tasks, lcbench_tasks
from benchmarks.tables import print_header, print_row
from botorch_empirical.em.points import greedy_log_det

FOLDS, INDUCING_POINTS = 5, 64
type Datasets = list[be.ExperimentDataset]


def modules(d: int) -> tuple[ConstantMean, ScaleKernel]:
    return ConstantMean().double(), ScaleKernel(MaternKernel(ard_num_dims=d)).double()


def unfitted(history: Datasets, Z: torch.Tensor) -> be.EMPriorContainer:
    return be.pretrain_em_prior(history, *modules(Z.shape[1]), inducing_points=Z)


def pooled_alone(history: Datasets, Z: torch.Tensor) -> be.EMPriorContainer:
    mean, kernel, noise, _ = be.fit_pooled(history, *modules(Z.shape[1]))
    return be.pretrain_em_prior(
        history, mean, kernel, noise, Z, 0, covariance_shrinkage=0
    )


def pooled(history: Datasets, Z: torch.Tensor) -> be.EMPriorContainer:
    mean, kernel, *_ = be.fit_pooled(history, *modules(Z.shape[1]))
    return be.pretrain_em_prior(history, mean, kernel, inducing_points=Z)


def kl_fit(history: Datasets, Z: torch.Tensor) -> be.EMPriorContainer:
    first, base = unfitted(history, Z), modules(Z.shape[1])
    be.fit_kernel_to_em_prior(*base, Z, first.mu_inducing, first.Sigma_inducing)
    return be.pretrain_em_prior(history, *base, inducing_points=Z)


def ascent(history: Datasets, Z: torch.Tensor, **options) -> be.EMPriorContainer:
    return be.coordinate_ascent_em(
        history, *modules(Z.shape[1]), inducing_points=Z, **options
    )


METHODS: dict[str, Callable[[Datasets, torch.Tensor], be.EMPriorContainer]] = {
    "EM, kernel not fitted": unfitted,
    "Pooled fit alone": pooled_alone,
    "Pooled fit, then EM": pooled,
    "EM, KL fit, EM": kl_fit,
    "Ascent, L-BFGS": ascent,
    "Ascent, Adam, points move": partial(ascent, optimize_inducing_points=True),
}


def splits(tasks: list[Task], rows: int) -> Iterator[tuple[Datasets, Datasets]]:
    rng = np.random.default_rng(0)
    tasks = [Task(t.X, (t.y - t.y.mean()) / t.y.std()) for t in tasks]
    for fold in range(FOLDS):
        history = [t for i, t in enumerate(tasks) if i % FOLDS != fold]
        yield (
            [t.sample(rows, rng).dataset() for t in history],
            [
                t.sample(50, rng).dataset()
                for t in tasks[fold::FOLDS]
                for _ in range(10)
            ],
        )


def scores(history: Datasets, held_out: Datasets) -> pd.DataFrame:
    X = torch.cat([data.X for data in history])
    Z = greedy_log_det(X, modules(X.shape[1])[1], INDUCING_POINTS)
    priors, seconds = {}, {}
    for name, method in METHODS.items():
        start = time.perf_counter()
        priors[name] = method(history, Z)
        seconds[name] = time.perf_counter() - start
    table = be.compare_priors(priors, held_out).to_dataframe()
    return table.loc[list(METHODS), ["log_likelihood", "coverage"]].assign(
        seconds=seconds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of the public data; else download it")
    parser.add_argument("--folds", type=int, default=FOLDS, choices=range(1, FOLDS + 1))
    given = parser.parse_args()
    suites = {"LCBench": (lcbench_tasks, 100), "DeepAR": (deepar_tasks, 150)}
    for name, (load, rows) in suites.items():
        folds = list(splits(load(given.data), rows))[: given.folds]
        table = sum(scores(*split) for split in folds) / len(folds)
        print_header(name, "Log-likelihood", "Coverage", "Seconds")
        for method, score, coverage, seconds in table.itertuples():
            print_row(method, f"{score:.3f}", f"{coverage:.3f}", f"{seconds:.1f}")


if __name__ == "__main__":
    main()
