"""Reading the lists in rows that are already tokenized: checking them, removing padding, and finding the segments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.core.columns import CONTINUES, LABELS, LOSS_WEIGHTS, Column
from packing.core.documents import Documents
from packing.core.problems import Problem
from packing.core.ragged import offsets_of, ranges, run_starts, runs_at, sums
from packing.core.tokens import IGNORE
from packing.formats.modifiers import MAX_WEIGHT
from packing.sources.column_types import integers

_MASKS = ("assistant_masks", "assistant_mask", "completion_mask", "loss_mask", "label_mask")
TOKEN_WEIGHTS = (*_MASKS, "loss_scale", LOSS_WEIGHTS.name)  # each multiplies a token's weight in the loss


class _Flat(NamedTuple):
    """One part of all rows."""

    values: np.ndarray  # [sum of counts, *shape]
    counts: np.ndarray  # [rows]
    is_given: np.ndarray  # [rows]: the row has the part at all


class _Stored(NamedTuple):
    """The segments that `seq_lengths` gives. A row without it is one segment."""

    counts: np.ndarray  # [rows]
    starts: np.ndarray  # [sum of counts]: among the ids of all rows, padding included
    is_sound: np.ndarray  # [sum of counts]: its row's lengths add up


class TokenReader:
    """Reads one batch. Each part becomes a flat array with a value for each of the ids, padding included.

    A row is marked bad for the first fault that is found in it. Its values then mean nothing, and are dropped last.
    """

    def __init__(self, lists: dict[str, pa.Array], column_names: dict[str, str], problems: dict[int, Problem]) -> None:
        """`lists` has a list for each row, by part. `problems` has the rows that are known to be bad."""
        self.lists = lists
        self.column_names = column_names
        self.problems = problems
        self.ids, self.lengths, _ = self._flatten("input_ids")
        self.offsets = offsets_of(self.lengths)

    def documents(self, vocab_size: int, declared: Sequence[Column] = ()) -> Documents:
        """Take `input_ids` as they are, less padding. Each `declared` column is read from the part of its name."""
        stored = self._stored_segments()
        labels = self._align("labels", self.ids) if "labels" in self.lists else None
        is_real = self._real_tokens()
        self._check_ids("input_ids", self.ids, is_real, vocab_size)
        if labels is not None:
            self._check_ids("labels", labels, is_real & (labels != IGNORE), vocab_size)
        weights = self._weights(is_real)
        cuts = stored.starts[stored.is_sound]
        if "position_ids" in self.lists:
            cuts = np.append(cuts, self._position_restarts(is_real))
        if CONTINUES in self.lists:
            continues = self._read_column(Column(CONTINUES, "segment", bool), stored)
        else:
            continues = np.zeros(len(stored.starts), bool)
        values = {column: self._read_column(column, stored) for column in declared if column.name in self.lists}

        if self.problems:
            is_real &= np.repeat(~np.isin(np.arange(len(self.lengths)), list(self.problems)), self.lengths)
        keeps_all = bool(is_real.all())
        kept = slice(None) if keeps_all else is_real  # a slice copies nothing

        # A segment lies between two edges, and is there only if some of it is kept. An empty row has one all the same.
        edges = np.union1d(self.offsets, cuts)
        lengths = np.diff(edges) if keeps_all else sums(is_real, edges)
        starts = edges[:-1][lengths > 0]
        rows = runs_at(self.offsets, starts)
        stored_segments = np.flatnonzero(stored.is_sound)[runs_at(stored.starts[stored.is_sound], starts)]
        empty_rows = np.flatnonzero(np.bincount(rows, minlength=len(self.lengths)) == 0)
        gaps = np.searchsorted(rows, empty_rows)
        rows = np.insert(rows, gaps, empty_rows)
        lengths = np.insert(lengths[lengths > 0], gaps, 0)

        opens_example = run_starts(rows) | ~np.insert(continues[stored_segments], gaps, False)
        columns = {} if labels is None else {LABELS: labels[kept].astype(np.int32)}
        for column, all_values in values.items():
            if column.level == "token":
                columns[column] = all_values[kept]
            else:
                by_segment = np.insert(all_values[stored_segments], gaps, column.fill, axis=0)  # type: ignore[arg-type]
                columns[column] = by_segment if column.level == "segment" else by_segment[opens_example]
        ids = self.ids[kept].astype(np.int32)
        documents = Documents(ids, lengths, opens_example.cumsum() - 1, columns, rows, self.problems)
        return documents if weights is None else documents.scale_weights(weights[kept])

    def _stored_segments(self) -> _Stored:
        if "seq_lengths" not in self.lists:
            return _Stored(np.ones(len(self.lengths), np.int64), self.offsets[:-1], np.ones(len(self.lengths), bool))
        sizes, counts, is_given = self._flatten("seq_lengths")
        bounds = offsets_of(counts)
        is_wrong = is_given & ((sums(sizes, bounds) != self.lengths) | (sums(sizes < 1, bounds) > 0))
        for row in np.flatnonzero(is_wrong).tolist():
            self._mark_bad(row, "seq_lengths", "does not add up to the row's length")

        lacking = np.flatnonzero(~is_given)
        sizes = np.insert(sizes, bounds[lacking], self.lengths[lacking])
        counts = np.where(is_given, counts, 1)
        # A wrong row must not shift the segments of the rows after it, so each is placed from its own row's start.
        size_offsets = offsets_of(sizes)
        row_shifts = self.offsets[:-1] - size_offsets[offsets_of(counts)[:-1]]
        return _Stored(counts, size_offsets[:-1] + np.repeat(row_shifts, counts), np.repeat(~is_wrong, counts))

    def _real_tokens(self) -> np.ndarray:
        """Give a mask that is false where `attention_mask` marks padding."""
        is_real = np.ones(len(self.ids), bool)
        if "attention_mask" not in self.lists:
            return is_real
        mask = self._align("attention_mask", is_real)
        self._mark_bad_tokens("attention_mask", mask, (mask < 0) | (mask > 1), "is not all 0 or 1")
        return mask != 0

    def _check_ids(self, part: str, ids: np.ndarray, is_checked: np.ndarray, vocab_size: int) -> None:
        is_outside = is_checked & ((ids < 0) | (ids >= vocab_size))
        self._mark_bad_tokens(part, ids, is_outside, f"has an id outside the vocabulary of {vocab_size}")

    def _weights(self, is_real: np.ndarray) -> np.ndarray | None:
        """Multiply all masks and weights that the rows have. Give None if they have none."""
        product = None
        for part in TOKEN_WEIGHTS:
            if part in self.lists:
                weights = self._align(part, np.ones(len(self.ids)))
                is_wrong = is_real & ~((weights >= 0) & (weights <= MAX_WEIGHT))  # so NaN is wrong too
                self._mark_bad_tokens(part, weights, is_wrong, f"is not all from 0 to {MAX_WEIGHT:,.0f}")
                product = weights if product is None else product * weights
        return product

    def _position_restarts(self, is_real: np.ndarray) -> np.ndarray:
        """Find the places where `position_ids` start again inside a row.

        Elsewhere they must count up by 1, because the model will be given positions that do.
        """
        positions = self._align("position_ids", is_real.cumsum())
        places = np.flatnonzero(is_real)
        real_positions = positions[places]
        opens_row = run_starts(np.repeat(np.arange(len(self.lengths)), self.lengths)[places])
        jumps = ~opens_row & (np.diff(real_positions, prepend=0) != 1)

        first_of_row = real_positions[opens_row][opens_row.cumsum() - 1]
        is_wrong = np.zeros(len(is_real), bool)
        is_wrong[places] = jumps & (real_positions > first_of_row)
        self._mark_bad_tokens("position_ids", positions, is_wrong, "neither counts up nor starts again")
        return places[jumps]

    def _read_column(self, column: Column, stored: _Stored) -> np.ndarray:
        """Read a declared column. A row has a value for each token, or else for each of its stored segments."""
        if column.level == "token":
            values = self._align(column.name, column.filled(len(self.ids), self.ids))
        else:
            default = column.filled(len(stored.starts), self.ids)
            values = self._align(column.name, default, stored.counts, "seq_lengths")
        return values.astype(column.dtype)

    def _align(
        self, part: str, default: np.ndarray, counts: np.ndarray | None = None, counted_by: str = "input_ids"
    ) -> np.ndarray:
        """Give a part's values in an array like `default`, which stands in for the rows that lack the part.

        Each row must have as many values as ids, or as `counts` says.
        """
        if counts is None:
            counts = self.lengths
        flat = self._flatten(part, default.shape[1:])
        fits = flat.is_given & (flat.counts == counts)
        if fits.all():
            return flat.values
        for row in np.flatnonzero(flat.is_given & ~fits).tolist():
            reason = f"has another length than {self._quoted_name(counted_by)}"
            self._mark_bad(row, part, reason, f"{flat.counts[row]} against {counts[row]}")
        aligned = default.astype(np.result_type(default, flat.values))
        aligned[ranges(offsets_of(counts)[:-1][fits], counts[fits])] = flat.values[np.repeat(fits, flat.counts)]
        return aligned

    def _flatten(self, part: str, shape: tuple[int, ...] = ()) -> _Flat:
        """Put a part's lists end to end. `shape` is that of one value, which is then itself a list."""
        lists = _typed(self.lists[part])
        counts = integers(pc.list_value_length(lists))
        items = lists.flatten()
        items_by_row = counts
        is_misshapen = np.zeros(len(counts), bool)
        for size in shape:
            items = _typed(items)
            inner_sizes = integers(pc.list_value_length(items))
            is_misshapen |= sums(inner_sizes != size, offsets_of(items_by_row)) > 0
            items_by_row = sums(inner_sizes, offsets_of(items_by_row))
            items = items.flatten()

        if items.null_count:
            for row in np.flatnonzero(sums(integers(items.is_null()), offsets_of(items_by_row))).tolist():
                self._mark_bad(row, part, "holds a null")
        values = items.fill_null(0).to_numpy() if pa.types.is_floating(items.type) else integers(items)
        if is_misshapen.any():
            for row in np.flatnonzero(is_misshapen).tolist():
                self._mark_bad(row, part, f"has a value whose shape is not {shape}")
            values = values[np.repeat(~is_misshapen, items_by_row)]
            counts = np.where(is_misshapen, 0, counts)
        return _Flat(values.reshape(-1, *shape), counts, integers(lists.is_valid()) > 0)

    def _mark_bad_tokens(self, part: str, values: np.ndarray, is_wrong: np.ndarray, reason: str) -> None:
        """Mark each row that has a wrong token, and name its first."""
        places = np.flatnonzero(is_wrong)
        rows, firsts = np.unique(runs_at(self.offsets, places), return_index=True)
        for row, place in zip(rows.tolist(), places[firsts].tolist(), strict=True):
            self._mark_bad(row, part, reason, f"{values[place]} at index {place - self.offsets[row]}")

    def _mark_bad(self, row: int, part: str, reason: str, detail: str = "") -> None:
        self.problems.setdefault(row, Problem(f"{self._quoted_name(part)} {reason}", detail))

    def _quoted_name(self, part: str) -> str:
        return f"'{self.column_names.get(part, part)}'"


def _typed(lists: pa.Array) -> pa.Array:
    """Give a list type to an array that holds only nulls."""
    return lists.cast(pa.list_(pa.int64())) if lists.type == pa.null() else lists
