"""The keys of related rows: a hash of a row's prompt, or of its value in the source's `group_by` column.

A key is a uint64 that does not depend on how a file stores the row. 0 stands for no group.
"""

import json
from dataclasses import replace

import numpy as np
import xxhash

from packing.core.problems import Problem
from packing.formats.base import RowBatch
from packing.sources.records import Record
from packing.stream.settings import Grouping


def key_of(text: bytes) -> int:
    return xxhash.xxh3_64_intdigest(text) | 1 if text else 0


def record_keys(rows: RowBatch, grouping: Grouping) -> np.ndarray:
    """Return [records]: the key of each. A row function may have made several records of one row."""
    if grouping.column is None:
        row_format = rows.format.kind
        records = row_format.prompts(rows, grouping.last_turn)
        texts = [record.prompt for record in records]
        if row_format.lists_answers:  # a list is a group even if it has no prompt
            texts = [record.prompt or b"".join(record.answers) for record in records]
    else:
        texts = _column_texts(rows, grouping.column)
    return np.array([key_of(text) for text in texts], np.uint64)


def row_keys(rows: RowBatch, grouping: Grouping) -> np.ndarray:
    """Return [rows]: the key of each row's first record that has one."""
    keys = record_keys(rows, grouping)
    if rows.function is None:
        return keys
    has_key = keys != 0
    keyed_rows, firsts = np.unique(rows.row_of_record[has_key], return_index=True)
    keys_by_row = np.zeros(len(rows.batch), np.uint64)
    keys_by_row[keyed_rows] = keys[has_key][firsts]
    return keys_by_row


def _column_texts(rows: RowBatch, column: str) -> list[bytes]:
    """Spell each record's value in the column. If a row function has left it out, that of the stored row counts."""
    if rows.columnar:
        rows = replace(rows, batch=rows.batch.select([column]))
    texts = [_cell_text(record, column) for record in rows.records]
    if rows.function is None or all(texts):
        return texts
    stored = replace(rows, function=None).records
    return [text or _cell_text(stored[row], column) for text, row in zip(texts, rows.row_of_record, strict=True)]


def _cell_text(record: Record | Problem, column: str) -> bytes:
    value = None if isinstance(record, Problem) else record.get(column)
    if isinstance(value, np.ndarray | np.generic):  # from a row function
        value = value.tolist()
    if value is None or value != value:  # pandas writes NaN
        return b""
    if isinstance(value, float) and value.is_integer():  # and turns the other numbers of that column into floats
        value = int(value)
    text = json.dumps(value, sort_keys=True, default=str) if isinstance(value, list | dict) else str(value)
    return text.encode("utf-8", "surrogatepass")
