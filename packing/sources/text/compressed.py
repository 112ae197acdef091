"""Compressed files with a row on each line, read in place. Each file is one group.

Nothing says how many rows such a file has, or how large it is once decompressed. So it is fed to the decompressor in
fixed pieces, and the rows that a piece completes are spread evenly over that piece's places. A row's place then says
how far through the file it lies.
"""

import bz2
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import zstandard

from packing.core.errors import brief
from packing.sources.base import Rows, Undecodable
from packing.sources.text.lines import LineFile, UnfinishedLine, line_schema, trim_line
from packing.storage.location import Location

_PIECE_BYTES = 32 << 10
_READ_BYTES = 1 << 20
_PLACES_PER_BYTE = 4  # text compresses about fourfold, so a place weighs about as much as a plain file's


class _Decompressor(Protocol):
    """Decompresses one stream."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /) -> bytes: ...


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),  # 16 selects gzip's header
    "zstd": lambda: zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(),  # as `zstd --long=31` needs
    "bz2": bz2.BZ2Decompressor,
}


@dataclass(frozen=True)
class CompressedLines(LineFile):
    compression: str = "gzip"

    @staticmethod
    def groups_of(size: int) -> tuple[int, ...]:
        return (size * _PLACES_PER_BYTE,)

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_unchanged()
        unfinished = UnfinishedLine()
        rows_read = 0
        first_place = 0  # of those that no row has been given yet
        for data, piece_end in self._decompress_pieces():
            if piece_end == self.size:
                data += b"\n"  # the end of the file also ends a line
            *lines, remainder = data.split(b"\n")
            if lines:
                lines[0] = unfinished.finish(lines[0])
            unfinished.add(remainder)

            lines = [line for line in map(trim_line, lines) if line.strip()]
            if not lines:
                continue
            end_place = piece_end * _PLACES_PER_BYTE
            indices = np.arange(len(lines))
            places = first_place + indices * (end_place - first_place) // len(lines)
            yield Rows(self._batch_of(lines), places, numbers=rows_read + indices)
            rows_read += len(lines)
            first_place = end_place

    def _decompress_pieces(self) -> Iterator[tuple[bytes, int]]:
        """Yield what each piece decompresses to, with the offset at which the piece ends."""
        piece_count = max(1, self.size // _PIECE_BYTES)
        streams = _JoinedStreams(_DECOMPRESSORS[self.compression])
        start = 0
        with pa.BufferedInputStream(self.location.open(), _READ_BYTES) as file:
            for piece in range(1, piece_count + 1):
                stop = self.size * piece // piece_count
                compressed = file.read(stop - start)
                try:
                    data = streams.decompress(compressed)
                except (zlib.error, zstandard.ZstdError, OSError) as error:  # bz2 raises OSError
                    raise Undecodable(f"{self.location} is damaged before byte {stop:,}: {brief(error)}") from None
                if piece == piece_count and not streams.is_between_streams:
                    raise Undecodable(f"{self.location} is cut off: its compressed stream never ends.")
                yield data, stop
                start = stop


class _JoinedStreams:
    """Decompresses any number of streams that follow each other, as `cat` and parallel compressors make them."""

    def __init__(self, new_decompressor: Callable[[], _Decompressor]) -> None:
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()

    @property
    def is_between_streams(self) -> bool:
        return self._decompressor.eof

    def decompress(self, compressed: bytes) -> bytes:
        parts = []
        while compressed:
            if self.is_between_streams:
                compressed = compressed.lstrip(b"\0")  # tapes pad with zeros
                if not compressed:
                    break
                self._decompressor = self._new_decompressor()
            parts.append(self._decompressor.decompress(compressed))
            compressed = self._decompressor.unused_data if self.is_between_streams else b""
        return b"".join(parts)


def open_compressed(
    location: Location, name: str, size: int, digest: str, holds_json: bool, compression: str
) -> CompressedLines:
    return CompressedLines(
        location=location,
        name=name,
        size=size,
        digest=digest,
        schema=line_schema(holds_json),
        groups=CompressedLines.groups_of(size),
        holds_json=holds_json,
        compression=compression,
    )
