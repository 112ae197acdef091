"""Reading a conversation: however it was saved, it gives the same messages."""

import ast
import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from packing.formats.modifiers import TURN_FLAGS, TURN_REFUSED, TURN_WEIGHTS, number_of, turn_weight
from packing.formats.template import Message, json_text
from packing.sources.base import BadRow, parse_json

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_READ_HERE = {"from", "value", "function_call", "tool_calls", *_REASONING, *TURN_WEIGHTS, *TURN_REFUSED}
_PAIRS = (("input", "output"), ("human", "assistant"), ("user", "assistant"), ("query", "response"))
_CALL_TEXT = re.compile(r"\s*(?:<think>(.*?)</think>)?(.*?)((?:<tool_call>.*)?)", re.DOTALL)


class Correction(IntEnum):
    """How a row's document differs from what version 1 of the readers made of it. See corrections.py."""

    NONE = 0
    LOSS = 1  # the same ids, with other targets or weights
    TOKENS = 2


@dataclass
class Chat:
    messages: list[Message] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)  # for each message
    asked_for: list[bool] = field(default_factory=list)  # likewise: it is to have a loss, whoever wrote it
    context: int = 0  # this many first messages are the prompt, answers included
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own chat_template_kwargs
    omitted: tuple[str, ...] = ()
    images: list[Any] = field(default_factory=list)  # what the marks in the messages stand for
    corrected: Correction = Correction.NONE

    def add(self, message: Message, weight: float = 1.0, asked_for: bool = False) -> None:
        self.messages.append(message)
        self.weights.append(weight)
        self.asked_for.append(asked_for)

    def prepend(self, message: Message) -> None:
        self.messages, self.weights = [message, *self.messages], [1.0, *self.weights]
        self.asked_for, self.context = [False, *self.asked_for], self.context + 1


def add_text(chat: Chat, role: str, content: Any, what: str, weight: float = 1.0) -> None:
    chat.add({"role": role, "content": _text(chat, content, what)}, weight)


def add_turns(chat: Chat, turns: Any, part: str) -> Chat:
    for given in as_list(turns, part):
        turn = {str(key).lower(): value for key, value in as_object(given, "a message").items() if value is not None}
        if "role" in turn or "from" in turn:
            _add_message(chat, turn)
            continue
        pair = next((each for each in _PAIRS if set(each) <= turn.keys()), None)
        if not pair:
            raise BadRow("a message has neither role, from, nor input and output", f"it has {', '.join(turn)}")
        weight = turn_weight(turn)
        chat.corrected = max(chat.corrected, Correction(2 if pair != _PAIRS[0] else weight not in (None, 1)))
        if turn.get("system"):
            add_text(chat, "system", turn["system"], "system")
        add_text(chat, "user", turn[pair[0]], pair[0])
        add_text(chat, "assistant", turn[pair[1]], pair[1], 1 if weight is None else weight)
    return chat


def _add_message(chat: Chat, turn: Message) -> None:
    named = str(turn.get("role", turn.get("from"))).strip().lower()
    if named not in _ROLES:
        raise BadRow("a message has an unknown role", named)
    role, content, is_call = _ROLES[named], turn.get("content", turn.get("value")), named.endswith("_call")
    if len(turn) == 2 and type(content) is str and not is_call:
        return chat.add({"role": role, "content": content})
    given = turn_weight(turn)
    weight = 1.0 if given is None else given
    asked_for = role != "assistant" and any(number_of(turn.get(key)) for key in TURN_FLAGS)
    known = turn.get("weight", turn.get("loss", 1))
    if asked_for or known not in (0, 1) or (role == "assistant" and weight != known):
        chat.corrected = max(chat.corrected, Correction(1 + (asked_for or known not in (0, 1))))
    for message in _messages(chat, turn, role, content, is_call):
        if is_call and len(chat.messages) > chat.context and chat.messages[-1]["role"] == "assistant":
            if given not in (None, chat.weights[-1]):
                raise BadRow("a tool call has another weight than the turn that it belongs to")
            chat.messages[-1], chat.corrected = _joined(chat.messages[-1], message), Correction.TOKENS
        else:
            chat.add(message, weight, asked_for)


def _joined(turn: Message, call: Message) -> Message:
    joined = call | turn | {"tool_calls": turn.get("tool_calls", []) + call["tool_calls"]}
    for key in ("content", "thinking", "reasoning_content"):
        if key in joined:
            joined[key] = "\n".join(filter(None, (turn.get(key), call.get(key))))
    return joined


def _messages(chat: Chat, turn: Message, role: str, content: Any, is_call: bool) -> list[Message]:
    """One, but for the tools' results that Anthropic's format puts in a user's message."""
    calls = as_list(turn.get("tool_calls") or [], "tool_calls") or [e for e in [turn.get("function_call")] if e]
    reasoning = next((turn[key] for key in _REASONING if key in turn), None)
    results: list[Message] = []
    if is_call and not calls:
        calls, content, reasoning = _calls_in(chat, content, reasoning)
    if isinstance(content, list):

        def of_type(*kinds: str) -> list[Message]:
            return [each for each in content if isinstance(each, dict) and each.get("type") in kinds]

        thoughts, uses, returned = of_type(*_REASONING), of_type("tool_use", "tool_call"), of_type("tool_result")
        if thoughts:
            reasoning = "".join(as_text(each.get(each["type"], _part_text(each)), "reasoning") for each in thoughts)
        if uses or returned:
            chat.corrected = Correction.TOKENS
        calls, results = [*calls, *map(_call_of_part, uses)], [_result_of_part(chat, each) for each in returned]
        content = [each for each in content if each not in thoughts + uses + returned]
        if results and not content:
            return results
    if content is None and not calls and reasoning is None and role != "tool":
        raise BadRow(f"a {role} message has no content")
    message = {key: value for key, value in turn.items() if key not in _READ_HERE}
    message |= {"role": role, "content": _content(chat, content, role)}
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning is not None:  # templates differ in which name they read
        message["thinking"] = message["reasoning_content"] = as_text(reasoning, "reasoning")
    return [*results, message]


def _content(chat: Chat, content: Any, role: str) -> str:
    if role == "tool" and not _is_parts(content) and isinstance(content, dict | list):
        return json_text(content)
    return _text(chat, "" if content is None else content, "content")


def _calls_in(chat: Chat, content: Any, reasoning: Any) -> tuple[list[Any], str | None, Any]:
    """ShareGPT has the call, or a list of them, as the turn's text. LLaMA-Factory allows reasoning and tags too."""
    text = None
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        chat.corrected = Correction.TOKENS
        thought, text, tagged = _CALL_TEXT.fullmatch(content).groups()  # type: ignore[union-attr]
        reasoning = reasoning if thought is None else thought.strip()
        calls = [each for each in re.split("</?tool_call>", tagged) if each.strip()]
        content, text = (calls, text.strip()) if calls else (text, None)
    parsed = parse_json(content, "a function call") if isinstance(content, str) else content
    return parsed if isinstance(parsed, list) else [parsed], text, reasoning


def _call_of_part(part: Message) -> Message:
    call = part.get("tool_call") or {key: value for key, value in part.items() if key not in ("type", "input")}
    return call | ({"arguments": part["input"]} if "input" in part else {})


def _result_of_part(chat: Chat, part: Message) -> Message:
    called = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
    return {"role": "tool", "content": _content(chat, part.get("content"), "tool"), **called}


def _call(given: Any) -> Message:
    call = _function(given, "tool call")
    arguments = call["function"].get("arguments", call["function"].get("parameters")) or {}
    function = {"name": call["function"]["name"], "arguments": as_object(arguments, "a call's arguments")}
    return {**call, "function": function}


def add_tools(chat: Chat, tools: Any) -> None:
    chat.tools = [_function(tool, "tool") for tool in as_list(tools, "tools")] or None
    for tool in chat.tools or ():
        if "input_schema" in tool["function"]:  # Anthropic's name
            renamed = {"parameters" if key == "input_schema" else key: each for key, each in tool["function"].items()}
            tool["function"], chat.corrected = _function(renamed, "tool")["function"], Correction.TOKENS


def _function(given: Any, what: str) -> Message:
    """A tool or a call in today's form, from that or from the bare legacy one."""
    entry = as_object(given, f"a {what}")
    if "function" not in entry:
        inner = {key: value for key, value in entry.items() if key not in ("id", "type")}
        entry = {"type": "function", **({"id": entry["id"]} if "id" in entry else {}), "function": inner}
    function = as_object(entry["function"], f"a {what}")
    if not function.get("name") or not isinstance(function["name"], str):
        raise BadRow(f"a {what} has no name")
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": as_object(function["parameters"], "a tool's parameters")}
    return {**entry, "function": function}


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and "type" in each for each in value)


def _part_text(part: Message) -> Any:
    keys = ("text", "value", "content") if part["type"] in ("text", *_REASONING) else ("text",)
    return next((part[key] for key in keys if key in part), None)


def _text(chat: Chat, value: Any, what: str) -> str:
    if type(value) is not str and _is_parts(value):
        if any(turn_weight(each) not in (None, 1) for each in value if isinstance(_part_text(each), str)):
            raise BadRow("a part of a message has its own `train` or `weight`, which is unsupported")
        if any("text" not in each for each in value):
            chat.corrected = Correction.TOKENS
    return as_text(value, what)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if _is_parts(value):
        if others := [str(each["type"]) for each in value if not isinstance(_part_text(each), str)]:
            raise BadRow("a message has a part that is not text", others[0])
        return "".join(map(_part_text, value))
    if type(value) in (int, float):  # an answer such as 42
        return str(value)
    raise BadRow(f"'{what}' is not text", type(value).__name__)


def as_object(value: Any, what: str) -> dict[str, Any]:
    value = parse_json(value, what) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise BadRow(f"{what} is not an object", type(value).__name__)
    return value


def as_list(value: Any, part: str) -> list[Any]:
    if isinstance(value, str):
        try:
            value = parse_json(value, f"'{part}'")
        except BadRow as bad:
            try:  # pandas writes a list into a CSV cell as Python source
                value = parse_json(json_text(ast.literal_eval(value if value.startswith("[{'") else "")), f"'{part}'")
            except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                raise bad from None
    if not isinstance(value, list):
        raise BadRow(f"'{part}' is not a list", type(value).__name__)
    return value
