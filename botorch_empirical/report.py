"""One self-contained HTML page about a prior."""

import base64
import io
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from botorch_empirical import plotting
from botorch_empirical.curves.family import CurveFamily
from botorch_empirical.data.history import History, Sources, as_names
from botorch_empirical.selection.check import check_prior
from botorch_empirical.selection.compare import check_named
from botorch_empirical.workflow.named import ExhaustedError
from botorch_empirical.workflow.prior import EmpiricalPrior
from botorch_empirical.workflow.suggest import suggest
from botorch_empirical.workflow.tables import compare_on_table, read_for

MAX_PANELS = 12
NARROW_CHOICES = 8  # more of them get the whole width of the page
SUGGESTIONS = 3
WORST_TASKS = 10
# Text stays text in the images, and the same prior gives the same page.
_SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "botorch_empirical"}


def render_report(
    priors: Mapping[str, EmpiricalPrior],
    data: Sources | None = None,
    task: str | None = None,
) -> str:
    """The page's HTML. It loads nothing and runs no script.

    Args:
        priors: The prior to describe under its name, then any to compare it with.
        data: New runs on which to check and compare them, as for `read_history`.
        task: Their task column.
    """
    check_named(priors, "prior")
    name, prior = next(iter(priors.items()))
    space, record = plotting.space_of(prior), plotting.convergence_of(prior)
    wide = [p.name for p in space if len(getattr(p, "choices", ())) > NARROW_CHOICES]
    page: dict[str, Any] = {
        "wide": wide,
        "curves": isinstance(prior.family, CurveFamily),
        "name": name,
        "prior": prior,
        "outcomes": as_names(prior.outcome),
        "space": space,
        "modes": {
            p.name: _image(plotting.plot_modes, prior, p.name, wide=p.name in wide)
            for p in space.parameters[:MAX_PANELS]
        },
    }
    if not page["curves"]:
        page["suggestions"] = _first_suggestions(prior)
    if prior.held_out is not None:
        page["calibration"] = _image(plotting.plot_calibration, prior)
    if record is not None and record.iterations > 1:
        page["convergence"] = _image(plotting.plot_convergence, prior)
    if data is not None:
        page |= _on_new_runs(prior, read_for(prior, data, task))
    if data is not None and len(priors) > 1:
        page["comparison"] = comparison = compare_on_table(priors, data, task)
        page["ranking"] = _image(plotting.plot_comparison, comparison)

    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["table"] = _table
    template = files("botorch_empirical").joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(page)


def _first_suggestions(prior: EmpiricalPrior) -> pd.DataFrame:
    try:
        rows = suggest(prior, q=SUGGESTIONS)
    except ExhaustedError:
        rows = suggest(prior)
    if prior.space is None:
        rows = plotting.space_of(prior).decode(rows)
    return rows.fillna("").set_axis(range(1, len(rows) + 1))


def _on_new_runs(prior: EmpiricalPrior, runs: History) -> dict[str, Any]:
    check = check_prior(prior, runs)
    worst = check.to_dataframe().head(WORST_TASKS)
    page = {"check": check, "worst": worst.rename(lambda i: f"task {runs.tasks[i]}")}
    page["check_calibration"] = _image(plotting.plot_calibration, check)
    if isinstance(prior.family, CurveFamily):
        curve = max(runs, key=lambda data: len(data.X))
        start = curve.X[:, 0].argsort()[: max(1, len(curve.X) // 4)]
        steps = runs.space.decode(curve.X[start]).iloc[:, 0]
        page["curve"] = _image(
            plotting.plot_extrapolation, prior, steps, curve.Y[start]
        )
    return page


def _image(plot: Callable[..., object], *arguments: Any, wide: bool = False) -> str:
    size = (13, 4.5) if wide else (4.4, 3.2)
    figure, svg = Figure(figsize=size, layout="constrained"), io.BytesIO()
    plot(*arguments, ax=figure.add_subplot())
    with matplotlib.rc_context(_SVG):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _table(table: pd.DataFrame) -> str:
    """HTML, in which pandas has escaped the cells."""
    flat = table.rename_axis(index=None, columns=None)
    return flat.to_html(float_format="{:.4g}".format, border=0, justify="unset")
