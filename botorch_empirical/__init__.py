"""Gaussian-process priors learned from past experiments, for BoTorch."""

import sys
from types import ModuleType
from typing import Any

import lazy_loader

# Names load on first use, so that the command line's help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Package(ModuleType):
    """Shows the lazy names to `vars`, which does not ask `__getattr__`."""

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        globals().update({name: getattr(self, name) for name in __all__})
        return globals()


sys.modules[__name__].__class__ = _Package
