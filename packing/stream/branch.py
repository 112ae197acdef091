"""Carrying each source's place over to another stream, so that a branch neither repeats nor loses a token."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from packing.core.stages import BatchSize
from packing.stream.cursor import Address, BegunRow, Bookmark, Counts, Cursor, SourcePosition
from packing.stream.fingerprint import SourceFingerprint, row_differences, source_fingerprint
from packing.stream.local import steps_from
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.pack.decoding import split_into_parts
from packing.stream.pack.packed_block import PackedBlock, RowProgress
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec


def find_bookmarks(cursor: Cursor, spec: StreamSpec, sources: Mapping[int, Source] | None = None) -> Cursor:
    """Turn the cursor's `positions`, if it has any, into bookmarks that the mixture can read on from.

    `sources` maps an index in the cursor to its source, if those are not the sources of `spec`. A branch leaves out
    the ones that it drops.
    """
    if not cursor.positions:
        return cursor
    if sources is None:
        sources = dict(enumerate(spec.sources))
    bookmarks = [
        _bookmark_at(sources[index], position, spec.reading.shuffle_seed) if index in sources else Bookmark()
        for index, position in enumerate(cursor.positions)
    ]
    if all(bookmark.done for bookmark in bookmarks):
        bookmarks = _none_done(bookmarks)
    return replace(cursor, address=replace(cursor.address, bookmarks=tuple(bookmarks)), positions=())


def _bookmark_at(source: Source, position: SourcePosition, seed: int | None) -> Bookmark:
    """Make a bookmark at the start of the row group that holds the position, since a group is shuffled as a whole."""
    passes = position.first_unread // source.size
    _, group_edges = source.pass_order(passes, seed)
    group = int(np.searchsorted(group_edges, position.first_unread, side="right")) - 1
    return Bookmark(
        passes=passes,
        group=group,
        progress=int(group_edges[group]) / source.size,
        done=passes > position.epoch_start // source.size,
    )


def _none_done(bookmarks: list[Bookmark]) -> list[Bookmark]:
    """Make the epoch wait for every source to reach the end of its current pass."""
    return [bookmark._replace(done=False) for bookmark in bookmarks]


def skip_steps(spec: StreamSpec, cursor: Cursor, packs_per_step: BatchSize, steps: int) -> Cursor:
    """Move the cursor on by this many steps of data. The counters of what was trained on stay as they are."""
    place = cursor
    for step in islice(steps_from(replace(spec, pixels=False), cursor, packs_per_step, None), steps):
        place = step.info.cursor
    return replace(
        place,
        step=cursor.step,
        packs=cursor.packs,
        documents=cursor.documents,
        target_tokens=cursor.target_tokens,
        free_tokens=cursor.free_tokens,
        source_tokens=cursor.source_tokens,
    )


def _block_at(spec: StreamSpec, cursor: Cursor) -> PackedBlock:
    """Read and pack the cursor's block again. No image is decoded."""
    spec.credentials.apply()
    block = next(spec.mixture.blocks(cursor.address, None))
    return BlockPacker(spec)(block, cursor.singles)


def find_begun_rows(spec: StreamSpec, cursor: Cursor) -> Cursor:
    """Fill in `Cursor.begun` where it is not known. `spec` is the cursor's own stream."""
    if cursor.begun is not None:
        return cursor
    block = _block_at(spec, cursor)
    if block.spans != cursor.spans:
        return cursor
    read, begun = block.progress.after(cursor.address.part + cursor.pack)
    part = next(split_into_parts(block)) if spec.processor else block
    return replace(cursor, read=read, begun=begun, counts_ahead=part.counts_ahead(cursor.pack))


def replaced_images_at(spec: StreamSpec, cursor: Cursor) -> list[str]:
    """Say so if an image file of the cursor's block has changed. The block's packs may then hold other rows."""
    if cursor.images_digest and _block_at(spec, cursor).images_digest != cursor.images_digest:
        return [f"an image file has changed, among those of the rows around step {cursor.step:,}"]
    return []


def parents_of(sources: Sequence[Source], parent_sources: Sequence[SourceFingerprint]) -> list[int | None]:
    """For each of a branch's sources, find the index of the parent's source that it continues, or None if it is new.

    The best match has the same files and the same name. Next come the same files, wherever they now lie, and last the
    same name. No source of the parent is matched twice.
    """
    parents: list[int | None] = [None] * len(sources)
    for needs_same_files, needs_same_name in ((True, True), (True, False), (False, True)):
        for index, source in enumerate(sources):
            for parent_index, parent_source in enumerate(parent_sources):
                if parents[index] is not None or parent_index in parents:
                    continue
                if needs_same_name and parent_source.name != source.name:
                    continue
                if needs_same_files and not _has_same_rows(source, parent_source):
                    continue
                parents[index] = parent_index
    return parents


def _has_same_rows(source: Source, parent_source: SourceFingerprint) -> bool:
    # A source may have a million files, so the cheap test comes first.
    if len(parent_source.files) != len(source.files) or source.files[0].name not in parent_source.files:
        return False
    return not row_differences(parent_source, source_fingerprint(source))


def branch_cursor(
    spec: StreamSpec, cursor: Cursor, names: list[str], parents: list[int | None], singles: int = 0
) -> Cursor:
    """Make the cursor at which a branch's stream, `spec`, begins. It has the counters of the parent's `cursor`.

    `names` are those of the parent's sources, and `parents` is the result of `parents_of`.
    """
    new_names = {
        names[parent]: source.name for source, parent in zip(spec.sources, parents, strict=True) if parent is not None
    }
    source_tokens = dict(spec.start().source_tokens)
    for old_name, tokens in cursor.source_tokens.items():
        name = new_names.get(old_name, old_name)
        source_tokens[name] = source_tokens.get(name, 0) + tokens

    bookmarks = [_carried_bookmark(cursor, parent) for parent in parents]
    if spec.reading.weighted or all(bookmark.done for bookmark in bookmarks):
        bookmarks = _none_done(bookmarks)
    address = Address(
        epoch=cursor.address.epoch,
        stage=bisect_right(spec.mixture.turns, cursor.tokens),
        block=cursor.address.block + 1,
        bookmarks=tuple(bookmarks),
    )
    start = replace(
        cursor,
        address=address,
        pack=0,
        singles=singles,
        spans=(),
        read=b"",
        begun=b"",
        images_digest="",
        source_tokens=source_tokens,
        counts=tuple(_carried_counts(cursor, parent) for parent in parents),
        counts_ahead=(),
    )
    return with_passes_ahead(spec, start)


def _carried_counts(cursor: Cursor, parent: int | None) -> Counts:
    """Return a source's counts without the rows and tokens of the cursor's block that the branch will count again."""
    if parent is None:
        return Counts()
    if not cursor.counts_ahead:
        return cursor.counts[parent]
    return cursor.counts[parent].without(cursor.counts_ahead[parent])


def with_passes_ahead(spec: StreamSpec, start: Cursor) -> Cursor:
    """Estimate how much has been trained on beyond a branch's bookmarks, for the length of its schedule."""
    passes_ahead = []
    for index, estimate in enumerate(spec.estimates):
        bookmark = _carried_bookmark(start, index)
        rows = bookmark.skip.bit_count() + sum(begun.trained_share for begun in bookmark.begun)
        passes_ahead.append(rows / max(estimate.rows, 1))
    return replace(start, passes_ahead=tuple(passes_ahead))


def _carried_bookmark(cursor: Cursor, parent: int | None) -> Bookmark:
    """Return a source's bookmark at the start of the cursor's block, set to leave out what has been trained on.

    If the cursor does not know which of its block's rows are finished, they all come again.
    """
    if parent is None or not cursor.address.bookmarks:
        return Bookmark()
    bookmark = cursor.address.bookmarks[parent]
    skip = bookmark.skip
    begun_rows = {begun.row: begun for begun in bookmark.begun}
    if cursor.spans and cursor.begun is not None:
        first_row = [0, *accumulate(cursor.spans)][parent]
        span = cursor.spans[parent]
        bits_of_all_sources = int.from_bytes(cursor.read, "little")
        skip |= (bits_of_all_sources >> first_row) % (1 << span)
        for row_in_block, length, start, stop in RowProgress.read_pieces(cursor.begun):
            row = row_in_block - first_row
            if not 0 <= row < span:
                continue
            if row not in begun_rows or begun_rows[row].length != length:
                begun_rows[row] = BegunRow(row, length, trained=())
            begun_rows[row] = begun_rows[row].with_trained(start, stop)

    stands_at_end_of_pass = not bookmark.group and not bookmark.taken
    return bookmark._replace(
        credit=0.0,
        skip_hex=f"{skip:x}",
        begun=tuple(begun for row, begun in sorted(begun_rows.items()) if not (skip >> row) & 1),
        done=bookmark.done and stands_at_end_of_pass,
    )
