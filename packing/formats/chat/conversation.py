"""Reading a conversation. However a dataset saved it, it becomes the same messages.

Each message has a "role" (system, developer, user, assistant or tool) and a string as its "content". It may have
"tool_calls", and reasoning under both "thinking" and "reasoning_content". Keys that mean nothing here are passed on to
the chat template.
"""

from dataclasses import dataclass, field
from typing import Any

from packing.formats.chat.cells import REASONING_KEYS, as_list, as_object, as_text, is_list_of_parts, part_text
from packing.formats.chat.template import Message, json_text
from packing.formats.chat.tool_calls import call_in_part, parse_call_turn, read_call, read_tool
from packing.formats.modifiers import TURN_FLAGS, TURN_REFUSED, TURN_WEIGHTS, number_of, turn_weight
from packing.sources.records import BadRow

# From a role as datasets spell it to the role that templates know.
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")  # the content of such a turn is the call itself
# The keys of a turn that are read here, and so are not passed on as they are.
_CONSUMED_KEYS = {"from", "value", "function_call", "tool_calls", *REASONING_KEYS, *TURN_WEIGHTS, *TURN_REFUSED}
# The keys of a turn that holds both a question and its answer.
_EXCHANGE_KEYS = (("input", "output"), ("human", "assistant"), ("user", "assistant"), ("query", "response"))


@dataclass
class Chat:
    """One conversation. `messages`, `weights` and `asked_for` have one entry for each message."""

    messages: list[Message] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)  # in the loss
    asked_for: list[bool] = field(default_factory=list)  # the row asks to train on it, though it is not the assistant's
    context: int = 0  # this many messages at the start are the prompt, and have no loss even if they are answers
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # the row's own chat_template_kwargs
    omitted: tuple[str, ...] = ()  # names of what the row holds and the messages do not, for the counts
    images: list[Any] = field(default_factory=list)  # what the image marks in the messages stand for

    def add(self, message: Message, weight: float = 1.0, asked_for: bool = False) -> None:
        self.messages.append(message)
        self.weights.append(weight)
        self.asked_for.append(asked_for)

    def prepend(self, message: Message) -> None:
        """Put a message before all others, as part of the prompt."""
        self.messages = [message, *self.messages]
        self.weights = [1.0, *self.weights]
        self.asked_for = [False, *self.asked_for]
        self.context += 1

    def part(self, start: int, stop: int | None = None) -> "Chat":
        """Copy some of the messages, with their weights."""
        return Chat(self.messages[start:stop], self.weights[start:stop], self.asked_for[start:stop])

    def answered_by(self, answer: "Chat") -> "Chat":
        """Make the chat that has this one as its prompt."""
        return Chat(
            messages=self.messages + answer.messages,
            weights=self.weights + answer.weights,
            asked_for=self.asked_for + answer.asked_for,
            context=len(self.messages),
            omitted=self.omitted,
        )


def add_text(chat: Chat, role: str, content: Any, name: str, weight: float = 1.0) -> None:
    """Add a message that is only text. `name` is the column or key that it comes from, for errors."""
    chat.add({"role": role, "content": _read_text(content, name)}, weight)


def add_tools(chat: Chat, tools: Any) -> None:
    """Give the chat the tools in a row's cell, but for those that it has from another cell."""
    known = chat.tools or []
    known_names = {tool["function"]["name"] for tool in known}
    listed = [read_tool(tool) for tool in as_list(tools, "tools")]
    chat.tools = known + [tool for tool in listed if tool["function"]["name"] not in known_names] or None


def add_turns(chat: Chat, turns: Any, name: str) -> Chat:
    """Add the turns in a row's cell, and return the chat. `name` is the cell's column, for errors."""
    for saved in as_list(turns, name):
        # Parquet gives every turn the keys of all the others, with None as their values.
        turn = {str(key).lower(): value for key, value in as_object(saved, "a message").items() if value is not None}
        if "role" in turn or "from" in turn:
            _add_turn_with_role(chat, turn)
        else:
            _add_exchange(chat, turn)
    return chat


def _add_exchange(chat: Chat, turn: Message) -> None:
    """Add a turn such as XTuner's `{"input": ..., "output": ...}`, which may also have a system prompt."""
    matching_keys = [keys for keys in _EXCHANGE_KEYS if set(keys) <= turn.keys()]
    if not matching_keys:
        raise BadRow("a message has neither role, from, nor input and output", f"it has {', '.join(turn)}")
    question_key, answer_key = matching_keys[0]
    weight = turn_weight(turn)
    if turn.get("system"):
        add_text(chat, "system", turn["system"], "system")
    add_text(chat, "user", turn[question_key], question_key)
    add_text(chat, "assistant", turn[answer_key], answer_key, weight=1 if weight is None else weight)


def _add_turn_with_role(chat: Chat, turn: Message) -> None:
    """Add a turn such as OpenAI's `{"role": ..., "content": ...}` or ShareGPT's `{"from": ..., "value": ...}`."""
    saved_role = str(turn.get("role", turn.get("from"))).strip().lower()
    if saved_role not in ROLES:
        raise BadRow("a message has an unknown role", saved_role)
    role = ROLES[saved_role]
    content = turn.get("content", turn.get("value"))
    is_call = saved_role in _CALL_ROLES
    if len(turn) == 2 and type(content) is str and not is_call:  # a shortcut for nearly every turn
        chat.add({"role": role, "content": content})
        return

    saved_weight = turn_weight(turn)
    weight = 1.0 if saved_weight is None else saved_weight
    asked_for = role != "assistant" and any(number_of(turn.get(key)) for key in TURN_FLAGS)
    for message in _read_messages(turn, role, content, is_call):
        follows_answer = len(chat.messages) > chat.context and chat.messages[-1]["role"] == "assistant"
        if is_call and follows_answer:  # the model writes its text and its calls in one turn
            if saved_weight not in (None, chat.weights[-1]):
                raise BadRow("a tool call has another weight than the turn that it belongs to")
            chat.messages[-1] = _merge_call_into_answer(chat.messages[-1], message)
        else:
            chat.add(message, weight, asked_for)


def _merge_call_into_answer(answer: Message, call: Message) -> Message:
    merged = call | answer
    merged["tool_calls"] = answer.get("tool_calls", []) + call["tool_calls"]
    for key in ("content", "thinking", "reasoning_content"):
        if key in merged:
            texts = (answer.get(key), call.get(key))
            merged[key] = "\n".join(text for text in texts if text)
    return merged


def _read_messages(turn: Message, role: str, content: Any, is_call: bool) -> list[Message]:
    """Read a turn as one message. Tools' results among its parts, as in Anthropic's format, become more before it."""
    calls = as_list(turn.get("tool_calls") or [], "tool_calls")
    if not calls and turn.get("function_call"):  # OpenAI's legacy key
        calls = [turn["function_call"]]
    reasoning = _read_reasoning(turn)

    if is_call and not calls:
        call_turn = parse_call_turn(content)
        calls = call_turn.calls
        content = call_turn.text
        if call_turn.reasoning is not None:
            reasoning = call_turn.reasoning

    tool_results: list[Message] = []
    if isinstance(content, list):
        reasoning_parts = _parts_of_type(content, REASONING_KEYS)
        call_parts = _parts_of_type(content, ("tool_use", "tool_call"))
        result_parts = _parts_of_type(content, ("tool_result",))
        if reasoning_parts:
            reasoning = "".join(_read_reasoning_part(part) for part in reasoning_parts)
        calls = calls + [call_in_part(part) for part in call_parts]
        tool_results = [_read_result_part(part) for part in result_parts]
        parts_read = reasoning_parts + call_parts + result_parts
        content = [part for part in content if part not in parts_read]
        if tool_results and not content:
            return tool_results

    if content is None and not calls and reasoning is None and role != "tool":
        raise BadRow(f"a {role} message has no content")
    message = {key: value for key, value in turn.items() if key not in _CONSUMED_KEYS}
    message["role"] = role
    message["content"] = _read_content(content, role)
    if calls:
        message["tool_calls"] = [read_call(call) for call in calls]
    if reasoning is not None:  # templates differ in which name they read
        message["thinking"] = as_text(reasoning, "reasoning")
        message["reasoning_content"] = message["thinking"]
    return [*tool_results, message]


def _read_reasoning(turn: Message) -> str | None:
    """Read a turn's reasoning from whichever of its keys hold some. Give None if it has no such key."""
    texts = [as_text(turn[key], "reasoning") for key in REASONING_KEYS if key in turn]
    return "\n".join(dict.fromkeys(filter(None, texts))) if texts else None


def _parts_of_type(content: list[Any], types: tuple[str, ...]) -> list[Message]:
    return [part for part in content if isinstance(part, dict) and part.get("type") in types]


def _read_reasoning_part(part: Message) -> str:
    """Read `{"type": "thinking", "thinking": ...}`, or such a part that has its text where a text part does."""
    return as_text(part.get(part["type"], part_text(part)), "reasoning")


def _read_result_part(part: Message) -> Message:
    message = {"role": "tool", "content": _read_content(part.get("content"), "tool")}
    if "tool_use_id" in part:
        message["tool_call_id"] = part["tool_use_id"]
    return message


def _read_content(content: Any, role: str) -> str:
    """Read a message's content as text. A tool may return structured data, which becomes JSON."""
    if content is None:
        return ""
    if role == "tool" and isinstance(content, dict | list) and not is_list_of_parts(content):
        return json_text(content)
    return _read_text(content, "content")


def _read_text(value: Any, name: str) -> str:
    """Read text, and refuse a part that has a weight of its own, which joining the parts would lose."""
    if is_list_of_parts(value):
        for part in value:
            if isinstance(part_text(part), str) and turn_weight(part) not in (None, 1):
                raise BadRow("a part of a message has its own `train` or `weight`, which is unsupported")
    return as_text(value, name)
