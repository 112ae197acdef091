"""Tokens after packing: `Packs`, and the counts of a step's packs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xxhash

from packing.core import ragged
from packing.core.columns import (
    ANY_WIDTH,
    CONTINUES,
    IMAGE_KEYS,
    LABELS,
    LOSS_WEIGHTS,
    ORIGINS,
    REJECTED,
    SHARED_TOKENS,
    SOURCE_IDS,
)
from packing.core.image_spans import Image, spans_of
from packing.core.segments import SegmentTable, join_tables

IGNORE = -100  # the label of a token that has no loss
LONGEST_AUTO_SEQ_LEN = 32_768  # the most tokens that `data.seq_len: auto` gives a pack


@dataclass(frozen=True)
class Packs(SegmentTable):
    """A table of segments, divided into packs, with no padding.

    An example lies in one pack. A segment's first token is never a target.
    """

    bounds: np.ndarray  # [packs + 1]: pack i holds the segments bounds[i]:bounds[i + 1]
    images: dict[int, Image] = field(default_factory=dict)  # by key

    @classmethod
    def of(
        cls,
        ids: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray,
        bounds: np.ndarray | None = None,
        examples: np.ndarray | None = None,
    ) -> "Packs":
        """Make packs of made-up tokens. By default they are one pack, and each segment is an example."""
        if bounds is None:
            bounds = np.array([0, len(lengths)])
        if examples is None:
            examples = np.arange(len(lengths))
        columns = {LABELS: labels, ORIGINS: np.zeros(len(lengths), ORIGINS.dtype)}
        return cls(ids, lengths, examples, columns, bounds)

    @staticmethod
    def from_table(table: SegmentTable, bounds: np.ndarray) -> "Packs":
        return Packs(table.ids, table.lengths, table.examples, table.columns, bounds)

    @staticmethod
    def join(parts: Sequence["Packs"]) -> "Packs":
        if len(parts) == 1:
            return parts[0]
        bounds = ragged.offsets_of(np.concatenate([np.diff(part.bounds) for part in parts]))
        images = {key: image for part in parts for key, image in part.images.items()}
        return replace(Packs.from_table(join_tables(parts), bounds), images=images)

    def __len__(self) -> int:
        """The number of packs."""
        return len(self.bounds) - 1

    @cached_property
    def pack_offsets(self) -> np.ndarray:
        """[packs + 1]: pack i holds the tokens `pack_offsets[i]:pack_offsets[i + 1]`."""
        return self.offsets[self.bounds]

    @property
    def pack_tokens(self) -> np.ndarray:
        """[packs]: how many tokens each holds."""
        return np.diff(self.pack_offsets)

    @property
    def shared_tokens(self) -> np.ndarray:
        """[packs]: how many of those repeat a prefix within a pair or a group."""
        return ragged.sums(self.column(SHARED_TOKENS), self.bounds)

    def free_tokens(self, seq_len: int) -> np.ndarray:
        """Give [packs]: the tokens that do not count toward `fill`, since they are shared or overfill their pack."""
        return np.maximum(self.shared_tokens, self.pack_tokens - seq_len)

    @cached_property
    def segment_targets(self) -> np.ndarray:
        """[segments]: how many targets each has."""
        return self.lengths - ragged.count_equal(self.labels, IGNORE, self.offsets)

    @cached_property
    def segment_weights(self) -> np.ndarray:
        """[segments]: the summed weight of each one's targets."""
        if LOSS_WEIGHTS not in self.columns:
            return self.segment_targets
        target_weights = self.columns[LOSS_WEIGHTS] * (self.labels != IGNORE)
        return np.add.reduceat(target_weights, self.offsets[:-1], dtype=float)

    @property
    def continues(self) -> np.ndarray:
        """[segments]: true for all but an example's first. This is how a packed dataset stores the examples."""
        return ~ragged.run_starts(self.examples)

    @property
    def source_ids(self) -> np.ndarray:
        """[segments]: the number of the name that each counts under in the metrics."""
        return self.columns.get(SOURCE_IDS, self.origins["source"])

    def by_source(self, per_segment: np.ndarray, sources: int) -> list[int]:
        """Sum a count for each segment into one for each of the `sources` names in the metrics."""
        return np.bincount(self.source_ids, per_segment, sources).astype(np.int64).tolist()

    def images_in_order(self) -> list[Image]:
        """List the images as they occur among the tokens, with repeats."""
        if not self.images:
            return []
        return [self.images[key] for key in spans_of(self.columns[IMAGE_KEYS]).keys]

    def with_images(self, images: dict[int, Image]) -> "Packs":
        """Attach those of these images that the tokens refer to."""
        if not images:
            return self
        return replace(self, images={key: images[key] for key in spans_of(self.columns[IMAGE_KEYS]).keys})

    def slice(self, start: int, stop: int) -> "Packs":
        """Give the packs `start:stop`. Their tokens are not copied."""
        bounds = self.bounds[start : stop + 1]
        segments = np.arange(bounds[0], bounds[-1])
        tokens = slice(self.offsets[bounds[0]], self.offsets[bounds[-1]])
        table = self._select(segments, self.lengths[segments], lambda values: values[tokens])
        return Packs.from_table(table, bounds - bounds[0]).with_images(self.images)

    def take(self, packs: np.ndarray) -> "Packs":
        """Copy these packs, in this order."""
        segment_counts = np.diff(self.bounds)[packs]
        segments = ragged.ranges(self.bounds[packs], segment_counts)
        starts = self.pack_offsets[packs]
        sizes = self.pack_offsets[packs + 1] - starts
        table = self._select(segments, self.lengths[segments], lambda values: ragged.gather(values, starts, sizes))
        return Packs.from_table(table, ragged.offsets_of(segment_counts)).with_images(self.images)

    def take_examples(self, is_taken: np.ndarray) -> "Packs":
        """Copy the examples of this [examples] mask, each as a pack of its own."""
        bounds = np.append(np.flatnonzero(ragged.run_starts(self.examples)), len(self.lengths))
        return replace(self, bounds=bounds).without_columns(SHARED_TOKENS).take(np.flatnonzero(is_taken))

    def split_packs(self, is_split: np.ndarray, most_tokens: int) -> "Packs":
        """Cut the packs of this [packs] mask between examples, into packs of up to `most_tokens` that share nothing.

        An example with more tokens becomes a pack of its own. No token is moved or copied.
        """
        if not is_split.any():
            return self
        example_bounds = np.append(np.flatnonzero(ragged.run_starts(self.examples)), len(self.lengths))
        example_offsets = self.offsets[example_bounds]
        # For each example: if a pack began with it, the example that the next pack would begin with.
        next_first = ragged.runs_at(example_offsets, example_offsets[:-1] + most_tokens).tolist()
        edges = np.searchsorted(example_bounds, self.bounds).tolist()
        cuts = []
        for pack in np.flatnonzero(is_split).tolist():
            example = edges[pack]
            while (example := max(next_first[example], example + 1)) < edges[pack + 1]:
                cuts.append(example)
        shared = np.where(np.repeat(is_split, np.diff(self.bounds)), 0, self.column(SHARED_TOKENS))
        bounds = np.union1d(self.bounds, example_bounds[cuts])
        return replace(self, bounds=bounds).with_columns({SHARED_TOKENS: shared})

    def digest(self) -> str:
        """Hash all that the loss may depend on.

        This is `batch_digest` in every run's metrics, so what is hashed, in which order and as which type, is fixed.
        """
        arrays = [(self.ids, "<i4"), (self.labels, "<i4"), (self.lengths, "<i8"), (self.bounds, "<i8")]
        by_segment = {}
        for column, values in self.user_columns().items():
            if column.level != "token":
                by_segment[column.name] = self.column_by_segment(column)
            elif column.shape == ANY_WIDTH:  # its padding depends on which other packs it has been joined with
                arrays.append((values[values != column.fill], "<f8"))
            elif column != LOSS_WEIGHTS or (values != 1).any():  # other packs of the block may have brought the column
                arrays.append((values, "<f8"))
        if self.num_examples < len(self.lengths) or REJECTED in self.columns:
            by_segment[CONTINUES] = self.continues
        arrays += [(by_segment[name], "<f8") for name in sorted(by_segment)]
        if self.images:
            arrays.append((self.columns[IMAGE_KEYS], "<i8"))

        state = xxhash.xxh3_128()
        for array, dtype in arrays:
            state.update(len(array).to_bytes(8, "little"))
            state.update(np.ascontiguousarray(array, dtype).reshape(-1).data)
        return state.hexdigest()


@dataclass(frozen=True)
class StepCounts:
    """The counts of a whole step, over all ranks and micro-batches."""

    packs: int
    examples: int
    documents: int  # segments
    tokens: int
    target_tokens: int
    target_documents: int  # segments that have a target
    target_weight: float  # the targets, each counted by its weight in the loss
    document_weight: float  # the segments that have a target, each counted by its targets' mean weight
    source_targets: tuple[int, ...]  # for each name in the metrics
    squared_lengths: int  # summed over the segments, for the cost of attention

    @classmethod
    def of(cls, packs: Packs, sources: int, **subclass_fields: Any) -> Self:
        """Count a step's packs. `sources` is the number of names in the metrics."""
        mean_weights = packs.segment_weights / np.maximum(packs.segment_targets, 1)
        return cls(
            packs=len(packs),
            examples=packs.num_examples,
            documents=len(packs.lengths),
            tokens=len(packs.ids),
            target_tokens=int(packs.segment_targets.sum()),
            target_documents=int(np.count_nonzero(packs.segment_targets)),
            target_weight=float(packs.segment_weights.sum()),
            document_weight=float(mean_weights.sum()),
            source_targets=tuple(packs.by_source(packs.segment_targets, sources)),
            squared_lengths=int(packs.lengths @ packs.lengths),
            **subclass_fields,
        )
