"""A source: its files, their formats, and the order in which its rows are read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from packing.config import SourceConfig
from packing.data import seeded
from packing.data.documents import Problem
from packing.data.formats import RowFormat
from packing.data.ragged import offsets_of
from packing.data.readers.base import DataFile
from packing.data.records import Record, records_of
from packing.data.row_function import RowFunction


@dataclass(frozen=True)
class Span:
    """The places `start:stop` of one group, on one pass over its source."""

    file: int
    group: int
    start: int
    stop: int
    position: int  # of the group's place 0


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int
    held: bool  # whether the source gives the held-out rows, or the rest

    def wanted(self, file: DataFile, group: int, places: np.ndarray) -> np.ndarray:
        return (seeded.fractions(places, self.seed, "holdout", file.name, group) < self.share) == self.held


@dataclass(frozen=True)
class Source:
    """A source is read as an endless line of passes, each a seeded order of its groups.

    A position counts places along that line, so that one number says how far the source has been read.
    """

    name: str
    config: SourceConfig
    files: tuple[DataFile, ...]
    formats: tuple[RowFormat, ...]  # one for each file, since shards may differ
    function: RowFunction | None = None
    commit: str | None = None  # of a hub dataset
    holdout: Holdout | None = None

    @property
    def has_prompts(self) -> bool:
        return any(found.name not in ("text", "tokens", "packed") for found in self.formats)

    @cached_property
    def key(self) -> str:
        """Seeds this source's order. Its name and its folder may change, and its encoding should not matter."""
        return f"{len(self.groups)} groups of {self.size}"

    def columns(self, file: int) -> list[str]:
        """Those that have to be read."""
        if self.function or self.files[file].holds_json:
            return self.files[file].schema.names
        return list(dict.fromkeys(self.formats[file].columns.values()))

    def records(self, file: int, batch: pa.RecordBatch) -> list[Record | Problem]:
        """The rows as dicts, after the row function."""
        records = records_of(batch, self.files[file].holds_json)
        if self.function is None:
            return records
        nulls = {} if self.files[file].holds_json else dict.fromkeys(batch.schema.names)
        return [each if isinstance(each, Problem) else self.function(nulls | each) for each in records]

    @cached_property
    def groups(self) -> np.ndarray:
        """One row of (file, group, length) for each group that holds anything."""
        rows = [(f, g, size) for f, file in enumerate(self.files) for g, size in enumerate(file.groups) if size]
        return np.array(rows, np.int64).reshape(-1, 3)

    @cached_property
    def size(self) -> int:
        """The number of places in one pass."""
        return int(self.groups[:, 2].sum())

    def pass_order(self, number: int, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The groups of one pass in reading order, and the positions of their edges. No seed: file order."""
        groups = self.groups
        if seed is not None and len(groups) > 1:
            groups = groups[seeded.permutation(len(groups), seed, "groups", self.key, number)]
        return groups, number * self.size + offsets_of(groups[:, 2])

    def passes(self, start: int, stop: int, seed: int | None) -> Iterator[list[Span]]:
        """The spans between two positions, pass by pass."""
        while start < stop:
            groups, edges = self.pass_order(start // self.size, seed)
            first, last = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges[:-1], stop)
            yield [
                Span(file, group, max(start - edge, 0), min(stop - edge, size), edge)
                for (file, group, size), edge in zip(
                    groups[first:last].tolist(), edges[first:last].tolist(), strict=True
                )
            ]
            start = int(edges[-1])
