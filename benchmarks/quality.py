"""Regret, CRPS and coverage of the default workflow on real task families.

python -m benchmarks.quality [--data FOLDER] [--seeds 5] [--plot FILE] [STUDY ...]
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from benchmarks import functions
from benchmarks.ablations import ABLATIONS
from benchmarks.datasets import Folder, Task
from benchmarks.optimisers import LOOPS, Optimiser, PlainGP, Suggest
from benchmarks.suites import MAIN, MISLEADING, POOR_HISTORIES, Suite, altered
from botorch_empirical.workflow.contest import crps

BUDGET = 40
FIRST_COUNTED = 5
CONTEXTS = 5, 20
TEST_POINTS = 100


class Arm(NamedTuple):
    """One row of a table: a method, on these suites, under a temporary change."""

    name: str
    build: Callable[[list[Task]], Optimiser]
    suites: dict[str, Suite] = MAIN
    change: Callable[[], AbstractContextManager] = nullcontext


def main_arms() -> list[Arm]:
    suites = MAIN | {"misleading": MISLEADING}
    return [Arm("with the prior", Suggest, suites), Arm("SingleTaskGP", PlainGP)]


def poor_history_arms() -> list[Arm]:
    return [
        Arm(name, Suggest, {s: altered(suite, change) for s, suite in MAIN.items()})
        for name, change in POOR_HISTORIES.items()
    ]


STUDIES: dict[str, Callable[[], list[Arm]]] = {
    "main": main_arms,
    "loops": lambda: [Arm(name, build) for name, build in LOOPS.items()],
    "poor": poor_history_arms,
    "ablation": lambda: [Arm(n, Suggest, MAIN, c) for n, c in ABLATIONS.items()],
}


def regret_curve(optimiser: Optimiser, target: Task) -> np.ndarray:
    """0 once the best candidate is found; 1 at the median candidate or below."""
    best, seen = target.y.max(), []
    while len(seen) < BUDGET and best not in target.y[seen]:
        seen.append(optimiser.pick(target, seen))
    gap = best - np.maximum.accumulate(target.y[seen])
    regret = np.minimum(gap / (best - np.median(target.y)), 1)
    return np.pad(regret, (0, BUDGET - len(seen)))


def forecast_scores(optimiser: Optimiser, target: Task, seen: int) -> list[float]:
    """The CRPS in units of the target's spread, and the coverage of 95% intervals."""
    X, Y = target.rows(slice(-TEST_POINTS, None)).tensors()
    model = optimiser.model(target.rows(slice(seen)))
    with torch.no_grad():
        draws = model.posterior(X, observation_noise=True).rsample(torch.Size([512]))
    low, high = draws.quantile(draws.new_tensor([0.025, 0.975]), dim=0)
    spread = np.abs(target.y - np.median(target.y)).mean()
    covered = (low <= Y) & (high >= Y)
    return [crps(draws, Y).mean().item() / spread, covered.double().mean().item()]


def runs(arm: Arm, folder: Folder, seeds: int) -> Iterator[dict]:
    """One record for each target of each suite and seed."""
    for name, suite in arm.suites.items():
        for seed in range(seeds):
            torch.manual_seed(seed)
            for history, targets in suite(folder, seed):
                optimiser = arm.build(history)
                for target in targets:
                    curve = regret_curve(optimiser, target)
                    scores = [forecast_scores(optimiser, target, n) for n in CONTEXTS]
                    yield {
                        "method": arm.name,
                        "suite": name,
                        "curve": curve,
                        "regret": curve[FIRST_COUNTED - 1 :].mean(),
                        **dict(
                            zip(("crps", "coverage"), np.mean(scores, 0), strict=True)
                        ),
                    }


def summary(records: pd.DataFrame) -> pd.DataFrame:
    return records.groupby(["method", "suite"], sort=False).agg(
        regret=("regret", "mean"),
        se=("regret", "sem"),
        crps=("crps", "mean"),
        coverage=("coverage", "mean"),
    )


def regret_figure(records: pd.DataFrame) -> Figure:
    """Mean regret after each evaluation, within one standard error."""
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    axes = figure.subplots(1, len(MAIN), sharey=True)
    evaluations = np.arange(BUDGET) + 1
    for ax, suite in zip(axes, MAIN, strict=True):
        of_suite = records[records.suite == suite]
        for method, rows in of_suite.groupby("method", sort=False):
            curves = pd.DataFrame(rows.curve.tolist())
            mean, error = curves.mean(), curves.sem()
            ax.plot(evaluations, mean, label=method)
            ax.fill_between(evaluations, mean - error, mean + error, alpha=0.25)
        ax.set(title=suite, xlabel="evaluations", ylim=(0, 0.6), xlim=(1, BUDGET))
    axes[0].set_ylabel("regret")
    axes[0].legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*STUDIES, "functions"]
    parser.add_argument("studies", nargs="*", help=f"any of {names}; by default all")
    parser.add_argument("--data", help="a folder of the data; by default it is fetched")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the methods with this text")
    parser.add_argument("--plot", default="regret.png", help="for the main study")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(names):
        parser.error(f"unknown studies {sorted(unknown)}: choose from {names}")
    warnings.simplefilter("ignore")
    show = partial(pd.DataFrame.to_string, float_format="{:.4f}".format)
    for study in arguments.studies or names:
        if study == "functions":
            methods = [name for name in functions.METHODS if arguments.only in name]
            print(show(functions.study(2 * arguments.seeds, methods)), flush=True)
            continue
        tables = []
        for arm in STUDIES[study]():
            if arguments.only in arm.name:
                with arm.change():
                    tables.append(
                        pd.DataFrame(runs(arm, arguments.data, arguments.seeds))
                    )
                print(show(summary(tables[-1])), flush=True)
        if study == "main" and tables:
            regret_figure(pd.concat(tables)).savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
