"""Which rows version 1 of the readers made other tokens of. Runs and caches from that version are upgraded by this.

It tokenizes nothing, so that a cache entry which it passes still saves most of the work.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from packing.core.tokens import WEIGHTS, Problem, sums
from packing.formats.base import RowBatch
from packing.formats.chat import RowEncoder
from packing.formats.conversation import Correction
from packing.formats.messages import ChatFormat
from packing.formats.reasoning import REASONING
from packing.formats.text import PlainText, texts_of
from packing.formats.turn_segments import segments_of
from packing.sources.base import Record
from packing.tokenization.encoder import Encoder, long_words

READERS_VERSION = 2
# What version 1 trained on, and is now a bad row, has one of these in its reason.
_NEWLY_BAD = ("unsupported", "has no place", "is not a weight", "another weight")


@dataclass(frozen=True)
class Review:
    corrections: np.ndarray  # a `Correction` for each row
    omitted: dict[int, tuple[str, ...]] = field(default_factory=dict)  # version 1 did not count these


def review(rows: RowBatch, encoder: RowEncoder) -> Review:
    kind = rows.format.kind
    if isinstance(kind, ChatFormat):
        found = _chats(kind, rows, encoder)
    elif isinstance(kind, PlainText):
        found = Review(_framed(texts_of(rows)[0], encoder.text))
    else:
        found = Review(_token_rows(rows, encoder) if kind.tokenized else np.zeros(len(rows.batch), int))
    weights, refused = rows.weights()
    corrections = np.maximum(found.corrections, (weights != 1) * Correction.LOSS)
    corrections[list(refused)] = Correction.TOKENS
    return replace(found, corrections=corrections)


def _framed(texts: list[str], encoder: Encoder) -> np.ndarray:
    """Version 1 always added the tokenizer's own special tokens, and an EOS unless that was the very last token."""
    tokenizer, lacks = encoder.tokenizer, encoder.framing(texts)
    eos = tuple(name for name, token in tokenizer.added.items() if token == tokenizer.eos)
    ended = np.array([text.endswith(eos) and not tokenizer.suffix for text in texts], bool)
    differs = (~lacks[:, 0] & bool(tokenizer.prefix)) | (~lacks[:, 1] & ~ended)
    differs[list(long_words(texts))] = True
    return differs * Correction.TOKENS


def _token_rows(rows: RowBatch, encoder: RowEncoder) -> np.ndarray:
    """Version 1 read no modifier, and only the columns of a file's first rows."""
    kind, columns = rows.format.kind, rows.format.columns
    unread = replace(rows.format, modifiers={}, ignored=frozenset(kind.parts) - columns.keys())
    now, before = kind.documents(rows, encoder), kind.documents(replace(rows, format=unread), encoder)
    if not np.array_equal(now.lengths, before.lengths):
        return (now.lengths != before.lengths) * Correction.TOKENS

    def differ(*names: str) -> np.ndarray:
        return sums(np.any([now.column(e, bool) != before.column(e, bool) for e in names], axis=0), now.offsets) > 0

    return np.maximum(differ("labels", WEIGHTS) * Correction.LOSS, differ("starts", "marks") * Correction.TOKENS)


def _chats(kind: ChatFormat, rows: RowBatch, encoder: RowEncoder) -> Review:
    def of_row(row: Record) -> tuple[int, tuple[str, ...]]:
        if plain := kind.without_template(row):
            return _framed([plain.text], encoder.text)[0], ()
        chat = kind.chat(row)
        correction = max(chat.corrected, encoder.targets == "all" and not all(chat.weights))
        if not any(len(each) > 2 or "</think>" in each["content"] for each in chat.messages):
            return correction, chat.omitted
        rendered, finder = encoder.render(chat), encoder.finder(chat)
        as_saved = [finder.style.adapt(each) if "tool_calls" in each else each for each in chat.messages]
        if REASONING in rendered.omitted and segments_of(encoder, chat) != [rendered]:  # for a new run
            correction = Correction.TOKENS
        if rendered.written or (finder.style.wants_field and finder.render(as_saved, chat) != rendered.text):
            correction = Correction.TOKENS
        return correction, rendered.omitted

    results = [
        (any(words in each.reason for words in _NEWLY_BAD) * Correction.TOKENS, ())
        if isinstance(each, Problem)
        else each
        for each in rows.map(of_row)
    ]
    omitted = {row: each for row, (_, each) in enumerate(results) if each}
    return Review(np.array([correction for correction, _ in results], int), omitted)
