"""Reading a row's cell as text, as an object or as a list, whether it holds the value itself or its JSON.

Each function raises `BadRow` for a value that cannot be read so. Its `name` argument is for that message.
"""

import ast
from typing import Any

from packing.formats.chat.template import json_text
from packing.sources.records import BadRow, parse_json

# The names that reasoning goes by: as a key of a message, and as the type of a part of its content.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def as_text(value: Any, name: str) -> str:
    """Read a string, a number, or a list of parts that are all text."""
    if isinstance(value, str):
        return value
    if is_list_of_parts(value):
        for part in value:
            if not isinstance(part_text(part), str):
                raise BadRow("a message has a part that is not text", str(part["type"]))
        return "".join(part_text(part) for part in value)
    if type(value) in (int, float):  # an answer such as 42, but not True
        return str(value)
    raise BadRow(f"'{name}' is not text", type(value).__name__)


def as_object(value: Any, name: str) -> dict[str, Any]:
    """Read a dict, or the JSON of one."""
    if isinstance(value, str):
        value = parse_json(value, name)
    if not isinstance(value, dict):
        raise BadRow(f"{name} is not an object", type(value).__name__)
    return value


def as_list(value: Any, name: str) -> list[Any]:
    """Read a list, the JSON of one, or the Python source of a list of dicts."""
    if isinstance(value, str):
        value = _parse_json_or_python(value, f"'{name}'")
    if not isinstance(value, list):
        raise BadRow(f"'{name}' is not a list", type(value).__name__)
    return value


def _parse_json_or_python(text: str, name: str) -> Any:
    try:
        return parse_json(text, name)
    except BadRow as not_json:
        if not text.startswith("[{'"):  # pandas writes a list into a CSV cell as Python source
            raise
        try:
            # By way of JSON, so that the value passes the same checks and has the same types as any other.
            return parse_json(json_text(ast.literal_eval(text)), name)
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise not_json from None


def is_list_of_parts(value: Any) -> bool:
    """Say whether a message's content has the form `[{"type": "text", "text": ...}, ...]`."""
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def part_text(part: dict[str, Any]) -> Any:
    """Return the text of one part of a message's content, or None if it has none."""
    # In a part of another type, such as an image, "value" and "content" hold something that is not to be read.
    is_textual = part["type"] in ("text", *REASONING_KEYS)
    keys = ("text", "value", "content") if is_textual else ("text",)
    for key in keys:
        if key in part:
            return part[key]
    return None
