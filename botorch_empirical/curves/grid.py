"""Curves known at knots: linear interpolation, and the uncertainty that it leaves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from botorch_empirical.models.basis import Basis
from botorch_empirical.models.modules import EagerKernel
from botorch_empirical.storage import storable


class Place(NamedTuple):
    """Where each point lies among the knots of its output."""

    output: Tensor
    left: Tensor  # the knots on either side
    right: Tensor
    fraction: Tensor  # of the way from left to right
    beyond: Tensor  # the signed distance past the first or last knot


@storable
class Grid(NamedTuple):
    """M knots, sorted by output and then by step. Each output may have its own."""

    steps: Tensor
    output: Tensor

    @property
    def outputs(self) -> int:
        return int(self.output[-1]) + 1

    def locate(self, points: Tensor) -> Place:
        """Place `... x 2` points (step, output), or `... x 1` steps of output 0."""
        x = points[..., 0]
        output = points[..., 1:].sum(-1).long()
        first = torch.searchsorted(self.output, output)
        last = torch.searchsorted(self.output, output, right=True) - 1
        inside = x.clamp(self.steps[first], self.steps[last])
        # Laid end to end, the knots of all outputs are in order.
        gap = 2 * (self.steps.max() - self.steps.min()) + 1
        line = self.steps + gap * self.output
        right = torch.searchsorted(line, inside.detach() + gap * output, right=True)
        right = right.minimum(last)
        left = (right - 1).maximum(first)
        width = torch.where(right > left, self.steps[right] - self.steps[left], 1.0)
        return Place(
            output, left, right, (inside - self.steps[left]) / width, x - inside
        )


class GridBasis(Basis):
    """phi(x) interpolates linearly between knots, and is constant past the ends."""

    has_residual = False
    steps: Tensor
    output: Tensor

    def __init__(self, grid: Grid) -> None:
        nn.Module.__init__(self)
        self.register_buffer("steps", grid.steps.clone())
        self.register_buffer("output", grid.output.clone())

    def locate(self, points: Tensor) -> Place:
        return Grid(self.steps, self.output).locate(points)

    def forward(self, x: Tensor) -> Tensor:
        place = self.locate(x)
        knots = torch.stack([place.left, place.right], -1)
        weights = torch.stack([1 - place.fraction, place.fraction], -1)
        empty = weights.new_zeros(*x.shape[:-1], len(self.steps))
        return empty.scatter_add(-1, knots, weights)

    def project(self, x: Tensor, features: Tensor, matrix: Tensor) -> Tensor:
        if matrix.ndim > 2:
            return super().project(x, features, matrix)
        place = self.locate(x)  # two rows in place of a product with thousands
        return matrix[place.left].lerp(matrix[place.right], place.fraction[..., None])


class OffGridKernel(EagerKernel):
    """A Brownian bridge between knots; a random slope and walk past the ends.

    Args:
        basis: The knots.
        midway: `C x M` variances halfway from each knot to the next.
        drift: `C x m x 2` variances that the slope and the walk each add at a
            distance `span` before the first knot and after the last.
        span: That distance, for each of the m outputs.
    """

    midway: Tensor
    drift: Tensor
    span: Tensor

    def __init__(
        self, basis: GridBasis, midway: Tensor, drift: Tensor, span: Tensor
    ) -> None:
        super().__init__(batch_shape=midway.shape[:1])
        self.basis = basis
        self.register_buffer("midway", midway.clone())
        self.register_buffer("drift", drift.clone())
        self.register_buffer("span", span.clone())

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        a, b = self.basis.locate(x1), self.basis.locate(x2)
        if not diag:
            a = Place(*(field.unsqueeze(-1) for field in a))
            b = Place(*(field.unsqueeze(-2) for field in b))
        component = torch.arange(len(self.midway), device=x1.device)
        component = component.view(-1, *[1] * (1 if diag else 2))

        bridge = a.fraction.minimum(b.fraction) - a.fraction * b.fraction
        covariance = self.midway[component, a.left] * (4 * bridge * (a.left == b.left))
        if not (a.beyond.any() and b.beyond.any()):
            return covariance
        s, t = a.beyond / self.span[a.output], b.beyond / self.span[b.output]
        same_side = (a.output == b.output) & (s * t > 0)
        growth = (s * t + s.abs().minimum(t.abs())) * same_side
        return covariance + self.drift[component, a.output, (s > 0).long()] * growth


def off_grid_variances(
    grid: Grid, weights: Tensor, mean: Tensor, root: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `OffGridKernel`, from how C components vary at the knots.

    Args:
        grid: The knots.
        weights: The `C x m` weights of the components.
        mean: Their `C x M` means.
        root: `C x M x r` roots of their covariances.
    """
    moments = torch.cat([mean.unsqueeze(-1), root], -1)  # a root of E[y y^T]
    midway, drift, span = [], [], []
    for output in range(grid.outputs):
        own = grid.output == output
        steps, y = grid.steps[own], moments[:, own]
        midway.append(_midway_variance(steps, y))
        if len(steps) == 1:
            ends = root[:, own].square().sum(-1).expand(-1, 2)
        else:
            ends = torch.stack([_drift(steps, y, 0), _drift(steps, y, -1)], -1)
        # Nothing is known there, so even a calm component gets the others' drift.
        drift.append(ends + weights[:, output] @ ends)
        span.append(
            (steps[-1] - steps[0]) / 2 if len(steps) > 1 else steps[0] * 0 + 0.5
        )
    return torch.cat(midway, -1), torch.stack(drift, 1), torch.stack(span)


def _midway_variance(steps: Tensor, y: Tensor) -> Tensor:
    """Half the squared error of interpolating a knot from its neighbours."""
    if len(steps) < 3:
        return (y[:, -1:] - y[:, :1]).square().sum(-1).expand(-1, len(steps)) / 4
    fraction = (steps[1:-1] - steps[:-2]) / (steps[2:] - steps[:-2])
    error = (y[:, 1:-1] - y[:, :-2].lerp(y[:, 2:], fraction[:, None])).square().sum(-1)
    error = nn.functional.pad(error, (1, 2), mode="replicate")
    return (error[:, :-1] + error[:, 1:]) / 4


def _drift(steps: Tensor, y: Tensor, end: int) -> Tensor:
    """The largest squared change between one end and its half of the range."""
    change = (y - y[:, end, None]).square().sum(-1)
    near = (steps - steps[end]).abs() <= (steps[-1] - steps[0]) / 2
    near[1 if end == 0 else -2] = True
    return (change * torch.where(near, 1.0, 0.01)).amax(-1)
