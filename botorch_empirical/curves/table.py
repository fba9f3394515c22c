"""From a history of curves to a table with a column for each knot."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.curves.grid import Grid
from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import permutation
from botorch_empirical.em.points import distinct_rows

MAX_TASKS = 2500  # bounds the time of a fit
MAX_ROWS = 2_000_000
LONGEST_KEPT = 100
MAX_KNOTS = 128  # twice as many for complete curves, which need no imputation
MAX_JOINT_KNOTS = 384
MAX_IRREGULAR_KNOTS = 32
RARE_GAPS = 0.05
DIVERGED = 10  # times the distance from the median that most curves stay within


class CurveTable(NamedTuple):
    """K curves at the M knots of `grid`, with NaN where a value is missing."""

    grid: Grid
    Y: Tensor
    Yvar: Tensor | None

    def of_output(self, output: int) -> CurveTable:
        own = self.grid.output == output
        grid = Grid(self.grid.steps[own], self.grid.output[own] * 0)
        Yvar = None if self.Yvar is None else self.Yvar[:, own]
        return CurveTable(grid, self.Y[:, own], Yvar)


def subsample(
    tasks: Tasks, generator: torch.Generator, limit: int = MAX_TASKS
) -> Tasks:
    """At most `limit` random tasks, and the few that reach furthest."""
    limit = min(limit, max(LONGEST_KEPT, MAX_ROWS * len(tasks) // len(tasks.X)))
    if len(tasks) <= limit:
        return tasks
    order = permutation(len(tasks), generator, tasks.X)
    ends = task_maximum(tasks, tasks.X)[order, 0]
    keep = torch.zeros_like(tasks.sizes, dtype=torch.bool)
    keep[order[:limit]] = True
    keep[order[ends.argsort(descending=True, stable=True)[:LONGEST_KEPT]]] = True
    return tasks.select(keep)


def by_step(tasks: Tasks) -> Tasks:
    """The same tasks, each with its rows in order of step."""
    return tasks.reordered(tasks.order_by(tasks.X[:, 0]))


def task_maximum(tasks: Tasks, values: Tensor) -> Tensor:
    """`K x m` maxima of `N x m` values."""
    return torch.segment_reduce(values, "max", lengths=tasks.sizes)


def centre_and_reach(tasks: Tasks) -> tuple[Tensor, Tensor]:
    """Each output's median, and how far from it four curves in five stay."""
    centre = tasks.Y.nanmedian(0).values
    furthest = task_maximum(tasks, (tasks.Y - centre).abs().nan_to_num())
    furthest = furthest.where(furthest > 0, torch.nan)
    return centre, furthest.nanquantile(0.8, dim=0, interpolation="lower")


def standardised(tasks: Tasks, centre: Tensor, reach: Tensor) -> Tasks:
    """Outcomes in units of `reach`, with NaN from where an output diverges."""
    Y = (tasks.Y - centre) / reach
    Yvar = None if tasks.Yvar is None else tasks.Yvar / reach**2
    wild = (Y.abs() > DIVERGED).long()
    so_far = wild.cumsum(0)
    sound = so_far == (so_far - wild)[tasks.starts][tasks.task]
    return Tasks(tasks.X, Y.where(sound, torch.nan), Yvar, tasks.sizes)


def cut_at(table: CurveTable, tasks: Tasks, ends: Tensor) -> tuple[CurveTable, Tasks]:
    """Both without the values at or after each task's end, of `K x 1` steps."""
    Y = table.Y.where(table.grid.steps < ends, torch.nan)
    rows = tasks.Y.where(ends[tasks.task] > tasks.X, torch.nan)
    return table._replace(Y=Y), replace(tasks, Y=rows)


def tabulate(tasks: Tasks) -> CurveTable:
    """The table of tasks that are sorted `by_step`."""
    outputs = tasks.Y.shape[1]
    knots, values, variances = [], [], []
    for output in range(outputs):
        rows = tasks.Y[:, output].isfinite().nonzero()[:, 0]
        x, task = tasks.X[rows, 0], tasks.task[rows]
        knots.append(choose_knots(x, len(tasks), outputs))
        cell, source, y = _snap(knots[-1], task, x, tasks.Y[rows, output])
        empty = y.new_full((len(tasks), len(knots[-1])), torch.nan)
        Y = empty.put(cell, y)
        values.append(_without_rare_gaps(Y) if tasks.Yvar is None else Y)
        if tasks.Yvar is not None:
            variances.append(empty.put(cell, tasks.Yvar[rows[source], output]))
    owner = torch.repeat_interleave(tasks.sizes.new_tensor([len(k) for k in knots]))
    Yvar = torch.cat(variances, 1) if variances else None
    return CurveTable(Grid(torch.cat(knots), owner), torch.cat(values, 1), Yvar)


def _without_rare_gaps(Y: Tensor) -> Tensor:
    """Bridge the odd missing report, which would cost EM its fastest path."""
    reached = Y.isfinite().flip(1).cummax(1).values.flip(1)
    if (reached & Y.isnan()).sum() > RARE_GAPS * reached.sum():
        return Y
    return filled(Y).where(reached, torch.nan)


def choose_knots(x: Tensor, curves: int, outputs: int) -> Tensor:
    """The distinct steps or, of too many, a choice that is denser at the start."""
    steps = distinct_rows(x[:, None])[0][:, 0].sort().values
    shared, complete = len(x) >= 3 * len(steps), len(x) >= 0.95 * curves * len(steps)
    limit = min(MAX_KNOTS * (2 if complete else 1), MAX_JOINT_KNOTS // outputs)
    if shared and len(steps) <= limit:
        return steps
    if complete or len(x) >= 10 * len(steps):
        count = limit if complete else limit * 3 // 4
    else:
        count = min(limit, MAX_IRREGULAR_KNOTS, max(6, len(x) // 16))
    level = torch.linspace(0, 1, count, dtype=x.dtype, device=x.device) ** 1.5
    by_rank = steps[(level * (len(steps) - 1)).round().long()]
    wanted = (by_rank + steps[0].lerp(steps[-1], level)) / 2
    return steps[_nearest(steps, wanted).unique()]


def _nearest(knots: Tensor, x: Tensor) -> Tensor:
    return torch.bucketize(x, (knots[1:] + knots[:-1]) / 2)


def _snap(
    knots: Tensor, task: Tensor, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each task and knot with rows near it: its cell, the nearest row, a value.

    The row's value is moved to the knot along the slope between its neighbours, which
    leaves its noise much as it was.
    """
    knot = _nearest(knots, x)
    cell, offset = task * len(knots) + knot, knots[knot] - x
    cells, group = cell.unique_consecutive(return_inverse=True)
    least = torch.segment_reduce(offset.abs(), "min", lengths=torch.bincount(group))
    rows = torch.arange(len(x), device=x.device)
    nearest = rows.where(offset.abs() == least[group], len(x))
    row = torch.full_like(cells, len(x)).scatter_reduce(0, group, nearest, "amin")

    place = torch.arange(len(row), device=x.device)
    before, after = (row[(place + step).clamp(0, len(row) - 1)] for step in (-1, 1))
    before, after = (
        other.where(task[other] == task[row], row) for other in (before, after)
    )
    fraction = (offset[row] / (x[after] - x[before])).nan_to_num().clamp(-1, 1)
    return cells, row, y[row] + fraction * (y[after] - y[before])


def filled(Y: Tensor) -> Tensor:
    """A `K x M` table with gaps bridged and ends carried on. Empty rows are 0."""
    M, seen = Y.shape[1], Y.isfinite()
    column = torch.arange(M, device=Y.device).expand_as(Y)
    before = column.where(seen, -1).cummax(1).values
    after = column.where(seen, M).flip(1).cummin(1).values.flip(1)
    before, after = before.where(before >= 0, after), after.where(after < M, before)
    before, after = before.clamp(0, M - 1), after.clamp(0, M - 1)
    fraction = (column - before).to(Y) / (after - before).clamp_min(1)
    return Y.gather(1, before).lerp(Y.gather(1, after), fraction).nan_to_num()


def effective_count(Y: Tensor) -> float:
    """How many independent curves `K x M` are worth, if neighbours overlap."""
    centred = Y - Y.mean(0)
    total = centred.square().sum().clamp_min(1e-300)
    correlation = max(0.0, float((centred[1:] * centred[:-1]).sum() / total))
    return max(1.0, len(Y) * (1 - correlation) / (1 + correlation))


def padded(tasks: Tasks) -> tuple[Tensor, Tensor, Tensor | None]:
    """X, Y and Yvar as one batch, with NaN outcomes after each task's last row.

    X is `n x 1` if all tasks follow the longest one's steps, and else `K x n x 1`.
    """
    steps = tasks.longest_inputs()

    def spread(values: Tensor, empty: Tensor) -> Tensor:
        table = empty.expand(len(tasks), len(steps), values.shape[1]).clone()
        table[tasks.task, tasks.position] = values
        return table

    nan = steps.new_tensor(torch.nan)
    X = steps if tasks.are_prefixes_of(steps) else spread(tasks.X, steps)
    Yvar = None if tasks.Yvar is None else spread(tasks.Yvar, nan)
    return X, spread(tasks.Y, nan), Yvar
