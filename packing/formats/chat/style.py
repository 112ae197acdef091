"""Learning what a chat template writes around a turn, by rendering made-up chats.

Their texts are words such as ASK1 and REPLY1, which no template holds. Whatever lies between two of these words in the
rendered text was therefore written by the template. With ChatML, for example:

    <|im_start|>user\\nASK1<|im_end|>\\n<|im_start|>assistant\\nREPLY1<|im_end|>\\n

The header of an answer after a user's message is "<|im_end|>\\n<|im_start|>assistant\\n", and "<|im_end|>" ends it.
"""

import itertools
import re
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from packing.core.errors import PackingError, brief
from packing.formats.chat.template import Message, Template, json_text, make_message, template_refusal

THINK_TAGS = ("<think>\n", "\n</think>\n\n")

_LOOKS_LIKE_A_TOKEN = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # a base model's tokenizer may not have the template's tokens
_REASONING_FIELDS = {"thinking": "THOUGHT1", "reasoning_content": "THOUGHT1"}  # templates differ in which they read


@dataclass
class Style:
    """What one chat template writes around the assistant's turns, and in which form it takes calls and reasoning."""

    # The texts after which an answer begins, the longest first, by the role of the message before it. Each includes
    # the end of that message. Those under "any" do not, and serve for every other role.
    headers: dict[str, list[str]] = field(default_factory=dict)
    opening: str = ""  # the token that a chat begins with
    text_ends: tuple[str, ...] = ()  # the token that ends an answer, or two if the last answer has another
    call_ends: tuple[str, ...] = ()  # the same for a turn with tool calls; empty if the template drops those
    stops: tuple[str, ...] = ()  # those ends that never occur inside a turn, so that generation may stop on them
    tokens: set[str] = field(default_factory=set)  # every token that the template was seen to write

    shows_tools: bool = False  # the tools' descriptions appear in the text
    parallel_calls: bool = True  # false if the template writes only one of a turn's calls, and raises no error
    arguments_as_text: bool = False  # a call's arguments must be a JSON string, not a dict
    null_content: bool = False  # a turn with calls and no text must have the content None, not ""

    shows_reasoning: bool = False  # the template writes the reasoning field of the last turn
    knows_think: bool = False  # the template looks for <think> tags, or writes them
    wants_field: bool = False  # reasoning that is in such tags must be moved to the message's reasoning field
    # The texts that open and close the reasoning, for a reasoning model whose template drops it from the last turn.
    reasoning_tags: tuple[str, str] | None = None

    @property
    def has_reasoning(self) -> bool:
        """Whether the template is that of a reasoning model."""
        return self.shows_reasoning or self.knows_think or bool(self.reasoning_tags)

    def adapt_tool_calls(self, message: Message) -> Message:
        """Return a message that has tool calls in the form that this template renders."""
        if self.null_content and not message["content"]:
            message = {**message, "content": None}
        if self.arguments_as_text:
            calls = [_with_arguments_as_text(call) for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        return message


def _with_arguments_as_text(call: Message) -> Message:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json_text(function["arguments"])}}


def learn_style(template: Template, added_tokens: list[str]) -> Style:
    """Learn a template's style. Refuses one that cannot render a plain chat, or that does not end its answers."""
    learner = _StyleLearner(template, _token_pattern(template, added_tokens))
    try:
        learner.learn_answers()
    except PackingError:
        raise
    except Exception as error:  # a template is code, and may raise anything
        raise template_refusal(f"it does not render a plain chat of two exchanges ({brief(error)})") from None

    # A template need not support any of these. Where one fails, the style keeps its defaults, and a row that needs
    # the feature is refused later. The order matters: each step may use what those before it have learnt.
    optional_steps = (
        learner.learn_system_header,
        learner.learn_consecutive_answers,
        learner.learn_tool_calls,
        learner.learn_whether_tools_show,
        learner.learn_parallel_calls,
        learner.learn_reasoning,
    )
    for learn in optional_steps:
        with suppress(Exception):
            learn()
    learner.learn_stops()
    return learner.style


def _token_pattern(template: Template, added_tokens: list[str]) -> re.Pattern[str]:
    """Make a pattern that matches any special token that the template may write."""
    template_text = template.source + str(template.variables)
    tokens = [token for token in added_tokens if token.strip() and token in template_text]
    tokens.sort(key=len, reverse=True)  # one token may begin with another
    return re.compile("|".join([*map(re.escape, tokens), _LOOKS_LIKE_A_TOKEN]))


class _StyleLearner:
    """Fills in a `Style`. A method raises if the template fails, or leaves out a word that it looks for."""

    def __init__(self, template: Template, token_pattern: re.Pattern[str]) -> None:
        self.template = template
        self.token_pattern = token_pattern
        self.style = Style()

    def learn_answers(self) -> None:
        """Learn the header and the end of an ordinary answer."""
        question = make_message("user", "ASK1")
        headers = self._learn_headers("user", [question], last_word="ASK1")
        text = self._render([question, make_message("assistant", "REPLY1"), *_second_exchange()])
        after_earlier_answer = _between(text, "REPLY1", "ASK2")
        after_last_answer = _between(text, "REPLY2")

        # These headers begin with the end of the question, which is what they share with the end of an answer.
        end_length = len(self._common_prefix([headers[-1], after_earlier_answer, after_last_answer]))
        self.style.headers["any"] = [header[end_length:] for header in headers if header[end_length:].strip()]

        if first_token := self.token_pattern.match(text):
            self.style.opening = first_token[0]
        self.style.text_ends = self._find_end_tokens(after_earlier_answer, after_last_answer)
        if not self.style.text_ends:
            raise template_refusal(
                "it puts no end token after an assistant's turn, so the model could not learn to stop"
            )

    def learn_system_header(self) -> None:
        """Learn the header of an answer that directly follows the system message."""
        self._learn_headers("system", [make_message("system", "RULES1")], last_word="RULES1")

    def learn_consecutive_answers(self) -> None:
        """Learn the header of an answer that follows another answer."""
        chat = [
            make_message("user", "ASK1"),
            make_message("assistant", "REPLY1"),
            make_message("assistant", "REPLY2"),
            make_message("user", "ASK2"),
        ]
        gap = _between(self._render(chat), "REPLY1", "REPLY2")
        for header in self.style.headers["any"]:
            if header in gap:
                header_end = gap.index(header) + len(header)
                self.style.headers["assistant"] = [gap[:header_end]]
                return

    def learn_tool_calls(self) -> None:
        """Try each form of a tool call, and keep the first that the template renders."""
        for arguments_as_text, null_content in itertools.product((False, True), repeat=2):
            self.style.arguments_as_text = arguments_as_text
            self.style.null_content = null_content
            with suppress(Exception):
                self._learn_call_ends_and_headers()
                return

    def _learn_call_ends_and_headers(self) -> None:
        """Learn what ends a turn with a call, and the header of the answer that follows the tool's result."""
        headers_by_call = []
        for name, call_id in (("first_tool", "abcdefghi"), ("other_thing", "123456789")):  # Mistral wants 9 characters
            tools = _make_tools(name)
            calling = make_message("assistant", "", tool_calls=[_make_call(name, call_id)])
            until_call = [make_message("user", "ASK1"), self.style.adapt_tool_calls(calling)]
            until_result = [*until_call, make_message("tool", "RESULT1", name=name, tool_call_id=call_id)]
            text = self._render(until_result, tools)
            if "{'key': 'VALUE1'}" in text:  # Python's spelling of the dict, which is not JSON
                raise ValueError("the template expects arguments as text")

            call_ends = self.style.text_ends
            after_earlier_call = _between(text, "VALUE1", "RESULT1")
            if not any(end in after_earlier_call for end in call_ends):
                after_last_call = _between(self._render(until_call, tools), "VALUE1")
                call_ends = self._find_end_tokens(after_earlier_call, after_last_call)
            headers_by_call.append(self._learn_headers("tool", until_result, last_word="RESULT1", tools=tools))

        # What closes a result may repeat the call's name or id, so keep only the ending that both calls share.
        self.style.headers["tool"] = [_common_suffix(*pair) for pair in zip(*headers_by_call, strict=True)]
        self.style.call_ends = call_ends

    def learn_whether_tools_show(self) -> None:
        text = self.template.render([make_message("user", "ASK1")], _make_tools("first_tool"))
        self.style.shows_tools = "PURPOSE1" in text

    def learn_parallel_calls(self) -> None:
        text = self._render_last_turn(self._make_calling_turn(calls=2))
        self.style.parallel_calls = text.count("VALUE1") > 1

    def learn_reasoning(self) -> None:
        """Learn whether the last turn shows its reasoning when that is given as a field, and when it is in tags."""
        style = self.style
        style.knows_think = "</think>" in self.template.source or "<think>" in style.headers["user"][0]
        opening, closing = THINK_TAGS
        from_field = self._render_last_turn(make_message("assistant", "REPLY1", **_REASONING_FIELDS))
        from_tags = self._render_last_turn(make_message("assistant", f"{opening}THOUGHT1{closing}REPLY1"))
        drops_tagged_reasoning = "THOUGHT1" not in from_tags
        if "THOUGHT1" in from_field:
            style.shows_reasoning = True
            # A template that does not look for the tags may write an empty block of its own before them.
            style.wants_field = drops_tagged_reasoning or from_tags.count("</think>") != from_field.count("</think>")
        elif style.knows_think:
            style.reasoning_tags = THINK_TAGS
            style.wants_field = drops_tagged_reasoning
        elif style.call_ends:
            self._learn_reasoning_before_calls()

    def _learn_reasoning_before_calls(self) -> None:
        """Learn the tags of a template that shows reasoning only in a turn with a tool call."""
        with_reasoning = self._render_last_turn(self._make_calling_turn(calls=1, **_REASONING_FIELDS))
        if "THOUGHT1" not in with_reasoning:
            return
        without_reasoning = self._render_last_turn(self._make_calling_turn(calls=1))
        block_start = len(self._common_prefix([without_reasoning, with_reasoning]))
        block = with_reasoning[block_start:].removesuffix(without_reasoning[block_start:])
        opening, closing = block.split("THOUGHT1")
        self.style.reasoning_tags = (opening, closing)
        self.style.wants_field = True

    def learn_stops(self) -> None:
        """Learn on which end tokens generation may stop.

        Not all will do: gpt-oss ends its reasoning, in the middle of a turn, with the token that also ends an earlier
        answer. The end of the last answer is always a stop.
        """
        turns_of_two_parts = (
            make_message("assistant", "REPLY1", **_REASONING_FIELDS),
            self._make_calling_turn(calls=1, **_REASONING_FIELDS),
            self._make_calling_turn(calls=2),
        )
        inside_turns = ""
        for turn in turns_of_two_parts:
            with suppress(Exception):
                text = self._render_last_turn(turn)
                words = list(re.finditer("THOUGHT1|REPLY1|VALUE1", text))
                inside_turns += text[words[0].start() : words[-1].start()]
        last_answer_end = self.style.text_ends[0]
        ends = dict.fromkeys(self.style.text_ends + self.style.call_ends)
        self.style.stops = tuple(end for end in ends if end == last_answer_end or end not in inside_turns)

    def _learn_headers(
        self, role: str, before: list[Message], last_word: str, tools: list[Any] | None = None
    ) -> list[str]:
        """Learn and return the texts that lead from `last_word`, which ends `before`, to where the model takes over."""
        as_last_answer = [*before, make_message("assistant", "REPLY1")]
        as_earlier_answer = [*as_last_answer, *_second_exchange()]
        gaps = [
            _between(self._render(chat, tools), last_word, "REPLY1") for chat in (as_last_answer, as_earlier_answer)
        ]
        prompt = _between(self._render(before, tools, prompt=True), last_word)
        without_prompt = _between(self._render(before, tools), last_word)
        if prompt == without_prompt and gaps[0].strip() != prompt.strip():
            # The template has no generation prompt. A space at the end belongs to the answer's first token.
            prompt = self._common_prefix(gaps).rstrip(" ")
        # Some generation prompts open a reasoning block that not every turn has. Other turns match the shorter header.
        shorter = self._common_prefix([prompt, *gaps])
        headers = [prompt] if shorter == prompt else [prompt, shorter]
        self.style.headers[role] = headers
        return headers

    def _find_end_tokens(self, after_earlier_turn: str, after_last_turn: str) -> tuple[str, ...]:
        """Find the token that ends a turn, from what follows a turn in the middle of a chat and at its end."""
        common = self._common_prefix([after_earlier_turn, after_last_turn])
        common_tokens = self.token_pattern.findall(common)
        rest = after_last_turn[len(common) :].strip()
        if len(common_tokens) > 1 and rest not in ("", self.template.variables.get("eos_token")):
            common_tokens.pop()  # the template always ends with a generation prompt, and this token opens it
        if common_tokens:
            return (common_tokens[-1],)

        # The last turn ends with another token than earlier turns do.
        last_end = self.token_pattern.search(after_last_turn)
        earlier_end = self.token_pattern.search(after_earlier_turn)
        if not last_end:
            return ()
        if not earlier_end or earlier_end[0] == last_end[0]:
            return (last_end[0],)
        return (last_end[0], earlier_end[0])

    def _common_prefix(self, texts: list[str]) -> str:
        """Return the longest common prefix that does not end inside a token."""
        length = len(commonprefix(texts))
        for text in texts:
            for token in self.token_pattern.finditer(text):
                if token.start() < length < token.end():
                    length = token.start()
                    break
        return texts[0][:length]

    def _make_calling_turn(self, calls: int, **fields: str) -> Message:
        tool_calls = [_make_call("first_tool", f"abcdefgh{number}") for number in range(calls)]
        return self.style.adapt_tool_calls(make_message("assistant", "", tool_calls=tool_calls, **fields))

    def _render_last_turn(self, answer: Message) -> str:
        """Render a question and `answer`, and return all that follows the question's text."""
        return _between(self._render([make_message("user", "ASK1"), answer]), "ASK1")

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Render a chat, and note the tokens in it."""
        text = self.template.render(messages, tools, prompt)
        self.style.tokens.update(self.token_pattern.findall(text))
        return text


def _second_exchange() -> list[Message]:
    return [make_message("user", "ASK2"), make_message("assistant", "REPLY2")]


def _make_call(name: str, call_id: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"key": "VALUE1"}}}


def _make_tools(name: str) -> list[Any]:
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key"}},
        "required": ["key"],
    }
    return [{"type": "function", "function": {"name": name, "description": "PURPOSE1", "parameters": parameters}}]


def _between(text: str, left: str, right: str | None = None) -> str:
    """Return the text after `left`, up to `right` or the end. Raises ValueError if either word is missing."""
    start = text.index(left) + len(left)
    if right is None:
        return text[start:]
    return text[start : text.index(right, start)]


def _common_suffix(first: str, second: str) -> str:
    return commonprefix([first[::-1], second[::-1]])[::-1]
