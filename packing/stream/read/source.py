"""A source: its files, their formats, and the order in which its rows are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from packing.config.schema import SourceConfig
from packing.core import seeded
from packing.core.errors import PackingError
from packing.core.tokens import offsets_of, ranges
from packing.core.user_code import RowFunction
from packing.formats.base import FileFormat, RowBatch
from packing.formats.modifiers import IMAGES
from packing.sources.base import DataFile
from packing.sources.index import Files

SOURCES = "sources"  # the column in which `pack` names each segment's source


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int
    by_content: bool  # or else, as in stream version 1, by the file's name and the row's place in it
    held: bool = False  # whether the source gives the held-out rows, or the rest


class Selected(NamedTuple):
    """So many of the rows `start:stop` of a group."""

    start: int
    stop: int
    count: int  # type: ignore[assignment]
    seed: int = 0

    def wanted(self, *key: int) -> np.ndarray:
        """For each row up to `stop`."""
        wanted, rows = np.zeros(self.stop, bool), self.stop - self.start
        wanted[self.start :] = self.count == rows or seeded.permutation(rows, self.seed, "selected", *key) < self.count
        return wanted


@dataclass(frozen=True)
class Source:
    """A source is read as an endless line of passes, each a seeded order of its groups.

    A position counts places along that line, so that one number says how far the source has been read.
    """

    name: str
    config: SourceConfig
    files: Files
    formats: tuple[FileFormat, ...]  # one for each file, since shards may differ
    function: RowFunction | None = None
    commit: str | None = None  # of a hub dataset
    holdout: Holdout | None = None
    packed_from: tuple[str, ...] = ()  # for the output of `pack`: its tokens are metered under these names
    selection: dict[tuple[int, int], Selected] | None = None  # by file and group, under a slice or max_rows
    images: bool = False  # its rows may have some, and the model takes them

    @property
    def has_prompts(self) -> bool:
        return any(each.kind.has_prompts for each in self.formats)

    @cached_property
    def key(self) -> str:
        """Seeds this source's order. Its name and its folder may change, and its encoding should not matter."""
        return f"{len(self.groups)} groups of {self.size}"

    def file(self, index: int) -> DataFile:
        """`files[index]`, for those that are asked for again and again."""
        if index not in self._recent:
            if len(self._recent) > 4096:
                self._recent.clear()
            self._recent[index] = self.files[index]
        return self._recent[index]

    @cached_property
    def _recent(self) -> dict[int, DataFile]:
        return {}

    def columns(self, file: int) -> list[str]:
        """Those that have to be read."""
        if self.function or self.file(file).holds_json:
            return self.file(file).schema.names
        return list(dict.fromkeys([*self.formats[file].named.values(), *self.modifiers(file).values()]))

    def modifiers(self, file: int) -> dict[str, str]:
        """By part, those of its columns that do not count towards a row's size, so that ignoring one moves no row."""
        form = self.formats[file]
        kept = {name: name for name in (*form.kept, *[SOURCES] * bool(self.packed_from))}
        kept = {name: name for name in kept if name not in form.named.values()}
        modifiers = {part: each for part, each in form.modifiers.items() if not (self.images and part in IMAGES)}
        return {} if self.function or self.file(file).holds_json else modifiers | kept

    def rows(self, file: int, batch: pa.RecordBatch) -> RowBatch:
        return RowBatch(
            batch, self.formats[file], self.file(file).holds_json, self.function, {} if self.images else None
        )

    @cached_property
    def groups(self) -> np.ndarray:
        """One row of (file, group, length) for each group that holds anything."""
        sizes = [np.array(file.groups, np.int64) for file in self.files]
        counts = np.array(list(map(len, sizes)))
        groups = np.stack(
            [np.repeat(np.arange(len(sizes)), counts), ranges(0 * counts, counts), np.concatenate(sizes)], 1
        )
        if self.selection is not None:
            return groups[offsets_of(counts)[[file for file, _ in self.selection]] + [e for _, e in self.selection]]
        return groups[groups[:, 2] > 0]

    def __getstate__(self) -> dict[str, Any]:
        """Less what is cached, which only the reader needs."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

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


@contextmanager
def naming_file(source: Source, file: int) -> Iterator[None]:
    try:
        yield
    except PackingError as error:
        raise PackingError(f"{source.files[file].location}: {error}") from None


def metered_names(sources: Sequence[Source]) -> list[str]:
    """Those under which a step's tokens and losses are reported."""
    return list(dict.fromkeys(name for source in sources for name in source.packed_from or [source.name]))
