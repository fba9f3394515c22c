"""One long series as many tasks."""

import numpy as np
import torch
from torch import Tensor

from botorch_empirical.data.datasets import ExperimentDataset
from botorch_empirical.em.checks import check_count
from botorch_empirical.errors import InputError


def sliding_windows(
    series: Tensor, length: int, stride: int = 1, from_zero: bool = False
) -> list[ExperimentDataset]:
    """Cut an evenly spaced series into tasks with the inputs 0 to `length - 1`.

    Args:
        series: `T` or `T x m` values. Steps at which all are NaN are left out.
        length: The number of steps in a window.
        stride: The number of steps from one window to the next. The last window
            ends with the series.
        from_zero: Subtract each window's first value. Otherwise the windows are
            views of the series, and take no memory.

    >>> [task.Y.flatten().tolist() for task in sliding_windows(torch.arange(5), 3, 2)]
    [[0.0, 1.0, 2.0], [2.0, 3.0, 4.0]]
    """
    check_count("length", length, least=2)
    check_count("stride", stride)
    if not isinstance(series, Tensor):
        series = torch.tensor(np.asarray(series, dtype=float))
    if series.ndim not in (1, 2) or len(series) < length:
        raise InputError(
            f"The series must have the shape T or T x m, with T at least {length}, "
            f"but its shape is {tuple(series.shape)}."
        )
    Y = series.reshape(len(series), -1)
    Y = Y if Y.is_floating_point() else Y.double()
    X = torch.arange(length, dtype=Y.dtype, device=Y.device).unsqueeze(-1)
    windows = Y[(len(Y) - length) % stride :].unfold(0, length, stride).mT
    if from_zero:
        first = (~windows.isnan()).byte().argmax(1, keepdim=True)
        windows = windows - windows.gather(1, first)
    if not Y.isnan().any():
        return [ExperimentDataset(X, window) for window in windows]
    seen = ~windows.isnan().all(-1)
    pairs = zip(windows, seen, strict=True)
    return [ExperimentDataset(X[rows], y[rows]) for y, rows in pairs if rows.any()]
