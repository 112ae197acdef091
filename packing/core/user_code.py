"""A user's own code: importing it, sending it to other nodes, and telling whether it has changed."""

import __future__

import ast
import hashlib
import importlib
import inspect
import linecache
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any

import cloudpickle

from packing.core.errors import PackingError, brief
from packing.core.tokens import FILTERED, Problem


class UserFunction:
    """Not a dataclass: a config holds one, and pydantic would take it apart."""

    def __init__(self, name: str, path: str, pickled: bytes, digests: tuple[str, str]) -> None:
        self.name, self.path, self.pickled = name, path, pickled
        # Both change with its code. The first is stored. The second is only recognised: see `code_digests`.
        self.digests = digests

    def __str__(self) -> str:
        return self.path

    @cached_property
    def function(self) -> Callable[..., Any]:
        return cloudpickle.loads(self.pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "function"}


class RowFunction(UserFunction):
    def __call__(self, record: dict[str, Any]) -> list[dict[str, Any] | Problem]:
        """At least one."""
        try:
            result = self.function(record)
            result = list(result) if isinstance(result, Iterator) else result
        except Exception as error:  # the user's own code
            return [Problem(f"{self.name} raised {type(error).__name__}", brief(error))]
        if result is None or isinstance(result, bool):
            return [record if result else FILTERED]
        rows = list(result) if isinstance(result, list | tuple) else [result]
        for each in (each for each in rows if not isinstance(each, dict)):
            wanted = "a dict, a list of dicts, True, False or None"
            raise PackingError(f"{self.name} should return {wanted}, not {type(each).__name__}.")
        return rows or [FILTERED]


def load_row_function(given: str | Callable[..., Any]) -> RowFunction:
    loaded = load_user_function(given, "row function")
    return (
        loaded
        if isinstance(loaded, RowFunction)
        else RowFunction(loaded.name, loaded.path, loaded.pickled, loaded.digests)
    )


def load_user_function(given: str | Callable[..., Any] | UserFunction, what: str) -> UserFunction:
    """The function is pickled with its code, so that nodes which cannot import its module can still run it."""
    if isinstance(given, UserFunction):
        return given
    function = _imported(given, what) if isinstance(given, str) else given
    name = given if isinstance(given, str) else getattr(function, "__name__", type(function).__name__)
    module = sys.modules.get(getattr(function, "__module__", ""))
    by_value = module and module.__name__ != "__main__" and not _is_installed(module)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = cloudpickle.dumps(function)
    except Exception as error:  # whatever the function refers to may refuse
        raise PackingError(f"The {what} {name} cannot be sent to other processes: {brief(error)}") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    path = given if isinstance(given, str) else f"{getattr(function, '__module__', '')}:{name}"
    return UserFunction(name, path, pickled, code_digests(function))


def _imported(path: str, what: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(":" if ":" in path else ".")
    try:
        function = getattr(import_from(os.getcwd(), module), name)
    except Exception as error:  # the user's own code
        raise PackingError(f"Cannot import the {what} '{path}' (module:function): {brief(error)}") from None
    if not callable(function) and what != "callback":
        raise PackingError(f"The {what} '{path}' cannot be called.")
    return function


def code_digests(function: Callable[..., Any]) -> tuple[str, str]:
    """From its syntax tree, which is the same in every Python; and from its bytecode, which version 1 of the cache
    and of checkpoints may hold. A function without a source file, as from the interactive prompt, has only bytecode.
    """
    portable, released = (_Describer(each)(function).encode() for each in (True, False))
    return hashlib.sha256(portable).hexdigest(), hashlib.sha256(released).hexdigest()


def import_from(folder: str, module: str) -> Any:
    """Import a module that may lie in `folder`."""
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        return importlib.import_module(module)
    finally:
        sys.path.remove(folder)


def _is_installed(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return (
        not file
        or file.startswith((sys.prefix + os.sep + "lib", sys.base_prefix + os.sep + "lib"))
        or "site-packages" in file
    )


class _Describer:
    """Text that changes with a function's code and with what it refers to, but not with where it is stored."""

    def __init__(self, portable: bool) -> None:
        self.portable, self.seen = portable, set[int]()

    def each(self, values: Iterable[Any]) -> str:
        return "(" + ",".join(map(self, values)) + ")"

    def __call__(self, value: Any) -> str:
        if isinstance(value, str | bytes | int | float | None):
            return ascii(value) if self.portable else repr(value)
        if isinstance(value, list | tuple | dict):
            return self.each(value.items() if isinstance(value, dict) else value)
        if isinstance(value, set | frozenset):
            return self.each(sorted(value, key=repr))
        if isinstance(value, types.CodeType):
            return self.each([value.co_code, value.co_consts, value.co_names])
        if isinstance(value, partial):
            return self.each([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.each([value.__func__, value.__self__])
        if self.portable and isinstance(value, re.Pattern | PurePath):  # their pickles differ between Pythons
            return self.each([value.pattern, value.flags] if isinstance(value, re.Pattern) else [str(value)])
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)
        home = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None) or "builtins")
        ours = home is None or home.__name__ == "__main__" or not _is_installed(home)
        if id(value) in self.seen or (not ours and (inspect.ismodule(value) or callable(value))):
            return str(name)
        self.seen.add(id(value))
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.ismodule(value) or inspect.isclass(value):
            return self.each(item for item in vars(value).items() if item[0] == "__call__" or item[0][:2] != "__")
        if ours:
            return self.each([type(value), getattr(value, "__dict__", None)])
        with suppress(Exception):  # a library's object, such as a tokenizer
            return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
        return str(name)

    def _function(self, function: types.FunctionType) -> str:
        code = function.__code__
        names = {name for each in _nested(code) for name in each.co_names}
        used = [(key, function.__globals__[key]) for key in sorted(names) if key in function.__globals__]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        body = (self.portable and _syntax_of(code)) or code
        return self.each([body, function.__defaults__, function.__kwdefaults__, cells, used])


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _nested(each)


def _syntax_of(code: types.CodeType) -> list[Any] | None:
    """None unless the source, as it is now, compiles to this very code: a file may be edited after its import."""
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
        # A notebook compiles a cell statement by statement, which can give other bytecode.
        units = [module, *(ast.Module([each], []) for each in module.body)]
        flags = code.co_flags & __future__.annotations.compiler_flag
        if not any(code in _nested(compile(each, code.co_filename, "exec", flags, True)) for each in units):
            return None
    except (SyntaxError, ValueError):
        return None

    def is_it(node: Any) -> bool:
        if not isinstance(node, ast.Lambda | ast.FunctionDef) or getattr(node, "name", "<lambda>") != code.co_name:
            return False
        return [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno

    def holds_it(body: Any) -> bool:
        start, stop = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return any(start <= (a, c) < (b, d) <= stop for a, b, c, d in code.co_positions() if c is not None)

    nodes: list[Any] = list(filter(is_it, ast.walk(module)))
    nodes = [each for each in nodes if len(nodes) == 1 or holds_it(each.body)]  # a line may hold several lambdas
    return _syntax(nodes[0]) if len(nodes) == 1 else None


def _syntax(node: Any) -> Any:
    """Empty fields are left out, since newer Pythons add some; and so are the empty parts of an f-string."""
    if isinstance(node, ast.Constant):
        return ["Constant", ascii(node.value)]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", [_syntax(each) for each in node.values if getattr(each, "value", None) != ""]]
    if isinstance(node, ast.AST):
        fields = [[name, _syntax(each)] for name, each in ast.iter_fields(node) if each not in (None, [])]
        return [type(node).__name__, *fields]
    return list(map(_syntax, node)) if isinstance(node, list) else node
