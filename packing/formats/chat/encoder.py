"""`RowEncoder`: what a row format makes tokens with. It renders chats, and tokenizes them with their targets."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from packing.core.columns import ANSWER_ENDS, LABELS
from packing.core.documents import Documents
from packing.core.errors import PackingError, brief
from packing.core.image_spans import Image
from packing.core.problems import Problem
from packing.core.ragged import offsets_of, ranges
from packing.core.tokens import IGNORE
from packing.formats.chat.conversation import Chat
from packing.formats.chat.placeholders import Measured, add_image_keys, look_up_images
from packing.formats.chat.rendered import Rendered
from packing.formats.chat.settings import ChatSettings
from packing.formats.chat.style import Style
from packing.formats.chat.template import Templates, template_refusal
from packing.formats.chat.turn_finder import TurnFinder
from packing.sources.records import BadRow
from packing.tokenization.encoder import Encoder, SpanEncoder
from packing.tokenization.processor import Processor
from packing.tokenization.word_limit import find_long_words

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EMPTY = Rendered("", [])  # stands in for a bad row
_TURN = -1.0  # in place of a weight: the span is a turn


class RowEncoder:
    """The tokenizer, the chat templates and the image processor, as a row format uses them."""

    def __init__(
        self, settings: ChatSettings, text: Encoder, templates: Templates, processor: Processor | None = None
    ) -> None:
        self.targets = settings.targets
        self.reasoning = settings.reasoning
        self.strict = settings.strict
        self.text = text
        self.templates = templates
        self.processor = processor
        self.checked_styles: dict[int, Style] = {}  # of each template that `check` has used, by its finder's id
        self._span_encoder = SpanEncoder(text)

    def token_ids(self, text: str) -> np.ndarray:
        """Tokenize one text as a row of plain text is: with the tokenizer's own special tokens, and an EOS."""
        if problem := find_long_words([text]).get(0):
            raise BadRow(problem.reason, problem.detail)
        ids, lengths = self.text.encode([text])
        ids, _ = self.text.add_missing_tokens(ids, lengths, self.text.find_missing_tokens([text]))
        return ids

    @cached_property
    def _finders(self) -> dict[str, TurnFinder]:
        """By the template's name. They are made on first use, because rows of text need no template."""
        if not self.templates:
            raise PackingError(
                "The rows are chats, but the tokenizer has no chat template. Set data.chat_template to chatml or "
                "llama3. Or set it to a jinja file or to the hub id or folder of a model that has one, and "
                "list its special tokens in model.add_tokens."
            )
        added_tokens = list(self.text.tokenizer.added)
        image_mark = self.processor.mark if self.processor else ""
        return {
            name: TurnFinder(template, added_tokens, self.targets, self.reasoning, image_mark, self.strict)
            for name, template in self.templates.items()
        }

    def finder_for(self, chat: Chat) -> TurnFinder:
        """Choose the template for a chat. Some tokenizers have a second one, for chats with tools."""
        return self._finders["tool_use" if chat.tools and "tool_use" in self._finders else "default"]

    def render(self, chat: Chat) -> Rendered:
        return self.finder_for(chat)(chat)

    def check(self, chat: Chat, reference: "PreTrainedTokenizerBase") -> str:
        """Render a chat, and refuse the template unless transformers' own tokenizer renders the same. Give the text."""
        finder = self.finder_for(chat)
        rendered = finder(chat)
        template = finder.template
        options = {"tools": chat.tools, "chat_template": template.dated_source(), "tokenize": False}
        try:
            messages = template.format_messages(finder.adapt_messages(chat))
            expected = reference.apply_chat_template(messages, **(template.variables | chat.variables | options))
        except Exception as error:  # a template is code, and may raise anything
            raise template_refusal(f"transformers cannot render it ({brief(error)})") from None
        if expected != (rendered.written or rendered.text):
            raise template_refusal("transformers renders it differently")
        self.checked_styles[id(finder)] = finder.style
        return rendered.text

    def documents(self, rows: list[Rendered | Problem], measured: Measured | None = None) -> Documents:
        """Tokenize each row as one segment. The tokens of its turns are targets, and each turn is an answer."""
        if not measured or not self.processor:
            return self._tokenize(rows)
        expanded: list[Rendered | Problem] = []
        images_by_row: list[list[Image]] = []
        for row in rows:
            images = []
            if isinstance(row, Rendered) and row.images:
                try:
                    images = look_up_images(row.images, measured)
                    row = row.expand_images(self.processor.mark, images)
                except BadRow as bad:
                    row = bad.problem
            expanded.append(row)
            images_by_row.append(images)
        return add_image_keys(self._tokenize(expanded), images_by_row, self.processor.token, self.processor.frame)

    def _tokenize(self, rows: list[Rendered | Problem]) -> Documents:
        problems = {number: row for number, row in enumerate(rows) if isinstance(row, Problem)}
        rendered = [_EMPTY if isinstance(row, Problem) else row for row in rows]
        for number, problem in find_long_words([row.text for row in rendered]).items():
            problems[number] = problem
            rendered[number] = _EMPTY

        # A row's spans are its turns, and then its weighted stretches.
        spans_by_row = []
        weight_list = []
        for row in rendered:
            spans_by_row.append(row.turns + [span for span, _ in row.weighted])
            weight_list += [_TURN] * len(row.turns) + [weight for _, weight in row.weighted]
        span_weights = np.array(weight_list)
        is_turn = span_weights == _TURN

        texts = [row.text for row in rendered]
        ids, lengths, token_spans = self._span_encoder(texts, spans_by_row)
        span_rows, span_starts, span_stops = token_spans.T  # each is [spans], in tokens from the row's beginning
        is_plain = np.array([row.plain for row in rendered], bool)
        if is_plain.any():
            lacks = (
                self.text.find_missing_tokens(texts) & is_plain[:, None]
            )  # [rows, 2]: its opening tokens, and its end
            ids, lengths = self.text.add_missing_tokens(ids, lengths, lacks)
            span_starts = span_starts + np.where(lacks[span_rows, 0], len(self.text.tokenizer.prefix), 0)
            span_stops = np.where(is_plain[span_rows], lengths[span_rows], span_stops)  # the EOS is a target too
        starts = offsets_of(lengths)[span_rows] + span_starts
        sizes = np.maximum(span_stops - span_starts, 0)

        columns = {ANSWER_ENDS: np.zeros(len(ids), bool)}
        columns[ANSWER_ENDS][(starts + sizes - 1)[is_turn & (sizes > 0)]] = True
        if self.targets != "all":
            targets = ranges(starts[is_turn], sizes[is_turn])
            columns[LABELS] = np.full(len(ids), IGNORE, np.int32)
            columns[LABELS][targets] = ids[targets]
        omitted = {number: row.omitted for number, row in enumerate(rendered) if row.omitted}
        documents = Documents.from_flat(ids, lengths, columns, problems, omitted)
        if is_turn.all():
            return documents

        factors = np.ones(len(ids), np.float32)
        factors[ranges(starts[~is_turn], sizes[~is_turn])] = np.repeat(span_weights[~is_turn], sizes[~is_turn])
        return documents.scale_weights(factors)
