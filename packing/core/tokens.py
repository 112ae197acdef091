"""Tokens in flat arrays: `Documents` before packing, and `Packs` after."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xxhash

from packing.core import columns as declared
from packing.core.columns import Column
from packing.core.image_spans import IMAGE_KEYS, Image, spans_of

IGNORE = -100  # the label of a token that has no loss
WEIGHTS = "loss_weights"  # a token column: each target's weight in the loss. Without it, all weigh 1.
REJECTED = "rejected"  # a token column: true on the second side of a preference pair
SOURCE_IDS = "source_ids"  # a segment column: the name that it is metered under, if not always its source's
ORIGIN = np.dtype([("source", "<i4"), ("file", "<i4"), ("row", "<i8")])
_FEW_RUNS = 128  # slicing this many takes about as long as setting up Arrow


@dataclass(frozen=True)
class Problem:
    """Why a row is bad. Rows are counted by `reason`; `detail` is what differs from row to row."""

    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


FILTERED = Problem("the row function filtered it out")  # counted apart, and never an error


Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Tokens:
    """Runs of tokens, one after another. The packers, the cache, the feeder and `pack` carry any column by its name."""

    ids: np.ndarray  # int32, for each token
    lengths: np.ndarray  # int64, for each run
    token_columns: Columns = field(default_factory=dict)  # a value for each token
    segment_columns: Columns = field(default_factory=dict)  # a value for each run, which its segments inherit

    @cached_property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    @property
    def labels(self) -> np.ndarray:
        """Unshifted, and IGNORE where a token has no loss. Without that column, every token is a target."""
        return self.token_columns.get("labels", self.ids)

    @property
    def columns(self) -> declared.Columns:
        known = {column.name: column for column in vars(declared).values() if isinstance(column, Column)}
        tables: dict[declared.Level, Columns] = {"token": self.token_columns, "segment": self.segment_columns}
        return {
            known.get(name, Column(name, level, values.dtype)): values
            for level, table in tables.items()
            for name, values in sorted(table.items())
            if name != "continues"
        }

    def with_columns(self, columns: declared.Columns) -> Self:
        by_token = {column.name: values for column, values in columns.items() if column.level == "token"}
        by_segment = {column.name: values for column, values in columns.items() if column.level == "segment"}
        return replace(
            self, token_columns=self.token_columns | by_token, segment_columns=self.segment_columns | by_segment
        )

    def user_columns(self) -> declared.Columns:
        return {column: values for column, values in self.columns.items() if column not in declared.INTERNAL_COLUMNS}

    def column_at(self, column: Column, places: np.ndarray) -> np.ndarray:
        if column.level == "token":
            return self.column(column)[places]
        return self.segment_columns[column.name][np.searchsorted(self.offsets, places, side="right") - 1]

    def column(self, name: str | Column, kind: Any = None) -> np.ndarray:
        """A token column, or what its absence stands for."""
        if isinstance(name, Column):
            name, kind = name.name, name.dtype
        if name in self.token_columns or name == "labels":
            return self.token_columns.get(name, self.ids)
        return np.full(len(self.ids), name == WEIGHTS, kind)

    @property
    def origins(self) -> np.ndarray:
        return self.segment_columns["origins"]

    @property
    def prefix_ids(self) -> np.ndarray:
        """Equal only where the model is given the same, so not for the placeholders of different images."""
        keys = self.token_columns.get(IMAGE_KEYS)
        return self.ids if keys is None else np.where(keys > 0, -keys, self.ids)

    @cached_property
    def image_counts(self) -> np.ndarray:
        """For each run."""
        keys = self.token_columns.get(IMAGE_KEYS)
        return np.zeros(len(self.lengths), np.int64) if keys is None else sums(keys % 2, self.offsets)

    def pieces(self, runs: np.ndarray, starts: np.ndarray | int, lengths: np.ndarray) -> dict[str, Any]:
        """The fields of a copy that holds a piece of each of these runs."""
        starts = self.offsets[runs] + starts
        return {
            "ids": gather(self.ids, starts, lengths),
            "lengths": lengths,
            "token_columns": {name: gather(each, starts, lengths) for name, each in self.token_columns.items()},
            "segment_columns": {name: each[runs] for name, each in self.segment_columns.items()},
        }


def _joined(parts: Sequence[Tokens]) -> dict[str, Any]:
    """A part may lack a column that another has."""
    by_token = {name: each.dtype for part in parts for name, each in part.token_columns.items()}
    by_segment = {name: each.dtype for part in parts for name, each in part.segment_columns.items()}
    return {
        "ids": np.concatenate([part.ids for part in parts]),
        "lengths": np.concatenate([part.lengths for part in parts]),
        "token_columns": {
            name: np.concatenate([part.column(name, kind) for part in parts]) for name, kind in by_token.items()
        },
        "segment_columns": {
            name: np.concatenate([part.segment_columns.get(name, np.zeros(len(part.lengths), kind)) for part in parts])
            for name, kind in by_segment.items()
        },
    }


@dataclass(frozen=True)
class Documents(Tokens):
    """One run for each row. A bad row's is empty."""

    problems: dict[int, Problem] = field(default_factory=dict)
    omitted: dict[int, tuple[str, ...]] = field(default_factory=dict)  # what a row holds and its tokens do not

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def ends(self) -> np.ndarray:
        """The offsets at which answers end, or the segments of an example: after each token that `marks` has."""
        return np.flatnonzero(self.token_columns.get("marks", ())) + 1

    def segment_ends(self, starts: np.ndarray) -> np.ndarray:
        """As `marks`: true before each token that `starts` is true on, and on each document's last."""
        marks = np.roll(starts, -1)
        marks[self.offsets[1:][self.lengths > 0] - 1] = True
        return marks

    def bad_rows(self) -> list[int]:
        return sorted(row for row, problem in self.problems.items() if problem != FILTERED)

    def targets(self, kept: np.ndarray) -> np.ndarray:
        """How many targets the first `kept` tokens of each document hold."""
        if "labels" not in self.token_columns:
            return np.maximum(kept - 1, 0)
        starts = self.offsets[:-1]
        edges = np.stack([starts + np.minimum(kept, 1), starts + kept], axis=1).ravel()
        return np.maximum(kept - 1, 0) - count_equal(self.labels, IGNORE, edges)[::2]

    count_targets = targets

    def select_rows(self, rows: np.ndarray) -> "Documents":
        return self.select(rows)

    def select(self, rows: np.ndarray) -> "Documents":
        return Documents(**self.pieces(rows, 0, self.lengths[rows]), **self._notes(dict(enumerate(rows.tolist()))))

    def divided(self) -> tuple["Documents", np.ndarray]:
        """With a new run at each token that the column `starts` has; and the row that each run comes from."""
        if "starts" not in self.token_columns:
            return self, np.arange(len(self))
        columns = dict(self.token_columns)
        cuts = np.flatnonzero(columns.pop("starts"))
        rows = np.append(np.arange(len(self)), np.searchsorted(self.offsets, cuts, side="right") - 1)
        order = np.argsort(rows, kind="stable")
        rows, starts = rows[order], np.append(self.offsets[:-1], cuts)[order]
        firsts = {int(np.searchsorted(rows, row)): row for row in (*self.problems, *self.omitted)}
        inherited = {name: each[rows] for name, each in self.segment_columns.items()}
        return Documents(
            self.ids, np.diff(starts, append=len(self.ids)), columns, inherited, **self._notes(firsts)
        ), rows

    def by_row(self, counts: np.ndarray) -> "Documents":
        """With so many runs at a time as one, which `divided` cuts again. If any of them is bad, all are."""
        rows, edges = np.repeat(np.arange(len(counts)), counts).tolist(), offsets_of(counts)
        starts, lengths = self.column("starts", bool).copy(), sums(self.lengths, edges)
        starts[self.offsets[:-1][self.lengths > 0]] = True
        starts[offsets_of(lengths)[:-1][lengths > 0]] = False
        omitted = {rows[run]: each for run, each in self.omitted.items()}
        firsts = {name: each[edges[:-1]] for name, each in self.segment_columns.items()}
        joined = Documents(self.ids, lengths, self.token_columns | {"starts": starts}, firsts, omitted=omitted)
        return joined.without({rows[run]: each for run, each in reversed(self.problems.items())})

    def weighed(self, weights: np.ndarray) -> "Documents":
        """With each token's weight multiplied by its own of these. A token of weight 0 is no target."""
        weights = (self.column(WEIGHTS, np.float32) * weights).astype(np.float32)
        columns = {name: each for name, each in self.token_columns.items() if name != WEIGHTS}
        if not weights.all():
            columns["labels"] = np.where(weights > 0, self.labels, IGNORE).astype(np.int32)
        weights[columns.get("labels", self.ids) == IGNORE] = 1
        return replace(self, token_columns=columns | ({WEIGHTS: weights} if (weights != 1).any() else {}))

    def without(self, problems: dict[int, Problem]) -> "Documents":
        """With these rows bad too."""
        lengths = self.lengths.copy()
        lengths[list(problems)] = 0
        emptied = self.pieces(np.arange(len(self)), 0, lengths)
        omitted = {row: each for row, each in self.omitted.items() if row not in problems}
        return Documents(**emptied, problems=self.problems | problems, omitted=omitted)

    def _notes(self, rows: dict[int, int]) -> dict[str, Any]:
        """`rows` gives the old number of each new one."""
        tables: dict[str, dict[int, Any]] = {"problems": self.problems, "omitted": self.omitted}
        return {
            name: {new: table[old] for new, old in (rows.items() if table else ()) if old in table}
            for name, table in tables.items()
        }

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        firsts = offsets_of(np.array([len(part) for part in parts])).tolist()
        return Documents(
            **_joined(parts or [Tokens(np.zeros(0, np.int32), np.zeros(0, np.int64))]),
            problems={firsts[i] + row: each for i, part in enumerate(parts) for row, each in part.problems.items()},
            omitted={firsts[i] + row: each for i, part in enumerate(parts) for row, each in part.omitted.items()},
        )


@dataclass(frozen=True)
class Packs(Tokens):
    """One run for each segment, unpadded. A segment's first token is never a target."""

    bounds: np.ndarray = field(kw_only=True)  # pack i holds the segments bounds[i]:bounds[i + 1]
    images: dict[int, Image] = field(kw_only=True, default_factory=dict)  # by key

    @classmethod
    def of(
        cls,
        ids: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        bounds: np.ndarray | None = None,
        examples: np.ndarray | None = None,
    ) -> "Packs":
        """Made-up tokens, by default as one pack."""
        bounds = np.array([0, len(lengths)]) if bounds is None else bounds
        by_segment = {"origins": np.zeros(len(lengths), ORIGIN)}
        if examples is not None:
            by_segment["continues"] = np.diff(examples, prepend=-1) == 0
        return cls(ids, lengths, {"labels": labels}, by_segment, bounds=bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def pack_offsets(self) -> np.ndarray:
        return self.offsets[self.bounds]

    @cached_property
    def segment_targets(self) -> np.ndarray:
        return self.lengths - count_equal(self.labels, IGNORE, self.offsets)

    @cached_property
    def segment_weights(self) -> np.ndarray:
        """The summed weight of each segment's targets."""
        if WEIGHTS not in self.token_columns:
            return self.segment_targets
        return np.add.reduceat(self.token_columns[WEIGHTS] * (self.labels != IGNORE), self.offsets[:-1], dtype=float)

    @property
    def examples(self) -> np.ndarray:
        """The number of each segment's example. The column `continues` is true on all but an example's first."""
        return np.cumsum(~self.segment_columns.get("continues", np.zeros(len(self.lengths), bool))) - 1

    def images_in_order(self) -> list[Image]:
        return [self.images[key] for key in spans_of(self.token_columns[IMAGE_KEYS]).keys] if self.images else []

    def with_images(self, images: dict[int, Image]) -> "Packs":
        """With those of them that it holds."""
        keys = spans_of(self.token_columns[IMAGE_KEYS]).keys if images else ()
        return replace(self, images={key: images[key] for key in keys}) if images else self

    def own_columns(self) -> tuple[Columns, Columns]:
        """The token columns and the segment columns, less those that all packs have."""
        return (
            {name: each for name, each in sorted(self.token_columns.items()) if name not in ("labels", IMAGE_KEYS)},
            {name: each for name, each in sorted(self.segment_columns.items()) if name not in ("origins", SOURCE_IDS)},
        )

    @property
    def source_ids(self) -> np.ndarray:
        """For each segment, among the names in the metrics."""
        return self.segment_columns.get(SOURCE_IDS, self.origins["source"])

    def by_source(self, per_segment: np.ndarray, sources: int) -> list[int]:
        return np.bincount(self.source_ids, per_segment, sources).astype(np.int64).tolist()

    def slice(self, start: int, stop: int) -> "Packs":
        """The packs `start:stop`, sharing this one's memory."""
        bounds = self.bounds[start : stop + 1]
        segments, tokens = slice(bounds[0], bounds[-1]), slice(self.offsets[bounds[0]], self.offsets[bounds[-1]])
        return Packs(
            self.ids[tokens],
            self.lengths[segments],
            {name: each[tokens] for name, each in self.token_columns.items()},
            {name: each[segments] for name, each in self.segment_columns.items()},
            bounds=bounds - bounds[0],
        ).with_images(self.images)

    def take(self, packs: np.ndarray) -> "Packs":
        sizes, starts = np.diff(self.bounds)[packs], self.pack_offsets[packs]
        segments, tokens = ranges(self.bounds[packs], sizes), self.pack_offsets[packs + 1] - starts
        return Packs(
            gather(self.ids, starts, tokens),
            self.lengths[segments],
            {name: gather(each, starts, tokens) for name, each in self.token_columns.items()},
            {name: each[segments] for name, each in self.segment_columns.items()},
            bounds=offsets_of(sizes),
        ).with_images(self.images)

    @staticmethod
    def join(parts: Sequence["Packs"]) -> "Packs":
        if len(parts) == 1:
            return parts[0]
        bounds = offsets_of(np.concatenate([np.diff(part.bounds) for part in parts]))
        return Packs(**_joined(parts), bounds=bounds, images={k: e for part in parts for k, e in part.images.items()})

    def digest(self) -> str:
        """A hash of all that the loss may depend on. It is in every run's metrics, so its order is fixed."""
        arrays = [(self.ids, "<i4"), (self.labels, "<i4"), (self.lengths, "<i8"), (self.bounds, "<i8")]
        own = [(name, each) for columns in self.own_columns() for name, each in columns.items()]
        arrays += [(each, "<f8") for name, each in own if name != WEIGHTS or (each != 1).any()]
        arrays += [(self.token_columns[IMAGE_KEYS], "<i8")] if self.images else []
        state = xxhash.xxh3_128()
        for array, kind in arrays:
            state.update(len(array).to_bytes(8, "little"))
            state.update(np.ascontiguousarray(array, kind).data)
        return state.hexdigest()


@dataclass(frozen=True)
class StepCounts:
    """Of a whole step, over all ranks and micro-batches."""

    packs: int
    examples: int
    documents: int  # segments
    tokens: int
    target_tokens: int
    target_documents: int  # segments that have a target
    target_weight: float  # these two count each target, and each of those segments, by its weight in the loss
    document_weight: float
    source_targets: tuple[int, ...]
    squared_lengths: int  # summed over the segments, for the cost of attention

    @classmethod
    def of(cls, packs: Packs, sources: int, **more: Any) -> Self:
        return cls(
            packs=len(packs),
            examples=int(packs.examples[-1]) + 1,
            documents=len(packs.lengths),
            tokens=len(packs.ids),
            target_tokens=int(packs.segment_targets.sum()),
            target_documents=int(np.count_nonzero(packs.segment_targets)),
            target_weight=float(packs.segment_weights.sum()),
            document_weight=float((packs.segment_weights / np.maximum(packs.segment_targets, 1)).sum()),
            source_targets=tuple(packs.by_source(packs.segment_targets, sources)),
            squared_lengths=int(packs.lengths @ packs.lengths),
            **more,
        )


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of each run `[start, start + length)`, one run after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def gather(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`values[ranges(starts, lengths)]` for runs that do not overlap, without an index per value."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if len(starts) <= _FEW_RUNS:
        runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([values[:0], *(values[a:b] for a, b in runs)])
    import pyarrow as pa  # a bare GPU host need not have it

    # To Arrow the runs, and the stretches between them, are strings of bytes. It copies each in one move.
    order = np.argsort(starts)
    edges = np.stack([starts[order], (starts + lengths)[order]], axis=1, dtype=np.int64).ravel()
    distinct = np.append(True, edges[1:] > edges[:-1])
    places = np.empty(len(starts), np.int64)
    places[order] = distinct.cumsum()[::2] - 1
    edges = edges[distinct]
    data = [None, pa.py_buffer(edges * values.itemsize), pa.py_buffer(np.ascontiguousarray(values))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, data)
    taken = strings.take(pa.Array.from_buffers(pa.int64(), len(places), [None, pa.py_buffer(places)]))
    return np.frombuffer(taken.buffers()[2], values.dtype, lengths.sum())


def sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The sum of each run; 0 for an empty one."""
    totals = np.zeros(len(offsets) - 1, np.int64)
    filled = offsets[1:] > offsets[:-1]
    if filled.any():
        totals[filled] = np.add.reduceat(values[: offsets[-1]], offsets[:-1][filled], dtype=np.int64)
    return totals


def count_equal(values: np.ndarray, wanted: int, offsets: np.ndarray) -> np.ndarray:
    """How often `wanted` occurs in each run."""
    return np.diff(np.searchsorted(np.flatnonzero(values == wanted), offsets))
