"""Keeping local paths and buckets out of what is pushed. A whole path shows who trained the model, and where."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

_PRIVATE_PATH = re.compile(r"/|~[\w.-]*/|\.\.?/|(?!hf:)\w+://")  # a local path, or any URI but the hub's
_ALWAYS_PATHS = ("dir", "cache_dir", "branch_from", "image_root")  # even where they are relative
_NEVER_PATHS = ("add_tokens", "add_plain_tokens")  # a token may look like one
# The keys under which transformers and peft record where a model or a file was loaded from.
_LOADED_FROM = re.compile(r".*(name_or_path|_file|_path|_dir)")
_HUB_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}/?")


def shorten_paths(value: Any, key: str = "") -> Any:
    """Cut the paths in a run's config to their last part, under whichever key they are."""
    if isinstance(value, dict):
        return {name: shorten_paths(child, name) for name, child in value.items()}
    if isinstance(value, list):
        return [shorten_paths(item, key) for item in value]
    if not isinstance(value, str) or key in _NEVER_PATHS:
        return value
    if _PRIVATE_PATH.match(value) or key in _ALWAYS_PATHS:
        return _last_part(value)
    return value


def link_without_paths(folder: Path, public_folder: Path) -> None:
    """Fill `public_folder` with links to the files of `folder`. A config file that holds a path is rewritten."""
    for file in folder.rglob("*"):
        if not file.is_file():
            continue
        public_file = public_folder / file.relative_to(folder)
        public_file.parent.mkdir(parents=True, exist_ok=True)
        config = json.loads(file.read_bytes()) if file.name.endswith("config.json") else None
        public_config = _shorten_origins(config)
        if public_config == config:
            public_file.symlink_to(file.absolute())
        else:
            public_file.write_text(json.dumps(public_config, indent=2))


def hub_id_of(name: str) -> str | None:
    """The hub's id of a model that was given by its id, or by its folder in the hub client's cache."""
    if _HUB_SNAPSHOT.fullmatch(name):
        return _last_part(name)
    return None if _PRIVATE_PATH.match(name) else name


def _shorten_origins(value: Any, key: str = "") -> Any:
    """Cut the paths that say where a model's files came from. Any other string may be a token or a template."""
    if isinstance(value, dict):
        return {name: _shorten_origins(child, name) for name, child in value.items()}
    if isinstance(value, str) and _LOADED_FROM.fullmatch(key) and _PRIVATE_PATH.match(value):
        return _last_part(value)
    return value


def _last_part(path: str) -> str:
    """The file's or folder's own name. A model in the hub client's cache gets its id."""
    if snapshot := _HUB_SNAPSHOT.fullmatch(path):
        return "/".join(snapshot.groups())
    return PurePosixPath(path.partition("?")[0] if "://" in path else path).name
