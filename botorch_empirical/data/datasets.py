"""One past task as users give it, and all of them as the estimators read them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from botorch_empirical.errors import InputError

CHUNK_ELEMENTS = 2**22  # the most entries that one batch of task matrices may hold
SMALL_ELEMENTS = 2**14  # `cat` takes its fast path for results of this size


@dataclass(frozen=True, eq=False, slots=True)
class ExperimentDataset:
    """The observations of one task.

    Attributes:
        X: `n x d` inputs.
        Y: `n x m` outcomes. With several outputs, NaN marks a missing one.
        Yvar: `n x m` known noise variances, if any.
    """

    X: Tensor
    Y: Tensor
    Yvar: Tensor | None = None

    def __post_init__(self) -> None:
        rows, shape = _shape("X", self.X)[0], _shape("Y", self.Y)
        if rows != shape[0]:
            raise InputError(f"X has {rows} rows, but Y has {shape[0]}.")
        if self.Yvar is not None and _shape("Yvar", self.Yvar) != shape:
            raise InputError(
                f"Yvar has shape {tuple(self.Yvar.shape)}, "
                f"but Y has shape {tuple(shape)}."
            )


def _shape(name: str, value: object) -> torch.Size:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, not {type(value).__name__}.")
    shape = value.shape
    if len(shape) != 2 or not shape[1]:
        raise InputError(
            f"{name} must have one row for each observation and at least one "
            f"column, but its shape is {tuple(shape)}."
        )
    return shape


@dataclass(frozen=True, eq=False)
class Tasks:
    """K checked tasks, laid end to end in float64 so that no step loops over them.

    Attributes:
        X: `N x d` inputs.
        Y: `N x m` outcomes.
        Yvar: `N x m` noise variances, NaN where unknown; None if all are unknown.
        sizes: The `K` row counts, each positive.
    """

    X: Tensor
    Y: Tensor
    Yvar: Tensor | None
    sizes: Tensor

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def y(self) -> Tensor:
        """The `N` values of the only output."""
        return self.Y[:, 0]

    @cached_property
    def starts(self) -> Tensor:
        """Each task's first row."""
        return self.sizes.cumsum(0) - self.sizes

    @cached_property
    def task(self) -> Tensor:
        """Each row's task."""
        return torch.repeat_interleave(self.sizes)

    @cached_property
    def position(self) -> Tensor:
        """Each row's place within its task."""
        rows = torch.arange(len(self.X), device=self.X.device)
        return rows - self.starts.take(self.task)

    def rows(self, keep: Tensor) -> Tasks:
        """The rows under an `N` mask. Tasks left without a row are dropped."""
        sizes = torch.bincount(self.task[keep])
        Yvar = None if self.Yvar is None else self.Yvar[keep]
        return Tasks(self.X[keep], self.Y[keep], Yvar, sizes[sizes > 0])

    def select(self, keep: Tensor) -> Tasks:
        """The tasks under a `K` mask."""
        return self.rows(keep[self.task])

    def output(self, column: int) -> Tasks:
        """The same rows, with one column of Y."""
        Yvar = None if self.Yvar is None else self.Yvar[:, column, None]
        return Tasks(self.X, self.Y[:, column, None], Yvar, self.sizes)

    def order_by(self, values: Tensor) -> Tensor:
        """The `N` row indices that sort `N` values within each task."""
        order = values.argsort(stable=True)
        return order[self.task[order].argsort(stable=True)]

    def reordered(self, order: Tensor) -> Tasks:
        """The rows at `N` indices that keep each row within its task."""
        Yvar = None if self.Yvar is None else self.Yvar[order]
        return Tasks(self.X[order], self.Y[order], Yvar, self.sizes)

    def longest_inputs(self) -> Tensor:
        """The `n x d` inputs of the longest task."""
        size, task = self.sizes.max(0)
        return self.X[int(self.starts[task]) :][: int(size)]

    def are_prefixes_of(self, X: Tensor) -> bool:
        """Whether each task's inputs are the first rows of X."""
        return X.index_select(0, self.position).equal(self.X)

    def batches(self, width: int = 0) -> Iterator[Tensor]:
        """`b x n` row indices of tasks of equal size, every task once.

        A batch is small enough to hold `b x n x max(n, width)` numbers.
        """
        for n in self.sizes.unique().tolist():
            offsets = torch.arange(n, device=self.X.device)
            per_batch = max(1, CHUNK_ELEMENTS // (n * max(n, width)))
            for starts in self.starts[self.sizes == n].split(per_batch):
                yield starts[:, None] + offsets


def pack(
    datasets: Iterable[ExperimentDataset] | ExperimentDataset | Tasks,
    several_outputs: bool = False,
) -> Tasks:
    """Check the user's datasets and join them. `Tasks` pass through unchanged."""
    if isinstance(datasets, Tasks):
        return datasets
    listed = [datasets] if isinstance(datasets, ExperimentDataset) else list(datasets)
    X, Y, sizes = _joined(listed)
    if Y.shape[1] > 1 and not several_outputs:
        raise InputError(f"Y must have one column here, but it has {Y.shape[1]}.")
    tasks = Tasks(X, Y, None, torch.from_numpy(sizes).to(X.device))
    if not (X.sum() + Y.sum()).isfinite():  # one pass clears most histories
        _refuse(tasks, ~X.isfinite(), "X is NaN or infinite")
        unusable = Y.isinf() | Y.isnan().all(-1, keepdim=True)
        _refuse(tasks, unusable, "Y is NaN or infinite")

    known = [data.Yvar for data in listed if data.Yvar is not None]
    if not known:
        return tasks
    given = tasks.sizes.new_tensor([data.Yvar is not None for data in listed]).bool()
    given = given[tasks.task]
    Yvar = torch.full_like(Y, torch.nan)
    Yvar[given] = torch.cat(known).detach().double()
    unusable = given[:, None] & ~Y.isnan() & ~(Yvar.isfinite() & (Yvar >= 0))
    _refuse(tasks, unusable, "Yvar is negative, NaN or infinite")
    return Tasks(X, Y, Yvar, tasks.sizes)


def _joined(datasets: list[ExperimentDataset]) -> tuple[Tensor, Tensor, np.ndarray]:
    """All the rows of X and of Y in float64, and how many each task has."""
    if not datasets:
        raise InputError("There are no datasets. Give at least one task.")
    for i, data in enumerate(datasets):
        if not isinstance(data, ExperimentDataset):
            raise InputError(
                f"Task {i} must be an ExperimentDataset, not {type(data).__name__}."
            )
    inputs, outcomes = [data.X for data in datasets], [data.Y for data in datasets]
    sizes = np.array([X.shape[0] for X in inputs], dtype=np.int64)
    if not sizes.all():
        raise InputError(f"Task {sizes.argmin()} has no rows. Leave it out.")
    try:
        X, Y = (_stacked(parts, int(sizes.sum())) for parts in (inputs, outcomes))
    except RuntimeError:
        _refuse_other_columns(datasets)
        raise
    return X, Y, sizes


def _stacked(parts: list[Tensor], rows: int) -> Tensor:
    """`cat`, which copies small tensors several times faster if its result is small."""
    step = SMALL_ELEMENTS * len(parts) // (rows * parts[0].shape[1])
    if step > 8:  # otherwise the second copy costs more than it saves
        starts = range(0, len(parts), step)
        with torch.inference_mode():  # or autograd would inspect each part
            parts = [torch.cat(parts[i : i + step]) for i in starts]
    return torch.cat(parts).detach().double()


def _refuse_other_columns(datasets: list[ExperimentDataset]) -> None:
    columns = [(data.X.shape[1], data.Y.shape[1]) for data in datasets]
    for i, (d, m) in enumerate(columns):
        if (d, m) != columns[0]:
            raise InputError(
                f"Task {i} has {d} input and {m} outcome columns, "
                f"but task 0 has {columns[0][0]} and {columns[0][1]}."
            ) from None


def _refuse(tasks: Tasks, bad: Tensor, problem: str) -> None:
    if bad.any():
        row = bad.any(-1).nonzero()[0, 0]
        raise InputError(
            f"{problem} in task {int(tasks.task[row])}, row {int(tasks.position[row])}."
        )


def row_noise(Yvar: Tensor | None, noise: Tensor | float) -> Tensor | float:
    """Each row's known noise variance, or `noise` where it has none."""
    return noise if Yvar is None else torch.where(Yvar.isnan(), noise, Yvar)
