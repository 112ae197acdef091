"""Chunks and blocks: rows on their way to a tokenizer actor.

A chunk is a short run of rows whose edges depend on the rows alone, not on the seed or on the file's encoding.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.core.tokens import offsets_of, sums
from packing.formats.modifiers import MEDIA, is_filled, only_shares_name
from packing.sources import base
from packing.sources.base import Rows, integers, is_list, is_text
from packing.storage.outages import Outage
from packing.stream.cursor import Address
from packing.stream.read.holdout import held_out
from packing.stream.read.source import Source

CHUNKS_PER_BLOCK = 32
_READ_TRIES = 8
_FIRST_PAUSE_S = 0.03  # doubling, so about eight seconds in all
_BUFFER_BLOCKS = 16
_BUFFER_BYTES = 64 << 20
# A row of a source with images counts as so many bytes, plus a part of its own. So at the default data.block_bytes a
# block has up to 1,024 such rows and 64 MB of them: enough to fill its packs, and few enough to be read in seconds.
_IMAGE_ROW_BYTES, _IMAGE_DISCOUNT = 4096, 16
IMAGE_THRIFT = 8  # what is held of such a source at once is cut by this: its sample, its shuffle buffer, its lanes


@dataclass(frozen=True)
class Chunk:
    source: int
    file: int
    rows: Rows
    sizes: np.ndarray  # of each row, in bytes
    kept: np.ndarray  # the rows that belong to the stream here, in order; a block may end inside a chunk
    position: int = 0  # under stream version 1, of its group's place 0

    @property
    def bytes(self) -> int:
        return int(self.sizes[self.kept].sum())

    def keeping(self, wanted: np.ndarray) -> "Chunk":
        """This chunk, less the rows for which `wanted` is false."""
        return replace(self, kept=self.kept[wanted[self.kept]])

    def compact(self) -> "Chunk":
        """A copy of the kept rows alone. The token cache would not know it."""
        if len(kept := self.kept) == len(self.sizes):
            return self
        rows = Rows(self.rows.batch.take(kept), self.rows.places[kept], self.rows.numbers[kept])
        return replace(self, rows=rows, sizes=self.sizes[kept], kept=np.arange(len(kept)))

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        """The kept rows of these, which are of one file."""
        return _join(chunks[0].source, chunks[0].file, [(e.rows, e.sizes) for e in map(Chunk.compact, chunks)])


def shuffle_buffer_bytes(block_bytes: int) -> int:
    return block_bytes * min(max(_BUFFER_BYTES // block_bytes, 1), _BUFFER_BLOCKS)


def read_chunks(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[Chunk]:
    """One group of the source numbered `index`. A chunk holds the rows that begin in one stretch of bytes."""
    wanted, done = source.selection[file, group].wanted(file, group) if source.selection else None, 0
    for chunk in _cut(source, index, file, group, chunk_bytes):
        if wanted is not None:
            if done >= len(wanted):
                return
            chunk, done = (
                replace(chunk, kept=np.flatnonzero(wanted[done:][: len(chunk.sizes)])),
                done + len(chunk.sizes),
            )
        if source.holdout:
            chunk = chunk.keeping(held_out(source, file, group, chunk.rows) == source.holdout.held)
        yield chunk


def _cut(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[Chunk]:
    held: list[tuple[Rows, np.ndarray]] = []
    done = stretch = 0
    for rows in _read_with_retries(source, file, group):
        batch, modifiers = _plain(rows.batch), source.modifiers(file)
        counted = batch.drop_columns(list(set(modifiers.values()))).columns
        sizes = sum(map(value_sizes, counted), np.full(len(batch), 4))
        for name in {column for part, column in modifiers.items() if part in MEDIA}:
            batch = batch.set_column(batch.schema.get_field_index(name), name, _emptied(batch[name]))
        if (huge := sizes > base.MAX_ROW_BYTES).any():  # such a row goes on as nulls, known by its size
            batch = batch.take(pa.array(np.arange(len(batch)), mask=huge))
        sizes = np.where(huge, sizes, _IMAGE_ROW_BYTES + sizes // _IMAGE_DISCOUNT) if source.images else sizes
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
    """A read that fails starts the group again, and skips the rows that it has already given."""
    given = failures = 0
    while True:
        try:
            read = 0
            for rows in source.file(file).read(group, source.columns(file)):
                new, read = given - read, read + len(rows.places)
                if read > given:
                    given, failures = read, 0
                    yield Rows(rows.batch.slice(new), rows.places[new:], rows.numbers[new:])
            return
        except (OSError, base.Undecodable) as error:
            failures += 1
            # Some filesystems' failures cannot be told from damage, so damage gets a short second chance.
            if isinstance(error, Outage) or failures >= (_READ_TRIES if isinstance(error, OSError) else 3):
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


def _emptied(values: pa.Array) -> pa.Array:
    """An image is not carried along just to be refused: a word stands for it."""
    if pa.types.is_primitive(values.type) or values.type == pa.null():
        return values
    return pa.array(
        ["media" if is_filled(each) and not only_shares_name(MEDIA[0], each) else None for each in values.to_pylist()],
        pa.string(),
    )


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


@dataclass(frozen=True)
class Block:
    address: Address
    following: Address
    chunks: list[Chunk]
    # For a branch: how many rows each source has moved on by, and which of all those each kept row is.
    spans: tuple[int, ...] = ()
    ordinals: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
