"""Chunks: short runs of consecutive rows, from which blocks are put together.

Where a chunk begins and ends depends on the rows alone, not on the seed or on how the file is encoded.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.data.formats import is_list, is_text
from packing.data.ragged import offsets_of, sums
from packing.data.readers import base
from packing.data.readers.base import Rows
from packing.data.source import Source

_READ_TRIES = 8
_FIRST_PAUSE_S = 0.03  # doubling, so about eight seconds in all


@dataclass(frozen=True)
class Chunk:
    source: int
    file: int
    rows: Rows
    sizes: np.ndarray  # of each row, in bytes
    kept: np.ndarray  # the rows that belong to the stream here; a window may end inside a chunk
    position: int = 0  # of its group's place 0

    @property
    def bytes(self) -> int:
        return int(self.sizes[self.kept].sum())

    def keeping(self, wanted: np.ndarray) -> "Chunk":
        """This chunk, less the rows for which `wanted` is false."""
        return replace(self, kept=self.kept[wanted[self.kept]])


def read_chunks(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[Chunk]:
    """One group of the source numbered `index`. A chunk holds the rows that begin in one stretch of bytes."""
    for chunk in _cut(source, index, file, group, chunk_bytes):
        holdout = source.holdout
        yield chunk.keeping(holdout.wanted(source.files[file], group, chunk.rows.places)) if holdout else chunk


def _cut(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[Chunk]:
    held: list[tuple[Rows, np.ndarray]] = []
    done = stretch = 0
    for rows in _read_with_retries(source, file, group):
        batch = _plain(rows.batch)
        sizes = sum((value_sizes(column) for column in batch.columns), np.full(len(batch), 4))
        if (huge := sizes > base.MAX_ROW_BYTES).any():  # such a row goes on as nulls, known by its size
            batch = batch.take(pa.array(np.arange(len(batch)), mask=huge))
        starts = done + offsets_of(sizes)
        stretches, done = starts[:-1] // chunk_bytes, int(starts[-1])
        edges = [0, *(np.flatnonzero(np.diff(stretches)) + 1).tolist(), len(batch)]
        for a, b in zip(edges, edges[1:] if len(batch) else [], strict=False):
            if held and stretches[a] != stretch:
                yield _join(index, file, held)
                held = []
            stretch = stretches[a]
            held.append((Rows(batch.slice(a, b - a), rows.places[a:b], rows.numbers[a:b]), sizes[a:b]))
    if held:
        yield _join(index, file, held)


def _read_with_retries(source: Source, file: int, group: int) -> Iterator[Rows]:
    """A read that fails starts the group again, and passes over the rows that it has already given."""
    place = failures = 0
    while True:
        try:
            for rows in source.files[file].read(group, source.columns(file)):
                if (new := int(np.searchsorted(rows.places, place))) < len(rows.places):
                    place, failures = int(rows.places[-1]) + 1, 0
                    yield Rows(rows.batch.slice(new), rows.places[new:], rows.numbers[new:])
            return
        except (OSError, base.Undecodable) as error:
            failures += 1
            # Some filesystems' failures cannot be told from damage, so damage gets a short second chance.
            if failures >= (_READ_TRIES if isinstance(error, OSError) else 3):
                raise
            time.sleep(_FIRST_PAUSE_S * 2**failures)


def _join(source: int, file: int, held: list[tuple[Rows, np.ndarray]]) -> Chunk:
    rows = Rows(
        pa.concat_batches([rows.batch for rows, _ in held]),  # a copy, which lets go of the larger batch
        np.concatenate([rows.places for rows, _ in held]),
        np.concatenate([rows.numbers for rows, _ in held]),
    )
    return Chunk(source, file, rows, np.concatenate([sizes for _, sizes in held]), np.arange(len(rows.places)))


def _plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Expand the columns whose slices would carry a whole dictionary or buffer with them."""
    for i, column in enumerate(batch.columns):
        if isinstance(column, pa.ExtensionArray):
            batch = batch.set_column(i, batch.schema.names[i], column.storage)
        elif pa.types.is_dictionary(column.type):
            batch = batch.set_column(i, batch.schema.names[i], column.dictionary_decode())
        elif column.type in (pa.string_view(), pa.binary_view()):
            batch = batch.set_column(i, batch.schema.names[i], column.cast(pa.large_binary()))
    return batch


def value_sizes(values: pa.Array) -> np.ndarray:
    """The bytes of text in each value. A number counts 4, about what a token takes as text."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return value_sizes(values.dictionary_decode())
    if isinstance(values, pa.ExtensionArray):
        return value_sizes(values.storage)
    if pa.types.is_map(kind):
        return value_sizes(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_text(kind):
        return integers(pc.binary_length(values.cast(pa.large_binary())))
    if is_list(kind):
        lengths = integers(pc.list_value_length(values))
        if pa.types.is_primitive(kind.value_type):
            return 4 * lengths
        return sums(value_sizes(values.flatten()), offsets_of(lengths))
    if pa.types.is_struct(kind):
        return sum((value_sizes(child) for child in values.flatten()), np.zeros(len(values), np.int64))
    return np.full(len(values), 4)


def integers(values: pa.Array, null: int = 0) -> np.ndarray:
    """An Arrow array of numbers or flags as int64."""
    values = values.cast(pa.int64(), safe=False)
    if values.null_count:
        values = values.fill_null(null)
    return np.from_dlpack(values) if len(values) else np.zeros(0, np.int64)
