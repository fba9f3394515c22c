"""Gaussian-process priors learned from past experiments, for BoTorch."""

import sys
from types import ModuleType
from typing import Any

import lazy_loader

# Names load on first use, so that the command line's help does not wait for torch.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Package(ModuleType):
    """Serves programs that collect names with `vars`, which skips `__getattr__`."""

    def __getattr__(self, name: str) -> Any:
        self.__class__ = ModuleType  # type: ignore[assignment]
        try:  # the loader itself reads `__dict__`, and must find the plain one
            return _load(name)
        finally:
            self.__class__ = _Package

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        for name in __all__:
            getattr(self, name)
        return globals()


sys.modules[__name__].__class__ = _Package
