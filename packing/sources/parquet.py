"""Parquet files. A group is a row group, and opening a file reads only its footer."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packing.core.errors import PackingError, brief
from packing.sources.base import DataFile, Rows, Undecodable, changed_file_error, digest_of
from packing.storage.location import Location
from packing.storage.retries import is_storage_failure

MAGIC = b"PAR1"
VOCABULARY = b"packing.vocabulary"  # the key of the footer under which `pack` notes its tokenizer

_TAIL_BYTES = 64 << 10  # holds most footers, so that one request is enough
_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 512 << 10
_FIRST_BATCH_ROWS = 16
_MAX_BATCH_ROWS = 4096
_MAX_BATCH_GROWTH = 4


@dataclass(frozen=True)
class ParquetFile(DataFile):
    byte_sizes: tuple[int, ...]  # of each group, uncompressed
    vocabulary: str | None  # the footer's `VOCABULARY`

    @property
    def metadata(self) -> pq.FileMetaData:
        """The footer. It is too large to send with every file, so each process reads and caches its own."""
        return _metadata(self.location, self.size, self.digest)

    def stored_sizes(self) -> tuple[int, ...]:
        return self.byte_sizes

    def byte_bounds(self, group: int, columns: set[str]) -> tuple[float, float]:
        """Return about the least and the most bytes that these columns take in a group, with 4 for each number.

        Text that repeats takes more than the most, since a dictionary stores it once.
        """
        row_group = self.metadata.row_group(group)
        least = 0.0
        most = 4.0 * self.groups[group]  # a row counts 4 bytes besides its values
        for index in range(row_group.num_columns):
            leaf = row_group.column(index)
            if not any(f"{leaf.path_in_schema}.".startswith(f"{name}.") for name in columns):
                continue
            four_per_value = 4 * leaf.num_values
            if leaf.physical_type == "BYTE_ARRAY":
                # The stored size may include a 4-byte length before each string.
                least += max(leaf.total_uncompressed_size - four_per_value, 0)
                most += leaf.total_uncompressed_size or four_per_value
            else:
                least += four_per_value
                most += four_per_value
        return least, most

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        metadata = self.metadata
        first_row = sum(self.groups[:group])
        rows_read = 0
        batch_rows = _FIRST_BATCH_ROWS
        with self.location.open() as handle, _reporting_damage(self.location, f"row group {group}"):
            file = pq.ParquetFile(
                handle,
                metadata=metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in file.iter_batches(batch_rows, row_groups=[group], columns=columns, use_threads=False):
                places = np.arange(rows_read, rows_read + len(batch))
                yield Rows(batch, places, numbers=first_row + places)
                rows_read += len(batch)
                # A footer's sizes are those of encoded pages, and a dictionary can hide any amount of text.
                # So the next batch is sized by the rows just decoded.
                fitting_rows = _BATCH_BYTES * len(batch) // max(batch.nbytes, 1)
                batch_rows = max(1, min(fitting_rows, _MAX_BATCH_GROWTH * batch_rows, _MAX_BATCH_ROWS))
                file.reader.set_batch_size(batch_rows)
        if rows_read != self.groups[group]:
            raise PackingError(
                f"{self.location} is damaged: row group {group} has {rows_read} of {self.groups[group]} rows."
            )


def open_parquet(location: Location, name: str, size: int) -> ParquetFile:
    footer = _read_footer(location, size)
    metadata = _parse_footer(location, footer)
    with _reporting_damage(location, "its schema"):
        schema = metadata.schema.to_arrow_schema().remove_metadata()
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    key_values = metadata.metadata or {}
    return ParquetFile(
        location=location,
        name=name,
        size=size,
        digest=digest_of(footer),
        schema=schema,
        groups=tuple(row_group.num_rows for row_group in row_groups),
        byte_sizes=tuple(max(row_group.total_byte_size, 1) for row_group in row_groups),
        vocabulary=key_values.get(VOCABULARY, b"").decode() or None,
    )


def _read_footer(location: Location, size: int) -> bytes:
    """Return the end of the file: the footer, its length in 4 bytes, and the magic."""
    with location.open() as file:
        tail_size = min(size, _TAIL_BYTES)
        tail = file.read_at(tail_size, size - tail_size)
        footer_size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(MAGIC) or len(MAGIC) + footer_size > size:
            raise PackingError(f"{location} has no parquet footer: it is cut off, or is not a parquet file.")
        if footer_size <= len(tail):
            return tail[-footer_size:]
        return file.read_at(footer_size, size - footer_size)


def _parse_footer(location: Location, footer: bytes) -> pq.FileMetaData:
    with _reporting_damage(location, "its footer"):
        return pq.read_metadata(pa.BufferReader(MAGIC + footer))


@functools.lru_cache(maxsize=64)
def _metadata(location: Location, size: int, digest: str) -> pq.FileMetaData:
    """Read the footer of a file that was opened earlier, and check that the file is still the same."""
    if location.size() != size:
        raise changed_file_error(location)
    footer = _read_footer(location, size)
    if digest_of(footer) != digest:
        raise changed_file_error(location)
    return _parse_footer(location, footer)


@contextmanager
def _reporting_damage(location: Location, part: str) -> Iterator[None]:
    """Turn Arrow's errors about the file's bytes into `Undecodable`, and let the storage's own errors through."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or is_storage_failure(error):
            raise
        raise Undecodable(f"{location} is damaged in {part}: {brief(error)}") from None
