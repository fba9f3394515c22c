"""The only classes that a file can name, and the arguments that rebuild each."""

import dataclasses
import inspect
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from botorch.models.kernels import CategoricalKernel
from botorch.utils.constraints import LogTransformedInterval, NonTransformedInterval
from gpytorch import constraints, kernels, means, priors
from gpytorch.utils.transforms import inv_sigmoid, inv_softplus


class Recipe(NamedTuple):
    """A class, and for each constructor argument how to read it from an instance."""

    cls: type
    readers: dict[str, Any]

    def arguments(self, instance: object) -> dict[str, Any]:
        return {name: read(instance) for name, read in self.readers.items()}

    def build(self, arguments: dict[str, Any]) -> Any:
        if self.cls in (kernels.AdditiveKernel, kernels.ProductKernel):
            return self.cls(*arguments["kernels"])
        if arguments.get("ard_num_dims", 0) is None:  # not every kernel takes None
            del arguments["ard_num_dims"]
        return self.cls(**arguments)


RECIPES: dict[str, Recipe] = {}

FUNCTIONS = {
    "exp": torch.exp,
    "inv_sigmoid": inv_sigmoid,
    "inv_softplus": inv_softplus,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "softplus": constraints.constraints.softplus,
}


def storable[Class: type](cls: Class) -> Class:
    """Let files hold a class that keeps each constructor argument under its name.

    Dataclasses and named tuples do. A module's parameters and buffers are kept too.
    A dataclass field with `metadata={"saved": False}` is left out.
    """
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    unsaved = {field.name for field in fields if not field.metadata.get("saved", True)}
    _register(cls, *(p for p in inspect.signature(cls).parameters if p not in unsaved))
    return cls


def _register(cls: type, *attributes: str, **readers: Any) -> None:
    readers |= {name: attrgetter(name) for name in attributes}
    RECIPES[cls.__name__] = Recipe(cls, readers)


def _register_gpytorch() -> None:
    for kernel, extra in {
        CategoricalKernel: (),
        kernels.CosineKernel: (),
        kernels.LinearKernel: (),
        kernels.MaternKernel: ("nu",),
        kernels.PeriodicKernel: (),
        kernels.PiecewisePolynomialKernel: ("q",),
        kernels.PolynomialKernel: ("power",),
        kernels.RBFKernel: (),
        kernels.RQKernel: (),
        kernels.SpectralMixtureKernel: ("num_mixtures",),
    }.items():
        _register(kernel, "ard_num_dims", "batch_shape", "active_dims", *extra)
    _register(kernels.ConstantKernel, "batch_shape", "active_dims")
    _register(kernels.ScaleKernel, "base_kernel", "batch_shape", "active_dims")
    for kernel in (kernels.AdditiveKernel, kernels.ProductKernel):
        _register(kernel, kernels=lambda combined: list(combined.kernels))

    _register(means.ZeroMean, "batch_shape")
    _register(means.ConstantMean, "batch_shape")
    _register(
        means.LinearMean,
        input_size=lambda mean: mean.weights.shape[-2],
        batch_shape=lambda mean: mean.weights.shape[:-2],
        bias=lambda mean: mean.bias is not None,
    )

    transform = {"transform": attrgetter("_transform")}
    _register(priors.GammaPrior, "concentration", "rate", **transform)
    _register(priors.SmoothedBoxPrior, "a", "b", "sigma", **transform)
    ends = {"a": attrgetter("low"), "b": attrgetter("high")}
    _register(priors.UniformPrior, **ends, **transform)
    for prior in (priors.NormalPrior, priors.LogNormalPrior):
        _register(prior, "loc", "scale", **transform)
    for prior in (
        priors.HalfCauchyPrior,
        priors.HalfNormalPrior,
        priors.HorseshoePrior,
    ):
        _register(prior, "scale", **transform)

    transforms = transform | {"inv_transform": attrgetter("_inv_transform")}
    _register(constraints.Positive, **transforms)
    _register(constraints.GreaterThan, "lower_bound", **transforms)
    _register(constraints.LessThan, "upper_bound", **transforms)
    _register(constraints.Interval, "lower_bound", "upper_bound", **transforms)
    for interval in (LogTransformedInterval, NonTransformedInterval):
        _register(interval, "lower_bound", "upper_bound")


_register_gpytorch()
