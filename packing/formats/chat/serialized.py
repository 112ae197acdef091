"""The one place that decides whether a string is a serialized chat, in a column that may also hold plain text."""

import re
from typing import Any

from packing.formats.chat.cells import parse_json_or_python
from packing.formats.chat.conversation import ROLES
from packing.sources.records import BadRow

_OPENS_AN_OBJECT = re.compile(r"""\s*(?P<list>\[)?\s*\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_TEXT_AFTER_A_LIST = re.compile(r"\}\s*\]\s*[^\s,}\]]")
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_NAMES_CONTENT = re.compile(rf"""["']({"|".join(sorted(_CONTENT_KEYS))})["']\s*:""", re.IGNORECASE)


def parse_if_chat(cell: Any, name: str) -> Any:
    """Give the list of messages that a cell holds, and any other cell as it is. `name` is its column, for errors.

    A string is a chat if all of it is the JSON or the Python source of a message or a list of them, with a known role.
    So an answer such as `{"role": "admin"}` stays text, and so does a question that begins by quoting a chat.
    """
    if _is_message(cell):
        return [cell]
    opening = _OPENS_AN_OBJECT.match(cell) if isinstance(cell, str) else None
    if not opening or not _NAMES_A_ROLE.search(cell) or not _NAMES_CONTENT.search(cell):
        return cell
    try:
        value = parse_json_or_python(cell, f"'{name}'")
    except BadRow as bad:
        if opening["list"] and not _TEXT_AFTER_A_LIST.search(cell):
            raise BadRow(f"'{name}' is a list of messages that is cut off or damaged", bad.problem.detail) from None
        return cell
    messages = value if isinstance(value, list) else [value]
    return messages if all(map(_is_message, messages)) else cell


def parse_if_reply(cell: Any, name: str, question: str) -> Any:
    """Do as `parse_if_chat` for the answer to a question that is plain text.

    Such a question may ask for a message or a chat to be written. So a string is parsed only if its messages reply:
    the first is the assistant's, or they repeat the question before they answer it.
    """
    messages = parse_if_chat(cell, name)
    if not isinstance(cell, str) or not isinstance(messages, list) or not question.strip():
        return messages
    turns = [{str(key).lower(): value for key, value in message.items()} for message in messages]
    first_role = str(turns[0].get("role") or turns[0].get("from")).strip().lower()
    contents = [turn.get("content") or turn.get("value") for turn in turns[:-1]]
    repeats_question = any(isinstance(text, str) and text.strip() == question.strip() for text in contents)
    return messages if ROLES.get(first_role) == "assistant" or repeats_question else cell


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {str(key).lower() for key in value}
    return bool(keys & {"role", "from"} and keys & _CONTENT_KEYS)
