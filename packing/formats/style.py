"""Learning what a chat template writes around a turn, by rendering made-up chats."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from packing.core.errors import PackingError, brief
from packing.formats.template import Message, Template, json_text, message_of, refusal

THINK = ("<think>\n", "\n</think>\n\n")
_LOOKS_LIKE_A_TOKEN = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # a base model's tokenizer may not have the template's tokens


@dataclass
class Style:
    # By the previous message's role: the texts after which the turn begins, the fullest first.
    headers: dict[str, list[str]] = field(default_factory=dict)
    text_ends: tuple[str, ...] = ()  # the token that ends an answer; it may differ on the last turn
    call_ends: tuple[str, ...] = ()  # the same for a turn with tool calls; none if the template drops them
    shows_tools: bool = False
    parallel_calls: bool = True  # false if it writes only one of a turn's calls, and raises no error
    arguments_as_text: bool = False
    null_content: bool = False  # whether a call with no text must have None, not ""
    stops: tuple[str, ...] = ()  # those ends that never occur inside a turn, so that generation may stop on them
    opening: str = ""  # the token that a chat begins with
    knows_think: bool = False  # it looks for <think> tags, or writes them
    wants_field: bool = False  # reasoning that is in such tags must be moved to the message's field
    reasoning_tags: tuple[str, str] | None = None  # a reasoning model's, if its template drops them from the last turn
    tokens: set[str] = field(default_factory=set)  # all that the template was seen to write

    def adapt(self, message: Message) -> Message:
        """A message with calls, in the form that this template renders."""
        if self.null_content and not message["content"]:
            message = {**message, "content": None}
        if self.arguments_as_text:
            calls = [
                {**call, "function": {**call["function"], "arguments": json_text(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
            message = {**message, "tool_calls": calls}
        return message


def learn_style(template: Template, added_tokens: list[str]) -> Style:
    known = sorted(
        (token for token in added_tokens if token.strip() and token in template.source + str(template.variables)),
        key=len,
        reverse=True,
    )
    probe = _StyleProbe(template, re.compile("|".join([*map(re.escape, known), _LOOKS_LIKE_A_TOKEN])))
    try:
        probe.learn_answers()
    except PackingError:
        raise
    except Exception as error:  # a template is code, and may raise anything
        raise refusal(f"it does not render a plain chat of two exchanges ({brief(error)})") from None
    with suppress(Exception):
        probe.learn_after("system", [message_of("system", "RULES1")], "RULES1")
    with suppress(Exception):
        probe.learn_consecutive_answers()
    for probe.style.arguments_as_text, probe.style.null_content in (
        (False, False),
        (False, True),
        (True, False),
        (True, True),
    ):
        with suppress(Exception):
            probe.learn_calls()
            break
    with suppress(Exception):
        probe.style.shows_tools = "PURPOSE1" in template.render([message_of("user", "ASK1")], _tools("first_tool"))
    with suppress(Exception):
        probe.learn_parallel_calls()
    with suppress(Exception):
        probe.learn_reasoning()
    probe.learn_stops()
    return probe.style


def _tools(name: str) -> list[Any]:
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}},
        "required": ["key"],
    }
    return [{"type": "function", "function": {"name": name, "description": "PURPOSE1", "parameters": parameters}}]


def _between(text: str, left: str, right: str | None = None) -> str:
    start = text.index(left) + len(left)
    return text[start : text.index(right, start) if right else None]


class _StyleProbe:
    def __init__(self, template: Template, token: re.Pattern[str]) -> None:
        self.template, self.token, self.style = template, token, Style()

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        text = self.template.render(messages, tools, prompt)
        self.style.tokens.update(self.token.findall(text))
        return text

    def learn_answers(self) -> None:
        ask = [message_of("user", "ASK1")]
        leads = self.learn_after("user", ask, "ASK1")
        whole = self.render(
            [*ask, message_of("assistant", "REPLY1"), message_of("user", "ASK2"), message_of("assistant", "REPLY2")]
        )
        middle, last = _between(whole, "REPLY1", "ASK2"), _between(whole, "REPLY2")
        # The lead to an answer is the close of the question and then the header proper.
        closing = len(self._common([leads[-1], middle, last]))
        bare = [lead[closing:] for lead in leads if lead[closing:].strip()]
        self.style.headers["any"] = bare
        self.style.opening = first[0] if (first := self.token.match(whole)) else ""
        self.style.text_ends = self._ends(middle, last)
        if not self.style.text_ends:
            raise refusal("it puts no end token after an assistant's turn, so the model could not learn to stop")

    def learn_after(
        self, role: str, before: list[Message], last_text: str, tools: list[Any] | None = None
    ) -> list[str]:
        """The text from the end of `before` to where the model takes over."""
        answered = [*before, message_of("assistant", "REPLY1")]
        chats = [answered, [*answered, message_of("user", "ASK2"), message_of("assistant", "REPLY2")]]
        gaps = [_between(self.render(chat, tools), last_text, "REPLY1") for chat in chats]
        prompt = _between(self.render(before, tools, prompt=True), last_text)
        if prompt == _between(self.render(before, tools), last_text) and gaps[0].strip() != prompt.strip():
            prompt = self._common(gaps).rstrip(" ")  # the template has no generation prompt of its own
        # Some generation prompts open a reasoning block that not every turn has.
        self.style.headers[role] = list(dict.fromkeys([prompt, self._common([prompt, *gaps])]))
        return self.style.headers[role]

    def learn_consecutive_answers(self) -> None:
        chat = [
            message_of("user", "ASK1"),
            message_of("assistant", "REPLY1"),
            message_of("assistant", "REPLY2"),
            message_of("user", "ASK2"),
        ]
        gap = _between(self.render(chat), "REPLY1", "REPLY2")
        for header in self.style.headers["any"]:
            if header in gap:
                self.style.headers["assistant"] = [gap[: gap.index(header) + len(header)]]
                return

    def learn_calls(self) -> None:
        leads = []
        for name, identifier in (("first_tool", "abcdefghi"), ("other_thing", "123456789")):
            call = {"id": identifier, "type": "function", "function": {"name": name, "arguments": {"key": "VALUE1"}}}
            called = [message_of("user", "ASK1"), self.style.adapt(message_of("assistant", "", tool_calls=[call]))]
            before = [*called, message_of("tool", "RESULT1", name=name, tool_call_id=identifier)]
            whole = self.render(before, _tools(name))
            if "{'key': 'VALUE1'}" in whole:
                raise ValueError("the template expects arguments as text")
            ends, middle = self.style.text_ends, _between(whole, "VALUE1", "RESULT1")
            if not any(end in middle for end in ends):
                ends = self._ends(middle, _between(self.render(called, _tools(name)), "VALUE1"))
            leads.append(self.learn_after("tool", before, "RESULT1", _tools(name)))
        # What closes a result may repeat the call's name or id, so keep what both leads end in.
        self.style.headers["tool"] = [commonprefix([a[::-1], b[::-1]])[::-1] for a, b in zip(*leads, strict=True)]
        self.style.call_ends = ends

    def learn_parallel_calls(self) -> None:
        self.style.parallel_calls = self._last_turn(self._calling(2)).count("VALUE1") > 1

    def learn_reasoning(self) -> None:
        style, thought = self.style, {"thinking": "THOUGHT1", "reasoning_content": "THOUGHT1"}
        style.knows_think = "</think>" in self.template.source or "<think>" in style.headers["user"][0]
        by_field = self._last_turn(message_of("assistant", "REPLY1", **thought))
        in_tags = self._last_turn(message_of("assistant", "THOUGHT1".join(THINK) + "REPLY1"))
        if "THOUGHT1" in by_field:
            style.wants_field = "THOUGHT1" not in in_tags or in_tags.count("</think>") != by_field.count("</think>")
        elif style.knows_think:
            style.reasoning_tags, style.wants_field = THINK, "THOUGHT1" not in in_tags
        elif style.call_ends and "THOUGHT1" in (thinking := self._last_turn(self._calling(1, **thought))):
            plain = self._last_turn(self._calling(1))  # it shows reasoning only before a call
            same = len(self._common([plain, thinking]))
            opening, closing = thinking[same:].removesuffix(plain[same:]).split("THOUGHT1")
            style.reasoning_tags, style.wants_field = (opening, closing), True

    def learn_stops(self) -> None:
        """gpt-oss ends its reasoning with the token that also ends an earlier answer."""
        style, thought = self.style, {"thinking": "THOUGHT1", "reasoning_content": "THOUGHT1"}
        inside = ""
        for turn in (message_of("assistant", "REPLY1", **thought), self._calling(1, **thought), self._calling(2)):
            with suppress(Exception):
                text = self._last_turn(turn)
                said = list(re.finditer("THOUGHT1|REPLY1|VALUE1", text))
                inside += text[said[0].start() : said[-1].start()]
        ends = dict.fromkeys(style.text_ends + style.call_ends)
        style.stops = tuple(end for end in ends if end == style.text_ends[0] or end not in inside)

    def _calling(self, calls: int, **more: Any) -> Message:
        function = {"name": "first_tool", "arguments": {"key": "VALUE1"}}
        made = [{"id": f"abcdefgh{number}", "type": "function", "function": function} for number in range(calls)]
        return self.style.adapt(message_of("assistant", "", tool_calls=made, **more))

    def _last_turn(self, answer: Message) -> str:
        return _between(self.render([message_of("user", "ASK1"), answer]), "ASK1")

    def _ends(self, middle: str, last: str) -> tuple[str, ...]:
        """From what follows a turn in the middle of a chat, and at its end."""
        common = self._common([middle, last])
        shared = self.token.findall(common)
        if len(shared) > 1 and last[len(common) :].strip() not in ("", self.template.variables.get("eos_token")):
            shared.pop()  # the template always ends with a generation prompt, and this token opens it
        if shared:
            return (shared[-1],)
        firsts = [self.token.search(text) for text in (last, middle)]
        return tuple(dict.fromkeys(each[0] for each in firsts if each)) if firsts[0] else ()

    def _common(self, texts: list[str]) -> str:
        """The common prefix, which does not end inside a token."""
        length = len(commonprefix(texts))
        for text in texts:
            length = next(
                (match.start() for match in self.token.finditer(text) if match.start() < length < match.end()), length
            )
        return texts[0][:length]
