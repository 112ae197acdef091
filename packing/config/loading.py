"""From a YAML file or a dict, with `key=value` overrides, to a validated config."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from packing.config.data import split_paths
from packing.config.listed_rows import hold_listed_rows
from packing.config.messages import explain_fault
from packing.config.schema import Config
from packing.config.tables_in_memory import write_tables
from packing.config.values import as_entries
from packing.core.errors import PackingError, brief
from packing.storage.location import Location

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | Location

# An override of one of these is taken as it is typed. As YAML, "Rules: be brief" would be a mapping, and [EOS] a list.
_FREE_TEXT_KEY = re.compile(r"model\.eos_token|run\.name|data\.(.+\.)?system_prompt")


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


# A date stays text, since a folder may be named like one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(config: ConfigLike, overrides: Iterable[str] = (), option_keys: Sequence[str] = ()) -> Config:
    """Apply each "key=value" and validate the tree, apart from the objective's options.

    That is enough for a config that a run has saved. A user's config goes through `packing.load_config`, which checks
    those too. `option_keys` are only for suggestions.
    """
    if isinstance(config, Config):
        tree = config.model_dump(exclude_unset=True)
        tree["train"] = tree.get("train", {}) | config.train.objective_options
    elif isinstance(config, Mapping):
        tree = _copy_containers(hold_listed_rows(config))
    else:
        file = config if isinstance(config, Location) else Location.of(config)
        tree = hold_listed_rows(_read_yaml(file))
    for given in overrides:
        for override in given if isinstance(given, list | tuple) else [given]:
            _apply_override(tree, str(override))
    for section in Config.model_fields:
        if tree.get(section) is None:
            tree[section] = {}
    write_tables(tree)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise PackingError("\n".join(explain_fault(fault, option_keys) for fault in error.errors())) from None


def _copy_containers(node: Any) -> Any:
    """Copy the dicts and lists that overrides edit, and share everything else."""
    if isinstance(node, Mapping):
        return {key: _copy_containers(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_copy_containers(value) for value in node]
    return node


def _read_yaml(file: Location) -> dict[str, Any]:
    if not file.is_file():
        raise PackingError(f"The config file {file} does not exist.")
    try:
        tree = yaml.load(file.read(), _Loader)
    except (yaml.YAMLError, OSError) as error:
        raise PackingError(f"Cannot read the config {file}: {brief(error)}") from None
    if not isinstance(tree, dict):
        raise PackingError(f"The config {file} should be a mapping with the sections 'model' and 'data'.")
    return tree


def _apply_override(tree: dict[str, Any], override: str) -> None:
    key, has_value, text = override.partition("=")
    if not has_value or not key:
        raise PackingError(f"The override '{override}' should look like key=value, such as data.seq_len=4096.")
    value = _parse_value(key, text)

    *parents, last = key.replace("[", ".").replace("]", "").split(".")
    node: Any = tree
    for part, next_part in zip(parents, [*parents[1:], last], strict=False):
        slot = _slot(node, part, key)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if part in ("sources", "eval") and next_part.isdecimal():  # a single source needs no list around it
            child = as_entries(child, split_paths)
        elif child is None or (part == "lora" and isinstance(child, bool)):
            child = {}
        elif not isinstance(child, dict | list):
            if not isinstance(node, list):
                raise PackingError(f"{key}: '{part}' holds a single value, with no keys below it.")
            child = {"path": child}  # a source that was given as a bare path
        node[slot] = child
        node = child
    node[_slot(node, last, key)] = value


def _parse_value(key: str, text: str) -> Any:
    is_free_text = _FREE_TEXT_KEY.fullmatch(key) and text not in ("", "null") and not text.startswith(("'", '"'))
    if is_free_text or text.startswith("*"):  # a pattern such as *.jsonl, which YAML would take for an alias
        return text
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise PackingError(f"{key}: the value is not valid YAML: {brief(error)}") from None


def _slot(node: Any, part: str, key: str) -> Any:
    """Return the dict key or the list index that one part of a dotted key stands for."""
    if not isinstance(node, list):
        return part
    if not part.isdecimal() or int(part) >= len(node):
        raise PackingError(f"{key}: '{part}' should be a position in a list of {len(node)}, counted from 0.")
    return int(part)
