"""Extrapolation, early stopping, several outputs and forecasts, on real curves.

python -m benchmarks.curves [--data FOLDER] [--seeds N] [PART ...]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import optuna
import pandas as pd
import scipy.stats
import torch
from botorch.fit import fit_gpytorch_mll
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor
from torch.distributions import LogNormal, Normal

import botorch_empirical as be
from benchmarks.datasets import Folder, learning_curves, locate
from benchmarks.tables import print_header, print_row
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.curves.fit import fit_curves
from botorch_empirical.data.datasets import pack
from botorch_empirical.workflow.contest import crps
from botorch_empirical.workflow.outputs import one_output

SIGNS = {"val_accuracy": 1, "val_cross_entropy": -1, "loss": -1}
PAIRS = [
    ("val_accuracy", "val_cross_entropy"),
    ("loss", "val_cross_entropy"),
    ("val_accuracy", "train_accuracy"),
]
EPOCHS = torch.linspace(0, 1, 50, dtype=torch.float64).unsqueeze(-1)
DRAWS = torch.Size([512])


def split(
    folder: Folder, metrics: tuple[str, ...], seed: int, size: int = 500
) -> tuple[list[be.ExperimentDataset], Tensor]:
    """A history with most curves cut off early, and `K x 50 x m` other curves."""
    rng = np.random.default_rng(seed)
    curves = np.stack([learning_curves(folder, f"Train/{m}") for m in metrics], -1)
    curves = torch.tensor(rng.permutation(curves))
    stops = np.where(rng.random(size) < 0.2, 50, rng.integers(5, 50, size))
    pairs = zip(curves, stops, strict=False)
    return [be.ExperimentDataset(EPOCHS[:n], y[:n]) for y, n in pairs], curves[size:]


def crps_and_coverage(draws: Tensor, y: Tensor) -> tuple[float, float]:
    low, high = np.quantile(draws, [0.025, 0.975], axis=0)
    return crps(draws, y).mean().item(), (
        (low <= y.numpy()) & (y.numpy() <= high)
    ).mean()


def extrapolation(args: argparse.Namespace) -> None:
    print_header("Metric", "CRPS", "Coverage", "CRPS of the last value")
    for metric in SIGNS:
        scores = []
        for seed in range(args.seeds or 3):
            history, curves = split(args.data, (metric,), seed)
            prior = be.fit_prior(history, bounds=EPOCHS[[0, -1]])
            for n in (5, 10, 20):
                seen, rest = curves[-200:, :n], curves[-200:, n:]
                model = prior.condition(EPOCHS[:n], seen)
                draws = model.posterior(EPOCHS[n:], observation_noise=True).sample(
                    DRAWS
                )
                naive = (rest - seen[:, -1:]).abs().mean()
                scores.append([*crps_and_coverage(draws, rest), naive])
        score, coverage, naive = np.mean(scores, 0)
        print_row(metric, f"{score:.4g}", f"{coverage:.1%}", f"{naive:.4g}")


def few(args: argparse.Namespace) -> None:
    """Coverage early in a run, from a handful of complete curves."""
    shown = 1, 2, 5, 20
    print_header("Past curves", *(f"Coverage after {n}" for n in shown))
    epochs = torch.arange(1.0, 51, dtype=torch.float64).unsqueeze(-1)
    for size in 6, 10:
        covered = []
        for metric, seed in product(SIGNS, range(args.seeds or 20)):
            curves = split(args.data, (metric,), seed)[1]
            history = [be.ExperimentDataset(epochs, y) for y in curves[:size]]
            prior, new = be.fit_prior(history, progress=False), curves[-100:]
            for n in shown:
                model = prior.condition(epochs[:n], new[:, :n])
                rest = model.posterior(epochs[n:], observation_noise=True)
                levels = rest.cdf(new[:, n:])
                covered.append(((levels - 0.5).abs() < 0.475).double().mean().item())
        means = np.reshape(covered, (-1, len(shown))).mean(0)
        print_row(size, *(f"{mean:.1%}" for mean in means))


def with_rule(rule: be.StopRule, runs: Tensor) -> Iterator[int]:
    """The epochs that each run gets. A run's 49 decisions are made in one call."""
    best, pick = None, max if rule.prior.maximize else min
    known = torch.ones(49, 50, dtype=torch.bool).tril()
    for run in runs:
        stop = rule.should_stop(EPOCHS[:, 0], run.where(known, torch.nan), best)
        if not stop.any():
            best = run[-1].item() if best is None else pick(best, run[-1].item())
        yield int(stop.nonzero()[0]) + 1 if stop.any() else 50


def with_pruner(make: Callable, sign: int, runs: Tensor) -> Iterator[int]:
    # Hyperband's brackets follow from the name of the study.
    name, sampler = f"{runs.sum():.6f}", optuna.samplers.RandomSampler(0)
    study = optuna.create_study(study_name=name, sampler=sampler, pruner=make())
    for run in (-sign * runs).tolist():
        trial = study.ask()
        for epoch, value in enumerate(run, 1):
            trial.report(value, epoch)
            if epoch == 50:
                study.tell(trial, value)
            elif trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        yield epoch


def stopping(args: argparse.Namespace) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruners = {
        "Hyperband": partial(optuna.pruners.HyperbandPruner, 1, 50),
        "Median": optuna.pruners.MedianPruner,
    }
    print_header("Metric", "Rule", "Epochs", "Regret", "Regret by seed")
    for metric, sign in SIGNS.items():
        results: dict[str, list] = {}
        for seed in range(args.seeds or 1):
            history, curves = split(args.data, (metric,), seed)
            rule = be.StopRule(be.fit_prior(history, maximize=sign > 0))
            methods = {"StopRule": partial(with_rule, rule)}
            methods |= {k: partial(with_pruner, v, sign) for k, v in pruners.items()}
            for runs in curves[-1000:, :, 0].split(50):
                final = sign * runs[:, -1]
                for name, method in methods.items():
                    epochs = torch.tensor(list(method(runs)))
                    gap = final.max() - final[epochs == 50].max()
                    regret = gap / (final.max() - final.quantile(0.5))
                    results.setdefault(name, []).append((epochs.sum(), regret))
        for name, values in results.items():
            epochs, regret = np.reshape(values, (-1, 20, 2)).mean(1).T
            each = ", ".join(f"{value:.3f}" for value in regret)
            print_row(
                metric, name, f"{epochs.mean():.0f}", f"{regret.mean():.3f}", each
            )


def future_crps(prior: CurveFamily, curves: Tensor, cuts: tuple) -> Tensor:
    """Each output's CRPS at every sixth epoch after its own cut."""
    seen = torch.arange(50)[:, None] < torch.tensor(cuts)
    model = prior.condition(EPOCHS, curves.where(seen, torch.nan))
    posterior = model.posterior(EPOCHS[1::6], observation_noise=True)
    scores = crps(posterior.sample(torch.Size([128])), curves[:, 1::6]).mean(0)
    return scores.where(~seen[1::6], torch.nan).nanmean(0)


def outputs(args: argparse.Namespace) -> None:
    """The joint prior's CRPS over that of one prior for each output, by split."""
    print_header(
        "Outputs",
        "Curves",
        "Both seen for 10",
        "Seen for 5, the other for 25",
        "Seen for 25, the other for 5",
        "Worst in one split",
    )
    for pair in PAIRS:
        for size in (50, 500):
            ratios = []
            for seed in range(args.seeds or 6):
                history, curves = split(args.data, pair, seed, size)
                tasks, curves = pack(history, several_outputs=True), curves[-300:]
                joint, *apart = (
                    fit_curves(part, torch.Generator().manual_seed(0))
                    for part in (tasks, one_output(tasks, 0), one_output(tasks, 1))
                )
                for cuts in (10, 10), (5, 25), (25, 5):
                    alone = [
                        future_crps(prior, curves[..., [i]], (cuts[i],))
                        for i, prior in enumerate(apart)
                    ]
                    ratios.append(future_crps(joint, curves, cuts) / torch.cat(alone))
            by_split = torch.stack(ratios).view(-1, 6).numpy()
            mean, error = by_split.mean(0), scipy.stats.sem(by_split)
            a, b, a5, b25, a25, b5 = map(
                "{:.3f} ± {:.3f}".format, mean, error, strict=True
            )
            cells = map(", ".join, (pair, (a, b), (a5, b5), (a25, b25)))
            print_row(next(cells), size, *cells, f"{by_split.max():.2f}")


def forecasters(windows: list, X: Tensor, Y: Tensor) -> Iterator[tuple[str, object]]:
    plain = be.LowRankPrior.fit(windows, noise=1e-2 * float(Y.var())).condition(X, Y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(plain.likelihood, plain))
    yield "`LowRankPrior`, noise fitted to the observed part", plain
    yield "`LowRankPrior`, defaults", be.LowRankPrior.fit(windows).condition(X, Y)
    yield (
        "`fit_prior` on every tenth window",
        be.fit_prior(windows[::10]).condition(X, Y),
    )


def forecasts(args: argparse.Namespace) -> None:
    def report(series: str, name: str, mean: Tensor, std: Tensor, y: Tensor) -> None:
        rmse, nll = (mean - y).square().mean().sqrt(), -Normal(mean, std).log_prob(y)
        print_row(series, name, f"{rmse:.3f}", f"{nll.mean():.3f}")

    print_header("Series", "Prior", "RMSE", "NLL")
    path = locate("sap500.csv", args.data)
    close = pd.read_csv(path, index_col=0, parse_dates=True)["Close"]
    windows = be.sliding_windows(np.log(close["1930":"2009"]), 252, from_zero=True)
    X, price = windows[0].X, torch.tensor(close["2010":].to_numpy()[:252, None])
    for name, model in forecasters(windows, X[:126], (price / price[0]).log()[:126]):
        with torch.no_grad():
            log = model.posterior(X[126:], observation_noise=True)
            level = LogNormal(log.mean + price[0].log(), log.variance.sqrt())
        report("S&P 500", name, level.mean, level.stddev, price[126:])

    names = ["year", "month", "day", "decimal", "ppm"]
    table = pd.read_csv(
        locate("co2_daily_mlo.csv", args.data), comment="#", names=names
    )
    ppm = table["ppm"].set_axis(pd.to_datetime(table[names[:3]]))
    for year in args.years:
        daily = ppm["1975" : str(year - 1)].resample("D").mean().interpolate()
        new = ppm[str(year) : f"{year + 8}-01-01"]
        X = torch.tensor((new.index - new.index[0]).days.to_numpy(float)[:, None])
        Y, windows = (
            torch.tensor(new.to_numpy()[:, None]),
            be.sliding_windows(daily, 3000),
        )
        for name, model in forecasters(windows, X[:1304], Y[:1304]):
            with torch.no_grad():
                future = model.posterior(X[1304:], observation_noise=True)
                moments = future.mean, future.variance.sqrt()
            report(f"CO2 from {year}", name, *moments, Y[1304:])


PARTS = {f.__name__: f for f in (extrapolation, few, stopping, outputs, forecasts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--data", help="a folder with the data; else they are fetched")
    parser.add_argument("--seeds", type=int)
    parser.add_argument(
        "--years", type=int, nargs="+", default=[2010], help="origins of CO2 forecasts"
    )
    args = parser.parse_args()
    for name in args.parts or PARTS:
        torch.manual_seed(0)
        PARTS[name](args)


if __name__ == "__main__":
    main()
