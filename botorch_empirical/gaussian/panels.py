"""A Cholesky factorisation by block columns, which never forms the upper triangle.

Its work is in matrix products, so it uses every core, for one matrix or for many.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from botorch_empirical.gaussian.dense import cholesky, diagonal, whiten

MAX_WIDTH = 120  # measured to be faster than 128


class Panel(NamedTuple):
    """w columns of b lower factors."""

    block: Tensor  # b x w x w, on the diagonal
    below: Tensor  # b x rows x w


def factor_panels(columns: Callable[[slice], Tensor], n: int) -> list[Panel]:
    """The factors L of `b x n x n` covariances.

    Args:
        columns: Makes a new tensor of some columns, from their diagonal block down.
            If it appends the rows of a matrix B, the panels end with `B L^-T`.
        n: The number of columns.
    """
    panels: list[Panel] = []
    count = max(1, math.ceil(n / MAX_WIDTH))
    for i in range(count):
        part = columns(slice(i * n // count, (i + 1) * n // count))
        _, height, width = part.shape
        for earlier in panels:
            rows = earlier.below[:, -height:]
            part.baddbmm_(rows, rows[:, :width].mT, alpha=-1)
        block = cholesky(part[:, :width])
        panels.append(Panel(block, whiten(block, part[:, width:].mT).mT))
    return panels


def pivots(panels: list[Panel]) -> Tensor:
    """The `b x n` diagonals of the factors."""
    return torch.cat([diagonal(panel.block) for panel in panels], -1)
