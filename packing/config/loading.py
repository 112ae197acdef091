"""From a YAML file or a dict, with `key=value` overrides, to a validated config."""

import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from pydantic import ValidationError

from packing.config.foreign_keys import foreign_hint
from packing.config.schema import Config, Section
from packing.config.tables_in_memory import write_tables
from packing.core.errors import PackingError, brief, suggestion
from packing.core.uris import without_secrets
from packing.storage.location import Location

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | Location


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would silently keep the last."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(f"the key '{key.value}' is repeated on line {key.start_mark.line + 1}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # a folder may be a date


def load_config(config: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Validate a YAML file or a dict, after applying each "key=value"."""
    if isinstance(config, Config):
        tree = config.model_dump(exclude_unset=True)
    elif isinstance(config, Mapping):
        tree = _copy(config)
    else:
        tree = _read(config if isinstance(config, Location) else Location.of(config))
    for given in overrides:
        for override in given if isinstance(given, list | tuple) else [given]:
            _apply(tree, str(override))
    for section in Config.model_fields:
        if tree.get(section) is None:
            tree[section] = {}
    write_tables(tree)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise PackingError("\n".join(_explain(fault) for fault in error.errors())) from None


def _copy(node: Any) -> Any:
    """Copy the containers that overrides edit, and share everything else."""
    if isinstance(node, Mapping):
        return {key: _copy(value) for key, value in node.items()}
    return [_copy(value) for value in node] if isinstance(node, list | tuple) else node


def _read(file: Location) -> dict[str, Any]:
    if not file.is_file():
        raise PackingError(f"The config file {file} does not exist.")
    try:
        tree = yaml.load(file.read(), _Loader)
    except (yaml.YAMLError, OSError) as error:
        raise PackingError(f"Cannot read the config {file}: {brief(error)}") from None
    if not isinstance(tree, dict):
        raise PackingError(f"The config {file} should be a mapping with the sections 'model' and 'data'.")
    return tree


def _apply(tree: dict[str, Any], override: str) -> None:
    key, has_value, text = override.partition("=")
    if not has_value or not key:
        raise PackingError(f"The override '{override}' should look like key=value, such as data.seq_len=4096.")
    try:
        value = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise PackingError(f"{key}: the value is not valid YAML: {brief(error)}") from None
    *parents, last = key.replace("[", ".").replace("]", "").split(".")
    node: Any = tree
    for part in parents:
        slot = _slot(node, part, key)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if child is None:
            child = {}
        elif not isinstance(child, dict | list):
            if not isinstance(node, list):
                raise PackingError(f"{key}: '{part}' holds a single value, with no keys below it.")
            child = {"path": child}  # a source given as a bare path
        node[slot] = child
        node = child
    node[_slot(node, last, key)] = value


def _slot(node: Any, part: str, key: str) -> Any:
    if not isinstance(node, list):
        return part
    if not part.isdecimal() or int(part) >= len(node):
        raise PackingError(f"{key}: '{part}' should be a position in a list of {len(node)}, counted from 0.")
    return int(part)


def _explain(fault: Any) -> str:
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "missing":
        return f"{key} is required."
    if fault["type"] == "extra_forbidden":
        name = str(fault["loc"][-1])
        parent = ".".join(part for part in fault["loc"][:-1] if isinstance(part, str))
        known = config_keys()
        siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == parent]
        elsewhere = [other for other in known if other.endswith(f".{name}")]
        hint = f" Did you mean '{elsewhere[0]}'?" if elsewhere else suggestion(name, siblings)
        if (ours := foreign_hint(name)) and not elsewhere:
            return f"Unknown key '{key}'. {ours}"
        return f"Unknown key '{key}'.{hint or ' The keys there are: ' + ', '.join(siblings) + '.'}"
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    shown = "" if isinstance(fault["input"], dict | list) else f" (got {without_secrets(repr(fault['input'])):.80})"
    return f"{key}: {message}{shown}." if key else f"{message}."


def config_keys(section: type[Section] = Config, prefix: str = "") -> list[str]:
    """Every dotted key of the tree, sections included."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += config_keys(kind, f"{prefix}{name}.")
    return keys
