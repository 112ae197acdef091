"""From a chat to tokens, with the assistant's turns as targets, also on templates that do not mark them.

The chat is rendered a second time with marks at both ends of every other message. With the marks taken out
the two texts must be equal, so the marks give exact bounds, whatever the messages say. Between two bounds
the turn runs from the template's header to its end token.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import numpy as np

from packing.core.errors import PackingError, brief
from packing.core.image_spans import Image
from packing.core.tokens import IGNORE, Documents, Problem, offsets_of, ranges
from packing.formats import reasoning
from packing.formats.conversation import Chat
from packing.formats.placeholders import MISMATCH, Measured, looked_up, with_image_keys
from packing.formats.settings import ChatSettings
from packing.formats.style import Style, learn_style
from packing.formats.template import FIRST_MARK, MARKS, Message, Template, Templates, message_of, refusal
from packing.sources.base import BadRow
from packing.tokenization.encoder import Encoder, SpanEncoder, long_words
from packing.tokenization.processor import Processor

_MARK = "zq7kxj"  # letters and digits, which survive any escaping
_MARKS = re.compile(_MARK + r"(\d+)([ab])")
_LOST = "the assistant's turns cannot be located in the rendered chat"
TEXT_BESIDE_CALLS = "the text beside a tool call"
Span = tuple[int, int]


@dataclass(frozen=True)
class Rendered:
    text: str
    turns: list[Span]  # the turns that are trained on, each with its end token
    weighed: tuple[tuple[Span, float], ...] = ()  # the stretches whose targets do not weigh 1
    plain: bool = False  # no template wrote it, so it gets the tokenizer's own special tokens, and an EOS
    omitted: tuple[str, ...] = ()
    written: str | None = None  # the template's own text, if reasoning has been put back
    closing: Span | None = None  # among the turns, an EOS that is there only because the chat ends
    images: tuple[Any, ...] = ()  # for each of the processor's marks in the text

    def expanded(self, mark: str, images: list[Image]) -> "Rendered":
        """With the processor's text for each image in place of its mark. That text has no loss."""
        pieces = self.text.split(mark)
        starts = offsets_of(np.array([len(each) + len(mark) for each in pieces]))[1:-1] - len(mark)
        growth = offsets_of(np.array([len(each.text) - len(mark) for each in images]))

        def moved(span: Span) -> Span:
            start, stop = (span + growth[np.searchsorted(starts, span)]).tolist()
            return start, stop

        weighed = [(moved(span), weight) for span, weight in self.weighed]
        weighed += [(moved((at, at + len(mark))), 0.0) for at in starts.tolist()]
        text = pieces[0] + "".join(each.text + piece for each, piece in zip(images, pieces[1:], strict=True))
        return replace(self, text=text, turns=list(map(moved, self.turns)), weighed=tuple(weighed))


class RowEncoder:
    """What a row format makes tokens with."""

    def __init__(
        self, config: ChatSettings, text: Encoder, templates: Templates, processor: Processor | None = None
    ) -> None:
        self.processor = processor
        self.targets, self.reasoning, self.text, self.templates = config.targets, config.reasoning, text, templates
        self.spans = SpanEncoder(text)
        self.checked_styles: dict[int, Style] = {}

    @cached_property
    def finders(self) -> dict[str, "TurnFinder"]:
        if not self.templates:
            raise PackingError(
                "The rows are chats, but the tokenizer has no chat template. Set data.chat_template to chatml or "
                "llama3. Or set it to a jinja file or to the hub id or folder of a model that has one, and "
                "list its special tokens in model.add_tokens."
            )
        added = list(self.text.tokenizer.added)
        settings = (added, self.targets, self.reasoning, self.processor.mark if self.processor else "")
        return {name: TurnFinder(each, *settings) for name, each in self.templates.items()}

    def finder(self, chat: Chat) -> "TurnFinder":
        return self.finders["tool_use" if chat.tools and "tool_use" in self.finders else "default"]

    def render(self, chat: Chat) -> Rendered:
        return self.finder(chat)(chat)

    def check(self, chat: Chat, reference: Any) -> str:
        """The chat's text, once transformers' tokenizer `reference` has been seen to render the same."""
        rendered, finder = self.render(chat), self.finder(chat)
        options = {"tools": chat.tools, "chat_template": finder.template.dated_source(), "tokenize": False}
        try:
            expected = reference.apply_chat_template(
                finder.template.given(finder.adapted(chat)), **finder.template.variables | chat.variables | options
            )
        except Exception as error:  # a template is code, and may raise anything
            raise refusal(f"transformers cannot render it ({brief(error)})") from None
        if expected != (rendered.written or rendered.text):
            raise refusal("transformers renders it differently")
        self.checked_styles[id(finder)] = finder.style
        return rendered.text

    def documents(self, rows: list[Rendered | Problem], measured: Measured | None = None) -> Documents:
        """With labels on the tokens of each turn, and a mark on its last."""
        if not measured or not self.processor:
            return self._encoded(rows)
        rows, images = list(rows), [list[Image]() for _ in rows]
        for index, row in enumerate(rows):
            try:
                if isinstance(row, Rendered) and row.images:
                    images[index] = looked_up(row.images, measured)
                    rows[index] = row.expanded(self.processor.mark, images[index])
            except BadRow as bad:
                rows[index] = bad.problem
        return with_image_keys(self._encoded(rows), images, self.processor.token, self.processor.frame)

    def _encoded(self, rows: list[Rendered | Problem]) -> Documents:
        problems = {index: each for index, each in enumerate(rows) if isinstance(each, Problem)}
        problems |= long_words(["" if isinstance(each, Problem) else each.text for each in rows])
        rendered: list[Any] = [Rendered("", []) if index in problems else each for index, each in enumerate(rows)]
        texts = [each.text for each in rendered]
        ids, lengths, spans = self.spans(texts, [each.turns + [span for span, _ in each.weighed] for each in rendered])
        row, first, stop = spans.T
        if (plain := np.array([each.plain for each in rendered], bool)).any():
            lacks = self.text.framing(texts) & plain[:, None]
            ids, lengths = self.text.frame(ids, lengths, lacks)
            first = first + lacks[row, 0] * len(self.text.tokenizer.prefix)
            stop = np.where(plain[row], lengths[row], stop)
        starts, sizes = offsets_of(lengths)[row] + first, np.maximum(stop - first, 0)
        weights = np.array([w for each in rendered for w in [-1] * len(each.turns) + [w for _, w in each.weighed]])
        turn = weights < 0
        columns = {"labels": np.full(len(ids), IGNORE, np.int32), "marks": np.zeros(len(ids), bool)}
        columns["marks"][(starts + sizes - 1)[turn & (sizes > 0)]] = True
        trained = ranges(starts[turn], sizes[turn])
        columns["labels"][trained] = ids[trained]
        if self.targets == "all":
            del columns["labels"]
        omitted = {index: each.omitted for index, each in enumerate(rendered) if each.omitted}
        documents = Documents(ids, lengths, columns, problems=problems, omitted=omitted)
        if turn.all():
            return documents
        token_weights = np.ones(len(ids), np.float32)
        token_weights[ranges(starts[~turn], sizes[~turn])] = np.repeat(weights[~turn], sizes[~turn])
        return documents.weighed(token_weights)


class TurnFinder:
    def __init__(
        self,
        template: Template,
        added_tokens: list[str],
        targets: str = "assistant",
        reasoning: str = "auto",
        image: str = "",
    ) -> None:
        """`image`: what the template writes for one."""
        self.image = image
        self.template, self.targets, self.reasoning = template, "assistant", reasoning
        self.style: Style = learn_style(template, added_tokens)
        self._check()
        self.targets = targets

    def __call__(self, chat: Chat) -> Rendered:
        messages = self.adapted(chat)
        written = text = self.render(messages, chat)
        bounds, answers = self._spans(messages, chat, text)
        self._check_tools(text, answers, messages, chat)
        trained, last = self._trained(chat, answers), len(messages) - 1
        restores = self.reasoning.endswith("_turn") or (self.reasoning != "drop" and self.style.reasoning_tags)
        if restores and last in answers and self._loses_reasoning(chat, last, text, answers):
            text, answers[last] = reasoning.restored(text, answers[last], chat.messages[last], self.style)
        spans = {index: [span] for index, span in answers.items()}
        eos, closing = self.template.variables.get("eos_token"), None
        if last in answers and eos and text[answers[last][1] :].strip() == eos:  # it closes the chat, as in Phi-3
            spans[last].append(closing := (text.rindex(eos), text.rindex(eos) + len(eos)))
        weighed = [i for i in (range(len(messages)) if self.targets == "all" else trained) if chat.weights[i] != 1]
        spans |= {i: [self._with_end(text, bounds[i])] for i in trained + weighed if i in bounds}
        return Rendered(
            text,
            [span for index in trained for span in spans.get(index, ())],
            tuple((span, chat.weights[index]) for index in weighed for span in spans.get(index, ())),
            omitted=chat.omitted + self._omitted(chat, trained, text, answers),
            written=None if written is text else written,
            closing=closing,
            images=self._images(chat, text) if chat.images else (),
        )

    def _images(self, chat: Chat, text: str) -> tuple[Any, ...]:
        marks = MARKS.findall("".join(each["content"] for each in chat.messages))
        if text.count(self.image) != len(marks):
            raise BadRow(MISMATCH, f"the chat template writes {text.count(self.image)} marks for {len(marks)} images")
        return tuple(chat.images[ord(each) - FIRST_MARK] for each in marks)

    def _trained(self, chat: Chat, answers: dict[int, Span]) -> list[int]:
        wanted = list(answers)[-1:] if self.targets == "last_turn" else list(answers)
        if any(chat.asked_for):
            wanted = sorted(wanted + [index for index, asked in enumerate(chat.asked_for) if asked])
        return [index for index in wanted if index >= chat.context and chat.weights[index]]

    def _with_end(self, text: str, span: Span) -> Span:
        ends = "|".join(map(re.escape, self.style.text_ends))
        return span[0], re.compile(rf"\s*({ends})|").match(text, span[1]).end()  # type: ignore[union-attr]

    def _loses_reasoning(self, chat: Chat, index: int, text: str, answers: dict[int, Span]) -> bool:
        return reasoning.is_lost(chat.messages[index], self.style, text[slice(*answers[index])])

    def _omitted(self, chat: Chat, trained: list[int], text: str, answers: dict[int, Span]) -> tuple[str, ...]:
        """What was to be learnt, and the template leaves out. In a turn with no loss, that is as at inference."""
        omitted = {}
        for index in answers if self.targets == "all" else answers.keys() & trained:
            message = chat.messages[index]
            if len(message) > 2 or "</think>" in message["content"]:
                if self._loses_reasoning(chat, index, text, answers):
                    omitted[reasoning.REASONING] = True
                if "tool_calls" in message and reasoning.parts_of(message, self.style)[1].strip() not in text:
                    omitted[TEXT_BESIDE_CALLS] = True
        return tuple(sorted(omitted))

    def _spans(self, messages: list[Message], chat: Chat, text: str) -> tuple[dict[int, Span], dict[int, Span]]:
        """Of the other messages' texts, and of the assistant's turns."""
        bounds = self._bounds(messages, chat, text)
        edges = sorted([edge for edge, _ in bounds.values()])
        for index, message in enumerate(messages):
            if message["role"] == "tool" and index not in bounds:
                if not self.style.call_ends:
                    raise refusal("it leaves out a tool's result")
                raise BadRow("the chat template leaves out a tool's result")
            if message["role"] != "assistant" and index not in bounds and message["content"].strip():
                raise BadRow(f"the chat template leaves out a {message['role']} message")
        spans: dict[int, Span] = {}
        for is_answer, group in groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant"):
            if is_answer:
                run = list(group)
                if run[0] and run[0] - 1 not in bounds:
                    raise BadRow(_LOST)
                low = bounds[run[0] - 1][1] if run[0] else 0
                following = bisect_right(edges, low - (not run[0]))
                high = edges[following] if following < len(edges) else len(text)
                spans |= self._locate(text, low, high, run, messages)
        return bounds, spans

    def adapted(self, chat: Chat) -> list[Message]:
        if chat.tools and not self.style.shows_tools:
            raise refusal("it leaves out the row's tools")
        messages, drop = chat.messages, self.reasoning == "drop"
        if drop or self.style.wants_field:
            messages = [
                reasoning.for_template(each, self.style, drop) if each["role"] == "assistant" else each
                for each in messages
            ]
        if not any("tool_calls" in message for message in messages):
            return messages
        if not self.style.call_ends:
            raise refusal("it leaves out the row's tool calls or their results")
        return [self.style.adapt(message) if "tool_calls" in message else message for message in messages]

    def render(self, messages: list[Message], chat: Chat) -> str:
        try:
            return self.template.render(messages, chat.tools, **chat.variables)
        except Exception as error:  # a template is code, and may raise anything
            raise BadRow("the chat template raised an error", brief(error)) from None

    def _bounds(self, messages: list[Message], chat: Chat, text: str) -> dict[int, Span]:
        """Where each message that is not the assistant's lies in `text`."""
        for inside in (False, True):
            marked = [
                each if each["role"] == "assistant" else _marked(each, i, inside) for i, each in enumerate(messages)
            ]
            pieces = _MARKS.split(self.render(marked, chat))
            if "".join(pieces[::3]) == text:
                break
        else:
            raise BadRow(_LOST)
        starts, bounds, at = {}, {}, 0
        for piece, index, end in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            at += len(piece)
            if end == "a":
                starts[int(index)] = at
            else:
                bounds[int(index)] = (starts.get(int(index), at), at)
        return self._of_lone_images(messages, text) | bounds if chat.images else bounds

    def _of_lone_images(self, messages: list[Message], text: str) -> dict[int, Span]:
        """A message that has no text takes no marks, which would be one more part."""
        written, bounds = re.finditer(re.escape(self.image), text), {}
        for index, message in enumerate(messages):
            own = list(islice(written, len(MARKS.findall(message["content"]))))
            if own and message["role"] != "assistant":
                bounds[index] = (own[0].start(), own[-1].end())
        return bounds

    def _locate(self, text: str, low: int, high: int, run: list[int], messages: list[Message]) -> dict[int, Span]:
        """The spans of consecutive assistant turns, all of which lie in `text[low:high]`."""
        style, spans = self.style, {}
        previous = messages[run[0] - 1]["role"] if run[0] else "any"
        headers = style.headers.get(previous) or style.headers["any"]
        if self.image and run[0] and MARKS.search(messages[run[0] - 1]["content"]):
            headers = [each.lstrip() for each in headers]  # a template may put that space after a text alone
        # The earliest wins, and of those the fullest: an answer may quote a header.
        places = [(at, -len(header)) for header in headers if (at := text.find(header, low, high)) >= 0]
        if not places:
            raise BadRow(_LOST)
        start = min(places)[0] - min(places)[1]
        for index in run:
            limit = following = high
            if index != run[-1]:
                gap = "".join(style.headers.get("assistant", ()))
                if not gap or (at := text.find(gap, start, high)) < 0:
                    raise BadRow(_LOST, "two assistant messages follow each other")
                limit = following = at + len(gap)
            ends = style.call_ends if "tool_calls" in messages[index] else style.text_ends
            stop = max([at + len(end) for end in ends if (at := text.rfind(end, start, limit)) >= 0], default=None)
            if stop is None:
                raise BadRow(_LOST)
            spans[index], start = (start, stop), following
        return spans

    def _check_tools(self, text: str, spans: dict[int, Span], messages: list[Message], chat: Chat) -> None:
        for tool in chat.tools or ():
            if tool["function"]["name"] not in text:
                raise BadRow("the chat template leaves out a tool", tool["function"]["name"])
        for index, (start, stop) in spans.items():
            calls = messages[index].get("tool_calls", ())
            if len(calls) > 1 and not self.style.parallel_calls:
                raise BadRow("the chat template has no place for parallel tool calls", calls[1]["function"]["name"])
            for call in calls:
                start = text.find(call["function"]["name"], start, stop) + 1
                if not start:
                    raise BadRow("the chat template leaves out a tool call", call["function"]["name"])

    def _check(self) -> None:
        words = ["ASK1", "REPLY1", "ASK2", "REPLY2", "ASK3", "REPLY3"]
        chat = Chat()
        for index, word in enumerate(words):
            chat.add(message_of(("user", "assistant")[index % 2], word))
        try:
            rendered = self(chat)
        except BadRow as bad:
            raise refusal(str(bad.problem)) from None
        held = [[word for word in words if word in rendered.text[start:stop]] for start, stop in rendered.turns[:3]]
        if held != [[word] for word in words[1::2]]:
            raise refusal(_LOST)


def _marked(message: Message, index: int, inside: bool) -> Message:
    """Marks go within the white space that a template may trim; or `inside`, if it looks at how the text begins."""
    text = message["content"]
    bare = text if text.isascii() else MARKS.sub(" ", text)  # an image is a part of its own
    if text.strip() and not bare.strip():
        return message
    start = len(bare) - len(bare.lstrip())
    stop = max(start, len(bare.rstrip()))
    if inside:
        start = stop = (start + stop) // 2
    return {**message, "content": f"{text[:start]}{_MARK}{index}a{text[start:stop]}{_MARK}{index}b{text[stop:]}"}
