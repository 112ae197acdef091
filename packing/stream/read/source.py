"""A source: its files, their formats, and the order in which its row groups are read."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from packing.config.data import SourceConfig
from packing.core import seeded
from packing.core.columns import GROUP_KEYS, PACK_KEYS
from packing.core.errors import PackingError
from packing.core.ragged import offsets_of, ranges, run_starts
from packing.core.user_code import RowFunction
from packing.formats.base import FileFormat, RowBatch
from packing.formats.modifiers import IMAGES
from packing.formats.rows.scored import ScoredExamples
from packing.sources.base import DataFile, Rows
from packing.sources.index import Files
from packing.stream.settings import Grouping, HoldoutBy

SOURCES = "sources"  # the column in which `pack` names each segment's source
_MAX_RECENT_FILES = 4096


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int
    by: HoldoutBy
    held: bool = False  # whether the source gives the held-out rows, or all the others


class Selected(NamedTuple):
    """A seeded choice of `count` of the rows `start:stop` of one group."""

    start: int
    stop: int
    count: int  # type: ignore[assignment]
    seed: int = 0

    def wanted(self, file: int, group: int) -> np.ndarray:
        """Return a boolean for each of the group's rows up to `stop`: whether it is chosen."""
        wanted = np.zeros(self.stop, bool)
        candidates = self.stop - self.start
        if self.count == candidates:
            wanted[self.start :] = True
        else:
            wanted[self.start :] = seeded.permutation(candidates, self.seed, "selected", file, group) < self.count
        return wanted


@dataclass(frozen=True)
class Source:
    """One entry of data.sources, opened.

    A source is read as an endless line of passes, and each pass takes its row groups in a seeded order. A group's
    length is counted in places: rows, or bytes in a file of lines. A position counts places along the line of passes.
    """

    name: str
    config: SourceConfig
    files: Files
    formats: tuple[FileFormat, ...]  # one for each file, since shards may differ
    function: RowFunction | None = None
    commit: str | None = None  # of a hub dataset
    holdout: Holdout | None = None
    packed_from: tuple[str, ...] = ()  # for the output of `pack`: the names under which its tokens are reported
    selection: dict[tuple[int, int], Selected] | None = None  # by file and group, under a slice or max_rows
    images: bool = False  # its rows may have images, and the model takes them
    grouping: Grouping | None = None  # set if its related rows stay together

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields alone. The cached properties are large, and only the reader needs them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def has_prompts(self) -> bool:
        return any(file_format.kind.has_prompts for file_format in self.formats)

    @cached_property
    def lists_answers(self) -> bool:
        return any(file_format.kind.lists_answers for file_format in self.formats)

    @cached_property
    def is_prepacked(self) -> bool:
        return any(file_format.kind.prepacked for file_format in self.formats)

    @cached_property
    def group_column(self) -> str | None:
        """The column whose equal values keep rows together: the config's, the row format's, or that of `pack`."""
        if self.config.group_by != "auto":
            return self.config.group_column
        if self.is_prepacked:
            parts = {GROUP_KEYS.name, PACK_KEYS.name}
            if all(parts <= file_format.modifiers.keys() for file_format in self.formats):
                return self.formats[0].modifiers[PACK_KEYS.name]
        for file_format in self.formats:
            if column := file_format.modifiers.get(file_format.kind.group_part or ""):
                return column
        return None

    @property
    def groups_span_rows(self) -> bool:
        """Whether its groups are made of several rows, and not each of one row's list of answers."""
        return self.group_column is not None or not self.lists_answers

    @property
    def group_by(self) -> str:
        """The config's `group_by`, but `none` where `auto` has found no groups."""
        return self.config.group_by if self.grouping else "none"

    @property
    def gives_held_out_rows(self) -> bool:
        return self.holdout is not None and self.holdout.held

    @cached_property
    def key(self) -> str:
        """The text that seeds this source's order. It does not depend on its name, its folder or its encoding."""
        return f"{len(self.groups)} groups of {self.size}"

    @cached_property
    def groups(self) -> np.ndarray:
        """[groups, 3]: the file's index, the group's index in it, and its length, for each group that is read."""
        lengths_by_file = [np.array(file.groups, np.int64) for file in self.files]
        groups_per_file = np.array([len(lengths) for lengths in lengths_by_file])
        file_indices = np.repeat(np.arange(len(lengths_by_file)), groups_per_file)
        group_indices = ranges(np.zeros_like(groups_per_file), groups_per_file)
        lengths = np.concatenate(lengths_by_file)
        groups = np.stack([file_indices, group_indices, lengths], axis=1)
        if self.selection is None:
            return groups[lengths > 0]
        first_group_of_file = offsets_of(groups_per_file)
        return groups[[first_group_of_file[file] + group for file, group in self.selection]]

    def number_of_group(self, file: int, group: int) -> int:
        """Return the index in `groups` of this group of this file."""
        return bisect_left(self.groups, (file, group), key=lambda entry: (entry[0], entry[1]))

    @cached_property
    def size(self) -> int:
        """The number of places in one pass."""
        return int(self.groups[:, 2].sum())

    def pass_order(self, number: int, seed: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return one pass's groups in reading order, [groups, 3], and the positions of their edges, [groups + 1].

        With no seed, they are in file order.
        """
        groups = self.groups
        if seed is not None and self.grouping:  # related rows may lie on both sides of a row group's edge
            run_of_group = run_starts(offsets_of(groups[:, 2])[:-1] // self.grouping.run_places).cumsum() - 1
            run_ranks = seeded.permutation(int(run_of_group[-1]) + 1, seed, "runs", self.key, number)
            groups = groups[np.argsort(run_ranks[run_of_group], kind="stable")]
        elif seed is not None and len(groups) > 1:
            groups = groups[seeded.permutation(len(groups), seed, "groups", self.key, number)]
        return groups, number * self.size + offsets_of(groups[:, 2])

    def file(self, index: int) -> DataFile:
        """Return `files[index]` from a cache, since `Files` builds a new object every time."""
        if index not in self._recent_files:
            if len(self._recent_files) > _MAX_RECENT_FILES:
                self._recent_files.clear()
            self._recent_files[index] = self.files[index]
        return self._recent_files[index]

    @cached_property
    def _recent_files(self) -> dict[int, DataFile]:
        return {}

    def read(self, file: int, group: int) -> Iterator[Rows]:
        """Yield one row group's rows, with the columns that have to be read."""
        batches = self.file(file).read_with_retries(group, self.columns(file))
        row_format = self.formats[file].kind
        if isinstance(row_format, ScoredExamples) and not self._reads_whole_rows(file):
            return row_format.join_lines(batches, self.formats[file])
        return batches

    def columns(self, file: int) -> list[str]:
        """List the columns of a file that have to be read."""
        if self._reads_whole_rows(file):
            return self.file(file).schema.names
        return list(dict.fromkeys([*self.formats[file].named.values(), *self.modifiers(file).values()]))

    def modifiers(self, file: int) -> dict[str, str]:
        """Map a part of the row format to its column, for the columns that are read but are not the row's content.

        They count neither towards a row's size nor in the hold-out, so that ignoring one of them moves no row.
        """
        if self._reads_whole_rows(file):
            return {}
        file_format = self.formats[file]
        modifiers = dict(file_format.modifiers)
        if self.images:  # then a row's images are a part of its content
            modifiers = {part: column for part, column in modifiers.items() if part not in IMAGES}
        carried_columns = list(file_format.kept)
        if self.config.group_column:
            carried_columns.append(self.config.group_column)
        if self.packed_from:
            carried_columns.append(SOURCES)
        return modifiers | {name: name for name in carried_columns if name not in file_format.named.values()}

    def _reads_whole_rows(self, file: int) -> bool:
        """A row function may use any column, and a line of JSON cannot be read in part."""
        return self.function is not None or self.file(file).holds_json

    def with_formats(self, **changes: Any) -> "Source":
        """Change these fields in each file's format. Files that shared one object still do."""
        distinct = {id(file_format): file_format for file_format in self.formats}
        changed = {key: replace(file_format, **changes) for key, file_format in distinct.items()}
        return replace(self, formats=tuple(changed[id(file_format)] for file_format in self.formats))

    def rows(self, file: int, batch: pa.RecordBatch) -> RowBatch:
        """Wrap rows of one file in what their row format needs in order to read them."""
        images: dict[Any, Any] | None = {} if self.images else None
        return RowBatch(batch, self.formats[file], self.file(file).holds_json, self.function, images)


@contextmanager
def naming_file(source: Source, file: int) -> Iterator[None]:
    """Put the file's path before the message of a `PackingError` that is raised inside."""
    try:
        yield
    except PackingError as error:
        raise PackingError(f"{source.files[file].location}: {error}") from None


def metered_names(sources: Sequence[Source]) -> list[str]:
    """List the names under which a step's tokens and losses are reported."""
    return list(dict.fromkeys(name for source in sources for name in source.packed_from or [source.name]))
