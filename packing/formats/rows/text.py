"""Rows of plain text: whole, or in pieces of which only some have a loss."""

from typing import TYPE_CHECKING

import pyarrow as pa

from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.formats.base import RowBatch, RowFormat
from packing.formats.chat.cells import as_list, as_text
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.rendered import Rendered
from packing.formats.modifiers import number_of
from packing.formats.prompted import NO_PROMPT, Prompted, split_chats
from packing.sources.column_types import is_text
from packing.sources.records import BadRow, Record
from packing.tokenization.word_limit import find_long_words

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PlainText(RowFormat):
    """One text in each row. It gets the tokenizer's own special tokens and an EOS, and all its tokens are targets."""

    name = "text"
    required = ("text",)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        texts, problems = texts_of(rows)
        for row, problem in find_long_words(texts).items():
            texts[row] = ""
            problems[row] = problem
        lacks = encoder.text.find_missing_tokens(texts)
        lacks[list(problems)] = False  # a bad row stays empty
        ids, lengths = encoder.text.encode(texts)
        ids, lengths = encoder.text.add_missing_tokens(ids, lengths, lacks)
        return Documents.from_flat(ids, lengths, problems=problems)

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        return "text" if part == "text" and not is_text(arrow_type) else None

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: "PreTrainedTokenizerBase") -> list[str]:
        texts, _ = texts_of(rows)
        return texts


class LabelledPieces(RowFormat):
    """Axolotl's template-free rows: pieces of text, each with a label that says whether it has a loss.

    The pieces are joined as they are, with no token added. Axolotl calls them segments, but they attend to each other.
    """

    name = "segments"
    required = ("segments",)
    fallback = True
    gives_prompts = True

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        return encoder.documents(rows.map(_join_pieces))

    def prompts(self, rows: RowBatch, last_turn: bool) -> list[Prompted]:
        texts = rows.map(_join_pieces)
        return [NO_PROMPT if isinstance(text, Problem) else split_chats([text], last_turn) for text in texts]

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: "PreTrainedTokenizerBase") -> list[str]:
        return [row.text for row in rows.map(_join_pieces) if not isinstance(row, Problem)]


def _join_pieces(row: Record) -> Rendered:
    text = ""
    with_loss = []
    for piece in as_list(row["segments"], "segments"):
        if not isinstance(piece, dict) or number_of(piece.get("label")) not in (0, 1):
            raise BadRow("a segment has no `label` of true or false")
        start = len(text)
        text += as_text(piece.get("text"), "text")
        if number_of(piece["label"]) and len(text) > start:
            with_loss.append((start, len(text)))
    return Rendered(text, with_loss)


def texts_of(rows: RowBatch) -> tuple[list[str], dict[int, Problem]]:
    """Give each record's text, and the problems of the bad ones. A bad record's text is empty."""
    column = rows.format.columns["text"]
    if rows.columnar:
        return _texts_of_column(rows.batch[column], column)

    def text_of(row: Record) -> str:
        if not isinstance(row["text"], str):
            raise BadRow(f"'{column}' is not text", type(row["text"]).__name__)
        return row["text"]

    results = rows.map(text_of)
    problems = {row: result for row, result in enumerate(results) if isinstance(result, Problem)}
    return [result if isinstance(result, str) else "" for result in results], problems


def _texts_of_column(values: pa.Array, column: str) -> tuple[list[str], dict[int, Problem]]:
    try:
        texts = (values if values.type == pa.string() else values.cast(pa.large_string())).to_pylist()
    except (pa.ArrowInvalid, UnicodeDecodeError):  # some row is not UTF-8, and the loop below finds which
        texts = values.cast(pa.large_binary()).to_pylist()
    problems = {}
    for row, text in enumerate(texts):
        if text is None:
            texts[row] = ""
            problems[row] = Problem(f"'{column}' is null")
        elif isinstance(text, bytes):
            try:
                texts[row] = text.decode()
            except UnicodeDecodeError as error:
                texts[row] = ""
                problems[row] = Problem(
                    f"'{column}' is not UTF-8", f"at byte {error.start}; for a text file, set `encoding`"
                )
    return texts, problems
