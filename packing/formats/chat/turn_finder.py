"""Rendering a chat and finding the assistant's turns in its text, also under templates that do not mark them.

The chat is rendered a second time, with a tag at both ends of every message that is not the assistant's. With the tags
taken out, the two texts must be equal. So the tags give those messages' exact bounds, whatever the messages say.
Between two such messages, the assistant's turn runs from the template's header to its end token.
"""

import re
from bisect import bisect_right
from itertools import groupby, islice

from packing.core.errors import brief
from packing.formats.chat import reasoning
from packing.formats.chat.conversation import Chat
from packing.formats.chat.placeholders import MISMATCH
from packing.formats.chat.rendered import Rendered, Span
from packing.formats.chat.style import Style, learn_style
from packing.formats.chat.template import (
    FIRST_IMAGE_MARK,
    IMAGE_MARKS,
    Message,
    Template,
    make_message,
    template_refusal,
)
from packing.sources.image_files import Reference
from packing.sources.records import BadRow

TEXT_BESIDE_CALLS = "the text beside a tool call"  # among what a row's tokens may omit

_TAG = "zq7kxj"  # letters and digits, which survive any escaping
_TAGS = re.compile(_TAG + r"(\d+)([ab])")  # with the message's number, and then a for its start or b for its end
_LOST = "the assistant's turns cannot be located in the rendered chat"

Spans = dict[int, Span]  # by the message's number


class TurnFinder:
    """Renders chats with one template. It refuses a template in whose text the turns cannot be found."""

    def __init__(
        self,
        template: Template,
        added_tokens: list[str],
        targets: str = "assistant",
        reasoning: str = "auto",
        image_mark: str = "",
        strict: bool = True,
    ) -> None:
        """`targets` and `reasoning` are the `data` keys. `image_mark` is what the template writes for an image."""
        self.template = template
        self.reasoning = reasoning
        self.image_mark = image_mark
        self.style: Style = learn_style(template, added_tokens)
        self._inlines_reasoning = strict and reasoning == "auto" and not self.style.has_reasoning
        self.targets = "assistant"  # the check expects every answer to be a target
        self._check_on_made_up_chat()
        self.targets = targets

    def __call__(self, chat: Chat) -> Rendered:
        messages = self.adapt_messages(chat)
        written = self.render(messages, chat)
        others = self._find_other_messages(messages, chat, written)
        answers = self._find_answers(messages, others, written)
        self._check_tools(written, answers, messages, chat)
        trained = self._trained_messages(chat, answers)

        text = written
        last = len(messages) - 1
        if last in answers and self._restores_reasoning and self._loses_reasoning(chat, last, text, answers):
            text, answers[last] = reasoning.restore_reasoning(text, answers[last], chat.messages[last], self.style)

        spans = {number: [span] for number, span in answers.items()}
        closing = self._closing_eos(text, answers[last]) if last in answers else None
        if closing:
            spans[last].append(closing)
        with_loss = range(len(messages)) if self.targets == "all" else trained
        weighted = [number for number in with_loss if chat.weights[number] != 1]
        for number in trained + weighted:
            if number in others:
                spans[number] = [self._with_end_token(text, others[number])]

        return Rendered(
            text=text,
            turns=[span for number in trained for span in spans.get(number, ())],
            weighted=tuple((span, chat.weights[number]) for number in weighted for span in spans.get(number, ())),
            omitted=chat.omitted + self._omitted(chat, trained, text, answers),
            written=None if written is text else written,
            closing=closing,
            images=self._images_in_order(chat, text) if chat.images else (),
        )

    def adapt_messages(self, chat: Chat) -> list[Message]:
        """Give the chat's messages with their reasoning and tool calls in the form that the template takes."""
        if chat.tools and not self.style.shows_tools:
            raise template_refusal("it leaves out the row's tools")
        messages = chat.messages
        drop = self.reasoning == "drop"
        if drop or self.style.wants_field:
            messages = [
                reasoning.adapt_reasoning(message, self.style, drop) if message["role"] == "assistant" else message
                for message in messages
            ]
        if self._inlines_reasoning:
            messages = [reasoning.inline_reasoning(message) for message in messages]
        if not any("tool_calls" in message for message in messages):
            return messages
        if not self.style.call_ends:
            raise template_refusal("it leaves out the row's tool calls or their results")
        return [self.style.adapt_tool_calls(message) if "tool_calls" in message else message for message in messages]

    def render(self, messages: list[Message], chat: Chat, prompt: bool = False) -> str:
        """Render these messages with the chat's tools and variables. `prompt` adds the generation prompt."""
        try:
            return self.template.render(messages, chat.tools, prompt, **chat.variables)
        except Exception as error:  # a template is code, and may raise anything
            raise BadRow("the chat template raised an error", brief(error)) from None

    def _find_other_messages(self, messages: list[Message], chat: Chat, text: str) -> Spans:
        """Find the text of each message that is not the assistant's, and refuse the chat if one is missing."""
        spans = self._find_by_tags(messages, chat, text)
        if chat.images:
            spans = self._find_by_images(messages, text) | spans
        for number, message in enumerate(messages):
            if message["role"] == "assistant" or number in spans:
                continue
            if message["role"] == "tool":
                if not self.style.call_ends:
                    raise template_refusal("it leaves out a tool's result")
                raise BadRow("the chat template leaves out a tool's result")
            if message["content"].strip():
                raise BadRow(f"the chat template leaves out a {message['role']} message")
        return spans

    def _find_by_tags(self, messages: list[Message], chat: Chat, text: str) -> Spans:
        for in_middle in (False, True):
            tagged = [
                message if message["role"] == "assistant" else _add_tags(message, number, in_middle)
                for number, message in enumerate(messages)
            ]
            pieces = _TAGS.split(self.render(tagged, chat))  # text, number, a or b, text, number, ...
            if "".join(pieces[::3]) == text:
                break
        else:
            raise BadRow(_LOST)

        starts = {}
        spans = {}
        place = 0
        for piece, number, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            place += len(piece)
            if side == "a":
                starts[int(number)] = place
            else:
                spans[int(number)] = (starts.get(int(number), place), place)
        return spans

    def _find_by_images(self, messages: list[Message], text: str) -> Spans:
        """Find messages by their images. One that has no text gets no tags, which would be a further part of it."""
        marks_in_text = re.finditer(re.escape(self.image_mark), text)
        spans = {}
        for number, message in enumerate(messages):
            marks = list(islice(marks_in_text, len(IMAGE_MARKS.findall(message["content"]))))
            if marks and message["role"] != "assistant":
                spans[number] = (marks[0].start(), marks[-1].end())
        return spans

    def _find_answers(self, messages: list[Message], others: Spans, text: str) -> Spans:
        """Find the assistant's turns, in the gaps between the other messages."""
        other_starts = sorted([start for start, _ in others.values()])
        answers: Spans = {}
        for is_answer, group in groupby(range(len(messages)), lambda number: messages[number]["role"] == "assistant"):
            if not is_answer:
                continue
            numbers = list(group)
            if numbers[0] == 0:
                low = 0
                following = 0
            elif numbers[0] - 1 in others:
                low = others[numbers[0] - 1][1]
                following = bisect_right(other_starts, low)
            else:
                raise BadRow(_LOST)
            high = other_starts[following] if following < len(other_starts) else len(text)
            answers |= self._find_answers_between(text, low, high, numbers, messages)
        return answers

    def _find_answers_between(
        self, text: str, low: int, high: int, numbers: list[int], messages: list[Message]
    ) -> Spans:
        """Find consecutive turns of the assistant, all of which lie in `text[low:high]`."""
        style = self.style
        previous = messages[numbers[0] - 1] if numbers[0] else None
        headers = style.headers.get(previous["role"] if previous else "any") or style.headers["any"]
        if self.image_mark and previous and IMAGE_MARKS.search(previous["content"]):
            headers = [header.lstrip() for header in headers]  # a template may write that space only after a text

        # The earliest header wins, because an answer may quote one. Of those at one place, the longest wins.
        candidates = [(place, -len(header)) for header in headers if (place := text.find(header, low, high)) >= 0]
        if not candidates:
            raise BadRow(_LOST)
        header_start, negative_length = min(candidates)
        start = header_start - negative_length

        spans = {}
        for number in numbers:
            limit = high
            if number != numbers[-1]:
                next_header = "".join(style.headers.get("assistant", ()))
                if not next_header or (place := text.find(next_header, start, high)) < 0:
                    raise BadRow(_LOST, "two assistant messages follow each other")
                limit = place + len(next_header)
            end_tokens = style.call_ends if "tool_calls" in messages[number] else style.text_ends
            stops = [place + len(end) for end in end_tokens if (place := text.rfind(end, start, limit)) >= 0]
            if not stops:
                raise BadRow(_LOST)
            spans[number] = (start, max(stops))
            start = limit
        return spans

    def _check_tools(self, text: str, answers: Spans, messages: list[Message], chat: Chat) -> None:
        """Refuse the chat unless the text names each of its tools, and each turn names its calls in their order."""
        for tool in chat.tools or ():
            if tool["function"]["name"] not in text:
                raise BadRow("the chat template leaves out a tool", tool["function"]["name"])
        for number, (start, stop) in answers.items():
            calls = messages[number].get("tool_calls", ())
            if len(calls) > 1 and not self.style.parallel_calls:
                raise BadRow("the chat template has no place for parallel tool calls", calls[1]["function"]["name"])
            for call in calls:
                place = text.find(call["function"]["name"], start, stop)
                if place < 0:
                    raise BadRow("the chat template leaves out a tool call", call["function"]["name"])
                start = place + 1

    def _trained_messages(self, chat: Chat, answers: Spans) -> list[int]:
        """List the numbers of the messages that have a loss."""
        wanted = list(answers)[-1:] if self.targets == "last_turn" else list(answers)
        if any(chat.asked_for):
            wanted = sorted(wanted + [number for number, asked in enumerate(chat.asked_for) if asked])
        return [number for number in wanted if number >= chat.context and chat.weights[number]]

    def _closing_eos(self, text: str, last_answer: Span) -> Span | None:
        """Find an EOS that closes the whole chat after its last answer, as Phi-3's template writes."""
        eos = self.template.variables.get("eos_token")
        if not eos or text[last_answer[1] :].strip() != eos:
            return None
        start = text.rindex(eos)
        return start, start + len(eos)

    def _with_end_token(self, text: str, span: Span) -> Span:
        """Extend a message's span over the end token that follows it, if one does."""
        end_tokens = "|".join(map(re.escape, self.style.text_ends))
        match = re.compile(rf"\s*({end_tokens})").match(text, span[1])
        return (span[0], match.end()) if match else span

    @property
    def _restores_reasoning(self) -> bool:
        """Whether the last answer's reasoning is put back if the template drops it."""
        if self.reasoning in ("each_turn", "last_turn") or self._inlines_reasoning:
            return True
        return self.reasoning != "drop" and bool(self.style.reasoning_tags)

    def _loses_reasoning(self, chat: Chat, number: int, text: str, answers: Spans) -> bool:
        start, stop = answers[number]
        return reasoning.is_reasoning_lost(chat.messages[number], self.style, text[start:stop])

    def _omitted(self, chat: Chat, trained: list[int], text: str, answers: Spans) -> tuple[str, ...]:
        """Name what was to be learnt and is not in the text. Turns with no loss are as at inference."""
        omitted = set()
        for number in answers if self.targets == "all" else answers.keys() & trained:
            message = chat.messages[number]
            is_bare_text = len(message) <= 2 and "</think>" not in message["content"]  # only a role and a content
            if is_bare_text:
                continue
            if self._loses_reasoning(chat, number, text, answers):
                omitted.add(reasoning.REASONING)
            if "tool_calls" in message and reasoning.split_reasoning(message, self.style)[1].strip() not in text:
                omitted.add(TEXT_BESIDE_CALLS)
        return tuple(sorted(omitted))

    def _images_in_order(self, chat: Chat, text: str) -> tuple[Reference, ...]:
        marks = IMAGE_MARKS.findall("".join(message["content"] for message in chat.messages))
        written = text.count(self.image_mark)
        if written != len(marks):
            raise BadRow(MISMATCH, f"the chat template writes {written} marks for {len(marks)} images")
        return tuple(chat.images[ord(mark) - FIRST_IMAGE_MARK] for mark in marks)

    def _check_on_made_up_chat(self) -> None:
        """Refuse the template unless each of three answers is found, and with no other message in its span."""
        words = ["ASK1", "REPLY1", "ASK2", "REPLY2", "ASK3", "REPLY3"]
        chat = Chat()
        for word in words:
            chat.add(make_message("user" if word.startswith("ASK") else "assistant", word))
        try:
            rendered = self(chat)
        except BadRow as bad:
            raise template_refusal(str(bad.problem)) from None
        turns = [rendered.text[start:stop] for start, stop in rendered.turns[:3]]
        if [[word for word in words if word in turn] for turn in turns] != [["REPLY1"], ["REPLY2"], ["REPLY3"]]:
            raise template_refusal(_LOST)


def _add_tags(message: Message, number: int, in_middle: bool) -> Message:
    """Put tags around a message's text, inside the white space that a template may trim.

    For a template that looks at how the text begins or ends, both go `in_middle` of it.
    """
    text = message["content"]
    without_images = text if text.isascii() else IMAGE_MARKS.sub(" ", text)  # an image is a part of its own
    if text.strip() and not without_images.strip():
        return message
    start = len(without_images) - len(without_images.lstrip())
    stop = max(start, len(without_images.rstrip()))
    if in_middle:
        start = stop = (start + stop) // 2
    return {**message, "content": f"{text[:start]}{_TAG}{number}a{text[start:stop]}{_TAG}{number}b{text[stop:]}"}
