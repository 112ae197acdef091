"""What `score` writes, read back with its log-probabilities as those of the reference model.

Such a file has a line for each segment. The lines of one example, such as a pair, are joined into one row as they are
read, so that no shuffle or hold-out can part them.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from packing.core.columns import CONTINUES, STORED_REFERENCE
from packing.core.documents import Documents
from packing.core.errors import PackingError
from packing.core.mismatched import carried_answers
from packing.core.problems import Problem
from packing.core.ragged import offsets_of, run_starts
from packing.core.segments import SegmentTable
from packing.formats.base import FileFormat, RowBatch, RowFormat
from packing.formats.chat.encoder import RowEncoder
from packing.formats.chat.template import Templates
from packing.formats.rows.token_reader import TOKEN_WEIGHTS, TokenReader
from packing.formats.rows.tokens import TokenIds
from packing.sources.base import Rows
from packing.sources.column_types import integers, is_list
from packing.tokenization.tokenizer import Tokenizer

LOG_PROBS = "log_probs"
TOKENS_DIGEST = "tokens_digest"  # of the example's ids and labels, and of the tokenizer and template that made them

_SEQ_LENGTHS = "seq_lengths"
_OTHER_TOKENS = Problem(
    "its scores are of other tokens",
    "they were made with another tokenizer or chat template, or its ids, labels or lines have been edited since; "
    "run `packing score` again with this config",
)


def digest_examples(table: SegmentTable, tokenizer: Tokenizer, templates: Templates) -> np.ndarray:
    """Return the values of `TOKENS_DIGEST`, as int64 [examples]. They are stored, so what is hashed is fixed."""
    template_texts = [template.source for template in templates.values()]
    seed = xxhash.xxh3_64_intdigest(json.dumps([tokenizer.digest, template_texts]).encode())
    ids = table.ids.astype("<i4")
    labels = table.labels.astype("<i4")
    lengths = table.lengths.astype("<i8")
    bounds = np.append(np.flatnonzero(run_starts(table.examples)), len(lengths)).tolist()
    mismatched = carried_answers([table])
    digests = []
    for first, stop in pairwise(bounds):
        tokens = slice(table.offsets[first], table.offsets[stop])
        content = lengths[first:stop].tobytes() + ids[tokens].tobytes() + labels[tokens].tobytes()
        for answer in mismatched[first:stop]:
            content += answer.ids.astype("<i4").tobytes() + answer.labels.astype("<i4").tobytes()
        digests.append(xxhash.xxh3_64_intdigest(content, seed))
    return np.array(digests, np.uint64).view(np.int64)


class ScoredExamples(TokenIds):
    """What `score` writes of another format: that format's examples and columns. It has the same name."""

    optional = (CONTINUES,)
    modifiers = TOKEN_WEIGHTS
    notes = ("source", "file", "row", "segment", "log_prob", "target_tokens")
    has_prompts = True  # the chat template is compared with the one that made its tokens

    def __init__(self, original: RowFormat) -> None:
        self.name = original.name
        own_columns = (column.name for column in original.output_columns)
        self.required = ("input_ids", "labels", LOG_PROBS, TOKENS_DIGEST, *own_columns)
        self.output_columns = (*original.output_columns, STORED_REFERENCE)
        self.only_for_objective = original.only_for_objective
        self.cuts_pairs = original.cuts_pairs
        self._parts_by_segment = {TOKENS_DIGEST, CONTINUES}
        self._parts_by_segment |= {column.name for column in original.output_columns if column.level != "token"}

    def expected_type(self, part: str, arrow_type: pa.DataType) -> str | None:
        if part == TOKENS_DIGEST:
            return None if arrow_type == pa.int64() else "int64"
        if part in self._parts_by_segment:
            return super().expected_type(part, pa.list_(arrow_type))
        return super().expected_type(STORED_REFERENCE.name if part == LOG_PROBS else part, arrow_type)

    def join_lines(self, batches: Iterable[Rows], file_format: FileFormat) -> Iterator[Rows]:
        """Make a row of each example of one row group. It has the form of a row of `pack`, with `seq_lengths`."""
        waiting = None  # the last example so far, which may go on in the next batch
        for lines in batches:
            if not len(lines.batch):
                continue
            if waiting:
                lines = Rows(
                    pa.concat_batches([waiting.batch, lines.batch]),
                    np.append(waiting.places, lines.places),
                    np.append(waiting.numbers, lines.numbers),
                )
            last_start = int(_example_starts(lines, file_format)[-1])
            if last_start:
                yield self._joined(_slice(lines, 0, last_start), file_format)
            waiting = _slice(lines, last_start, len(lines.batch))
        if waiting:
            yield self._joined(waiting, file_format)

    def _joined(self, lines: Rows, file_format: FileFormat) -> Rows:
        starts = _example_starts(lines, file_format)
        bounds = np.append(starts, len(lines.batch))
        by_segment = {column for part, column in file_format.columns.items() if part in self._parts_by_segment}
        columns = {}
        for name, values in zip(lines.batch.schema.names, lines.batch.columns, strict=True):
            if name in by_segment:
                columns[name] = pa.LargeListArray.from_arrays(bounds, values)
            elif is_list(values.type):
                offsets = offsets_of(integers(values.value_lengths()))
                columns[name] = pa.LargeListArray.from_arrays(offsets[bounds], values.flatten())
            else:
                columns[name] = values.take(starts)
        lengths = integers(lines.batch[file_format.columns["input_ids"]].value_lengths())
        columns[_SEQ_LENGTHS] = pa.LargeListArray.from_arrays(bounds, lengths)
        return Rows(pa.record_batch(columns), lines.places[bounds[1:] - 1], lines.numbers[starts])

    def documents(self, rows: RowBatch, encoder: RowEncoder) -> Documents:
        tokenizer = encoder.text.tokenizer
        documents = self._read(rows, tokenizer.vocab_size)
        digests = rows.batch[rows.format.columns[TOKENS_DIGEST]]
        stored = integers(digests.flatten())[offsets_of(integers(digests.value_lengths()))[:-1]]
        row_of_example = documents.rows[run_starts(documents.examples)]
        is_same = digest_examples(documents, tokenizer, encoder.templates) == stored[row_of_example]
        if not is_same.all():  # rows that take no template, such as texts, were scored without one
            is_same |= digest_examples(documents, tokenizer, {}) == stored[row_of_example]
        problems = dict.fromkeys(row_of_example[~is_same].tolist(), _OTHER_TOKENS)

        is_not_finite = ~np.isfinite(documents.column(STORED_REFERENCE))
        for row in np.unique(np.repeat(documents.rows, documents.lengths)[is_not_finite]).tolist():
            problems[row] = Problem(f"'{LOG_PROBS}' has a value that is not finite")
        return documents.mark_bad(problems | documents.problems)

    def _read(self, rows: RowBatch, vocab_size: int) -> Documents:
        if not rows.columnar:
            raise PackingError(
                "scores are read only from parquet, and with no `transform`. Transform the rows as they are scored, "
                f"or list '{TOKENS_DIGEST}' in the source's `ignore_columns` to read plain token rows."
            )
        lists, problems = self._lists_of_columns(rows)
        lists[_SEQ_LENGTHS] = rows.batch[_SEQ_LENGTHS]
        lists[STORED_REFERENCE.name] = lists.pop(LOG_PROBS)
        names = rows.format.named | {STORED_REFERENCE.name: rows.format.columns[LOG_PROBS]}
        return TokenReader(lists, names, problems).documents(vocab_size, self.output_columns)


def _example_starts(lines: Rows, file_format: FileFormat) -> np.ndarray:
    """Return the indices of the lines that begin an example. The first line always does."""
    if CONTINUES not in file_format.columns:
        return np.arange(len(lines.batch))
    opens_example = integers(lines.batch[file_format.columns[CONTINUES]]) == 0
    opens_example[0] = True
    return np.flatnonzero(opens_example)


def _slice(lines: Rows, start: int, stop: int) -> Rows:
    return replace(
        lines, batch=lines.batch[start:stop], places=lines.places[start:stop], numbers=lines.numbers[start:stop]
    )
