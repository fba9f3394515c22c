"""A sound start for raw data: diverged tasks left out, modules in the data's units."""

import math

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    MaternKernel,
    ProductKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
)
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks
from botorch_empirical.draws import integers, seeded

DIVERGENCE_FACTOR = 5.0
MISMATCH_FACTOR = 4.0  # EM itself makes up for a variance that is off by less
SAMPLE_ROWS = 2**16


def outcome_unit(tasks: Tasks) -> float:
    """The outcomes' standard deviation, or 1 if they are all equal."""
    return float(tasks.y.std(correction=0)) or 1.0


def diverged(tasks: Tasks) -> Tensor:
    """A `K` mask of the tasks that stray far beyond nine in ten of them."""
    gaps = (tasks.y - _sample(tasks.y).median()).abs()
    widest = gaps.new_zeros(len(tasks)).scatter_reduce_(0, tasks.task, gaps, "amax")
    usual = widest.kthvalue(max(1, int(0.9 * len(tasks)))).values
    return (widest > DIVERGENCE_FACTOR * usual) & (usual > 0) & (len(tasks) >= 5)


def is_flat(tasks: Tasks) -> bool:
    """Whether the outcomes say nothing about how tasks vary over the inputs."""
    firsts = tasks.y[tasks.starts]
    if len(tasks.y) == len(tasks):
        return bool((firsts == firsts[0]).all())
    return bool((tasks.y == firsts[tasks.task]).all())


@torch.no_grad()
def match_units(
    X: Tensor, y: Tensor, mean: Mean, kernel: Kernel, variance: Tensor | float = 0.0
) -> float:
    """Move a constant mean and the output scales to the data, if they are far off.

    Frozen parameters stay as they are.

    Args:
        X: `N x d` inputs.
        y: `N` outcomes.
        mean: The mean to move.
        kernel: The kernel to scale.
        variance: How much the outcomes vary beyond what `y` shows.

    Returns:
        The factor by which the kernel should still be multiplied.
    """
    X, y = _sample(X), _sample(y)
    if isinstance(mean, ConstantMean) and mean.raw_constant.requires_grad:
        far = (y.mean() - mean.constant).square() > y.var(correction=0) + variance
        if far and _allows(mean, "raw_constant", y.mean()):
            mean.constant = y.mean()
    if not variance and (y == y[0]).all():
        return 1.0
    square = (y - mean(X)).square().mean() + variance
    factor = float(square / kernel(X, diag=True).mean())
    if 1 / MISMATCH_FACTOR < factor < MISMATCH_FACTOR:
        return 1.0
    scales = _output_scales(kernel)
    if not scales or not all(
        k.raw_outputscale.requires_grad
        and _allows(k, "raw_outputscale", k.outputscale * factor)
        for k in scales
    ):
        return factor
    for k in scales:
        k.outputscale = k.outputscale * factor
    return 1.0


@torch.no_grad()
def match_lengthscales(X: Tensor, kernel: Kernel) -> None:
    """Reset lengthscales so far from the inputs' range that their gradient is lost."""
    if isinstance(kernel, ScaleKernel):
        match_lengthscales(X, kernel.base_kernel)
    elif isinstance(kernel, AdditiveKernel | ProductKernel):
        for part in kernel.kernels:
            match_lengthscales(X, part)
    if not isinstance(kernel, MaternKernel | RBFKernel | RQKernel):
        return
    X = X if kernel.active_dims is None else X[:, kernel.active_dims]
    span = X.amax(0) - X.amin(0)
    usual = span * len(span) ** 0.5 / 4
    usual = usual if kernel.lengthscale.shape[-1] == len(span) else usual.mean()
    lost = (usual > 0) & ((kernel.lengthscale / usual).log().abs() > math.log(10))
    value = torch.where(lost, usual, kernel.lengthscale)
    trainable = kernel.raw_lengthscale.requires_grad
    if trainable and _allows(kernel, "raw_lengthscale", value):
        kernel.lengthscale = value


def scaled(kernel: Kernel, factor: float, like: Tensor) -> Kernel:
    """`factor` times the kernel."""
    if factor == 1:
        return kernel
    wrapped = ScaleKernel(kernel).to(like)
    wrapped.outputscale = like.new_tensor(factor)
    return wrapped


def _output_scales(kernel: Kernel) -> list[ScaleKernel]:
    """Parts that scale the whole kernel when scaled together, if there are any."""
    if isinstance(kernel, ScaleKernel):
        return [kernel]
    if not isinstance(kernel, AdditiveKernel | ProductKernel):
        return []
    parts = [_output_scales(part) for part in kernel.kernels]
    if isinstance(kernel, ProductKernel):
        return next(filter(None, parts), [])
    return [*part for part in parts] if all(parts) else []


def _allows(module: Mean | Kernel, name: str, value: Tensor) -> bool:
    constraint = module.constraint_for_parameter_name(name)
    return constraint is None or constraint.check(value)


def _sample(rows: Tensor) -> Tensor:
    if len(rows) <= SAMPLE_ROWS:
        return rows
    return rows[integers(SAMPLE_ROWS, len(rows), seeded(), rows)]
