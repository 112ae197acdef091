"""A digest of a user's function, which tells a resumed run and the token cache whether the function has changed.

It follows the function's source and the values that it refers to. It does not follow comments, formatting, or the
file in which the function lies.
"""

import __future__

import ast
import hashlib
import inspect
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

Definition = ast.FunctionDef | ast.Lambda


def code_digest(code: object) -> str:
    """Digest a function, a class or an object of the user's."""
    return hashlib.sha256(_Describer().describe(code).encode()).hexdigest()


def is_installed(module: ModuleType) -> bool:
    """Whether a module belongs to Python or to an installed package, and so is not the user's own."""
    file = getattr(module, "__file__", None)
    if not file:
        return True
    library_folders = (os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib"))
    return file.startswith(library_folders) or "site-packages" in file


class _Describer:
    """Turns a value, and all of the user's code and data that can be reached from it, into text."""

    def __init__(self) -> None:
        self._visited: set[int] = set()  # by id, since functions and classes may refer to each other

    def describe(self, value: Any) -> str:
        if isinstance(value, str | bytes | int | float | None):
            return ascii(value)
        if isinstance(value, list | tuple):
            return self._describe_all(value)
        if isinstance(value, dict):
            return self._describe_all(value.items())
        if isinstance(value, set | frozenset):
            return self._describe_all(sorted(value, key=repr))
        if isinstance(value, CodeType):
            return self._describe_all([value.co_code, value.co_consts, value.co_names])
        if isinstance(value, partial):
            return self._describe_all([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self._describe_all([value.__func__, value.__self__])
        # The pickles of these two differ between versions of Python.
        if isinstance(value, re.Pattern):
            return self._describe_all([value.pattern, value.flags])
        if isinstance(value, PurePath):
            return self._describe_all([str(value)])
        return self._describe_object(value)

    def _describe_all(self, values: Iterable[Any]) -> str:
        return "(" + ",".join(map(self.describe, values)) + ")"

    def _describe_object(self, value: Any) -> str:
        name = str(getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__))
        is_users = _is_defined_by_user(value)
        is_library_code = not is_users and (inspect.ismodule(value) or callable(value))
        if is_library_code or id(value) in self._visited:
            return name
        self._visited.add(id(value))

        if inspect.isfunction(value):
            return self._describe_function(value)
        if inspect.ismodule(value) or inspect.isclass(value):
            members = vars(value).items()
            return self._describe_all(
                (key, member) for key, member in members if key == "__call__" or not key.startswith("__")
            )
        if is_users:
            return self._describe_all([type(value), getattr(value, "__dict__", None)])
        try:  # an object of a library, such as a tokenizer
            return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
        except Exception:
            return name

    def _describe_function(self, function: FunctionType) -> str:
        code = function.__code__
        used_names = {name for nested in _nested_code(code) for name in nested.co_names}
        used_globals = [(name, function.__globals__[name]) for name in sorted(used_names & function.__globals__.keys())]
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        # A function that was typed at the prompt has no source. Only its compiled code can show that it has changed.
        body = _normalized_source(code) or code
        return self._describe_all([body, function.__defaults__, function.__kwdefaults__, closure, used_globals])


def _is_defined_by_user(value: Any) -> bool:
    module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", None) or "builtins")
    return module is None or module.__name__ == "__main__" or not is_installed(module)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object, and those of all functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _normalized_source(code: CodeType) -> str | None:
    """Return a function's source without its comments and formatting, or None if the source cannot be found."""
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
        if not _compiles_to(module, code):  # the file has been edited since it was imported
            return None
    except (SyntaxError, ValueError):
        return None

    definitions = [node for node in ast.walk(module) if isinstance(node, Definition) and _begins_like(node, code)]
    if len(definitions) > 1:  # a line may hold several lambdas
        definitions = [node for node in definitions if isinstance(node, ast.Lambda) and _spans(node.body, code)]
    if len(definitions) != 1:
        return None
    return ast.unparse(definitions[0])


def _compiles_to(module: ast.Module, code: CodeType) -> bool:
    # A notebook compiles a cell statement by statement, which can give other bytecode than compiling it whole.
    units = [module, *(ast.Module([statement], []) for statement in module.body)]
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled_units = (compile(unit, code.co_filename, "exec", flags, dont_inherit=True) for unit in units)
    return any(code in _nested_code(compiled) for compiled in compiled_units)


def _begins_like(definition: Definition, code: CodeType) -> bool:
    """Whether the definition has the code's name and first line. That of a decorated function is its decorator's."""
    if isinstance(definition, ast.Lambda):
        return code.co_name == "<lambda>" and code.co_firstlineno == definition.lineno
    first_line = definition.decorator_list[0].lineno if definition.decorator_list else definition.lineno
    return code.co_name == definition.name and code.co_firstlineno == first_line


def _spans(expression: ast.expr, code: CodeType) -> bool:
    """Whether some instruction of the code comes from the source text of this expression."""
    start: tuple[Any, Any] = (expression.lineno, expression.col_offset)
    stop: tuple[Any, Any] = (expression.end_lineno, expression.end_col_offset)
    return any(
        start <= (line, column) < (end_line, end_column) <= stop
        for line, end_line, column, end_column in code.co_positions()
        if column is not None
    )
