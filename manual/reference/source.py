"""Reading from the source what Python does not keep: the docstrings of fields, and signatures as they were written."""

import ast
import functools
import inspect
import sys
from itertools import pairwise
from typing import Any

_LINE_LENGTH = 100  # of a signature. A longer one gets a line for each parameter.
_STARS: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class MissingDescription(Exception):
    """A key, a command or a public name has no text for the reference."""


def require_description(text: str | None, subject: str) -> str:
    if not text:
        raise MissingDescription(f"{subject} has no description. Give it a docstring, written for users.")
    return inspect.cleandoc(text)


def field_docstring(owner: type, name: str) -> str | None:
    """Return the string under a field, in the class or in the base class that declares the field."""
    declaring_class = next(base for base in owner.__mro__ if name in inspect.get_annotations(base))
    for statement, following in pairwise(_find_definition(declaring_class).body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                if field == name:
                    return text
    return None


def format_signature(function: Any, shown_name: str) -> str:
    """Return a function's signature with the annotations that its source has, and without `self`."""
    definition = _find_definition(inspect.unwrap(function))
    arguments = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    annotations = {argument.arg: ast.unparse(argument.annotation) for argument in arguments if argument.annotation}

    parameters = []
    has_star = False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            parameters.append("*")
        has_star |= parameter.kind in (parameter.VAR_POSITIONAL, parameter.KEYWORD_ONLY)
        stars = _STARS.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        parameters.append(f"{stars}{parameter.name}: {annotations[parameter.name]}{default}")

    result = "" if definition.name == "__init__" else f" -> {ast.unparse(definition.returns)}"
    signature = f"{shown_name}({', '.join(parameters)}){result}"
    if len(signature) > _LINE_LENGTH:
        signature = "\n".join([f"{shown_name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])
    return signature.replace("'", '"')


def _find_definition(class_or_function: Any) -> Any:
    node: Any = _parse_module(class_or_function.__module__)
    for name in class_or_function.__qualname__.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return node


@functools.cache
def _parse_module(name: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[name]))
