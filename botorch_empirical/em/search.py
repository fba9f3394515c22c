"""L-BFGS and Adam over tensors that are functions of well-scaled coordinates."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

from botorch_empirical.errors import InputError

type Objective = Callable[[], Iterable[Tensor]]
"""Yields terms to be summed. Each is differentiated in turn, which bounds memory."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A parameter as a function of a coordinate x, which starts at zero."""

    parameter: Tensor
    at: Callable[[Tensor], Tensor]
    lower: Tensor | float = -math.inf
    upper: Tensor | float = math.inf


def linear(
    parameter: Tensor,
    unit: Tensor | float = 1.0,
    lower: Tensor | float = -math.inf,
    upper: Tensor | float = math.inf,
) -> Variable:
    """A parameter that moves by `unit` for each step of x, within its own bounds."""
    start = parameter.detach().clone()
    return Variable(
        parameter,
        lambda x: start + unit * x,
        (lower - start) / unit,
        (upper - start) / unit,
    )


def positive(start: float, lower: float, upper: float, like: Tensor) -> Variable:
    """A new scalar parameter that moves on a log scale."""
    start = min(max(start, lower), upper)
    bounds = math.log(lower / start), math.log(upper / start)
    return Variable(
        like.new_tensor(start).requires_grad_(), lambda x: start * x.exp(), *bounds
    )


@cache
def _thread_pools() -> ThreadpoolController:
    """SciPy's idle BLAS threads spin, and would take the cores from torch's."""
    return ThreadpoolController()


class Optimiser:
    """An objective as a function of one flat vector of coordinates."""

    def __init__(self, objective: Objective, variables: list[Variable]) -> None:
        self.objective = objective
        self.variables = list({v.parameter: v for v in variables}.values())
        self.sizes = [v.parameter.numel() for v in self.variables]
        self.lower = self._flat(v.lower for v in self.variables)
        self.upper = self._flat(v.upper for v in self.variables)

    def lbfgs(self, max_iter: int, tolerance: float) -> float:
        """Move to the best point that L-BFGS finds, and return its value."""
        if not self.variables or max_iter == 0:
            return math.nan
        best = math.inf, np.zeros(len(self.lower))

        def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best
            try:
                value, gradient = self._loss(torch.from_numpy(x))
            except InputError:  # a step too far is refused; a bad start is the user's
                if not x.any():
                    raise
                value = math.inf
            if not (math.isfinite(value) and gradient.isfinite().all()):
                return best[0] + abs(best[0]) + 1, np.zeros_like(x)
            best = min(best, (value, x.copy()), key=lambda pair: pair[0])
            return value, gradient.numpy()

        options = {
            "maxiter": max_iter,
            "ftol": tolerance,
            "gtol": tolerance,
            "maxcor": 30,
        }
        bounds = Bounds(self.lower.numpy(), self.upper.numpy())
        try:
            with _thread_pools().limit(limits=1, user_api="blas"):
                minimize(loss, best[1], jac=True, bounds=bounds, options=options)
        finally:
            self._move(torch.from_numpy(best[1]))
        return -best[0]

    def adam(self, steps: int, learning_rate: float) -> None:
        """Maximise an objective that may differ from call to call."""
        if not self.variables:
            return
        x = torch.zeros_like(self.lower)
        optimizer = torch.optim.Adam([x], learning_rate)
        for _ in range(steps):
            x.grad = self._loss(x)[1].nan_to_num(0, 0, 0)
            optimizer.step()
            x.clamp_(self.lower, self.upper)
        self._move(x)

    @torch.enable_grad()
    def _loss(self, x: Tensor) -> tuple[float, Tensor]:
        x = x.detach().requires_grad_()
        raw, parameters = self._move(x), [v.parameter for v in self.variables]
        totals, value = [torch.zeros_like(p) for p in parameters], 0.0
        for term in self.objective():
            if term.requires_grad:
                parts = torch.autograd.grad(
                    term, parameters, retain_graph=True, materialize_grads=True
                )
                totals = list(map(torch.add, totals, parts, strict=True))
            value += term.item()
        chained = torch.stack([(r * g).sum() for r, g in zip(raw, totals, strict=True)])
        return -value, -torch.autograd.grad(chained.sum(), x)[0]

    def _move(self, x: Tensor) -> list[Tensor]:
        pairs = zip(self.variables, x.split(self.sizes), strict=True)
        raw = [v.at(part.to(v.parameter).view_as(v.parameter)) for v, part in pairs]
        for variable, value in zip(self.variables, raw, strict=True):
            variable.parameter.data.copy_(value.detach())
        return raw

    def _flat(self, bounds: Iterable[Tensor | float]) -> Tensor:
        parts = [
            torch.as_tensor(bound).cpu().double().expand_as(v.parameter).flatten()
            for v, bound in zip(self.variables, bounds, strict=True)
        ]
        return torch.cat([torch.empty(0, device="cpu").double(), *parts])
