"""UTF-8 files with a row on each line, read in place: JSON Lines and plain text.

A place is a byte, so that nothing has to count the rows before training starts. A group is a stretch of bytes, and
holds the lines that begin in it. Blank lines are not rows.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from packing.core.ragged import offsets_of
from packing.sources import base
from packing.sources.base import DataFile, Rows, number_from_offset, offset_from_number, split_evenly
from packing.sources.records import JSON_COLUMN
from packing.storage.location import Location

_GROUP_BYTES = 32 << 20
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class LineFile(DataFile):
    """Until the file is `counted`, only the first group's rows know their numbers. The others go by their offsets."""

    places_are_rows: ClassVar[bool] = False
    first_rows: tuple[int, ...] = (0,)  # the number of each group's first row, for as many groups as that is known

    @staticmethod
    def groups_of(size: int) -> tuple[int, ...]:
        """Return the group lengths of a file of this kind with `size` bytes."""
        return split_evenly(size, _GROUP_BYTES)

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        start = sum(self.groups[:group])
        rows_read = 0
        for lines, offsets in self._read_lines(start, start + self.groups[group]):
            if group < len(self.first_rows):
                numbers = self.first_rows[group] + rows_read + np.arange(len(lines))
            else:
                numbers = number_from_offset(offsets)
            rows_read += len(lines)
            yield Rows(self._batch_of(lines), places=offsets - start, numbers=numbers)

    def like(self, location: Location, name: str, size: int) -> Self:
        """Describe another shard of this same kind without reading it. It therefore has no digest."""
        return replace(self, location=location, name=name, size=size, digest="", groups=self.groups_of(size))

    def counted(self) -> Self:
        """Return this file with every row's number known, at the cost of reading all groups but the last."""
        first_rows = [0]
        start = 0
        for length in self.groups[:-1]:
            first_rows.append(first_rows[-1] + self._count_rows(start, start + length))
            start += length
        return replace(self, first_rows=tuple(first_rows))

    def where(self, number: int, exact: bool = False) -> str:
        if number < 0 and not exact:
            return f"{self.location}, the row at byte {offset_from_number(number)}"
        return super().where(self.row_number(number))

    def row_number(self, number: int) -> int:
        if number >= 0:
            return number
        return self._count_rows(0, offset_from_number(number))

    def _batch_of(self, lines: list[bytes]) -> pa.RecordBatch:
        return pa.record_batch([pa.array(lines, pa.large_binary())], self.schema)

    def _count_rows(self, start: int, stop: int) -> int:
        return sum(len(lines) for lines, _ in self._read_lines(start, stop))

    def _read_lines(self, start: int, stop: int) -> Iterator[tuple[list[bytes], np.ndarray]]:
        """Yield batches of the lines that begin in the bytes `start:stop` and are not blank, with their offsets."""
        self.check_unchanged()
        # Begin one byte early. The line that holds that byte is the previous group's, and the next one is ours.
        line_start = max(start - 1, 0)
        unfinished = UnfinishedLine()
        with self.location.open() as file:
            file.seek(line_start)
            while line_start < min(stop, self.size):
                data = file.read(_READ_BYTES) or b"\n"  # the end of the file also ends a line
                *lines, remainder = data.split(b"\n")
                if lines:
                    sizes = np.array([len(line) + 1 for line in lines])
                    sizes[0] += unfinished.size
                    lines[0] = unfinished.finish(lines[0])
                    edges = line_start + offsets_of(sizes)  # [lines + 1]
                    line_start = int(edges[-1])

                    lines = [trim_line(line) for line in lines]
                    first, end = np.searchsorted(edges[:-1], [start, stop])
                    wanted = [index for index in range(first, end) if lines[index].strip()]
                    if wanted:
                        yield [lines[index] for index in wanted], edges[wanted]

                if line_start >= start:
                    unfinished.add(remainder)
                else:
                    unfinished.skip(remainder)
                    if line_start + unfinished.size >= stop:
                        return  # the previous group's last line runs through all of this group


class UnfinishedLine:
    """The part of a line that has been read so far."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self.size = 0  # in bytes, including those that were not kept

    def add(self, piece: bytes) -> None:
        if self.size <= base.MAX_ROW_BYTES:  # past the limit the row is refused anyway, so memory stays bounded
            self._pieces.append(piece)
        self.size += len(piece)

    def skip(self, piece: bytes) -> None:
        """Count a piece of a line that is not wanted."""
        self.size += len(piece)

    def finish(self, last_piece: bytes) -> bytes:
        """Return the whole line, and begin an empty one."""
        line = b"".join([*self._pieces, last_piece])
        self._pieces = []
        self.size = 0
        return line


def trim_line(line: bytes) -> bytes:
    """Remove Windows's line end, and a byte order mark. Files that were joined have one on later lines too."""
    return line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r")


def line_schema(holds_json: bool) -> pa.Schema:
    column = JSON_COLUMN if holds_json else "text"
    return pa.schema({column: pa.large_binary()})


def open_lines(location: Location, name: str, size: int, digest: str, holds_json: bool) -> LineFile:
    return LineFile(
        location=location,
        name=name,
        size=size,
        digest=digest,
        schema=line_schema(holds_json),
        groups=LineFile.groups_of(size),
        holds_json=holds_json,
    )
