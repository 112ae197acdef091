"""Scored segments: as columns beside their tokens, and as the table that `score --out` writes."""

import json

import numpy as np
import pyarrow as pa

from packing.core.columns import (
    CONTINUES,
    INTERNAL_COLUMNS,
    LOSS_WEIGHTS,
    MISMATCHED_COLUMNS,
    MISMATCHED_IDS,
    Column,
    Columns,
)
from packing.core.ragged import offsets_of, run_starts
from packing.core.segments import SegmentTable
from packing.core.tokens import IGNORE, Packs
from packing.formats.rows.scored import LOG_PROBS, TOKENS_DIGEST, digest_examples
from packing.model.heads.base import Head
from packing.model.heads.score import Score
from packing.model.heads.top_k import TopK
from packing.sources.parquet import VOCABULARY
from packing.stream.pack.output import as_lists, file_names
from packing.stream.spec import StreamSpec

# While they travel, scores have names that no row's own column can have.
_PREFIX = "score/"
_TOP_PREFIX = f"{_PREFIX}top_"
TOKEN_LOG_PROBS = Column(f"{_PREFIX}{LOG_PROBS}", "token", np.float32)
REWARDS = Column(f"{_PREFIX}reward", "segment", np.float32)


def with_scores(packs: Packs, head: Head, values: np.ndarray) -> SegmentTable:
    """Return a micro-batch's segments, without images, with the head's `values` [targets or segments, ...]."""
    if isinstance(head, Score):
        return SegmentTable(packs.ids, packs.lengths, packs.examples, packs.columns | {REWARDS: values})
    is_target = packs.labels != IGNORE
    by_target: Columns = {TOKEN_LOG_PROBS: values}
    if isinstance(head, TopK):
        log_probs, top_log_probs, top_ids = head.unpack(values)
        by_target = {
            TOKEN_LOG_PROBS: log_probs,
            Column(f"{_TOP_PREFIX}ids", "token", np.int32, shape=(head.k,)): top_ids,
            Column(f"{_TOP_PREFIX}log_probs", "token", np.float32, shape=(head.k,)): top_log_probs,
        }
    scores = {}
    for column, target_values in by_target.items():
        scores[column] = column.filled(len(packs.ids), packs.ids)
        scores[column][is_target] = target_values
    return SegmentTable(packs.ids, packs.lengths, packs.examples, packs.columns | scores)


def sum_by_segment(segments: SegmentTable, per_token: np.ndarray) -> np.ndarray:
    return np.add.reduceat(per_token, segments.offsets[:-1], dtype=np.float64)


def segment_scores(segments: SegmentTable) -> np.ndarray:
    """Return float64 [segments]: each one's summed log-probability, or its reward."""
    if REWARDS in segments.columns:
        return segments.columns[REWARDS].astype(np.float64)
    return sum_by_segment(segments, segments.columns[TOKEN_LOG_PROBS])


class TableMaker:
    """Makes a table with a line for each segment. Those of a row must be together, and in order."""

    def __init__(self, spec: StreamSpec, with_digests: bool) -> None:
        """`with_digests` lets an objective take its reference from the table."""
        self.spec = spec
        self.with_digests = with_digests
        row_formats = {file_format.kind for source in spec.sources for file_format in source.formats}
        # These are written even where a block lacks them, so that all files have the same columns.
        self.declared = {column for row_format in row_formats for column in row_format.output_columns}
        self.declared -= INTERNAL_COLUMNS
        if spec.remarks.weighted:
            self.declared.add(LOSS_WEIGHTS)
        self.has_pairs = any(row_format.cuts_pairs for row_format in row_formats)
        vocab_size = max(spec.tokenizer.tokens()) + 1
        self.metadata = {VOCABULARY: json.dumps([vocab_size, spec.tokenizer.vocabulary_digest(vocab_size)])}

    def __call__(self, segments: SegmentTable) -> pa.Table:
        sources = self.spec.sources
        origins = segments.origins
        numbers = np.arange(len(origins))
        opens_row = np.append(True, origins[1:] != origins[:-1])
        table = {
            "source": pa.array([source.name for source in sources]).take(np.ascontiguousarray(origins["source"])),
            "file": file_names(segments, sources),
            "row": np.ascontiguousarray(origins["row"]),
            "segment": numbers - np.maximum.accumulate(np.where(opens_row, numbers, 0)),
            "input_ids": as_lists(segments.offsets, segments.ids),
            "labels": as_lists(segments.offsets, segments.labels),
        }
        if REWARDS in segments.columns:
            table["reward"] = segments.columns[REWARDS]
        else:
            table[LOG_PROBS] = _cells(segments, TOKEN_LOG_PROBS)
            table["log_prob"] = segment_scores(segments)
        table["target_tokens"] = sum_by_segment(segments, segments.labels != IGNORE).astype(np.int64)
        for column in segments.columns:
            if column.name.startswith(_TOP_PREFIX):
                table[column.name.removeprefix(_PREFIX)] = _cells(segments, column)

        carried = {column for column in segments.user_columns() if not column.name.startswith(_PREFIX)}
        for column in sorted(carried | self.declared, key=lambda column: column.name):
            table[f"given_{column.name}" if column.name in table else column.name] = _cells(segments, column)
        if self.has_pairs or segments.num_examples < len(numbers):
            table[CONTINUES] = ~run_starts(segments.examples)
        if self.spec.reading.mismatched_sources:
            is_token = segments.column(MISMATCHED_IDS) != MISMATCHED_IDS.fill
            for column in MISMATCHED_COLUMNS:
                table[column.name] = as_lists(offsets_of(is_token.sum(1)), segments.column(column)[is_token])
        if self.with_digests:
            digests = digest_examples(segments, self.spec.tokenizer, self.spec.templates)
            table[TOKENS_DIGEST] = digests[segments.examples]
        return pa.table(table, metadata=self.metadata)


def _cells(segments: SegmentTable, column: Column) -> pa.Array:
    """Give a column's cell for each segment. That of a token column is a list."""
    if column.level == "token":
        return as_lists(segments.offsets, segments.column(column))
    values = segments.column_by_segment(column)
    return as_lists(np.array([0, len(values)]), values).flatten()
