"""A conversion in progress: the config so far, and what has become of each of the original's keys."""

import json
import os
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any


class Fate(Enum):
    """What became of a key. The values are the headings of the list."""

    NOT_CARRIED = "Not carried"
    DIFFERS = "Carried, with a difference"
    DEFAULT = "Defaults of the original, written out"
    CARRIED = "Carried"
    NOT_NEEDED = "Not needed here"


@dataclass(frozen=True)
class Entry:
    """One line of the list."""

    fate: Fate
    value: Any  # the original's. None if it is empty or absent.
    note: str


@dataclass
class Port:
    """`tree` is our config. `entries` is by the original's dotted key, such as `datasets.0.path`."""

    original: Path
    out: str
    trainer: str
    gpus: int | None  # that the original trained on, if the user has said
    tree: dict[str, Any] = field(default_factory=lambda: {"model": {}, "data": {}, "train": {}, "run": {}})
    entries: dict[str, Entry] = field(default_factory=dict)
    side_files: dict[str, str] = field(default_factory=dict)  # texts by path

    def set(self, key: str, value: Any) -> None:
        """Set one of our dotted keys."""
        *sections, name = key.split(".")
        node = self.tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value

    @property
    def objective(self) -> str:
        return self.tree["train"].get("objective", "sft")

    def add_tokens(self, key: str, tokens: list[str]) -> None:
        """Add to `add_tokens` or `add_plain_tokens`. A token stays in the list that had it first."""
        model = self.tree["model"]
        for token in tokens:
            if token not in model.get("add_tokens", []) + model.get("add_plain_tokens", []):
                model.setdefault(key, []).append(token)

    def save_template(self, jinja: str) -> str:
        """Have a chat template written beside the new config, and return its path."""
        path = f"{os.path.splitext(self.out)[0]}.jinja"
        self.side_files[path] = jinja
        return path

    def find(self, path: str) -> Path | None:
        """Find a file or folder that the original names: from the working directory, or else from near the original.

        Both trainers read paths from the working directory, which is often a folder or two above the config.
        """
        for folder in (Path(), self.original.parent, *self.original.absolute().parents[1:3]):
            candidate = folder / os.path.expanduser(path)
            if os.path.exists(candidate):
                return candidate
        return None


def shown(value: Any) -> str:
    """Write a value as it would stand on one line of YAML."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
