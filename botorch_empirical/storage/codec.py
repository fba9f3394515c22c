"""Between objects and a JSON tree with a table of tensors beside it."""

import math
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor, nn

from botorch_empirical.errors import InputError
from botorch_empirical.storage.recipes import FUNCTIONS, RECIPES, Recipe


class Encoder:
    """Turns a value into JSON and collects the tensors that the JSON refers to."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            name = str(len(self.tensors))
            copy = value.detach().to("cpu", copy=True)
            self.tensors[name] = copy.contiguous()
            return {"tensor": name}
        for name, function in FUNCTIONS.items():
            if value is function or _is_softplus(value, function):
                return {"function": name}
        if isinstance(value, nn.Module) and not isinstance(value, Prior):
            return self._module(value)
        if recipe := _recipe(value):
            return self._object(value, recipe)
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if type(value) in (tuple, torch.Size):
            kind = "tuple" if type(value) is tuple else "size"
            return {kind: self.encode(list(value))}
        if isinstance(value, dict):
            return {"dict": self.encode([list(item) for item in value.items()])}
        raise InputError(f"A {type(value).__name__} cannot be saved.")

    def _each(self, values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values}

    def _object(self, value: object, recipe: Recipe) -> dict[str, Any]:
        arguments = self._each(recipe.arguments(value).items())
        return {"class": type(value).__name__, "arguments": arguments}

    def _module(self, module: nn.Module) -> dict[str, Any]:
        if recipe := _recipe(module):
            kept = dict(self.tensors)
            try:
                return self._standard_module(module, recipe)
            except InputError:
                if isinstance(module, Interval):
                    raise
                self.tensors = kept  # a custom prior or constraint makes it custom
        state = self._each(module.state_dict().items())
        return {"custom": type(module).__name__, "state": state}

    def _standard_module(self, module: nn.Module, recipe: Recipe) -> dict[str, Any]:
        arguments = recipe.arguments(module)
        parameters = dict(module.named_parameters(recurse=False))
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False)
            if isinstance(module, Interval) or name not in arguments
        }
        children = dict(module.named_children())
        priors = {k: v for k, v in children.items() if isinstance(v, Prior)}
        bounds = {k: v for k, v in children.items() if isinstance(v, Interval)}
        targets = {name.removeprefix("raw_") for name in parameters}
        standard = all(_prior_target(name) in targets for name in priors)
        if not standard or not all(map(_recipe, bounds.values())):
            raise InputError("The module has a custom prior or constraint.")
        return self._object(module, recipe) | {
            "parameters": self._each(parameters.items()),
            "frozen": [name for name, p in parameters.items() if not p.requires_grad],
            "buffers": self._each(buffers.items()),
            "priors": self._each(priors.items()),
            "constraints": self._each(bounds.items()),
        }


class Decoder:
    """Rebuilds a value. Custom modules are copied from those that the user passes."""

    def __init__(self, tensors: dict[str, Tensor], custom: Iterable[nn.Module]) -> None:
        self.tensors = tensors
        self.custom = [*module.modules() for module in custom]
        self.used: set[nn.Module] = set()

    def decode(self, node: Any) -> Any:
        match node:
            case list():
                return [self.decode(item) for item in node]
            case {"tensor": name}:
                return self.tensors[name]
            case {"float": text}:
                return float(text)
            case {"function": name}:
                return FUNCTIONS[name]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"size": items}:
                return torch.Size(items)
            case {"dict": items}:
                return dict(self.decode(items))
            case {"custom": name, "state": state}:
                return self._custom_module(name, self._each(state))
            case {"class": name} if name not in RECIPES:
                raise InputError(
                    f"The file holds a {name}, which is not a known class."
                )
            case {"class": name, "parameters": _}:
                return self._standard_module(RECIPES[name], node)
            case {"class": name, "arguments": arguments}:
                return RECIPES[name].build(self._each(arguments))
            case dict():
                raise ValueError(f"an entry has the keys {sorted(node)}")
        return node

    def _each(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def _standard_module(self, recipe: Recipe, node: dict[str, Any]) -> nn.Module:
        priors = self._each(node["priors"])
        # Given to the constructor, a prior gets closures that survive pickling.
        named = {
            f"{_prior_target(name)}_prior": prior for name, prior in priors.items()
        }
        module = recipe.build(self._each(node["arguments"]) | named)
        for name, prior in priors.items():
            if prior not in list(module.children()):
                module.register_prior(name, prior, _prior_target(name))
        for name, constraint in self._each(node["constraints"]).items():
            module.register_constraint(name.removesuffix("_constraint"), constraint)
        for name, value in self._each(node["parameters"]).items():
            module.get_parameter(name).data = value
            module.get_parameter(name).requires_grad_(name not in node["frozen"])
        for name, value in self._each(node["buffers"]).items():
            module.register_buffer(name, value)
        return module

    def _custom_module(self, name: str, state: dict[str, Tensor]) -> nn.Module:
        matches = [module for module in self.custom if type(module).__name__ == name]
        if not matches:
            raise InputError(
                f"The file holds the weights of a custom {name}, but not its code. "
                f"Pass one built in the same way: load(path, {name}(...))."
            )
        # Several modules of one class are matched in the order in which they came.
        match = next((m for m in matches if m not in self.used), matches[-1])
        self.used.update(match.modules())
        module = deepcopy(match)
        try:
            module.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise InputError(
                f"The {name} that was passed differs from the saved one. {error}"
            ) from error
        return module


def copy_to(value: Any, device: torch.device | str) -> Any:
    """A copy on another device, of a value that can be saved without custom code."""
    encoder = Encoder()
    tree = encoder.encode(value)
    tensors = {name: tensor.to(device) for name, tensor in encoder.tensors.items()}
    return Decoder(tensors, ()).decode(tree)


def _recipe(value: object) -> Recipe | None:
    recipe = RECIPES.get(type(value).__name__)
    return recipe if recipe and recipe.cls is type(value) else None


def _is_softplus(value: object, function: object) -> bool:
    """GPyTorch's softplus is a module, so a copied kernel has a copy of it."""
    both = type(value) is type(function) is nn.Softplus
    return both and repr(value) == repr(function)


def _prior_target(name: str) -> str:
    return "constant" if name == "mean_prior" else name.removesuffix("_prior")
