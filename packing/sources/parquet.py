"""Parquet files."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packing.core.errors import PackingError, brief
from packing.sources.base import DataFile, Rows, Undecodable
from packing.storage.location import Location

MAGIC = b"PAR1"
VOCABULARY = b"packing.vocabulary"  # a key of the footer
_TAIL_BYTES = 64 << 10  # holds most footers, so that one request is enough
_BATCH_BYTES = 512 << 10
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class ParquetFile(DataFile):
    byte_sizes: tuple[int, ...]  # of each group, uncompressed
    vocabulary: str | None  # what `pack` noted of its tokenizer

    @property
    def metadata(self) -> pq.FileMetaData:
        return _metadata(self.location, self.size, self.digest)

    def stored_sizes(self) -> tuple[int, ...]:
        return self.byte_sizes

    def byte_bounds(self, group: int, columns: set[str]) -> tuple[float, float]:
        """A number counts 4. Text that repeats takes more, since a dictionary stores it once."""
        own, least, most = self.metadata.row_group(group), 0.0, 4.0 * self.groups[group]
        for leaf in map(own.column, range(own.num_columns)):
            if any(f"{leaf.path_in_schema}.".startswith(f"{name}.") for name in columns):
                framing = 4 * leaf.num_values
                size = leaf.total_uncompressed_size if leaf.physical_type == "BYTE_ARRAY" else None
                least, most = least + (framing if size is None else max(size - framing, 0)), most + (size or framing)
        return least, most

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        metadata = self.metadata
        first = sum(self.groups[:group])
        done, batch_rows = 0, 16
        with self.location.open() as handle, _decoding(self.location, f"row group {group}"):
            file = pq.ParquetFile(
                handle,
                metadata=metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in file.iter_batches(batch_rows, [group], columns, use_threads=False):
                places = np.arange(done, done + len(batch))
                yield Rows(batch, places, places + first)
                done += len(batch)
                # A footer's sizes are those of encoded pages, and a dictionary can hide any amount of text.
                fitting = _BATCH_BYTES * len(batch) // max(batch.nbytes, 1)
                batch_rows = max(1, min(fitting, 4 * batch_rows, 4096))
                file.reader.set_batch_size(batch_rows)
        if done != self.groups[group]:
            raise PackingError(
                f"{self.location} is damaged: row group {group} has {done} of {self.groups[group]} rows."
            )


def open_parquet(location: Location, name: str, size: int) -> ParquetFile:
    metadata, digest = _footer(location, size)
    with _decoding(location, "its schema"):
        schema = metadata.schema.to_arrow_schema().remove_metadata()
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    rows, sizes = tuple(each.num_rows for each in groups), tuple(max(each.total_byte_size, 1) for each in groups)
    vocabulary = (metadata.metadata or {}).get(VOCABULARY, b"").decode() or None
    return ParquetFile(location, name, size, digest, schema, rows, sizes, vocabulary)


def _footer(location: Location, size: int) -> tuple[pq.FileMetaData, str]:
    with location.open() as file:
        tail = file.read_at(min(size, _TAIL_BYTES), max(0, size - _TAIL_BYTES))
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] != MAGIC or length + len(MAGIC) > size:
            raise PackingError(f"{location} has no parquet footer: it is cut off, or is not a parquet file.")
        footer = tail[-length:] if length <= len(tail) else file.read_at(length, size - length)
    with _decoding(location, "its footer"):
        return pq.read_metadata(pa.BufferReader(MAGIC + footer)), xxhash.xxh3_128_hexdigest(footer)


@functools.lru_cache(maxsize=64)
def _metadata(location: Location, size: int, digest: str) -> pq.FileMetaData:
    if location.size() == size:
        metadata, current = _footer(location, size)
        if current == digest:
            return metadata
    raise PackingError(f"{location} has changed since the run began.")


@contextmanager
def _decoding(location: Location, part: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow reports bad pages as OSError too. A failed read has an errno or comes from a remote client.
        if isinstance(error, MemoryError) or getattr(error, "errno", None) or "AWS Error" in str(error):
            raise
        raise Undecodable(f"{location} is damaged in {part}: {brief(error)}") from None
