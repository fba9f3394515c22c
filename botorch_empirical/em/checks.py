"""Checks of the modules, points and numbers that users give to the estimators."""

import math
from numbers import Integral, Real

from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.means import Mean
from torch import Tensor

from botorch_empirical.errors import InputError


def check_modules(mean: Mean, kernel: Kernel, X: Tensor) -> None:
    """Refuse modules that cannot describe one task at the `n x d` inputs `X`."""
    for name, module, kind in (
        ("mean_module", mean, Mean),
        ("covar_module", kernel, Kernel),
    ):
        if not isinstance(module, kind):
            raise InputError(
                f"{name} must be a GPyTorch {kind.__name__}, "
                f"not {type(module).__name__}."
            )
        if shape := getattr(module, "batch_shape", None):
            raise InputError(
                f"Tasks share {name}, so it cannot have batch shape {tuple(shape)}."
            )
    inner = kernel
    while type(inner) is ScaleKernel:
        inner = inner.base_kernel
    columns = inner.ard_num_dims if inner.active_dims is None else None
    if columns not in (None, X.shape[-1]):
        raise InputError(
            f"covar_module has ard_num_dims={columns}, but X has {X.shape[-1]} columns."
        )


def check_points(
    Z: Tensor | None, X: Tensor, name: str = "inducing_points"
) -> Tensor | None:
    """A copy of the `M x d` points `Z` with the dtype and device of `X`."""
    if Z is None:
        return None
    if not isinstance(Z, Tensor) or Z.shape[1:] != X.shape[1:] or len(Z) == 0:
        found = tuple(Z.shape) if isinstance(Z, Tensor) else type(Z).__name__
        raise InputError(f"{name} must be an M x {X.shape[1]} tensor, not {found}.")
    if not Z.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity.")
    return Z.detach().to(X, copy=True)


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer from {least} up, not {value!r}.")


def check_number(name: str, value: object, most: float = math.inf) -> float:
    """The value of an option that must be one finite number from 0 to `most`."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(number, Real) and 0 <= float(number) <= min(most, 1e300):
        return float(number)
    allowed = "finite and not negative" if most == math.inf else f"from 0 to {most}"
    raise InputError(f"{name} must be one number, {allowed}, not {value!r}.")
