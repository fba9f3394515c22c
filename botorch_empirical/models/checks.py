"""Checks on the tensors that users hand to a model."""

from torch import Tensor

from botorch_empirical.errors import InputError

MAX_JOINT_POINTS = 20_000  # one covariance matrix of this size takes 3.2 GB


def check_observations(
    X: Tensor, Y: Tensor, Yvar: Tensor | None, outputs: int = 1, missing: bool = False
) -> None:
    """Refuse observations of a wrong shape or value. `missing` lets Y hold NaN."""
    if X.ndim < 2 or Y.shape != (*X.shape[:-1], outputs):
        raise InputError(
            f"train_X must be n x d and train_Y n x {outputs}, but their shapes are "
            f"{tuple(X.shape)} and {tuple(Y.shape)}."
        )
    if Yvar is not None and Yvar.shape != Y.shape:
        raise InputError(
            f"train_Yvar has shape {tuple(Yvar.shape)}, "
            f"but train_Y has shape {tuple(Y.shape)}."
        )
    if X.shape[-2] > MAX_JOINT_POINTS:
        raise InputError(
            f"train_X has {X.shape[-2]} rows, and an exact GP takes at most "
            f"{MAX_JOINT_POINTS}. Pass a subset."
        )
    _refuse(~X.isfinite(), "train_X is NaN or infinite")
    _refuse(Y.isinf() if missing else ~Y.isfinite(), "train_Y is NaN or infinite")
    if Yvar is not None:
        usable = Y.isnan() | (Yvar.isfinite() & (Yvar >= 0))
        _refuse(~usable, "train_Yvar is negative, NaN or infinite")


def check_query(X: Tensor, train_X: Tensor) -> None:
    """Refuse a query of the wrong width, or one too large for a joint posterior."""
    if X.ndim < 2 or X.shape[-1] != train_X.shape[-1]:
        raise InputError(
            f"X must be q x {train_X.shape[-1]}, but its shape is {tuple(X.shape)}."
        )
    if X.shape[-2] > MAX_JOINT_POINTS:
        raise InputError(
            f"A joint posterior takes at most {MAX_JOINT_POINTS} points, not "
            f"{X.shape[-2]}. For each point's own distribution, pass X.unsqueeze(-2)."
        )


def _refuse(bad: Tensor, problem: str) -> None:
    if bad.any():
        *batch, row, _ = bad.nonzero()[0].tolist()
        raise InputError(
            f"{problem} in row {row}{f' of batch {batch}' if batch else ''}."
        )
