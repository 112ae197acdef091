"""The generated part of docs/config.md: every key, with its type, its default and its docstring."""

import dataclasses
import typing
from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field

from manual.reference.source import field_docstring, require_description
from manual.reference.values import describe_type, format_value
from packing.config.schema import Config
from packing.config.values import Section
from packing.objectives import OBJECTIVES

_OPTIONS_INTRODUCTION = """\
`train.objective` is one of {names}.

Each key below exists only under the objectives that it names. Under another objective it is an error, unless it has its
default value."""


def describe_keys() -> list[str]:
    """Return the Markdown blocks for all sections of the config."""
    blocks = []
    for name, field in Config.model_fields.items():
        section: Any = field.annotation
        blocks += [f"## {name}", *describe_section(section, prefix=name)]
        if name == "train":
            blocks += _describe_objective_options()
    return blocks


def describe_section(section: type[Section], prefix: str) -> list[str]:
    """Describe a section's own keys, and then those of the sections inside it."""
    blocks = []
    inner_sections: dict[type[Section], str] = {}  # with the first key that holds each: `data.eval` repeats `sources`
    for name, field in section.model_fields.items():
        key = f"{prefix}.{name}"
        annotation: Any = Annotated[field.annotation, field]
        default = "Required." if field.is_required() else f"Default: `{format_value(field.default)}`."
        description = require_description(field_docstring(section, name), key)
        blocks += [f"### `{key}`", f"{default} Type: {describe_type(annotation)}.", description]
        for kind in typing.get_args(field.annotation):
            if isinstance(kind, type) and issubclass(kind, Section):
                inner_sections.setdefault(kind, key)
    for inner_section, key in inner_sections.items():
        blocks += [f"## The keys of `{key}`", *describe_section(inner_section, prefix=key)]
    return blocks


def _describe_objective_options() -> list[str]:
    # For each key: its distinct entries, and the objectives that each entry holds for.
    entries: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for objective_name, objective in OBJECTIVES.items():
        for field in dataclasses.fields(objective):
            if "option" in field.metadata:
                entries[f"train.{field.name}"][_describe_option(objective, field)].append(objective_name)

    blocks = ["## Options of the objectives", _OPTIONS_INTRODUCTION.format(names=_list_names(list(OBJECTIVES)))]
    for key, objectives_by_entry in entries.items():
        blocks.append(f"### `{key}`")
        blocks += [f"Under {_list_names(names)}. {entry}" for entry, names in objectives_by_entry.items()]
    return blocks


def _describe_option(objective: type, field: dataclasses.Field) -> str:
    subject = f"train.{field.name} of {objective.__name__}"
    description = require_description(field_docstring(objective, field.name), subject)
    annotation: Any = Annotated[typing.get_type_hints(objective)[field.name], Field(**field.metadata["option"])]
    return f"Default: `{format_value(field.default)}`. Type: {describe_type(annotation)}.\n\n{description}"


def _list_names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
