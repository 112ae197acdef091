"""Reading a row group so that no group of adjacent rows is cut, as `data.whole_groups` demands.

A group may begin in one row group and end in another, or in the next file. So each row group but the source's first
leaves its first group to the one before it, which reads on past its own end for those rows.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from packing.core.errors import PackingError
from packing.stream.read.blocks import Chunk, read_chunks
from packing.stream.read.source import Source

_MAX_GROUP_BYTES = 256 << 20


def read_whole_groups(
    source: Source, index: int, file: int, group: int, chunk_bytes: int
) -> Iterator[tuple[list[Chunk], int]]:
    """Yield lists of chunks that no group reaches beyond, each with the place in the row group at which it stops."""
    chunks: list[Chunk] = []
    held_bytes = 0
    stop = 0
    for chunk, chunk_stop in _read_own_rows(source, index, file, group, chunk_bytes):
        if chunks and not _is_one_key(_keys_of(chunks[-1])[-1], _keys_of(chunk)[0]):
            yield chunks, stop
            chunks = []
            held_bytes = 0
        chunks.append(chunk)
        held_bytes += int(chunk.sizes.sum())
        stop = chunk_stop
        if len(chunks) > 1 and held_bytes > _MAX_GROUP_BYTES:
            raise PackingError(
                f"{source.file(chunk.file).where(int(chunk.rows.numbers[0]))}: its group has over "
                f"{_MAX_GROUP_BYTES >> 20} MiB, which is too much for one step under data.whole_groups. "
                "Check the source's `group_by`."
            )
    if chunks:
        yield chunks, stop


def _read_own_rows(source: Source, index: int, file: int, group: int, chunk_bytes: int) -> Iterator[tuple[Chunk, int]]:
    """Yield the row group's chunks without its first group, and then those of the next one's first group."""
    number = source.number_of_group(file, group)
    stop = 0
    left_key = 0  # of the last row so far, if that is left to an earlier row group
    for chunk, in_first_group in _mark_first_group(read_chunks(source, index, file, group, chunk_bytes)):
        stop = int(chunk.rows.places[-1]) + 1
        is_left = in_first_group & (number > 0)
        left_key = _keys_of(chunk)[-1] if is_left[-1] else 0
        yield chunk.keep_rows(~is_left), stop
    if number > 0 and not stop:  # no line begins here, so the one before has read on
        return

    later_chunks = chain.from_iterable(
        read_chunks(source, index, int(later_file), int(later_group), chunk_bytes)
        for later_file, later_group, _ in source.groups[number + 1 :]
    )
    for chunk, in_first_group in _mark_first_group(later_chunks):
        if _is_one_key(left_key, _keys_of(chunk)[0]):  # that group began before this row group
            return
        yield chunk.keep_rows(in_first_group), stop
        if not in_first_group[-1]:
            return
        left_key = 0


def _mark_first_group(chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Give each chunk a boolean for each row: whether it and all rows before it have one key."""
    key = None
    for chunk in chunks:
        keys = _keys_of(chunk)
        if key is None:
            key = keys[0]
        in_first_group = np.logical_and.accumulate((keys == key) & (keys != 0))
        if not in_first_group[-1]:
            key = 0
        yield chunk, in_first_group


def _keys_of(chunk: Chunk) -> np.ndarray:
    assert chunk.group_keys is not None
    return chunk.group_keys


def _is_one_key(left: int, right: int) -> bool:
    return bool(left and left == right)
