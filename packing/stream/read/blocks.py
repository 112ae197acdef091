"""Chunks and blocks: rows on their way to a tokenizer actor.

A chunk is a short run of consecutive rows. Its edges depend on the rows alone, not on the seed or on the file's
encoding, so the token cache can be keyed by it. A block is the chunks that one actor tokenizes and packs together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.core.ragged import offsets_of, sums
from packing.formats.modifiers import MEDIA, is_filled, only_shares_name
from packing.sources import base
from packing.sources.base import Rows
from packing.sources.column_types import integers, is_list, is_text
from packing.stream.cursor import Address
from packing.stream.read.group_keys import row_keys
from packing.stream.read.holdout import held_out
from packing.stream.read.source import Source

CHUNKS_PER_BLOCK = 32
IMAGE_THRIFT = 8  # a source with images holds this many times less at once: in its sample, shuffle buffer and lanes

_MAX_BUFFER_BLOCKS = 16
_MAX_BUFFER_BYTES = 64 << 20
_NUMBER_BYTES = 4  # the size given to a number, about what a token takes as text; and the least size of a row
# A row of a source with images counts as so many bytes, plus its real size divided by the discount. So at the default
# data.block_bytes a block has up to 1,024 such rows and 64 MB: enough to fill its packs, and read in seconds.
_IMAGE_ROW_BYTES = 4096
_IMAGE_DISCOUNT = 16


@dataclass(frozen=True)
class Chunk:
    source: int  # the indices of its source, and of its file in that source
    file: int
    rows: Rows
    sizes: np.ndarray  # [rows]: the size of each, in bytes
    kept: np.ndarray  # the indices of the rows that belong to the stream here, rising. A block may end inside a chunk.
    group_keys: np.ndarray | None = None  # [rows] uint64, if the source is grouped: see group_keys.py

    @property
    def bytes(self) -> int:
        """The size of the kept rows."""
        return int(self.sizes[self.kept].sum())

    def keep_rows(self, wanted: np.ndarray) -> "Chunk":
        """Narrow the kept rows down to those for which `wanted`, which has a boolean for every row, is true."""
        return replace(self, kept=self.kept[wanted[self.kept]])

    def compact(self) -> "Chunk":
        """Copy the kept rows into a chunk of their own, to free the others. The token cache would not know it."""
        kept = self.kept
        if len(kept) == len(self.sizes):
            return self
        rows = Rows(self.rows.batch.take(kept), self.rows.places[kept], self.rows.numbers[kept])
        group_keys = None if self.group_keys is None else self.group_keys[kept]
        return replace(self, rows=rows, sizes=self.sizes[kept], kept=np.arange(len(kept)), group_keys=group_keys)

    @staticmethod
    def join(chunks: Sequence["Chunk"]) -> "Chunk":
        """Copy the kept rows of several chunks of one file into one chunk."""
        parts = [chunk.compact() for chunk in chunks]
        rows = Rows(
            pa.concat_batches([part.rows.batch for part in parts]),
            np.concatenate([part.rows.places for part in parts]),
            np.concatenate([part.rows.numbers for part in parts]),
        )
        sizes = np.concatenate([part.sizes for part in parts])
        keys = [part.group_keys for part in parts if part.group_keys is not None]
        group_keys = np.concatenate(keys) if keys else None
        return Chunk(parts[0].source, parts[0].file, rows, sizes, kept=np.arange(len(sizes)), group_keys=group_keys)


@dataclass(frozen=True)
class Block:
    address: Address
    following: Address  # of the next block
    chunks: list[Chunk]
    # These two let a branch tell which of the block's rows have been trained on.
    spans: tuple[int, ...] = ()  # for each source, the number of rows by which the block moves it on
    # For each kept row of the chunks, its index among the rows of all the spans, laid end to end.
    ordinals: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))


def shuffle_buffer_bytes(block_bytes: int) -> int:
    """Return the size of the shuffle buffer that all sources share: a whole number of blocks, and at least one."""
    blocks = min(max(_MAX_BUFFER_BYTES // block_bytes, 1), _MAX_BUFFER_BLOCKS)
    return blocks * block_bytes


def read_chunks(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[Chunk]:
    """Read one row group as chunks. `index` is the source's own, among the stream's sources.

    Rows that the source's selection or hold-out leaves out are in the chunks too, but are not kept.
    """
    selected = source.selection[file, group].wanted(file, group) if source.selection else None
    rows_read = 0
    for chunk in _cut_into_chunks(source, index, file, group, chunk_bytes):
        if selected is not None:
            if rows_read >= len(selected):
                return
            chunk = replace(chunk, kept=np.flatnonzero(selected[rows_read : rows_read + len(chunk.sizes)]))
            rows_read += len(chunk.sizes)
        if source.holdout:
            is_held = held_out(source, file, group, chunk.rows, chunk.group_keys)
            chunk = chunk.keep_rows(is_held == source.holdout.held)
        yield chunk


def read_group_column(source: Source, file: int, group: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the numbers and group keys of a row group's selected rows, and read no other column of its table."""
    assert source.grouping and source.grouping.column
    selected = source.selection[file, group].wanted(file, group) if source.selection else None
    for rows in source.file(file).read_with_retries(group, [source.grouping.column]):
        keys = row_keys(source.rows(file, _expand_shared_buffers(rows.batch)), source.grouping)
        kept = np.arange(len(keys))
        if selected is not None:
            kept = np.flatnonzero(selected[: len(keys)])
            selected = selected[len(keys) :]
        yield rows.numbers[kept], keys[kept]


def _cut_into_chunks(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[Chunk]:
    """Lay the group's rows end to end, and make a chunk of those that begin in each stretch of `chunk_bytes`.

    A chunk may span several of the batches in which the file is read. Joining its pieces copies them, which lets go
    of those larger batches.
    """
    pieces: list[Chunk] = []
    stretch_of_pieces = 0
    bytes_read = 0
    last_key = 0
    for rows in source.read(file, group):
        if not len(rows.batch):
            continue
        batch, sizes = _measure_rows(source, file, rows.batch)
        offsets = bytes_read + offsets_of(sizes)
        bytes_read = int(offsets[-1])
        stretches = offsets[:-1] // chunk_bytes
        keys = row_keys(source.rows(file, batch), source.grouping) if source.grouping else None
        if keys is not None:
            stretches = _keep_related_rows_together(stretches, keys, last_key, last_stretch=stretch_of_pieces)
            last_key = int(keys[-1])
        edges = [0, *(np.flatnonzero(np.diff(stretches)) + 1).tolist(), len(batch)]
        for start, stop in pairwise(edges):
            if pieces and stretches[start] != stretch_of_pieces:
                yield Chunk.join(pieces)
                pieces = []
            stretch_of_pieces = stretches[start]
            piece_rows = Rows(batch.slice(start, stop - start), rows.places[start:stop], rows.numbers[start:stop])
            piece_keys = None if keys is None else keys[start:stop]
            pieces.append(Chunk(index, file, piece_rows, sizes[start:stop], np.arange(stop - start), piece_keys))
    if pieces:
        yield Chunk.join(pieces)


def _keep_related_rows_together(
    stretches: np.ndarray, keys: np.ndarray, last_key: int, last_stretch: int
) -> np.ndarray:
    """Move each row that has the key of the row before it into that one's stretch, up to the size of a block."""
    moved = []
    for stretch, key in zip(stretches.tolist(), keys.tolist(), strict=True):
        if not key or key != last_key or stretch - last_stretch >= CHUNKS_PER_BLOCK:
            last_stretch = stretch
        last_key = key
        moved.append(last_stretch)
    return np.array(moved)


def _measure_rows(source: Source, file: int, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray]:
    """Return the batch without the values that are too large to carry along, and the size of each row."""
    batch = _expand_shared_buffers(batch)
    modifiers = source.modifiers(file)
    sizes = np.full(len(batch), _NUMBER_BYTES)
    for column in batch.drop_columns(list(set(modifiers.values()))).columns:
        sizes = sizes + value_sizes(column)

    for name in {column for part, column in modifiers.items() if part in MEDIA}:
        batch = batch.set_column(batch.schema.get_field_index(name), name, _stand_in_for_media(batch[name]))
    is_huge = sizes > base.MAX_ROW_BYTES
    if is_huge.any():  # such a row travels as nulls, and its size later marks it as a bad row
        batch = batch.take(pa.array(np.arange(len(batch)), mask=is_huge))
    if source.formats[file].kind.lists_answers and not source.images:  # its tokens have the prompt for each answer
        rows = source.rows(file, batch)
        repeated = [len(record.prompt) * len(record.answers[1:]) for record in rows.format.kind.prompts(rows, False)]
        sizes = sizes + np.bincount(rows.row_of_record, repeated, len(batch)).astype(np.int64)
    if source.images:
        sizes = np.where(is_huge, sizes, _IMAGE_ROW_BYTES + sizes // _IMAGE_DISCOUNT)
    return batch, sizes


def _expand_shared_buffers(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give plain types to the columns whose slices would carry a whole dictionary or buffer with them."""
    for index, (name, column) in enumerate(zip(batch.schema.names, batch.columns, strict=True)):
        if isinstance(column, pa.ExtensionArray):
            batch = batch.set_column(index, name, column.storage)
        elif pa.types.is_dictionary(column.type):
            batch = batch.set_column(index, name, column.dictionary_decode())
        elif column.type in (pa.string_view(), pa.binary_view()):
            batch = batch.set_column(index, name, column.cast(pa.large_binary()))
    return batch


def _stand_in_for_media(values: pa.Array) -> pa.Array:
    """Replace each image, video or sound by a word. Its row will be refused, so its bytes need not travel."""
    if pa.types.is_primitive(values.type) or values.type == pa.null():
        return values
    holds_media = (is_filled(value) and not only_shares_name(MEDIA[0], value) for value in values.to_pylist())
    return pa.array(["media" if is_media else None for is_media in holds_media], pa.string())


def value_sizes(values: pa.Array) -> np.ndarray:
    """Return the bytes of text in each value, however Arrow encodes it. A number counts as `_NUMBER_BYTES`."""
    value_type = values.type
    if pa.types.is_dictionary(value_type):
        return value_sizes(values.dictionary_decode())
    if isinstance(values, pa.ExtensionArray):
        return value_sizes(values.storage)
    if pa.types.is_map(value_type):
        return value_sizes(values.cast(pa.list_(pa.struct([value_type.key_field, value_type.item_field]))))
    if is_text(value_type):
        return integers(pc.binary_length(values.cast(pa.large_binary())))
    if is_list(value_type):
        lengths = integers(pc.list_value_length(values))
        if pa.types.is_primitive(value_type.value_type):
            return _NUMBER_BYTES * lengths
        return sums(value_sizes(values.flatten()), offsets_of(lengths))
    if pa.types.is_struct(value_type):
        return sum((value_sizes(child) for child in values.flatten()), np.zeros(len(values), np.int64))
    return np.full(len(values), _NUMBER_BYTES)
