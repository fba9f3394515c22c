"""Plots of priors. Each function draws on `ax`, or on new axes, and returns them."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch.models import ModelListGP
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor
lazy from matplotlib import pyplot

from botorch_empirical.data.history import as_names
from botorch_empirical.data.parameters import Categorical, Float, Integer, Parameter
from botorch_empirical.data.space import SearchSpace
from botorch_empirical.em.container import Convergence, EMPriorContainer
from botorch_empirical.errors import InputError
from botorch_empirical.ranked.family import RankedFamily
from botorch_empirical.selection.results import PriorCheck, PriorComparison
from botorch_empirical.workflow.outputs import SeparateOutputs
from botorch_empirical.workflow.prior import EmpiricalPrior
from botorch_empirical.workflow.suggest import suggest

type Prior = EmpiricalPrior | EMPriorContainer

INK, FAINT = "#1f2933", "#9aa5b1"
COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
POINTS = 100
LABEL_LENGTH = 24


@torch.no_grad()
def plot_modes(
    prior: Prior,
    parameter: str | int = 0,
    *,
    modes: int = 3,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The mean along one parameter, and the leading ways in which tasks depart from it.

    Each mode is drawn one deviation above and below the mean. The other parameters
    stay at the first suggestion.
    """
    space = space_of(prior)
    if isinstance(parameter, int) and not -len(space) <= parameter < len(space):
        raise InputError(
            f"There is no parameter {parameter}, only {len(space)} in all."
        )
    p = space[parameter] if isinstance(parameter, str) else space.parameters[parameter]
    values = _sweep(prior, p)
    X = _best_point(prior).repeat(len(values), 1)
    X[:, space.columns[p.name]] = torch.tensor(p.encode(pd.Series(values))).to(X)
    mean, covariance, unit = _moments(prior, X, output)
    variances, vectors = torch.linalg.eigh(covariance)
    shares = variances / variances.sum()

    ax, discrete = _axes(ax), isinstance(p, Categorical)
    x = np.arange(len(values)) if discrete else values
    line = "o" if discrete else "-"
    ax.plot(x, mean.cpu(), line, color=INK, linewidth=2.5, zorder=3, label="mean")
    for rank in range(1, min(modes, int((shares > 0.005).sum())) + 1):
        mode = variances[-rank].sqrt() * vectors[:, -rank]
        mode *= mode[mode.abs().argmax()].sign()
        above, below = (mean + mode).cpu(), (mean - mode).cpu()
        colour, beside = COLOURS[(rank - 1) % len(COLOURS)], x + 0.15 * rank * discrete
        label = f"mode {rank} ({shares[-rank]:.0%})"
        ax.plot(beside, above, line, color=colour, markersize=3, label=label)
        if discrete:
            ax.vlines(beside, below, above, color=colour, alpha=0.35)
        else:
            ax.plot(x, below, color=colour, alpha=0.35)
    _mark_axis(ax, p)
    return _finish(ax, p.name, unit)


def plot_calibration(
    source: EmpiricalPrior | PriorCheck, *, ax: Axes | None = None
) -> Axes:
    """How often held-out outcomes fell inside central intervals of each size.

    Args:
        source: A prior, for the tasks held out while it was fitted, or the result of
            `check_prior`, for new ones.
    """
    checked = isinstance(source, PriorCheck)
    record: Any = source if checked else getattr(source, "held_out", None)
    if record is None:
        raise InputError(
            "This prior keeps no held-out residuals. Plot check_prior(prior, datasets)."
        )
    needed = torch.erf(record.residuals.abs().cpu() / 2**0.5).sort().values.numpy()
    levels = np.linspace(0, 1, POINTS + 1)
    covered = np.searchsorted(needed, levels, side="right") / len(needed)
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color=FAINT, linestyle="--", label="ideal")
    ax.plot(levels, covered, color=COLOURS[0], linewidth=2, label="held-out")
    ax.text(0.97, 0.04, "below the line: too confident", ha="right", fontsize="small")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    return _finish(ax, "size of the interval", "outcomes inside it")


def plot_convergence(prior: Prior, *, ax: Axes | None = None) -> Axes:
    """The history's log-likelihood at each step of EM, and why EM ended."""
    record = convergence_of(prior)
    if record is None:
        raise InputError("This prior keeps no record of one EM run.")
    ending = "reached its limit of steps"
    if record.converged:
        ending = "converged"
    elif record.stopped_early:
        ending = "stopped on held-out tasks"
    ax, steps = _axes(ax), range(record.iterations)
    ax.plot(steps, record.objective, "o-", color=COLOURS[0], label=ending)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if not record.iterations:
        ax.text(0.5, 0.5, "no step to show", ha="center", transform=ax.transAxes)
        ax.set(xticks=[], yticks=[])
    return _finish(ax, "EM step", "log-likelihood per observation")


def plot_comparison(comparison: PriorComparison, *, ax: Axes | None = None) -> Axes:
    """Each prior's distance behind the best, with two standard errors either side."""
    ax, table = _axes(ax), comparison.to_dataframe()
    for place, (name, row) in enumerate(table.iterrows()):
        leading = name == comparison.best or name in comparison.tied
        colour = COLOURS[0] if leading else FAINT
        ax.errorbar(row["gap"], place, xerr=2 * row["gap_se"], fmt="o", color=colour)
    ax.axvline(0, color=FAINT, linestyle="--", linewidth=1, zorder=0)
    ax.set_yticks(range(len(table)), _labels(table.index), parse_math=False)
    ax.set_ylim(len(table) - 0.5, -0.5)
    return _finish(ax, "MMD above the best prior's (lower is better)", "")


@torch.no_grad()
def plot_extrapolation(
    prior: Prior, steps: Any, values: Any, *, output: int = 0, ax: Axes | None = None
) -> Axes:
    """A curve so far, and the median and central intervals of how it goes on.

    Args:
        prior: A prior whose only input is the step.
        steps: The `n` steps seen, in the units of the prior's input.
        values: Their `n` values, or `n x m` for several outputs. NaN is skipped.
    """
    space = space_of(prior)
    if space.bounds.shape[1] != 1:
        raise InputError("Only a prior with one input, the step, extrapolates curves.")
    (p,) = space
    x = _as_array(steps).reshape(-1)
    Y = torch.tensor(_as_array(values), device="cpu")
    Y = Y[:, None] if Y.ndim == 1 else Y
    if len(x) != len(Y):
        raise InputError(f"There are {len(x)} steps, but {len(Y)} values.")
    grid = np.unique([*_sweep(prior, p), *x])
    seen, like = Y.isfinite().any(-1), _best_point(prior)
    X, queries = (torch.tensor(p.encode(pd.Series(s))).to(like) for s in (x, grid))
    model: Any = prior.condition(X[seen], Y[seen].to(like))
    column = output
    if isinstance(model, ModelListGP):
        model, column = model.models[output], 0
    posterior = model.posterior(queries, observation_noise=True)
    levels = like.new_tensor([0.025, 0.25, 0.5, 0.75, 0.975])
    bands = posterior.quantile(levels)[..., column].cpu()

    ax = _axes(ax)
    fill = partial(ax.fill_between, grid, color=COLOURS[0], linewidth=0)
    ax.plot(x, Y[:, output], "o", color=INK, markersize=4, zorder=3, label="observed")
    ax.plot(grid, bands[2], color=COLOURS[0], label="median")
    fill(bands[1], bands[3], alpha=0.3, label="50%")
    fill(bands[0], bands[4], alpha=0.15, label="95%")
    _mark_axis(ax, p)
    return _finish(ax, p.name, _outcome(prior, output))


def space_of(prior: Prior) -> SearchSpace:
    """The prior's parameters. Unnamed ones are called x0, x1 and so on."""
    if isinstance(prior, EMPriorContainer):
        low, high = prior.X_inducing.aminmax(dim=0)
    elif prior.space is not None:
        return prior.space
    else:
        low, high = prior.bounds
    ends = zip(low.tolist(), high.tolist(), strict=True)
    return SearchSpace([Float(f"x{i}", *pair) for i, pair in enumerate(ends)])


def convergence_of(prior: Prior) -> Convergence | None:
    """The record of EM, if the prior came from a single run of it."""
    return getattr(getattr(prior, "family", prior), "convergence", None)


def _as_array(values: Any) -> np.ndarray:
    on_host = values.detach().cpu() if isinstance(values, Tensor) else values
    return np.asarray(on_host, dtype=float)


def _best_point(prior: Prior) -> Tensor:
    if isinstance(prior, EMPriorContainer):
        return prior.X_inducing[prior.mu_inducing.argmax(), None]
    if prior.bounds.shape[1] == 1:
        return prior.bounds[:1]
    best = suggest(prior)
    return prior.space.encode(best).to(prior.bounds) if prior.space else best


def _moments(prior: Prior, X: Tensor, output: int) -> tuple[Tensor, Tensor, str]:
    """The mean, the covariance across tasks, and the name of their unit."""
    family = getattr(prior, "family", None)
    if isinstance(family, SeparateOutputs):
        family = family.families[output]
    if isinstance(prior, EmpiricalPrior) and isinstance(family, RankedFamily):
        modes = family.modes_at(prior.to_unit_cube()(X))
        return modes[:, 0], modes[:, 1:] @ modes[:, 1:].T, "score (higher is better)"
    m = getattr(family, "outputs", 1)
    posterior: Any = prior.condition(X[:0], X.new_empty(0, m)).posterior(X)
    covariance = posterior.distribution.covariance_matrix[output::m, output::m]
    return posterior.mean[:, output], covariance, _outcome(prior, output)


def _outcome(prior: Prior, output: int) -> str:
    names = as_names(getattr(prior, "outcome", "outcome"))
    return names[min(output, len(names) - 1)]


def _sweep(prior: Prior, parameter: Parameter) -> np.ndarray:
    """The values at which to draw. A prior on a grid of steps is drawn on that grid."""
    if isinstance(prior, EMPriorContainer) and prior.X_inducing.shape[1] == 1:
        steps = prior.X_inducing.unique().cpu().numpy()
        return steps[:: 1 + len(steps) // (10 * POINTS)]
    if parameter.count <= POINTS or isinstance(parameter, Categorical):
        return parameter.levels()
    return parameter.quantile(np.linspace(0, 1, POINTS))


def _mark_axis(ax: Axes, parameter: Parameter) -> None:
    if isinstance(parameter, Categorical):
        labels = _labels(parameter.choices)
        ax.set_xticks(range(len(labels)), labels, parse_math=False)
        ax.set_xlim(-0.5, len(labels) - 0.3)
        if sum(map(len, labels)) > 32:
            ax.tick_params("x", labelrotation=90, labelsize="x-small")
    elif parameter.log:
        ax.set_xscale("log")
    elif isinstance(parameter, Integer):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _labels(names: Any) -> list[str]:
    """Long names lose their middle, since paths and chemicals differ at the ends."""
    half = LABEL_LENGTH // 2
    texts = map(str, names)
    return [t if len(t) <= LABEL_LENGTH else f"{t[:half]}…{t[-half:]}" for t in texts]


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    return pyplot.subplots(figsize=(5.5, 3.6), layout="constrained")[1]


def _finish(ax: Axes, x_label: str, y_label: str) -> Axes:
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", frameon=False)
    return ax
