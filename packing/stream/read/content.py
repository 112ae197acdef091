"""A hash of what a row says, which does not depend on how a file stores it.

It covers the texts, images and token ids that the row's format reads, after the row function. It leaves out ignored
columns, weights, roles, the ids of messages and calls, and reasoning, which a template may drop. Nor does the order
count. Two rows that differ only in those get one hash, and that is the safe way to err.

Runs hold out rows by this hash, so any change to it needs a new value of `Conventions.holdout_by`.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from packing.core import seeded
from packing.core.problems import Problem
from packing.core.ragged import offsets_of
from packing.formats.base import FileFormat
from packing.formats.chat.cells import parse_json_or_python
from packing.formats.modifiers import IMAGES, TURN_WEIGHTS, only_shares_name
from packing.sources.column_types import integers, is_list, is_text
from packing.sources.records import BadRow, Record, records_by_row
from packing.stream.read.source import Source

_TOKEN_IDS = "input_ids"
_CONTENT_OF_MESSAGE = {"content", "value", "tool_calls", "function_call"}
_NOT_CONTENT = {"id", "type", "index", "label", "tool_call_id", "tool_use_id", "thinking", "reasoning", *TURN_WEIGHTS}
_MAY_BE_SERIALIZED = re.compile(r"""\[\s*[\[{"'\]\d]|\{\s*["'}]""")


def content_hashes(source: Source, file: int, batch: pa.RecordBatch) -> np.ndarray:
    """Return a uint64 for each of these rows of one file. It is 0 for a row that is bad, filtered out or empty."""
    pieces_by_row = _pieces_by_row(source, file, batch)
    digests = [xxhash.xxh3_64_intdigest(piece) for pieces in pieces_by_row for piece in pieces]
    rows = np.repeat(np.arange(len(batch)), [len(pieces) for pieces in pieces_by_row])
    hashes = np.zeros(len(batch), np.uint64)
    np.add.at(hashes, rows, seeded.mixed(np.array(digests, np.uint64)))
    return hashes


def _pieces_by_row(source: Source, file: int, batch: pa.RecordBatch) -> list[list[bytes]]:
    """List the texts, images and runs of ids in each row."""
    file_format = source.formats[file]
    holds_json = source.file(file).holds_json
    if not holds_json and source.function is None:
        batch = batch.drop_columns(list(set(source.modifiers(file).values())))
        if _TOKEN_IDS in file_format.columns and is_list(batch[file_format.columns[_TOKEN_IDS]].type):
            return _pieces_of_id_lists(batch[file_format.columns[_TOKEN_IDS]])
        if batch.num_columns == 1 and is_text(batch.schema.types[0]):  # a shortcut for a corpus of plain text
            return [list(_pieces_of(value)) for value in batch[0].cast(pa.large_binary()).to_pylist()]

    return [
        [piece for record in records for piece in _pieces_of_record(record, file_format, source.images)]
        for records in records_by_row(batch, holds_json, source.function)
    ]


def _pieces_of_id_lists(lists: pa.Array) -> list[list[bytes]]:
    """Give what `_pieces_of` would for each list, without making a Python object of every id."""
    ids = integers(lists.flatten()).astype("<i8")
    edges = offsets_of(integers(lists.value_lengths()))
    return [[row_ids.tobytes()] if len(row_ids) else [] for row_ids in np.split(ids, edges[1:-1])]


def _pieces_of_record(record: Record | Problem, file_format: FileFormat, with_images: bool) -> list[bytes]:
    if isinstance(record, Problem):
        return []
    try:
        row = file_format.by_part(record)
    except BadRow:
        return []
    if _TOKEN_IDS in row:  # the other parts are masks
        return list(_pieces_of(row[_TOKEN_IDS]))
    parts = {*file_format.kind.required, *file_format.kind.optional} - {"chat_template_kwargs"}
    if with_images:
        parts |= {part for part in IMAGES if not only_shares_name(part, row.get(part))}
    try:
        return [piece for part in row.keys() & parts for piece in _pieces_of(row[part])]
    except RecursionError:
        return []


def _pieces_of(value: Any) -> Iterator[bytes]:
    """Yield the bytes of each text, image, number and list of integers inside a value."""
    if isinstance(value, str):
        yield from _pieces_of_text(value.strip())
    elif isinstance(value, bytes):
        try:
            yield from _pieces_of_text(value.decode().strip())
        except UnicodeDecodeError:
            yield value
    elif isinstance(value, dict):
        for field in _content_fields(value):
            yield from _pieces_of(field)
    elif isinstance(value, np.ndarray | np.generic):  # from a row function
        yield from _pieces_of(value.tolist())
    elif isinstance(value, list | tuple):
        if value and all(type(item) is int and abs(item) < 2**63 for item in value):
            yield np.array(value, "<i8").tobytes()
        else:
            for item in value:
                yield from _pieces_of(item)
    elif isinstance(value, int | float):
        yield from _pieces_of_text(str(value))  # as a CSV file has it


def _pieces_of_text(text: str) -> Iterator[bytes]:
    if _MAY_BE_SERIALIZED.match(text) and (parsed := _parse_container(text)) is not None:
        yield from _pieces_of(parsed)
    elif text:
        # A column of parquet turns 1 into 1.0 if another row has a fraction.
        yield text.removesuffix(".0").encode("utf-8", "surrogatepass")


def _parse_container(text: str) -> Any:
    """Return the list or the object that a text spells, or None."""
    if not text.endswith(("]", "}")):
        return None
    try:
        return parse_json_or_python(text, "a cell")
    except BadRow:
        return None


def _content_fields(fields: dict[Any, Any]) -> list[Any]:
    """Return the values of a message, or of any other object, that are content."""
    by_key = {str(key).lower(): value for key, value in fields.items() if value is not None}
    if by_key.keys() & {"role", "from"} and by_key.keys() & _CONTENT_OF_MESSAGE:
        return [value for key, value in by_key.items() if key in _CONTENT_OF_MESSAGE]
    if by_key.get("bytes"):  # an image as `datasets` stores it, whose path is only a note
        return [by_key["bytes"]]
    return [value for key, value in by_key.items() if key not in _NOT_CONTENT]
