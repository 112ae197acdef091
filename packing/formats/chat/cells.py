"""Reading a row's cell as text, as an object or as a list, whether it holds the value itself or its JSON.

Each function raises `BadRow` for a value that cannot be read so. Its `name` argument is for that message.
"""

import ast
import base64
import json
import re
from typing import Any

from packing.sources.records import BadRow, parse_json

# The names that reasoning goes by: as a key of a message, and as the type of a part of its content.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_OPENS_PYTHON = re.compile(r"""\s*(\[|\{|array\(|list\()+['"]""")
# A string or a closing bracket in Python source, with the gap after it if numpy has left out a comma there.
_END_OF_ITEM = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|[}\])])(\s+(?=[{\['"]|array\(|list\())?"""
)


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
    """Read a list, the JSON of one, or its Python source."""
    if isinstance(value, str):
        value = parse_json_or_python(value, f"'{name}'")
    if not isinstance(value, list):
        raise BadRow(f"'{name}' is not a list", type(value).__name__)
    return value


def parse_json_or_python(text: str, name: str) -> Any:
    """Parse JSON, or what pandas writes into a CSV cell: the Python source of a list, a dict or a numpy array."""
    try:
        return parse_json(text, name)
    except BadRow as not_json:
        if not _OPENS_PYTHON.match(text):
            raise
        source = _END_OF_ITEM.sub(lambda end: end[1] + ("," if end[2] else ""), text.strip())
        try:
            # By way of JSON, so that the value passes the same checks and has the same types as any other.
            return parse_json(json.dumps(_literal(ast.parse(source, mode="eval").body)), name)
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            raise not_json from None


def _literal(node: ast.expr) -> Any:
    """Evaluate a literal in which lists may be written as `array([...], dtype=object)`. Bytes become base64."""
    match node:
        case ast.Call(func=ast.Name(id="array" | "list"), args=[items]):
            return _literal(items)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {key and _literal(key): _literal(value) for key, value in zip(keys, values, strict=True)}
        case ast.Constant(value=bytes(data)):
            return base64.b64encode(data).decode()
    return ast.literal_eval(node)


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
