"""Carrying each source's place over to another stream, so that a branch neither repeats nor loses a row."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice

import numpy as np

from packing.core.stages import BatchSize
from packing.stream.cursor import Address, Bookmark, Counts, Cursor, SourcePosition
from packing.stream.fingerprint import SourceFingerprint, row_differences, source_fingerprint
from packing.stream.local import steps_from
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
        source_tokens=cursor.source_tokens,
    )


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
    return replace(
        cursor,
        address=address,
        pack=0,
        singles=singles,
        spans=(),
        read=b"",
        source_tokens=source_tokens,
        counts=tuple(Counts() if parent is None else cursor.counts[parent] for parent in parents),
    )


def _carried_bookmark(cursor: Cursor, parent: int | None) -> Bookmark:
    """Return a source's bookmark at the start of the cursor's block, set to skip the rows that have been trained on.

    A split document counts as trained on once any of its segments has been.
    """
    if parent is None or not cursor.address.bookmarks:
        return Bookmark()
    bookmark = cursor.address.bookmarks[parent]
    skip = bookmark.skip
    if cursor.spans:
        first_bit = [0, *accumulate(cursor.spans)][parent]
        bits_of_all_sources = int.from_bytes(cursor.read, "little")
        skip |= (bits_of_all_sources >> first_bit) % (1 << cursor.spans[parent])
    stands_at_end_of_pass = not bookmark.group and not bookmark.taken
    return bookmark._replace(credit=0.0, skip_hex=f"{skip:x}", done=bookmark.done and stands_at_end_of_pass)
