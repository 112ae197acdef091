"""A source: its files, their formats, and the order in which its rows are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packing.config import SourceConfig
from packing.data import seeded
from packing.data.files import DataFile
from packing.data.formats import RowFormat, find_format
from packing.data.listing import open_files
from packing.data.ragged import offsets_of
from packing.errors import PackingError
from packing.storage import Location


@dataclass(frozen=True)
class Span:
    """The places `start:stop` of one group, on one pass over its source."""

    file: int
    group: int
    start: int
    stop: int
    position: int  # of the group's place 0


@dataclass(frozen=True)
class Source:
    """A source is read as an endless line of passes, each a seeded order of its groups.

    A position counts places along that line, so that one number says how far the source has been read.
    """

    name: str
    config: SourceConfig
    files: tuple[DataFile, ...]
    formats: tuple[RowFormat, ...]  # one for each file, since shards may differ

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
            groups = groups[seeded.permutation(len(groups), seed, "groups", self.name, number)]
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


def open_sources(configs: Sequence[SourceConfig]) -> tuple[Source, ...]:
    """List the files and check their footers."""
    return tuple(_open(config, name) for config, name in zip(configs, _names(configs), strict=True))


def _open(config: SourceConfig, name: str) -> Source:
    path = Location.of(config.path)
    files = tuple(file for file in open_files(path) if any(file.groups))
    if not files:
        raise PackingError(f"The source {path} is empty: it has no rows.")
    return Source(name, config, files, tuple(find_format(file, config) for file in files))


def _names(configs: Sequence[SourceConfig]) -> list[str]:
    """The names given, else the last plain part of each path, numbered where two are alike."""
    taken = [config.name for config in configs if config.name]
    for name in taken:
        if taken.count(name) > 1:
            raise PackingError(f"Two sources have the name '{name}'.")
    names = []
    for config in configs:
        name = config.name or ""
        if not name:
            path = Location.of(config.path)
            while set(path.name) & set("*?"):
                path = path.parent
            name = stem = path.name.partition(".")[0] or "source"
            copies = 1
            while name in taken:
                copies += 1
                name = f"{stem}-{copies}"
            taken.append(name)
        names.append(name)
    return names
