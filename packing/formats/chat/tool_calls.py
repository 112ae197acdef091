"""Bringing tools and tool calls into the one form that chat templates take, which is OpenAI's:

a tool:  {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}
a call:  {"type": "function", "id": ..., "function": {"name": ..., "arguments": {...}}}
"""

import re
from dataclasses import dataclass
from typing import Any

from packing.formats.chat.cells import as_object
from packing.formats.chat.template import Message
from packing.sources.records import BadRow, parse_json

_TAGGED_TURN = re.compile(
    r"\s*(?:<think>(?P<reasoning>.*?)</think>)?(?P<text>.*?)(?P<calls>(?:<tool_call>.*)?)", re.DOTALL
)


@dataclass(frozen=True)
class CallTurn:
    """What the content of a turn with the role `function_call` or `tool_call` holds."""

    calls: list[Any]  # as they were saved: `read_call` reads each
    text: str | None = None
    reasoning: str | None = None


def read_tool(saved: Any) -> Message:
    """Read a tool's description."""
    tool = _read_function_entry(saved, "tool")
    if "input_schema" in tool["function"]:  # Anthropic's name for "parameters"
        renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool["function"].items()}
        tool["function"] = _read_function_entry(renamed, "tool")["function"]
    return tool


def read_call(saved: Any) -> Message:
    """Read a tool call. Its arguments may be a dict or JSON, under "arguments" or "parameters"."""
    call = _read_function_entry(saved, "tool call")
    function = call["function"]
    arguments = function.get("arguments", function.get("parameters")) or {}
    return {**call, "function": {"name": function["name"], "arguments": as_object(arguments, "a call's arguments")}}


def _read_function_entry(saved: Any, kind: str) -> Message:
    """Read what tools and calls have in common. OpenAI's legacy form is the inner "function" object alone."""
    entry = as_object(saved, f"a {kind}")
    if "function" not in entry:
        wrapper: Message = {"type": "function"}
        if "id" in entry:
            wrapper["id"] = entry["id"]
        wrapper["function"] = {key: value for key, value in entry.items() if key not in ("id", "type")}
        entry = wrapper
    function = as_object(entry["function"], f"a {kind}")
    name = function.get("name")
    if not name or not isinstance(name, str):
        raise BadRow(f"a {kind} has no name")
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": as_object(function["parameters"], "a tool's parameters")}
    return {**entry, "function": function}


def parse_call_turn(content: Any) -> CallTurn:
    """Parse the content of a turn whose role says that it is a call.

    In ShareGPT's format that is a call or a list of calls, or the JSON of either. LLaMA-Factory also allows
    "<think>reasoning</think>text<tool_call>JSON</tool_call>...", in which the reasoning and the tags are optional.
    """
    if not isinstance(content, str) or content.lstrip().startswith(("{", "[")):
        return CallTurn(_parse_calls(content))
    turn = _TAGGED_TURN.fullmatch(content)
    assert turn  # every part of the pattern is optional
    reasoning = None if turn["reasoning"] is None else turn["reasoning"].strip()
    tagged_calls = [call for call in re.split("</?tool_call>", turn["calls"]) if call.strip()]
    if tagged_calls:
        return CallTurn(tagged_calls, text=turn["text"].strip(), reasoning=reasoning)
    return CallTurn(_parse_calls(turn["text"]), reasoning=reasoning)


def _parse_calls(content: Any) -> list[Any]:
    if isinstance(content, str):
        content = parse_json(content, "a function call")
    return content if isinstance(content, list) else [content]


def call_in_part(part: Message) -> Message:
    """Return the call in a content part of type "tool_call", or of Anthropic's type "tool_use", for `read_call`."""
    call = part.get("tool_call") or {key: value for key, value in part.items() if key not in ("type", "input")}
    if "input" in part:
        return call | {"arguments": part["input"]}
    return call
