"""Tokens before packing: what a row format makes of some rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from packing.core.columns import LABELS, LOSS_WEIGHTS, Column, Columns
from packing.core.problems import FILTERED, Problem
from packing.core.ragged import count_equal, ranges, run_starts
from packing.core.segments import SegmentTable, join_tables
from packing.core.tokens import IGNORE

Omitted = dict[int, tuple[str, ...]]  # by row: what it holds and its tokens leave out, such as "reasoning"


@dataclass(frozen=True)
class Example:
    """One row's example, for `Documents.from_examples`."""

    segments: Sequence[ArrayLike]  # the ids of each segment
    # For an example column, one value. For a segment column, one for each segment. For a token column, one for each
    # token, with the segments end to end.
    values: Mapping[Column, ArrayLike] = field(default_factory=dict)

    def as_table(self) -> SegmentTable:
        segments = [np.asarray(ids, np.int32) for ids in self.segments]
        table = SegmentTable(
            ids=np.concatenate(segments),
            lengths=np.array([len(ids) for ids in segments], np.int64),
            examples=np.zeros(len(segments), np.int64),
            columns={},
        )
        columns = {}
        for column, given in self.values.items():
            values = np.asarray(given, column.dtype)
            wanted = column.shape if column.level == "example" else (table.count(column.level), *column.shape)
            if values.shape != wanted:
                raise ValueError(f"The values of '{column.name}' should have the shape {wanted}, not {values.shape}.")
            columns[column] = values[None] if column.level == "example" else values
        return table.with_columns(columns)


@dataclass(frozen=True)
class Documents(SegmentTable):
    """A table of segments, each with the row that it comes from.

    A row has one example or more. A bad or empty row has a single, empty segment, and no other segment is empty.
    """

    rows: np.ndarray  # [segments] int64. It starts at 0, and rises by 0 or 1.
    problems: dict[int, Problem] = field(default_factory=dict)  # by row
    omitted: Omitted = field(default_factory=dict)

    @staticmethod
    def from_examples(examples: Sequence[Example | Problem]) -> "Documents":
        """Make one example of each row, or a bad row where it has a `Problem`. `RowBatch.map` gives such a list."""
        empty = Example([[]]).as_table()
        problems = {}
        tables = []
        for row, example in enumerate(examples):
            if isinstance(example, Problem):
                problems[row] = example
                tables.append(empty)
            else:
                tables.append(example.as_table() if len(example.segments) else empty)
        table = join_tables(tables)
        return _with_rows(table, table.examples, problems, {})._drop_empty_segments()

    @staticmethod
    def from_flat(
        ids: np.ndarray,
        lengths: np.ndarray,
        columns: Columns | None = None,
        problems: dict[int, Problem] | None = None,
        omitted: Omitted | None = None,
    ) -> "Documents":
        """Make one segment of each row, from all rows' ids end to end. A bad row must have the length 0."""
        numbers = np.arange(len(lengths))
        return Documents(ids, lengths, numbers, columns or {}, numbers, problems or {}, omitted or {})

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        rows = [np.zeros(0, np.int64)]
        problems = {}
        omitted = {}
        first_row = 0
        for part in parts:
            rows.append(part.rows + first_row)
            problems.update({first_row + row: problem for row, problem in part.problems.items()})
            omitted.update({first_row + row: what for row, what in part.omitted.items()})
            first_row += len(part)
        return _with_rows(join_tables(parts), np.concatenate(rows), problems, omitted)

    def __len__(self) -> int:
        """The number of rows."""
        return int(self.rows[-1]) + 1 if len(self.rows) else 0

    @cached_property
    def row_bounds(self) -> np.ndarray:
        """[rows + 1]: row i holds the segments `row_bounds[i]:row_bounds[i + 1]`."""
        return np.append(np.flatnonzero(run_starts(self.rows)), len(self.rows))

    @property
    def is_target(self) -> np.ndarray:
        """[tokens]: it has a label, and is not the first of its segment, which nothing predicts."""
        is_target = self.labels != IGNORE
        is_target[self.offsets[:-1][self.lengths > 0]] = False
        return is_target

    @cached_property
    def row_offsets(self) -> np.ndarray:
        """[rows + 1]: row i holds the tokens `row_offsets[i]:row_offsets[i + 1]`."""
        return self.offsets[self.row_bounds]

    @property
    def row_lengths(self) -> np.ndarray:
        return np.diff(self.row_offsets)

    def bad_rows(self) -> list[int]:
        return sorted(row for row, problem in self.problems.items() if problem != FILTERED)

    def count_targets(self, kept: np.ndarray) -> np.ndarray:
        """Count the targets among the first `kept` tokens of each segment. Its first token is never one."""
        predicted = np.maximum(kept - 1, 0)
        if LABELS not in self.columns:
            return predicted
        starts = self.offsets[:-1]
        edges = np.stack([starts + np.minimum(kept, 1), starts + kept], axis=1).ravel()
        return predicted - count_equal(self.labels, IGNORE, edges)[::2]  # the odd runs lie between the stretches

    def select_rows(self, rows: np.ndarray) -> "Documents":
        """Copy these rows, each at most once."""
        segment_counts = np.diff(self.row_bounds)[rows]
        segments = ranges(self.row_bounds[rows], segment_counts)
        table = self.take_pieces(segments, 0, self.lengths[segments])
        problems = {}
        omitted = {}
        if self.problems or self.omitted:
            for new_row, old_row in enumerate(rows.tolist()):
                if old_row in self.problems:
                    problems[new_row] = self.problems[old_row]
                if old_row in self.omitted:
                    omitted[new_row] = self.omitted[old_row]
        return _with_rows(table, np.repeat(np.arange(len(rows)), segment_counts), problems, omitted)

    def mark_bad(self, problems: Mapping[int, Problem]) -> "Documents":
        """Make these rows bad, and drop their tokens."""
        if not problems:
            return self
        is_bad = np.isin(self.rows, list(problems))
        segments = np.flatnonzero(~is_bad | run_starts(self.rows))
        lengths = np.where(is_bad, 0, self.lengths)[segments]
        omitted = {row: what for row, what in self.omitted.items() if row not in problems}
        table = self.take_pieces(segments, 0, lengths)
        return _with_rows(table, self.rows[segments], {**self.problems, **problems}, omitted)

    def merge_rows(self, counts: np.ndarray) -> "Documents":
        """Make one row of the first `counts[0]` rows, one of the next `counts[1]`, and so on.

        Examples stay as they are. If any of the rows is bad, the merged row is bad, for the first one's reason.
        """
        new_rows = np.repeat(np.arange(len(counts)), counts)
        problems: dict[int, Problem] = {}
        for row in sorted(self.problems):
            problems.setdefault(int(new_rows[row]), self.problems[row])
        omitted: Omitted = {}
        for row, what in self.omitted.items():
            new_row = int(new_rows[row])
            omitted[new_row] = tuple(sorted({*omitted.get(new_row, ()), *what}))
        merged = _with_rows(self, new_rows[self.rows], {}, omitted)
        return merged.mark_bad(problems)._drop_empty_segments()

    def scale_weights(self, factors: np.ndarray) -> "Documents":
        """Multiply each token's weight in the loss by its factor. A token of weight 0 stops being a target."""
        weights = (self.column(LOSS_WEIGHTS) * factors).astype(np.float32)
        scaled = self.without_columns(LOSS_WEIGHTS)
        if not weights.all():
            scaled = scaled.with_columns({LABELS: np.where(weights > 0, self.labels, IGNORE).astype(np.int32)})
        # Tokens that are no targets weigh 1, so that a mere mask leaves no column behind.
        weights[scaled.labels == IGNORE] = 1
        if (weights != 1).any():
            scaled = scaled.with_columns({LOSS_WEIGHTS: weights})
        return scaled

    def _drop_empty_segments(self) -> "Documents":
        """Drop the empty segments, but for one in each row that has no tokens at all."""
        stands_for_row = run_starts(self.rows) & (self.row_lengths == 0)[self.rows]
        segments = np.flatnonzero((self.lengths > 0) | stands_for_row)
        if len(segments) == len(self.lengths):
            return self
        table = self._select(segments, self.lengths[segments], lambda values: values)
        return _with_rows(table, self.rows[segments], self.problems, self.omitted)


def _with_rows(table: SegmentTable, rows: np.ndarray, problems: dict[int, Problem], omitted: Omitted) -> Documents:
    return Documents(table.ids, table.lengths, table.examples, table.columns, rows, problems, omitted)
