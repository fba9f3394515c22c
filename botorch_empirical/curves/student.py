"""Mixtures of Student-t distributions, one for each entry of a tensor."""

import math
from collections.abc import Callable
from typing import NamedTuple

import scipy.special
import torch
from torch import Tensor

BISECTIONS = 48


def on_host(function: Callable, *arguments: Tensor) -> Tensor:
    """Apply a SciPy special function, which torch lacks. There is no gradient."""
    values = function(
        *(argument.detach().double().cpu().numpy() for argument in arguments)
    )
    return torch.as_tensor(values).to(arguments[-1])


class StudentMixture(NamedTuple):
    """Fields broadcast to `batch x C`, for C components."""

    weights: Tensor
    location: Tensor
    squared_scale: Tensor
    dof: Tensor

    def log_prob(self, y: Tensor) -> Tensor:
        return (self.weights.log() + self.component_log_prob(y)).logsumexp(-1)

    def cdf(self, y: Tensor) -> Tensor:
        return (self.weights * self.component_cdf(y)).sum(-1)

    def expected_excess(self, y: Tensor) -> Tensor:
        """The mean of `max(value - y, 0)`."""
        lead = self.location - y.unsqueeze(-1)
        tail = (self.dof * self.squared_scale + lead.square()) / (self.dof - 1)
        excess = tail * self.component_log_prob(y).exp() + lead * (
            1 - self.component_cdf(y)
        )
        return (self.weights * excess).sum(-1)

    def component_log_prob(self, y: Tensor) -> Tensor:
        half, width = (self.dof + 1) / 2, self.dof * self.squared_scale
        constant = half.lgamma() - (self.dof / 2).lgamma() - (math.pi * width).log() / 2
        return (
            constant - half * ((y.unsqueeze(-1) - self.location) ** 2 / width).log1p()
        )

    def component_cdf(self, y: Tensor) -> Tensor:
        z = (y.unsqueeze(-1) - self.location) / self.squared_scale.sqrt()
        return on_host(scipy.special.stdtr, self.dof, z)

    @torch.no_grad()
    def quantile(self, level: Tensor | float) -> Tensor:
        """The `batch` quantiles at one level, which lie among the components' own."""
        level = torch.as_tensor(level, dtype=self.dof.dtype, device=self.dof.device)
        standard = on_host(scipy.special.stdtrit, self.dof, level)
        low, high = (self.location + standard * self.squared_scale.sqrt()).aminmax(
            dim=-1
        )
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            below = self.cdf(middle) < level
            low, high = middle.where(below, low), high.where(below, middle)
        return (low + high) / 2
