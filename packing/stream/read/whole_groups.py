"""Reading a source so that no group is cut, as `data.whole_groups` demands.

A group of adjacent rows may begin in one row group and end in another, or in the next file. So each row group but the
source's first leaves its first group to the one before it, which reads on past its own end for those rows.

If the rows of some group lie apart, the whole source goes into the shuffle buffer at once. Only a pass shows that.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.stream.read.blocks import IMAGE_THRIFT, Chunk, read_chunks, read_group_column
from packing.stream.read.source import Source

_MAX_GROUP_BYTES = 256 << 20
_MAX_SCATTERED_BYTES = 256 << 20  # of a source that is held in memory whole
_SURVEY_CHUNK_BYTES = 1 << 20
_RUN = np.dtype([("key", "<u8"), ("file", "<i4"), ("row", "<i8")])  # of adjacent rows with one key, by its first


class GroupSurvey(NamedTuple):
    scattered: bool  # other rows lie between those of some group
    bytes: int


class _KeyedRows(NamedTuple):
    file: int
    numbers: np.ndarray  # [rows]
    keys: np.ndarray  # [rows]
    bytes: int


def survey_groups(source: Source) -> GroupSurvey:
    """Read every row's key, held-out rows included. Refuses a source whose groups cannot be made whole."""
    most_bytes = _MAX_SCATTERED_BYTES // (IMAGE_THRIFT if source.images else 1)
    runs = [np.zeros(0, _RUN)]
    keyed_rows = 0
    size = 0
    checked_size = 0
    last_key = np.zeros(1, np.uint64)
    for rows in _read_all_keys(source, measured_bytes=most_bytes):
        keys = rows.keys
        if not len(keys):
            continue
        opens_run = (keys != np.append(last_key, keys[:-1])) & (keys != 0)
        last_key = keys[-1:]
        new_runs = np.zeros(opens_run.sum(), _RUN)
        new_runs["key"] = keys[opens_run]
        new_runs["file"] = rows.file
        new_runs["row"] = rows.numbers[opens_run]
        runs.append(new_runs)
        keyed_rows += int(np.count_nonzero(keys))
        size += rows.bytes
        if size > max(most_bytes, 2 * checked_size):  # so that a refusal need not wait for the end
            _refuse_rows_apart(source, np.concatenate(runs), most_bytes)
            if not checked_size:
                notice(f"Going through '{source.name}' once, to check that the rows of each group follow each other.")
            checked_size = size

    all_runs = np.concatenate(runs)
    if size > most_bytes:
        _refuse_rows_apart(source, all_runs, most_bytes)
    group_count = len(np.unique(all_runs["key"]))
    # A row function may make a whole group of one row.
    if source.formats[0].kind.compares_rows and 0 < group_count == keyed_rows and not source.function:
        what = f"value in '{source.group_column}'" if source.group_column else "prompt"
        raise PackingError(
            f"No two rows of the source '{source.name}' have the same {what}, so no reward can be compared with "
            "another. Give the rollouts of one task the same `group`, or give each an `advantage`."
        )
    return GroupSurvey(scattered=group_count < len(all_runs), bytes=size)


def _read_all_keys(source: Source, measured_bytes: int) -> Iterator[_KeyedRows]:
    """Yield the keys in file order. After `measured_bytes`, a table's rows are taken to be as large as those before.

    So of a large table with a column of groups, hardly more than that column is read.
    """
    source = replace(source, holdout=None)
    size = 0
    row_count = 0
    for file, group, _ in source.groups.tolist():
        has_own_column = source.group_column and not source.function and not source.file(file).holds_json
        chunks = read_chunks(source, 0, file, group, _SURVEY_CHUNK_BYTES)
        last_number = -1
        while not (has_own_column and size > measured_bytes) and (chunk := next(chunks, None)):
            size += chunk.bytes
            row_count += len(chunk.kept)
            last_number = chunk.rows.numbers[-1]
            yield _KeyedRows(file, chunk.rows.numbers[chunk.kept], _keys_of(chunk)[chunk.kept], chunk.bytes)
        if has_own_column and size > measured_bytes:
            for numbers, keys in read_group_column(source, file, group):
                is_new = numbers > last_number
                yield _KeyedRows(file, numbers[is_new], keys[is_new], bytes=int(is_new.sum()) * size // row_count)


def _refuse_rows_apart(source: Source, runs: np.ndarray, most_bytes: int) -> None:
    by_key = np.argsort(runs["key"], kind="stable")
    repeats = np.flatnonzero(np.diff(runs["key"][by_key]) == 0)
    if not len(repeats):
        return
    first, second = (source.file(run["file"]).where(int(run["row"])) for run in runs[by_key[repeats[0] :][:2]])
    raise PackingError(
        f"{first} and {second} are in one group, with other rows between them. Groups must be whole, and the source "
        f"'{source.name}' has over {most_bytes >> 20} MiB, which is too much to gather them in memory. Sort its rows "
        "by group, or store each group as one row with a list of answers. If no row needs the others, as with given "
        "advantages, set its `group_by` to none."
    )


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
