"""`packing.train` and `packing.report` each name a package and a function, so those packages can be called."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    _home: str

    @property
    def _function(self) -> Any:
        return getattr(importlib.import_module(f"{self.__name__}.{self._home}"), self.__name__.rpartition(".")[2])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)  # cloudpickle knows only plain modules


def make_callable(package: str, home: str) -> None:
    """Calling the package calls the function of its name in its module `home`."""
    sys.modules[package].__class__ = _CallablePackage
    sys.modules[package]._home = home  # type: ignore[attr-defined]
