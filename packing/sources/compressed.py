"""Compressed files with a row on each line. Each is one group, read front to back, and is never converted.

Nothing says how many rows such a file has. So it is fed to the decompressor in fixed pieces, and the rows that a piece
completes share out that piece's places: a row's place then says how far through the file it lies.
"""

import bz2
import codecs
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard

from packing.core.errors import brief
from packing.sources import base
from packing.sources.base import Rows, Undecodable
from packing.sources.lines import LineFile, line_schema
from packing.storage.location import Location

_PIECE_BYTES = 32 << 10
_READ_BYTES = 1 << 20
_PLACES = 4  # for each stored byte, so that they weigh about as much as those of a plain file
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "zstd": lambda: zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(),
    "bz2": bz2.BZ2Decompressor,
}


@dataclass(frozen=True)
class CompressedLines(LineFile):
    compression: str = "gzip"

    @staticmethod
    def groups_of(size: int) -> tuple[int, ...]:
        return (size * _PLACES,)

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_ends()
        begun: list[bytes] = []
        begun_size = row = start = 0
        for data, stop in self._pieces():
            *lines, rest = (data + b"\n" * (stop == self.size)).split(b"\n")
            if lines:
                lines[0], begun, begun_size = b"".join([*begun, lines[0]]), [], 0
            if begun_size <= base.MAX_ROW_BYTES:  # past the limit it is refused anyway
                begun.append(rest)
                begun_size += len(rest)
            lines = [line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for line in lines]
            if lines := [line for line in lines if line.strip()]:
                counted = np.arange(len(lines))
                batch = pa.record_batch([pa.array(lines, pa.large_binary())], self.schema)
                yield Rows(batch, start * _PLACES + counted * (stop - start) * _PLACES // len(lines), row + counted)
                row, start = row + len(lines), stop

    def _pieces(self) -> Iterator[tuple[bytes, int]]:
        """What each piece decompresses to, and where it ends. A file may be several compressed streams in a row."""
        count, start, stream = max(1, self.size // _PIECE_BYTES), 0, _DECOMPRESSORS[self.compression]()
        with pa.BufferedInputStream(self.location.open(), _READ_BYTES) as file:
            for piece in range(1, count + 1):
                stop, parts = self.size * piece // count, []
                data, start = file.read(stop - start), stop
                try:
                    while data := data.lstrip(b"\0") if stream.eof else data:  # tapes pad with zeros
                        stream = _DECOMPRESSORS[self.compression]() if stream.eof else stream
                        parts.append(stream.decompress(data))
                        data = stream.unused_data if stream.eof else b""
                except (zlib.error, zstandard.ZstdError, OSError) as error:
                    raise Undecodable(f"{self.location} is damaged before byte {stop:,}: {brief(error)}") from None
                if piece == count and not stream.eof:
                    raise Undecodable(f"{self.location} is cut off: its compressed stream never ends.")
                yield b"".join(parts), stop


def open_compressed(
    location: Location, name: str, size: int, digest: str, holds_json: bool, compression: str
) -> CompressedLines:
    common = (location, name, size, digest, line_schema(holds_json), CompressedLines.groups_of(size))
    return CompressedLines(*common, compression=compression, holds_json=holds_json)
