"""The table of segments: the one form that tokens have, before packing (`Documents`) and after it (`Packs`)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from packing.core.columns import IMAGE_KEYS, INTERNAL_COLUMNS, LABELS, ORIGINS, Column, Columns, Level
from packing.core.errors import PackingError
from packing.core.ragged import gather, offsets_of, run_starts, runs_at, sums


@dataclass(frozen=True)
class SegmentTable:
    """Segments of tokens, laid end to end. Consecutive segments with the same example number are one example.

    A preference pair and then a text could be `lengths=[7, 9, 20]` and `examples=[0, 0, 1]`.
    """

    ids: np.ndarray  # [tokens] int32
    lengths: np.ndarray  # [segments] int64
    examples: np.ndarray  # [segments] int64. It starts at 0, and rises by 0 or 1.
    columns: Columns  # each is [tokens, segments or examples, *column.shape]

    @cached_property
    def offsets(self) -> np.ndarray:
        """[segments + 1]: segment i holds the tokens `offsets[i]:offsets[i + 1]`."""
        return offsets_of(self.lengths)

    @property
    def num_examples(self) -> int:
        return int(self.examples[-1]) + 1 if len(self.examples) else 0

    @property
    def labels(self) -> np.ndarray:
        """[tokens]: unshifted, and IGNORE where a token has no loss."""
        return self.column(LABELS)

    @property
    def origins(self) -> np.ndarray:
        """[segments] of the dtype `ORIGIN`."""
        return self.columns[ORIGINS]

    @property
    def prefix_ids(self) -> np.ndarray:
        """[tokens]: ids that are equal only where the model's input is, so not for different images' placeholders."""
        keys = self.columns.get(IMAGE_KEYS)
        if keys is None:
            return self.ids
        return np.where(keys > 0, -keys, self.ids)

    @cached_property
    def image_counts(self) -> np.ndarray:
        """[segments]: how many images each holds."""
        keys = self.columns.get(IMAGE_KEYS)
        if keys is None:
            return np.zeros(len(self.lengths), np.int64)
        return sums(keys % 2, self.offsets)  # the key on an image's last placeholder is odd

    def count(self, level: Level) -> int:
        """Count the tokens, the segments or the examples."""
        if level == "token":
            return len(self.ids)
        return len(self.lengths) if level == "segment" else self.num_examples

    def column(self, column: Column) -> np.ndarray:
        """Give a column's values, or its fill if the table lacks the column."""
        if column in self.columns:
            return self.columns[column]
        return column.filled(self.count(column.level), self.ids)

    def column_by_segment(self, column: Column) -> np.ndarray:
        """Give a segment or example column as [segments, *column.shape]."""
        values = self.column(column)
        return values[self.examples] if column.level == "example" else values

    def column_at(self, column: Column, places: np.ndarray) -> np.ndarray:
        """Give a column of any level for the tokens at these places, as [places, *column.shape]."""
        if column.level == "token":
            return self.column(column)[places]
        return self.column_by_segment(column)[runs_at(self.offsets, places)]

    def user_columns(self) -> Columns:
        """Give the columns that objectives and packed datasets see: the token columns first, and then by name."""
        visible = [column for column in self.columns if column not in INTERNAL_COLUMNS]
        visible.sort(key=lambda column: (column.level != "token", column.name))
        return {column: self.columns[column] for column in visible}

    def with_columns(self, columns: Columns) -> Self:
        """Add these columns, or replace their values."""
        merged = self.columns | columns
        _require_distinct_names(merged)
        return replace(self, columns=merged)

    def without_columns(self, *unwanted: Column) -> Self:
        columns = {column: values for column, values in self.columns.items() if column not in unwanted}
        return replace(self, columns=columns)

    def with_examples(self, opens_example: np.ndarray) -> Self:
        """Group the segments anew: an example begins wherever this [segments] mask is true.

        In an example column, each new example gets the value that its first segment had.
        """
        old_examples = self.examples[opens_example]
        columns = {
            column: values[old_examples] if column.level == "example" else values
            for column, values in self.columns.items()
        }
        return replace(self, examples=opens_example.cumsum() - 1, columns=columns)

    def take_pieces(self, segments: np.ndarray, starts: np.ndarray | int, lengths: np.ndarray) -> "SegmentTable":
        """Copy one piece of each of these segments, with all columns. `starts` count from each segment's beginning."""
        token_starts = self.offsets[segments] + starts
        return self._select(segments, lengths, lambda values: gather(values, token_starts, lengths))

    def _select(
        self, segments: np.ndarray, lengths: np.ndarray, select_tokens: Callable[[np.ndarray], np.ndarray]
    ) -> "SegmentTable":
        """Make a table of these segments. `select_tokens` picks their tokens out of any array with a value a token."""
        old_examples = self.examples[segments]
        # Each piece of a segment that was split is an example of its own, even where two pieces meet again.
        opens_example = run_starts(old_examples)
        opens_example[1:] |= segments[1:] <= segments[:-1]

        columns = {}
        for column, values in self.columns.items():
            if column.level == "token":
                columns[column] = select_tokens(values)
            elif column.level == "segment":
                columns[column] = values[segments]
            else:
                columns[column] = values[old_examples[opens_example]]
        return SegmentTable(select_tokens(self.ids), lengths, opens_example.cumsum() - 1, columns)


def join_tables(tables: Sequence[SegmentTable]) -> SegmentTable:
    """Put tables end to end. One that lacks a column of another gets that column's fill."""
    if not tables:
        return SegmentTable(np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, np.int64), {})
    declared = dict.fromkeys(column for table in tables for column in table.columns)
    _require_distinct_names(declared)
    first_examples = offsets_of(np.array([table.num_examples for table in tables]))[:-1]
    return SegmentTable(
        ids=np.concatenate([table.ids for table in tables]),
        lengths=np.concatenate([table.lengths for table in tables]),
        examples=np.concatenate([table.examples + first for table, first in zip(tables, first_examples, strict=True)]),
        columns={column: column.concatenate([table.column(column) for table in tables]) for column in declared},
    )


def _require_distinct_names(columns: Iterable[Column]) -> None:
    by_name: dict[str, Column] = {}
    for column in columns:
        other = by_name.setdefault(column.name, column)
        if other is not column:
            raise PackingError(
                f"Two columns have the name '{column.name}': {other} and {column}. "
                "The sources' row formats and data.keep_columns must agree on what a name means."
            )
