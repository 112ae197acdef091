"""Rows of plain text: whole, or in segments of which some have a loss."""

from typing import Any

import pyarrow as pa

from packing.core.tokens import Documents, Problem
from packing.formats.base import RowBatch, RowFormat
from packing.formats.chat import Rendered, RowEncoder
from packing.formats.conversation import as_list, as_text
from packing.formats.modifiers import number_of
from packing.sources.base import BadRow, Record, is_text
from packing.tokenization.encoder import long_words


class PlainText(RowFormat):
    name, required = "text", ("text",)

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        texts, problems = texts_of(rows)
        for row, problem in long_words(texts).items():
            texts[row], problems[row] = "", problem
        lacks = encoder.text.framing(texts)
        lacks[list(problems)] = False
        return Documents(*encoder.text.frame(*encoder.text.encode(texts), lacks), problems=problems)

    def expected_type(self, part: str, kind: pa.DataType) -> str | None:
        return None if part != "text" or is_text(kind) else "text"

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: Any) -> list[str]:
        return texts_of(rows)[0]


class Segments(RowFormat):
    """Axolotl's template-free rows. Their text is taken as it is, with no token added."""

    name, required, fallback = "segments", ("segments",), True

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        return encoder.documents(rows.map(_joined))

    def checked_texts(self, rows: RowBatch, encoder: RowEncoder, reference: Any) -> list[str]:
        return [each.text for each in rows.map(_joined) if not isinstance(each, Problem)]


def _joined(row: Record) -> Rendered:
    text, turns = "", []
    for segment in as_list(row["segments"], "segments"):
        if not isinstance(segment, dict) or number_of(segment.get("label")) not in (0, 1):
            raise BadRow("a segment has no `label` of true or false")
        start, text = len(text), text + as_text(segment.get("text"), "text")
        turns += [(start, len(text))] if number_of(segment["label"]) and len(text) > start else []
    return Rendered(text, turns)


def texts_of(rows: RowBatch) -> tuple[list[str], dict[int, Problem]]:
    """With an empty text in the place of each bad row."""
    column = rows.format.columns["text"]
    if rows.columnar:
        return _strings(rows.batch[column], column)

    def text_of(row: Record) -> str:
        if not isinstance(row["text"], str):
            raise BadRow(f"'{column}' is not text", type(row["text"]).__name__)
        return row["text"]

    texts = rows.map(text_of)
    problems = {index: each for index, each in enumerate(texts) if isinstance(each, Problem)}
    return ["" if index in problems else each for index, each in enumerate(texts)], problems


def _strings(values: pa.Array, column: str) -> tuple[list[str], dict[int, Problem]]:
    try:
        texts = (values if values.type == pa.string() else values.cast(pa.large_string())).to_pylist()
    except (pa.ArrowInvalid, UnicodeDecodeError):
        texts = values.cast(pa.large_binary()).to_pylist()
    problems = {}
    for row, text in enumerate(texts):
        if text is None:
            texts[row], problems[row] = "", Problem(f"'{column}' is null")
        elif isinstance(text, bytes):
            try:
                texts[row] = text.decode()
            except UnicodeDecodeError as error:
                texts[row], problems[row] = "", Problem(f"'{column}' is not UTF-8", f"at byte {error.start}")
    return texts, problems
