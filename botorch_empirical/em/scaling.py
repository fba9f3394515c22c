"""A sound start for raw outcomes: diverged tasks left out, modules in their units."""

from __future__ import annotations

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from botorch_empirical.data.datasets import Tasks

DIVERGENCE_FACTOR = 5.0
MISMATCH_FACTOR = 4.0  # EM itself makes up for a variance that is off by less
SAMPLE_ROWS = 2**16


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
def match_units(tasks: Tasks, mean: Mean, kernel: Kernel) -> float:
    """Move a constant mean and the output scales to the data, if they are far off.

    Frozen parameters stay as they are.

    Returns:
        The factor by which the kernel should still be multiplied.
    """
    X, y = _sample(tasks.X), _sample(tasks.y)
    if isinstance(mean, ConstantMean) and mean.raw_constant.requires_grad:
        offset, spread = y.mean() - mean.constant, y.std(correction=0)
        if offset.abs() > spread and _allows(mean, "raw_constant", y.mean()):
            mean.constant = y.mean()
    if (y == y[0]).all():
        return 1.0
    factor = float((y - mean(X)).square().mean() / kernel(X, diag=True).mean())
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
    return [scale for part in parts for scale in part] if all(parts) else []


def _allows(module: Mean | Kernel, name: str, value: Tensor) -> bool:
    constraint = module.constraint_for_parameter_name(name)
    return constraint is None or constraint.check(value)


def _sample(rows: Tensor) -> Tensor:
    if len(rows) <= SAMPLE_ROWS:
        return rows
    generator = torch.Generator().manual_seed(0)
    return rows[torch.randint(len(rows), (SAMPLE_ROWS,), generator=generator)]
