"""UTF-8 files with a row on each line: JSON Lines and plain text.

They are split by bytes, so that nothing has to count their rows before training starts.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa

from packing.core.tokens import offsets_of
from packing.sources import base
from packing.sources.base import JSON, DataFile, Rows
from packing.storage.location import Location

_GROUP_BYTES = 32 << 20
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class LineFile(DataFile):
    """A row in a group that has not been counted up to has the number -1 less its byte offset."""

    places_are_rows: ClassVar[bool] = False
    first_rows: tuple[int, ...] = (0,)  # of as many groups as have been counted

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        start, done = sum(self.groups[:group]), 0
        for lines, offsets in self._lines(start, start + self.groups[group]):
            counted = group < len(self.first_rows)
            numbers = self.first_rows[group] + done + np.arange(len(lines)) if counted else -1 - offsets
            done += len(lines)
            yield Rows(pa.record_batch([pa.array(lines, pa.large_binary())], self.schema), offsets - start, numbers)

    def like(self, location: Location, name: str, size: int) -> "LineFile":
        """Another shard of this kind, unread, and so with no digest."""
        return replace(self, location=location, name=name, size=size, digest="", groups=self.groups_of(size))

    @staticmethod
    def groups_of(size: int) -> tuple[int, ...]:
        count = max(1, size // _GROUP_BYTES)
        return tuple(size * (i + 1) // count - size * i // count for i in range(count))

    def counted(self) -> "LineFile":
        """This file with every row's number known, at the cost of reading it."""
        edges = offsets_of(np.array(self.groups)).tolist()
        rows = [self._count(start, stop) for start, stop in zip(edges, edges[1:-1], strict=False)]
        return replace(self, first_rows=tuple(offsets_of(np.array(rows, np.int64)).tolist()))

    def where(self, number: int, exact: bool = False) -> str:
        if number < 0 and not exact:
            return f"{self.location}, the row at byte {-1 - number}"
        return super().where(self.row_number(number))

    def row_number(self, number: int) -> int:
        return self._count(0, -1 - number) if number < 0 else number

    def _count(self, start: int, stop: int) -> int:
        return sum(len(lines) for lines, _ in self._lines(start, stop))

    def _lines(self, start: int, stop: int) -> Iterator[tuple[list[bytes], np.ndarray]]:
        """The lines that begin in `start:stop` and are not blank, and their offsets."""
        self.check_ends()
        at = max(start - 1, 0)  # the line that holds the byte before `start` is the previous group's
        begun: list[bytes] = []
        begun_size = 0
        with self.location.open() as file:
            file.seek(at)
            while at < min(stop, self.size):
                data = file.read(_READ_BYTES)
                *lines, rest = data.split(b"\n") if data else (b"", b"")
                if lines:
                    sizes = np.array([len(line) + 1 for line in lines])
                    sizes[0] += begun_size
                    lines[0] = b"".join([*begun, lines[0]])
                    offsets = at + offsets_of(sizes)
                    at, begun, begun_size = int(offsets[-1]), [], 0
                    lines = [line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for line in lines]
                    wanted = [i for i in range(*np.searchsorted(offsets[:-1], [start, stop])) if lines[i].strip()]
                    if wanted:
                        yield [lines[i] for i in wanted], offsets[wanted]
                if at >= start and begun_size <= base.MAX_ROW_BYTES:  # past the limit it is refused anyway
                    begun.append(rest)
                begun_size += len(rest)
                if at < start and at + begun_size >= stop:
                    return


def open_lines(location: Location, name: str, size: int, digest: str, holds_json: bool) -> LineFile:
    return LineFile(
        location, name, size, digest, line_schema(holds_json), LineFile.groups_of(size), holds_json=holds_json
    )


def line_schema(holds_json: bool) -> pa.Schema:
    return pa.schema({JSON if holds_json else "text": pa.large_binary()})
