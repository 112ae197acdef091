"""Editing a base model's JSON files, so that one in which nothing changes keeps its bytes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def editing(files: dict[str, bytes], name: str) -> Iterator[dict[str, Any]]:
    """Yield the content of `files[name]`, and write it back if it has been changed. A missing file counts as empty."""
    content = json.loads(files.get(name, b"{}"))
    before = json.dumps(content)
    yield content
    if json.dumps(content) != before:
        files[name] = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
