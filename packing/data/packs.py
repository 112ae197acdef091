"""Packs: what the packers make and the model trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from packing.data.documents import IGNORE
from packing.data.ragged import count_equal, gather, offsets_of, ranges

ORIGIN = np.dtype([("source", "<i4"), ("file", "<i4"), ("row", "<i8")])


@dataclass(frozen=True)
class Packs:
    """Some packs in flat arrays, unpadded."""

    ids: np.ndarray  # int32, for each token
    labels: np.ndarray  # int32, unshifted; IGNORE on each segment's first token
    lengths: np.ndarray  # int64, for each segment
    origins: np.ndarray  # ORIGIN, for each segment
    bounds: np.ndarray  # pack i holds the segments bounds[i]:bounds[i + 1]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def segment_offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    @cached_property
    def pack_offsets(self) -> np.ndarray:
        return self.segment_offsets[self.bounds]

    @cached_property
    def segment_targets(self) -> np.ndarray:
        return self.lengths - count_equal(self.labels, IGNORE, self.segment_offsets)

    def by_source(self, per_segment: np.ndarray, sources: int) -> list[int]:
        return np.bincount(self.origins["source"], per_segment, sources).astype(np.int64).tolist()

    def slice(self, start: int, stop: int) -> "Packs":
        """The packs `start:stop`, sharing this one's memory."""
        bounds = self.bounds[start : stop + 1]
        segments = slice(bounds[0], bounds[-1])
        tokens = slice(self.segment_offsets[bounds[0]], self.segment_offsets[bounds[-1]])
        return Packs(
            self.ids[tokens],
            self.labels[tokens],
            self.lengths[segments],
            self.origins[segments],
            bounds - bounds[0],
        )

    def take(self, packs: np.ndarray) -> "Packs":
        sizes = self.bounds[packs + 1] - self.bounds[packs]
        segments = ranges(self.bounds[packs], sizes)
        starts = self.pack_offsets[packs]
        tokens = self.pack_offsets[packs + 1] - starts
        return Packs(
            gather(self.ids, starts, tokens),
            gather(self.labels, starts, tokens),
            self.lengths[segments],
            self.origins[segments],
            offsets_of(sizes),
        )

    @staticmethod
    def join(parts: Sequence["Packs"]) -> "Packs":
        if len(parts) == 1:
            return parts[0]
        return Packs(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.origins for part in parts]),
            offsets_of(np.concatenate([np.diff(part.bounds) for part in parts])),
        )

    def digest(self) -> str:
        """A hash of the tokens, labels and boundaries."""
        state = xxhash.xxh3_128()
        for array, kind in (
            (self.ids, "<i4"),
            (self.labels, "<i4"),
            (self.lengths, "<i8"),
            (self.bounds, "<i8"),
        ):
            state.update(len(array).to_bytes(8, "little"))
            state.update(np.ascontiguousarray(array, kind).data)
        return state.hexdigest()
