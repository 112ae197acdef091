"""A config key's type and default, in the words of someone who writes YAML."""

import datetime
import json
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

_NOUNS = {int: "integer", float: "number", str: "string", datetime.date: "date", dict: "mapping"}
_LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def format_value(value: Any) -> str:
    """Write a value as it would stand in a config."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, str | datetime.date):
        return str(value)
    return json.dumps(value)


def describe_type(annotation: Any) -> str:
    """Say what a key takes, such as "`auto` or integer ≥ 2"."""
    *others, last = dict.fromkeys(_list_choices(annotation, limits={}))
    return f"{', '.join(others)} or {last}" if others else last


def _list_choices(annotation: Any, limits: Mapping[str, float]) -> list[str]:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _list_annotated_choices(arguments[0], arguments[1:], limits)
    if origin in (typing.Union, types.UnionType):
        return [choice for member in arguments for choice in _list_choices(member, limits)]
    if origin is Literal:
        return [f"`{format_value(value)}`" for value in arguments]
    if origin is bool:
        return ["`true`", "`false`"]
    if origin is types.NoneType:
        return ["`null`"]
    if origin is list or (origin is tuple and arguments[-1] is ...):
        entry = describe_type(arguments[0])
        return [f"list of {entry}s" if entry.isalpha() else f"list of {entry}"]
    if origin is tuple:
        return [f"\\[{', '.join(map(describe_type, arguments))}\\]"]
    if isinstance(origin, type) and issubclass(origin, BaseModel):
        return ["mapping"]
    if origin not in _NOUNS:
        raise TypeError(f"Cannot describe the type {annotation}. Give a PlainValidator its json_schema_input_type.")
    return [f"{_NOUNS[origin]} {_describe_limits(limits)}".strip()]


def _list_annotated_choices(annotation: Any, metadata: Iterable[Any], outer_limits: Mapping[str, float]) -> list[str]:
    """Apply pydantic's metadata: the limits of a number, and the type that a validator says it accepts."""
    constraints = []
    for entry in metadata:
        constraints += entry.metadata if isinstance(entry, FieldInfo) else [entry]
    limits: dict[str, float] = {}
    for constraint in constraints:
        accepted = getattr(constraint, "json_schema_input_type", Any)
        if accepted not in (Any, PydanticUndefined):
            annotation = accepted
        limits |= {name: getattr(constraint, name) for name in _LIMITS if hasattr(constraint, name)}
    return _list_choices(annotation, limits | dict(outer_limits))


def _describe_limits(limits: Mapping[str, float]) -> str:
    # "≥ 0 and > 0" is "> 0".
    names = [name for name in _LIMITS if name in limits and not (name == "ge" and limits.get("gt") == limits["ge"])]
    return " and ".join(f"{_LIMITS[name]} {limits[name]}" for name in names)
