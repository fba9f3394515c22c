"""Checks on the boxes and the sets of points that users give."""

import torch
from torch import Tensor

from botorch_empirical.errors import InputError


def checked_points(name: str, points: object, like: Tensor) -> Tensor:
    """A copy of `n x d` finite points, with the width, dtype and device of `like`."""
    d = like.shape[-1]
    try:
        values = torch.as_tensor(points, dtype=like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor of numbers: {error}") from error
    if values.ndim != 2 or values.shape[1] != d:
        raise InputError(
            f"{name} must be a matrix of {d} columns, one for each input, "
            f"but its shape is {tuple(values.shape)}."
        )
    if (bad := ~values.isfinite().all(-1)).any():
        raise InputError(f"{name} is NaN or infinite in row {int(bad.nonzero()[0])}.")
    return values.detach().clone()


def checked_bounds(bounds: object, like: Tensor) -> Tensor:
    """A copy of a `2 x d` box."""
    box = checked_points("bounds", bounds, like)
    if len(box) != 2:
        raise InputError(
            f"bounds must have 2 rows, of lower and upper ends, not {len(box)} rows."
        )
    if (bad := box[0] > box[1]).any():
        raise InputError(
            f"The lower bound exceeds the upper one in column {int(bad.nonzero()[0])}."
        )
    return box
