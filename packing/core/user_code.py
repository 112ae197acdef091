"""A user's own code: importing it, and sending it to other nodes."""

import hashlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import cloudpickle

from packing.core.code_digest import code_digest, is_installed
from packing.core.errors import PackingError, brief
from packing.core.problems import FILTERED, Problem
from packing.core.row_templates import RowTemplates, fill_templates


class UserFunction:
    """A row function, an objective or a callback, pickled with its code.

    It is not a dataclass, because a config holds one and pydantic would take it apart.
    """

    def __init__(self, name: str, path: str, pickled: bytes, digest: str) -> None:
        self.name = name  # for messages
        self.path = path  # module:function, as a saved config has it
        self.pickled = pickled
        self.digest = digest  # changes with its code

    def __str__(self) -> str:
        return self.path

    @cached_property
    def function(self) -> Callable[..., Any]:
        return cloudpickle.loads(self.pickled)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the loaded function, which plain pickle may not be able to send."""
        return {key: value for key, value in vars(self).items() if key != "function"}


class LiveFunction(UserFunction):
    """An objective that is called as it is in this process, and is pickled each time that it is sent to another."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        super().__init__(name, path=name, pickled=b"", digest="")
        vars(self)["function"] = function

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction, (self.name, self.path, _pickle_or_refuse(self.function, "objective", self.name), "")


class RowFunction(UserFunction):
    """A source's `transform`."""

    def __call__(self, record: dict[str, Any]) -> list[dict[str, Any] | Problem]:
        """Return the rows that one row becomes. If there are none, the list holds a `Problem` that says why."""
        try:
            result = self.function(record)
            if isinstance(result, Iterator):
                result = list(result)
        except Exception as error:  # the user's own code
            return [Problem(f"{self.name} raised {type(error).__name__}", brief(error))]

        if result is None or isinstance(result, bool):  # the function is a filter
            return [record if result else FILTERED]
        rows = list(result) if isinstance(result, list | tuple) else [result]
        for row in rows:
            if not isinstance(row, dict):
                raise PackingError(
                    f"{self.name} should return a dict, a list of dicts, True, False or None, not {type(row).__name__}."
                )
        return rows or [FILTERED]


def load_row_function(given: str | Callable[..., Any] | RowTemplates) -> RowFunction:
    """Load a source's `transform`: a function, its "module:function", or templates."""
    if isinstance(given, Mapping):
        text = json.dumps(given, sort_keys=True)
        pickled = cloudpickle.dumps(partial(fill_templates, given))
        return RowFunction("the `transform`", text, pickled, digest=hashlib.sha256(text.encode()).hexdigest())
    loaded = load_user_function(given, "row function")
    if isinstance(loaded, RowFunction):
        return loaded
    return RowFunction(loaded.name, loaded.path, loaded.pickled, loaded.digest)


def load_user_function(given: str | Callable[..., Any] | UserFunction, what: str) -> UserFunction:
    """Take a function, or import one from "module:function". `what` says what it is for, in messages."""
    if isinstance(given, UserFunction):
        return given
    if isinstance(given, str):
        function = _import_function(given, what)
        name = given
        path = given
    else:
        function = given
        name = getattr(function, "__name__", type(function).__name__)
        path = f"{getattr(function, '__module__', '')}:{name}"
    return UserFunction(name, path, _pickle_or_refuse(function, what, name), code_digest(function))


def _pickle_or_refuse(function: Callable[..., Any], what: str, name: str) -> bytes:
    try:
        return pickle_with_code(function)
    except Exception as error:  # whatever the function refers to may refuse to be pickled
        raise PackingError(f"The {what} {name} cannot be sent to other processes: {brief(error)}") from None


def pickle_with_code(function: Callable[..., Any]) -> bytes:
    """Pickle a function or a class so that a node which cannot import its module can still run it."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    # cloudpickle sends the code of __main__ anyway, and every node has the installed packages.
    if module is None or module.__name__ == "__main__" or is_installed(module):
        return cloudpickle.dumps(function)
    if module.__name__ in cloudpickle.list_registry_pickle_by_value():  # such as by a call further up
        return cloudpickle.dumps(function)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(function)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _import_function(path: str, what: str) -> Callable[..., Any]:
    separator = ":" if ":" in path else "."
    module_name, _, name = path.rpartition(separator)
    try:
        function = getattr(import_from(os.getcwd(), module_name), name)
    except Exception as error:  # the user's own code
        raise PackingError(f"Cannot import the {what} '{path}' (module:function): {brief(error)}") from None
    if not callable(function) and what != "callback":  # a callback may be an object with methods
        raise PackingError(f"The {what} '{path}' cannot be called.")
    return function


def import_from(folder: str, module: str) -> ModuleType:
    """Import a module, looking in `folder` first."""
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        return importlib.import_module(module)
    finally:
        sys.path.remove(folder)
