"""What the user is told about a key that is unknown, missing or has a bad value."""

import typing
from collections.abc import Sequence
from typing import Any

from packing.config.foreign_keys import foreign_hint
from packing.config.schema import Config
from packing.config.values import Section, plain_message
from packing.core.errors import suggestion
from packing.core.uris import without_secrets

_REMOVED_KEYS = {
    "data.stream_version": (
        "Delete it from the config. There is one stream, and a run that began with another is upgraded when it "
        "resumes: see CHANGELOG.md."
    ),
}


def config_keys(section: type[Section] = Config, prefix: str = "") -> list[str]:
    """List every dotted key of the tree, with the sections, but without the objectives' options."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += config_keys(kind, f"{prefix}{name}.")
    return keys


def explain_fault(fault: Any, option_keys: Sequence[str] = ()) -> str:
    """Turn one of pydantic's errors into a sentence that names the key."""
    key = ".".join(str(part) for part in fault["loc"] if part != "[key]")
    if fault["type"] == "missing":
        return f"{key} is required."
    if fault["type"] == "extra_forbidden":
        return explain_unknown_key(fault["loc"], option_keys)
    message = plain_message(fault)
    if not key:
        return f"{message}."
    if isinstance(fault["input"], dict | list):
        return f"{key}: {message}."
    return f"{key}: {message} (got {without_secrets(repr(fault['input'])):.80})."


def explain_unknown_key(path: Sequence[str | int], option_keys: Sequence[str]) -> str:
    """`path` has the key's parts, with any positions in lists. `option_keys` are the objectives' dotted keys."""
    key = ".".join(map(str, path))
    if key in _REMOVED_KEYS:
        return f"The key '{key}' no longer exists. {_REMOVED_KEYS[key]}"
    name = str(path[-1])
    known = [*config_keys(), *option_keys]
    if in_other_sections := [other for other in known if other.endswith(f".{name}")]:
        return f"Unknown key '{key}'. Did you mean '{in_other_sections[0]}'?"
    if hint := foreign_hint(name):
        return f"Unknown key '{key}'. {hint}"
    section = ".".join(part for part in path[:-1] if isinstance(part, str))
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    hint = suggestion(name, siblings) or f" The keys there are: {', '.join(siblings)}."
    return f"Unknown key '{key}'.{hint}"
