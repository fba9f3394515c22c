"""The command line. Its heavy imports are lazy, so that help is instant."""

import atexit
import gc
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
lazy import torch

import botorch_empirical as be
lazy from botorch_empirical.data.cells import category
lazy from botorch_empirical.data.delimited import to_csv
lazy from botorch_empirical.data.parameters import Parameter
lazy from botorch_empirical.data.tables import READABLE, format_of
lazy from botorch_empirical.examples import MLP_TUNING
lazy from botorch_empirical.examples.demo import run_demo
lazy from botorch_empirical.report import render_report
lazy from botorch_empirical.workflow.named import named_space
lazy from botorch_empirical.workflow.tables import compare_on_table

app = typer.Typer(
    help="Learn a prior from past experiments, and use it to choose the next one.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Prior = Annotated[Path, Argument(metavar="PRIOR", help="A file written by fit.")]
Task = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="The column that names each row's task. By default it is the one called "
        "'task'; without that, each file is one task.",
    ),
]
Seed = Annotated[int, Option(min=0, max=10**9, metavar="N", help="The random seed.")]


@app.command()
def fit(
    history: Annotated[
        list[Path],
        Argument(metavar="HISTORY", help="CSV, TSV or Parquet files, or folders."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PRIOR", help="The file to write.")
    ],
    task: Task = None,
    maximize: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The outcome; more is better.")
    ] = None,
    minimize: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The outcome; less is better.")
    ] = None,
    param: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=RANGE]",
            help="A parameter, such as rate, rate=1e-4:0.1:log, depth=1:8 or "
            "solver=sgd,adam. Repeat it for each. By default they are inferred.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column that is not a parameter. Repeatable."),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Learn a prior from tables of past runs."""
    if bool(maximize) == bool(minimize):
        raise typer.BadParameter("give either --maximize COLUMN or --minimize COLUMN.")
    _check_output(output, history)
    logging.getLogger("botorch_empirical.data.history").setLevel("ERROR")  # shown below
    past = be.read_history(
        history,
        maximize=maximize,
        minimize=minimize,
        task=task,
        parameters=[_parameter(text) for text in param] if param else None,
        ignore=ignore or (),
    )
    _say(past)
    be.fit_prior(past, seed=seed, progress=sys.stderr.isatty()).save(output)
    _say(f"Wrote {output}")


@app.command()
def suggest(
    prior: Prior,
    observed: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The new task's runs so far. A row with no outcome is pending.",
        ),
    ] = None,
    candidates: Annotated[
        Path | None, Option(metavar="FILE", help="The only rows to choose from.")
    ] = None,
    n: Annotated[int, Option("-n", min=1, metavar="N", help="How many rows.")] = 1,
    bounds: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=RANGE",
            help="Another range, such as rate=0.01:1, solver=adam,lion or depth=3. "
            "Repeatable.",
        ),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Write the settings to try next, as CSV on standard output."""
    loaded = _load(prior)
    space = named_space(loaded)
    changes = [_changed(space, text) for text in bounds] if bounds else None
    rows = be.suggest(
        loaded, observed, candidates=candidates, bounds=changes, q=n, seed=seed
    )
    for p in space:  # an empty cell means that a parameter does not apply
        chosen = rows[p.name].isna() & space.applies(p, rows)
        rows[p.name] = rows[p.name].astype(object).mask(chosen, "None")
    sys.stdout.buffer.write(to_csv(rows).encode())


@app.command()
def compare(
    priors: Annotated[
        list[Path], Argument(metavar="PRIOR", help="Files written by fit.")
    ],
    data: Annotated[
        list[Path],
        Option(metavar="TABLE", help="Runs that no prior has seen. Repeatable."),
    ],
    task: Task = None,
) -> None:
    """Rank priors by how well they predict a table of runs."""
    print(compare_on_table(_load_all(priors), data, task))


@app.command()
def report(
    priors: Annotated[
        list[Path],
        Argument(
            metavar="PRIOR", help="The prior to describe, then any to compare with."
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PAGE", help="The file to write.")
    ] = Path("report.html"),
    data: Annotated[
        list[Path] | None,
        Option(metavar="TABLE", help="New runs to check the prior on. Repeatable."),
    ] = None,
    task: Task = None,
) -> None:
    """Describe a prior in one self-contained HTML page."""
    if len(priors) > 1 and not data:
        raise typer.BadParameter("comparing several priors needs --data TABLE.")
    _check_output(output, [*priors, *(data or [])])
    output.write_text(render_report(_load_all(priors), data, task), encoding="utf-8")
    _say(f"Wrote {output}")


@app.command()
def demo(
    save_history: Annotated[
        Path | None,
        Option(metavar="FILE", help="Only write the example history, as CSV."),
    ] = None,
) -> None:
    """Tune a small neural network with and without a prior, offline."""
    if save_history is not None:
        example = MLP_TUNING.read_bytes()
        if save_history.is_file() and save_history.read_bytes() not in (example, b""):
            raise typer.BadParameter(f"{save_history} exists. Choose another name.")
        save_history.write_bytes(example)
        _say(f"Wrote {save_history}")
        return
    torch.set_num_threads(1)  # on a busy machine, idle threads slow it tenfold
    print(run_demo())


def script() -> None:
    """`main` in a process of its own, where most garbage collection is wasted."""
    gc.set_threshold(100_000)  # the imports make many objects, and free none
    atexit.register(gc.freeze)
    main()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake gives one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = app(
            arguments or ["--help"], "botorch-empirical", standalone_mode=False
        )
    except typer.TyperException as error:
        problem, status = error.format_message(), 2
    except OSError as error:
        problem = (
            f"{error.filename}: {error.strerror}" if error.filename else str(error)
        )
        status = 1
    except ModuleNotFoundError as error:
        if error.name not in ("jinja2", "matplotlib"):
            raise
        problem, status = "Reports need: pip install 'botorch_empirical[plot]'", 1
    except be.InputError as error:
        problem, status = str(error), 1
    else:
        sys.exit(status)
    _say("Error: " + " ".join(problem.splitlines()))
    sys.exit(status)


def _say(message: object) -> None:
    print(message, file=sys.stderr)


def _check_output(output: Path, inputs: list[Path]) -> None:
    """Fail before the work, not after it."""
    if output.is_dir() or not output.parent.is_dir():
        raise typer.BadParameter(f"{output} is not a file in an existing folder.")
    if output.resolve() in [path.resolve() for path in inputs]:
        raise typer.BadParameter(f"the output would overwrite the input {output}.")
    if output.exists() and format_of(output) in READABLE:  # as in: fit -o *.csv
        raise typer.BadParameter(f"the output would overwrite the table {output}.")


def _load(path: Path) -> be.EmpiricalPrior:
    if not path.exists():
        raise typer.BadParameter(f"there is no file {path}.")
    return be.EmpiricalPrior.load(path)


def _load_all(paths: list[Path]) -> dict[str, be.EmpiricalPrior]:
    return {str(path): _load(path) for path in paths}


def _range(text: str) -> tuple[str, list[Any]]:
    """`name=low:high` or `name=choice,choice` as the name and the values."""
    name, _, values = text.partition("=")
    if not values:
        raise typer.BadParameter(f"write {text!r} as NAME=LOW:HIGH or NAME=A,B.")
    return name, [category(v) for v in values.split("," if "," in values else ":")]


def _changed(space: be.SearchSpace, text: str) -> Parameter:
    """A parameter under `--bounds`. Commas list the only values, even of a number."""
    name, values = _range(text)
    if "," not in text.partition("=")[2]:
        return space.changed({name: values})[name]
    return be.Categorical(name, tuple(values))


def _parameter(text: str) -> str | Parameter:
    """A column's name, or a declaration. Bounds without a point make an integer."""
    name, _, values = text.partition("=")
    if not values:
        return name
    if "," in values or ":" not in values:
        return be.Categorical(name, tuple(_range(text)[1]))
    ends = values.removesuffix(":log").split(":")
    try:
        low, high = map(float, ends)
    except ValueError:
        raise typer.BadParameter(f"write {text!r} as NAME=LOW:HIGH[:log].") from None
    whole = all(end.lstrip("-").isdigit() for end in ends)
    return (be.Integer if whole else be.Float)(name, low, high, values.endswith(":log"))
