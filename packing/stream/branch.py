"""Carrying each source's place over to another stream, so that nothing is replayed."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

from packing.core.stages import BatchSize
from packing.stream.cursor import Address, Bookmark, Counts, Cursor
from packing.stream.pack.block_packer import steps_from
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec, source_differences


def skip_steps(spec: StreamSpec, cursor: Cursor, packs_per_step: BatchSize, steps: int) -> Cursor:
    """Move on in the data. The meters count what was trained on, so they stay."""
    meters = {key: getattr(cursor, key) for key in ("step", "packs", "documents", "target_tokens", "source_tokens")}
    for step in islice(steps_from(replace(spec, pixels=False), cursor, packs_per_step, None), steps):
        cursor = replace(step.info.cursor, **meters)
    return cursor


def parents_of(sources: Sequence[Source], earlier: list[dict[str, Any]]) -> list[int | None]:
    """For each, the parent's source that has the same files, wherever they are now, or else the same name."""
    parents: list[int | None] = [None] * len(sources)
    for by_files, by_name in ((True, True), (True, False), (False, True)):
        for index, source in enumerate(sources):
            for number, was in enumerate(earlier):
                if parents[index] is not None or number in parents or (by_name and was["name"] != source.name):
                    continue
                alike = len(was["files"]) == len(source.files) and source.files[0].name in was["files"]
                if not by_files or (alike and not source_differences(was, source)):
                    parents[index] = number
    return parents


def branch_cursor(
    spec: StreamSpec, cursor: Cursor, names: list[str], parents: list[int | None], singles: int = 0
) -> Cursor:
    """The beginning of `spec`, with the meters of the parent's cursor. `names` are those of the parent's sources."""
    renamed = {names[at]: each.name for each, at in zip(spec.sources, parents, strict=True) if at is not None}
    source_tokens = dict(spec.start().source_tokens)
    for name, tokens in cursor.source_tokens.items():
        source_tokens[renamed.get(name, name)] = source_tokens.get(renamed.get(name, name), 0) + tokens
    address = Address(cursor.address.epoch) if spec.config.version == 1 else _address(spec, cursor, parents)
    counts = tuple(Counts() if at is None else cursor.counts[at] for at in parents)
    place = {"address": address, "pack": 0, "singles": singles, "spans": (), "read": b""}
    return replace(cursor, **place, source_tokens=source_tokens, counts=counts)  # type: ignore[arg-type]


def _address(spec: StreamSpec, cursor: Cursor, parents: list[int | None]) -> Address:
    """A split document counts as read once any of its segments has been."""
    read, firsts = int.from_bytes(cursor.read, "little"), [0, *accumulate(cursor.spans)]

    def bookmark(at: int | None) -> Bookmark:
        if at is None or not cursor.address.bookmarks:
            return Bookmark()
        own = cursor.address.bookmarks[at]
        skip = own.skip | (read >> firsts[at]) % (1 << cursor.spans[at]) if cursor.spans else own.skip
        return own._replace(credit=0.0, skip=skip, done=own.done and not own.group and not own.taken)

    bookmarks = list(map(bookmark, parents))
    if spec.config.weighted or all(each.done for each in bookmarks):
        bookmarks = [each._replace(done=False) for each in bookmarks]
    stage = bisect_right(spec.plan.turns, cursor.tokens)
    return Address(cursor.address.epoch, stage, cursor.address.block + 1, tuple(bookmarks))
