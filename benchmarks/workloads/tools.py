"""The command line, start-up included, Optuna, Ax and the plots."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import optuna
from ax.api.client import Client
from ax.api.configs import RangeParameterConfig
from matplotlib.figure import Figure
from optuna.trial import create_trial

import botorch_empirical as be
from benchmarks.workloads import CommandPeak, Run, Workload, at_sizes
from benchmarks.workloads.histories import D, bowls, curve_values, curves, table
from benchmarks.workloads.workflow import fitted_prior, named_prior
from botorch_empirical import plotting
from botorch_empirical.integrations import ax as ax_tools
from botorch_empirical.integrations import optuna as optuna_tools

NAMES = [f"x{j}" for j in range(D)]
SPACE = dict.fromkeys(NAMES, optuna.distributions.FloatDistribution(0, 1))
# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
COMMANDS = {
    "fit": "runs.csv --maximize score -o fitted",
    "suggest": "a --observed new.csv",
    "compare": "a b --data runs.csv",
    "report": "a --data runs.csv",
}


def python(*words: str) -> Run:
    line = [sys.executable, "-c", LAUNCHER, sys.executable, *words]
    return lambda: CommandPeak(int(subprocess.check_output(line)))


command = partial(python, "-m", "botorch_empirical")


def command_on_files(name: str, tasks: int, rows: int) -> Run:
    table(tasks, rows).to_csv("runs.csv", index=False)
    table(1, rows).drop(columns="task").to_csv("new.csv", index=False)
    if name != "fit":
        prior = named_prior()
        prior.save("a")
        prior.save("b")
    return command(name, *COMMANDS[name].split())


def runs(data: be.ExperimentDataset) -> Iterator[tuple[dict[str, float], float]]:
    for x, y in zip(data.X.tolist(), data.Y[:, 0].tolist(), strict=True):
        yield dict(zip(NAMES, x, strict=True)), y


def study(data: be.ExperimentDataset, sampler=None) -> optuna.Study:
    result = optuna.create_study(direction="maximize", sampler=sampler)
    result.add_trials(
        create_trial(params=x, distributions=SPACE, value=y) for x, y in runs(data)
    )
    return result


def from_studies(tasks: int, rows: int) -> Run:
    studies = [study(data) for data in bowls(tasks, rows)]
    return partial(optuna_tools.prior_from_studies, studies, progress=False)


def export_studies(tasks: int, rows: int) -> Run:
    studies = [study(data) for data in bowls(tasks, rows)]
    return lambda: [past.trials_dataframe() for past in studies]


def ask(make_sampler, seen: int) -> Run:
    current = study(*bowls(1, seen), make_sampler())
    return lambda: current.tell(current.ask(SPACE), 60.0)


def curve_study(trials: int, steps: int = 30) -> optuna.Study:
    result = optuna.create_study(direction="maximize")
    for curve in curve_values(trials, steps)[..., 0].tolist():
        result.add_trial(
            create_trial(value=curve[-1], intermediate_values=dict(enumerate(curve)))
        )
    return result


def from_curves(trials: int) -> Run:
    return partial(
        optuna_tools.curve_prior_from_studies, [curve_study(trials)], progress=False
    )


def export_curves(trials: int) -> Run:
    return partial(curve_study(trials).trials_dataframe, ["intermediate_values"])


def prune(make_pruner, trials: int) -> Run:
    current, pruner = curve_study(trials), make_pruner()
    trial = current.ask()
    for step, value in enumerate(curve_values(1, 30)[0, :8, 0].tolist()):
        trial.report(value, step)
    return partial(pruner.prune, current, current.trials[-1])


def client(data: be.ExperimentDataset, strategy=None) -> Client:
    result = Client(random_seed=0)
    ranges = [RangeParameterConfig(name, (0.0, 1.0), "float") for name in NAMES]
    result.configure_experiment(ranges)
    result.configure_optimization("score")
    if strategy is None:
        result.configure_generation_strategy(
            initialization_budget=1, initialize_with_center=False
        )
    else:
        result.set_generation_strategy(strategy)
    for x, y in runs(data):
        result.complete_trial(result.attach_trial(x), {"score": y})
    return result


def from_experiments(tasks: int, rows: int) -> Run:
    clients = [client(data) for data in bowls(tasks, rows)]
    return partial(ax_tools.prior_from_experiments, clients, progress=False)


def export_experiments(tasks: int, rows: int) -> Run:
    clients = [client(data) for data in bowls(tasks, rows)]
    return lambda: [past.summarize() for past in clients]


def next_trial(with_prior: bool, seen: int) -> Run:
    strategy = ax_tools.empirical_strategy(named_prior()) if with_prior else None
    current = client(*bowls(1, seen), strategy)
    return lambda: current.complete_trial(*current.get_next_trials(1), {"score": 60.0})


def plots(tasks: int, rows: int) -> Run:
    prior = fitted_prior(tasks, rows)
    comparison = be.compare_priors({"a": prior, "b": prior}, bowls(3, rows))

    def run() -> None:
        axes = Figure().subplots(4)
        plotting.plot_modes(prior, ax=axes[0])
        plotting.plot_calibration(prior, ax=axes[1])
        plotting.plot_convergence(prior, ax=axes[2])
        plotting.plot_comparison(comparison, ax=axes[3])

    return run


def extrapolation(tasks: int, steps: int) -> Run:
    prior = be.fit_prior(curves(tasks, steps), progress=False)
    seen = range(1, 6), curve_values(1, steps)[0, :5]
    return lambda: plotting.plot_extrapolation(prior, *seen, ax=Figure().subplots())


def workloads() -> Iterator[Workload]:
    tasks, trials = "{} tasks of {}", "{:,} trials"
    bare = "Python's start alone", partial(python, "-c", "")
    yield Workload("botorch-empirical --help", "", partial(command, "--help"), *bare)
    floor = "import botorch alone", lambda *_: python("-c", "import botorch")
    for name in COMMANDS:
        sizes, ours = [(10, 20), (20, 60)], partial(command_on_files, name)
        title = f"botorch-empirical {name}"
        yield from at_sizes(title, tasks, sizes, ours, *floor, first_only=True)

    sampler = partial(ask, lambda: optuna_tools.EmpiricalSampler(named_prior()))
    gp = "GPSampler", partial(ask, partial(optuna.samplers.GPSampler, seed=0))
    pruner = partial(prune, lambda: optuna_tools.EmpiricalPruner(from_curves(50)()))
    median = "MedianPruner", partial(prune, optuna.pruners.MedianPruner)
    export = "trials_dataframe alone"
    builds = from_studies, export, export_studies
    yield from at_sizes("prior_from_studies", tasks, [(10, 20), (20, 60)], *builds)
    yield from at_sizes("EmpiricalSampler", trials, [(10,), (200,)], sampler, *gp)
    builds = from_curves, export, export_curves
    yield from at_sizes("curve_prior_from_studies", trials, [(50,), (1000,)], *builds)
    yield from at_sizes("EmpiricalPruner", trials, [(10,), (2000,)], pruner, *median)

    builds = from_experiments, "summarize alone", export_experiments
    yield from at_sizes("prior_from_experiments", tasks, [(4, 10), (10, 30)], *builds)
    builds = partial(next_trial, True), "Ax's default", partial(next_trial, False)
    yield from at_sizes("EmpiricalNode", trials, [(10,), (60,)], *builds)

    for name, build in {
        "the four plots of a prior": plots,
        "plot_extrapolation": extrapolation,
    }.items():
        yield from at_sizes(name, tasks, [(10, 20), (20, 60)], build)
