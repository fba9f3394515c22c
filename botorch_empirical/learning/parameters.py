"""The parameters of GPyTorch modules, in coordinates that have no units.

GPyTorch's raw parameters grow like the values they stand for. With outcomes in the
thousands an output scale is in the millions, and an optimiser can no longer move it.
"""

import math

import torch
from gpytorch.constraints import Interval
from gpytorch.means import Mean
from gpytorch.module import Module
from torch import Tensor

from botorch_empirical.em.search import Variable, linear

REACH = math.log(1e7)  # how far a positive parameter may move from its start


def variables_of(module: Module, outcome_unit: float = 1.0) -> list[Variable]:
    """The module's trainable parameters, each kept within its constraint."""
    of_means = {
        p for m in module.modules() if isinstance(m, Mean) for p in m.parameters(False)
    }
    return [
        _variable(parameter, constraint, outcome_unit if parameter in of_means else 1.0)
        for _, parameter, constraint in module.named_parameters_and_constraints()
        if parameter.requires_grad
    ]


def _variable(parameter: Tensor, constraint: Interval | None, unit: float) -> Variable:
    if constraint is None:
        return linear(parameter, unit)
    lower, upper = constraint.lower_bound, constraint.upper_bound
    value = constraint.transform(parameter.detach()).clone()
    if (lower >= 0).all() and upper.isinf().all():
        floor = lower if constraint.enforced else 0
        excess = (value - floor).clamp_min(torch.finfo(value.dtype).eps * value.abs())
        least = ((lower - floor) * (1 + 1e-6) / excess).log().clamp(-REACH, 0)
        raw = constraint.inverse_transform
        return Variable(
            parameter, lambda x: raw(floor + excess * x.exp()), least, REACH
        )
    return (
        linear(parameter)
        if constraint.enforced
        else linear(parameter, unit, lower, upper)
    )


def log_hyperprior(*modules: Module) -> Tensor | float:
    """The log-density of the modules' parameters under their hyperpriors."""
    found = {
        (id(m), id(prior)): (m, prior, value)
        for module in modules
        for _, m, prior, value, _ in module.named_priors()
    }
    return sum(prior.log_prob(value(m)).sum() for m, prior, value in found.values())
