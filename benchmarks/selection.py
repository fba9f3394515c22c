"""Hit rates, levels, power, speed and memory of the tools that choose a prior.

    python -m benchmarks.selection [--data FOLDER] [PART ...]

The part `loss` also times FL4Health's MkMmdLoss, if that package is installed.
"""

import argparse
import importlib
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean

import botorch_empirical as be
from benchmarks.datasets import lcbench_tasks
from benchmarks.known_priors import draw_tasks, gp_prior, with_outliers
from benchmarks.tables import print_header, print_row

KERNELS = ["rbf", "matern12", "matern52", "periodic"]
HIT_TRIALS = 200
NULL_TRIALS = 3000
POWER_TRIALS = 300
FOLDS = 5
LCBENCH_DRAWS = 6


def seconds(call: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def hits(args: argparse.Namespace) -> None:
    priors = {name: gp_prior(name) for name in KERNELS}
    print_header("Tasks", "Outliers", "MMD", "Gated log-likelihood", "Log-likelihood")
    for count, share in (10, 0), (10, 0.02), (1, 0), (1, 0.02):
        right = []
        for truth in KERNELS * (HIT_TRIALS // len(KERNELS)):
            tasks = with_outliers(draw_tasks(truth, count), share)
            result = be.compare_priors(priors, tasks)
            others = result.table[["gated_log_likelihood", "log_likelihood"]].idxmax()
            right.append([pick == truth for pick in (result.best, *others)])
        print_row(count, f"{share:.0%}", *(f"{rate:.1%}" for rate in np.mean(right, 0)))


def levels(args: argparse.Namespace) -> None:
    def check(prior: be.EMPriorContainer, seed: int) -> float:
        return be.check_prior(prior, draw_tasks()).p_value

    def two_sample(shift: float, seed: int) -> float:
        X, Y = torch.randn(100, 5), torch.randn(100, 5) + shift
        return be.mmd_test(X, Y, permutations=199, seed=seed).p_value

    null = {
        "`check_prior`, true prior": partial(check, gp_prior()),
        "`mmd_test`, one distribution": partial(two_sample, 0.0),
    }
    power = {
        "`check_prior`, spread 15% too wide": partial(check, gp_prior(spread=1.15)),
        "`check_prior`, mean off by one deviation": partial(check, gp_prior(shift=1.0)),
        "`mmd_test`, means 0.3 apart": partial(two_sample, 0.3),
    }
    print_header("Case", "Trials", "Rejected at 5%")
    for cases, trials in (null, NULL_TRIALS), (power, POWER_TRIALS):
        for name, p_value in cases.items():
            rejected = np.mean([p_value(i) <= 0.05 for i in range(trials)])
            print_row(name, trials, f"{rejected:.1%}")


def lcbench(args: argparse.Namespace) -> None:
    """Priors from 100 points of 21 or 22 tasks, judged on 30 points of 5 others."""
    tasks, rng = lcbench_tasks(args.data), np.random.default_rng(0)
    # Mirroring each task about its own mean leaves its level, so only the shape tells.
    changes = {"negated": torch.neg, "mirrored": lambda Y: 2 * Y.mean() - Y}
    wins: dict[str, list[bool]] = {name: [] for name in changes}
    rejections: dict[str, list[bool]] = {name: [] for name in ("true", *changes)}
    for fold in range(FOLDS):
        history = [
            task.sample(100, rng).dataset()
            for i, task in enumerate(tasks)
            if i % FOLDS != fold
        ]
        priors = {"true": be.fit_prior(history, progress=False)}
        for name, change in changes.items():
            changed = [be.ExperimentDataset(t.X, change(t.Y)) for t in history]
            priors[name] = be.fit_prior(changed, progress=False)
        for _ in range(LCBENCH_DRAWS):
            new = [task.sample(30, rng).dataset() for task in tasks[fold::FOLDS][:5]]
            mmd = be.compare_priors(priors, new).table["mmd"]
            for name in changes:
                wins[name].append(mmd["true"] < mmd[name])
            for name, prior in priors.items():
                rejections[name].append(be.check_prior(prior, new).p_value <= 0.05)
    print_header("History", "Outranked by the true one", "Rejected at 5%")
    for name, rejected in rejections.items():
        outranked = f"{sum(wins[name])} of {len(rejected)}" if name in wins else ""
        print_row(name, outranked, f"{sum(rejected)} of {len(rejected)}")


def loss_costs(peer: str | None, n: int) -> list[float]:
    """Seconds for forward, forward and backward, and the weights; then peak MB."""
    torch.manual_seed(0)
    gammas = 100 * 2 ** torch.arange(-3.5, 1.1, 0.25)
    if peer:
        loss = importlib.import_module(peer).MkMmdLoss(torch.device("cpu"), gammas)
    else:
        loss = be.MkMmdLoss(gammas)
    X, Y = torch.randn(n, 50, requires_grad=True), torch.randn(n, 50) + 0.2
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    calls = (
        lambda: loss(X, Y),
        lambda: loss(X, Y).backward(),
        lambda: loss.optimize_betas(X.detach(), Y),
    )
    times = [seconds(call, 1 if n > 2048 else 2) for call in calls]
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [*times, growth / (1e6 if sys.platform == "darwin" else 1e3)]


def loss(args: argparse.Namespace) -> None:
    cases = [(None, 2048), (None, 20_000)]
    try:
        importlib.import_module(args.peer)
        cases.insert(0, (args.peer, 2048))
    except ImportError as error:
        print(f"\nFL4Health is left out: {error}")
    print_header("Loss", "Rows", "Forward", "With backward", "Weights", "Added memory")
    for peer, n in cases:
        # A fresh process for each case, because peak memory never falls.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            *times, megabytes = pool.apply(loss_costs, (peer, n))
        cells = (f"{t:.3f} s" for t in times)
        print_row("FL4Health" if peer else "ours", n, *cells, f"{megabytes:.0f} MB")


def speed(args: argparse.Namespace) -> None:
    def task(n: int) -> be.ExperimentDataset:
        X = torch.rand(n, 4, dtype=torch.float64)
        y = (4 * X + torch.randn(4)).sin().sum(-1) + 0.1 * torch.randn(n)
        return be.ExperimentDataset(X, y[:, None])

    histories = [[task(60) for _ in range(12)] for _ in range(5)]
    kernel, Z = ScaleKernel(MaternKernel()), torch.rand(256, 4)
    kinds = {
        "EM priors": [
            be.pretrain_em_prior(history, ConstantMean(), kernel, 0.01, Z)
            for history in histories
        ],
        "`EmpiricalPrior`s": [be.fit_prior(h, progress=False) for h in histories],
    }
    equal = [task(200) for _ in range(30)]
    ragged = with_outliers([task(n) for n in range(125, 275, 5)])
    print_header(
        "`compare_priors`, 5 priors", "30 tasks of 200", "Ragged, with outliers"
    )
    for kind, priors in kinds.items():
        compare = partial(be.compare_priors, dict(zip("abcde", priors, strict=True)))
        print_row(
            kind, *(f"{seconds(partial(compare, t)):.2f} s" for t in (equal, ragged))
        )


PARTS = {part.__name__: part for part in (hits, levels, lcbench, loss, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, help="the folder that holds LCBenchLite")
    parser.add_argument("--peer", default="fl4health.losses.mkmmd_loss")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for name in args.parts or PARTS:
        torch.manual_seed(0)
        PARTS[name](args)


if __name__ == "__main__":
    main()
