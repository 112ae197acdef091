"""Reading another trainer's YAML or JSON file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from packing.core.errors import PackingError, brief


class _Loader(yaml.SafeLoader):
    """Keeps the last of a repeated key, as axolotl does, and remembers the earlier ones."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.overridden: list[str] = []

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in lines:
                self.overridden.append(f"{key.value} (line {lines[key.value]})")
            lines[key.value] = key.start_mark.line + 1
        return node


# A date stays text, since a folder may be named like one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_mapping(file: Path) -> tuple[dict[str, Any], list[str]]:
    """Return a file's keys and values, and the places of the keys that a later line repeats."""
    try:
        tree, overridden = _parse(file.read_bytes())
        # Through JSON, every key becomes text, anchors become copies, and one that holds itself is refused.
        tree = json.loads(json.dumps(tree, default=str))
    except OSError as error:
        raise PackingError(f"Cannot read {file}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise PackingError(f"Cannot read {file}: it is not UTF-8 text, at position {error.position}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PackingError(f"Cannot read {file} as YAML or JSON: {brief(error)}") from None
    if not isinstance(tree, dict):
        raise PackingError(f"{file} should hold keys with their values, as `key: value` lines or a JSON object.")
    return tree, overridden


def _parse(content: bytes) -> tuple[Any, list[str]]:
    with suppress(ValueError):  # JSON comes first, since YAML refuses one that is indented with tabs
        return json.loads(content), []
    loader = _Loader(content)
    return loader.get_single_data(), loader.overridden
