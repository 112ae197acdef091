"""Rows that are already tokenized, and the packs that `pack` has written."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from packing.core.columns import CONTINUES, GROUP_KEYS, PACK_KEYS, Column
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.tokens import IGNORE
from packing.formats.base import RowBatch, RowFormat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.placeholders import REFERENCES, Measured, add_image_keys, look_up_images
from packing.formats.modifiers import ROW_WEIGHTS
from packing.formats.prompted import Prompted
from packing.formats.rows.token_reader import TOKEN_WEIGHTS, TokenReader
from packing.sources.column_types import integers, is_list
from packing.sources.records import BadRow, Record, parse_json
from packing.tokenization.processor import Processor

_NOT_LISTS_OF_NUMBERS = (*ROW_WEIGHTS, "images", REFERENCES, PACK_KEYS.name)
_ANY_VOCABULARY = 2**31 - 1


class TokenIds(RowFormat):
    """`input_ids`, with whatever other lists trainers keep beside them.

    Where `position_ids` start again, or `seq_lengths` say so, a row has several segments, each an example of its own.
    """

    name = "tokens"
    required: tuple[str, ...] = ("input_ids",)
    optional: tuple[str, ...] = ("labels", "attention_mask")
    modifiers: tuple[str, ...] = (*ROW_WEIGHTS, *TOKEN_WEIGHTS, "position_ids", "seq_lengths")
    tokenized = True
    gives_prompts = True

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        documents = self._read(rows, encoder.text.tokenizer.vocab_size)
        if rows.images and encoder.processor:
            documents = _with_images(documents, rows, rows.images, encoder.processor)
        return documents

    def _read(self, rows: RowBatch, vocab_size: int) -> Documents:
        lists, problems = self._lists_of_columns(rows) if rows.columnar else self._lists_of_records(rows)
        return TokenReader(lists, rows.format.named, problems).documents(vocab_size, (*self.output_columns, GROUP_KEYS))

    def prompts(self, rows: RowBatch, last_turn: bool) -> list[Prompted]:
        documents = self._read(rows, _ANY_VOCABULARY)
        ids = documents.ids.astype("<i4")
        is_target = documents.labels != IGNORE
        records = []
        for start, stop in pairwise(documents.row_offsets.tolist()):
            first_target = start + int(is_target[start:stop].argmax()) if stop > start else start
            if first_target == start + 1:  # a first token is never predicted, so masking it makes no prompt
                first_target = start
            records.append(Prompted(ids[start:first_target].tobytes(), [ids[first_target:stop].tobytes()]))
        return records

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        if part in _NOT_LISTS_OF_NUMBERS:
            return None
        depth = 1 + len(self._value_shape(part))
        for _ in range(depth):
            if arrow_type != pa.null():
                arrow_type = arrow_type.value_type if is_list(arrow_type) else pa.string()
        if pa.types.is_integer(arrow_type) or arrow_type == pa.null():
            return None
        if pa.types.is_floating(arrow_type) and self._takes_fractions(part):
            return None
        if arrow_type == pa.bool_() and (part in (*TOKEN_WEIGHTS, "attention_mask", CONTINUES) or self._declared(part)):
            return None
        return "lists of " * depth + ("numbers" if self._takes_fractions(part) else "integers")

    def _declared(self, part: str) -> Column | None:
        return next((column for column in self.output_columns if column.name == part), None)

    def _value_shape(self, part: str) -> tuple[int, ...]:
        column = self._declared(part)
        return column.shape if column else ()

    def _takes_fractions(self, part: str) -> bool:
        column = self._declared(part)
        return np.dtype(column.dtype).kind == "f" if column else part in TOKEN_WEIGHTS

    def _lists_of_columns(self, rows: RowBatch) -> tuple[dict[str, pa.Array], dict[int, Problem]]:
        """Give the file's columns by part. A null makes its row bad, except in a modifier."""
        named = rows.format.named
        lists = {part: rows.batch[column] for part, column in named.items() if part not in _NOT_LISTS_OF_NUMBERS}
        problems: dict[int, Problem] = {}
        for part in self.required + self.optional:
            if part in lists:
                for row in np.flatnonzero(integers(lists[part].is_null())).tolist():
                    problems.setdefault(row, Problem(f"'{named[part]}' is null"))
        return lists, problems

    def _lists_of_records(self, rows: RowBatch) -> tuple[dict[str, pa.Array], dict[int, Problem]]:
        """Make a column of every part that any record has. It is null in the other records."""

        def arrays_of(record: Record) -> dict[str, np.ndarray | list]:
            return {
                part: self._read_numbers(cell, part, rows.format.named.get(part, part))
                for part, cell in record.items()
                if part in self.parts and part not in _NOT_LISTS_OF_NUMBERS
            }

        results = rows.map(arrays_of)
        problems = {row: result for row, result in enumerate(results) if isinstance(result, Problem)}
        records = [{} if isinstance(result, Problem) else result for result in results]
        lists = {}
        for part in {"input_ids"}.union(*records):
            arrow_type = pa.float64() if self._takes_fractions(part) else pa.int64()
            for _ in range(1 + len(self._value_shape(part))):
                arrow_type = pa.large_list(arrow_type)
            lists[part] = pa.array([record.get(part) for record in records], arrow_type)
        return lists, problems

    def _read_numbers(self, cell: object, part: str, column_name: str) -> np.ndarray | list:
        """Read a cell as a list of numbers, in a form that Arrow takes. In a CSV file, the list is JSON."""
        takes_fractions = self._takes_fractions(part)
        depth = 1 + len(self._value_shape(part))
        try:
            array = np.asarray(parse_json(cell, f"'{column_name}'") if isinstance(cell, str) else cell)
            has_numbers = array.dtype.kind in ("iubf" if takes_fractions else "iub")
            if (array.ndim == depth and has_numbers) or array.shape == (0,):
                array = array.astype(np.float64 if takes_fractions else np.int64)
                return array if depth == 1 else array.tolist()
        except ValueError:  # such as for lists of unequal lengths
            pass
        items = "lists of " * (depth - 1) + ("numbers" if takes_fractions else "integers")
        raise BadRow(f"'{column_name}' is not a list of {items}")


def _with_images(documents: Documents, rows: RowBatch, measured: Measured, processor: Processor) -> Documents:
    """Give each row's placeholder tokens the images of its column."""
    results = rows.map(lambda row: look_up_images(row[REFERENCES].references, measured))
    documents = documents.mark_bad({row: result for row, result in enumerate(results) if isinstance(result, Problem)})
    images_by_row = [[] if isinstance(result, Problem) else result for result in results]
    return add_image_keys(documents, images_by_row, processor.token, processor.frame)


class Packed(TokenIds):
    """What `pack` writes. Each segment is an example of its own."""

    name = "packed"
    required: tuple[str, ...] = ("input_ids", "seq_lengths")
    optional = ("labels",)
    modifiers = (
        *ROW_WEIGHTS,
        *TOKEN_WEIGHTS,
        "position_ids",
        "attention_mask",
        "images",
        GROUP_KEYS.name,
        PACK_KEYS.name,
    )
    notes = ("sources", "files", "rows", CONTINUES)
    prepacked = True
    gives_prompts = False


class PackedExamples(Packed):
    """What `pack` writes of another format: packs with that format's examples and columns. It has the same name."""

    def __init__(self, original: RowFormat) -> None:
        self.name = original.name
        self.required = (*Packed.required, CONTINUES, *(column.name for column in original.output_columns))
        self.modifiers = tuple(part for part in Packed.modifiers if part not in self.required)  # type: ignore[assignment]
        self.output_columns = original.output_columns
        self.only_for_objective = original.only_for_objective
        self.cuts_pairs = original.cuts_pairs
