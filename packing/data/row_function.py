"""A user's function that maps or filters rows."""

import hashlib
import inspect
import os
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import cloudpickle

from packing.data.documents import FILTERED, Problem
from packing.data.model_source import import_from
from packing.data.records import Record
from packing.errors import PackingError, brief


class RowFunction:
    """Not a dataclass: a config holds one, and pydantic would take it apart."""

    def __init__(self, name: str, path: str, pickled: bytes, digest: str) -> None:
        self.name, self.path, self.pickled = name, path, pickled
        self.digest = digest  # changes with the function's code

    def __str__(self) -> str:
        return self.path

    @cached_property
    def _function(self) -> Callable[[Record], Any]:
        return cloudpickle.loads(self.pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_function"}

    def __call__(self, record: Record) -> Record | Problem:
        try:
            result = self._function(record)
        except Exception as error:  # the user's own code
            return Problem(f"{self.name} raised {type(error).__name__}", brief(error))
        if isinstance(result, dict):
            return result
        if result is None or isinstance(result, bool):
            return record if result else FILTERED
        raise PackingError(f"{self.name} should return a dict, True, False or None, not {type(result).__name__}.")


def load_row_function(given: str | Callable[..., Any]) -> RowFunction:
    """The function is pickled with its code, so that nodes which cannot import its module can still run it."""
    if isinstance(given, RowFunction):
        return given
    function = _imported(given) if isinstance(given, str) else given
    name = given if isinstance(given, str) else getattr(function, "__name__", type(function).__name__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    by_value = module and module.__name__ != "__main__" and not _is_installed(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:  # whatever the function refers to may refuse
        raise PackingError(f"The row function {name} cannot be sent to the actors: {brief(error)}") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    path = given if isinstance(given, str) else f"{getattr(function, '__module__', '')}:{name}"
    return RowFunction(name, path, pickled, hashlib.sha256(_describe(function, set()).encode()).hexdigest())


def _imported(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    try:
        function = getattr(import_from(os.getcwd(), module), name)
    except Exception as error:  # the user's own code
        raise PackingError(f"Cannot import the row function '{path}' (module:function): {brief(error)}") from None
    if not callable(function):
        raise PackingError(f"The row function '{path}' cannot be called.")
    return function


def _is_installed(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return (
        not file
        or file.startswith((sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib"))
        or "site-packages" in file
    )


def _describe(value: Any, seen: set[int]) -> str:
    """Text that changes with a function's code and with what it refers to, but not with where it is stored."""

    def each(values: Any) -> str:
        return "(" + ",".join(_describe(one, seen) for one in values) + ")"

    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, list | tuple | dict):
        return each(value.items() if isinstance(value, dict) else value)
    if isinstance(value, set | frozenset):
        return each(sorted(value, key=repr))
    if isinstance(value, types.CodeType):
        return each([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, partial):
        return each([value.func, value.args, value.keywords])
    if isinstance(value, types.MethodType):
        return each([value.__func__, value.__self__])
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)
    home = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None) or "builtins")
    ours = home is None or home.__name__ == "__main__" or not _is_installed(home)
    if id(value) in seen or (not ours and (inspect.ismodule(value) or inspect.isclass(value) or callable(value))):
        return str(name)
    seen.add(id(value))
    if inspect.isfunction(value):
        used = [(key, value.__globals__[key]) for key in sorted(_names(value.__code__)) if key in value.__globals__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return each([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used])
    if inspect.ismodule(value) or inspect.isclass(value):
        return each(item for item in vars(value).items() if item[0] == "__call__" or not item[0].startswith("__"))
    if ours:
        return each([type(value), getattr(value, "__dict__", None)])
    with suppress(Exception):  # a library's object, such as a compiled pattern
        return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
    return str(name)


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)
