"""Where a branch begins: what its parent has left unread of each source."""

from itertools import islice

import numpy as np

from packing.stream.cursor import Cursor
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.read.blocks import Chunk
from packing.stream.spec import StreamSpec
from packing.stream.version1.plan import Origin, Plan
from packing.stream.version1.windows import Windows, read_window


def plan_of(spec: StreamSpec) -> Plan:
    assert isinstance(spec.plan, Windows)
    return spec.plan.plan


def origin_at(spec: StreamSpec, cursor: Cursor) -> Origin:
    """Reads the cursor's window again, to see which of its rows came before the cursor.

    A split document counts as read once any of its segments has been.
    """
    address = cursor.address
    window = next(plan_of(spec).windows_from(address.epoch, address.stage, None))
    read: list[list[tuple[int, int]]] = [[] for _ in spec.sources]
    for block in islice(read_window(plan_of(spec), window, spec.config.block_bytes), address.block + bool(cursor.pack)):
        chunks = block.chunks
        if block.address == address:
            origins = BlockPacker(spec)(block, cursor.singles).packs.slice(0, cursor.pack).origins
            chunks = [chunk.keeping(np.isin(chunk.rows.numbers, _rows_of(origins, chunk))) for chunk in chunks]
        for chunk in chunks:
            read[chunk.source] += _positions(chunk)
    remainders = {
        track.source.name: track.remainder.without(ranges, start)
        for track, ranges, start in zip(plan_of(spec).tracks, read, window.starts, strict=True)
    }
    return Origin(address.epoch, cursor.step, cursor.tokens, remainders)


def _rows_of(origins: np.ndarray, chunk: Chunk) -> np.ndarray:
    return origins["row"][(origins["source"] == chunk.source) & (origins["file"] == chunk.file)]


def _positions(chunk: Chunk) -> list[tuple[int, int]]:
    """One range for each run of kept rows."""
    places = chunk.position + np.append(chunk.rows.places, chunk.rows.places[-1] + 1)
    runs = np.split(chunk.kept, np.flatnonzero(np.diff(chunk.kept) > 1) + 1)
    return [(int(places[run[0]]), int(places[run[-1] + 1])) for run in runs if len(run)]
