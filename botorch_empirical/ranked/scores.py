"""Normal scores: each task's ranks, spread like a standard normal variable."""

from functools import cached_property

import torch
from torch import Tensor

from botorch_empirical.data.datasets import Tasks


class Ranking:
    """Every task's outcomes in rising order."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks
        self.order = tasks.order_by(tasks.y)
        self.values = tasks.y[self.order]

    def scores(self) -> Tensor:
        """The `N` normal scores, in the order of the rows. Ties share their rank."""
        tasks = self.tasks
        new = (self.values != self.values.roll(1)) | (tasks.position == 0)
        tie = new.cumsum(0) - 1
        rank = (tasks.position[new] + torch.bincount(tie).double() / 2)[tie]
        scores = torch.special.ndtri(rank / tasks.sizes[tasks.task])
        return torch.empty_like(scores).index_copy_(0, self.order, scores)

    def quantiles(self, levels: Tensor) -> Tensor:
        """`K x L` quantiles, at `L` or `K x L` levels."""
        starts, sizes = self.tasks.starts[:, None], self.tasks.sizes[:, None]
        place = (levels * sizes - 0.5).clamp_min(0).minimum(sizes - 1)
        below, above = (starts + end.long() for end in (place.floor(), place.ceil()))
        return self.values[below].lerp(self.values[above], place.frac())

    @cached_property
    def varies(self) -> Tensor:
        """Which tasks have more than one value."""
        starts = self.tasks.starts
        return self.values[starts] < self.values[starts + self.tasks.sizes - 1]

    @cached_property
    def medians(self) -> Tensor:
        return self.quantiles(self.values.new_tensor([0.5]))[:, 0]

    @cached_property
    def spreads(self) -> Tensor:
        """Each task's standard deviation, as it would be without its tails."""
        levels = torch.linspace(0, 1, 41).to(self.values)
        distance = (self.quantiles(levels) - self.medians[:, None]).abs()
        usual = distance.quantile(0.7, dim=-1)
        return usual.where(usual > 0, distance.mean(-1))
