"""Reading a window and cutting it into blocks."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from packing.core import seeded
from packing.stream.cursor import Address
from packing.stream.pack.packers import even_paces
from packing.stream.read.blocks import CHUNKS_PER_BLOCK, Block, Chunk, read_chunks, shuffle_buffer_bytes
from packing.stream.read.source import Source
from packing.stream.version1.plan import Plan, Track, Window

_LANES = 16  # groups of one source that are open at once
_MOST_WINDOWS = 512  # in one dataset: Ray holds all of a dataset's inputs from its start


@dataclass(frozen=True)
class Windows:
    """A plan, as the rest of the stream uses it."""

    plan: Plan
    block_bytes: int
    turns: tuple[int, ...] = ()

    @property
    def passes(self) -> list[float]:
        return [track.per_epoch / track.source.size for track in self.plan.tracks]

    @property
    def extents(self) -> list[Any]:
        return self.plan.extents

    def tasks(self, start: Address, epochs: int | None, wanted: float) -> list[Any]:
        windows = self.plan.windows_from(start.epoch, start.stage, epochs)
        if math.isinf(wanted):
            return list(windows)
        count = min(math.ceil(wanted * self.plan.windows) + (start != Address()), _MOST_WINDOWS)
        return list(islice(windows, max(count, 1)))

    def read(self, task: Any, start: Address) -> Iterator[Block]:
        return (block for block in read_window(self.plan, task, self.block_bytes) if block.address >= start)

    def blocks(self, start: Address, epochs: int | None) -> Iterator[Block]:
        for window in self.plan.windows_from(start.epoch, start.stage, epochs):
            yield from self.read(window, start)


@dataclass(frozen=True)
class Span:
    """The places `start:stop` of one group, on one pass over its source."""

    file: int
    group: int
    start: int
    stop: int
    position: int  # of the group's place 0


def _passes(source: Source, start: int, stop: int, seed: int | None) -> Iterator[list[Span]]:
    """The spans between two positions, pass by pass."""
    while start < stop:
        groups, edges = source.pass_order(start // source.size, seed)
        first, last = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges[:-1], stop)
        yield [
            Span(file, group, max(start - edge, 0), min(stop - edge, size), edge)
            for (file, group, size), edge in zip(groups[first:last].tolist(), edges[first:last].tolist(), strict=True)
        ]
        start = int(edges[-1])


def read_window(plan: Plan, window: Window, block_bytes: int) -> Iterator[Block]:
    """The window's blocks: at least one, so that every window is seen to end."""
    chunk_bytes = max(1, block_bytes // CHUNKS_PER_BLOCK)
    streams = [
        _source_chunks(track, s, window.starts[s], window.stops[s], plan.seed, chunk_bytes)
        for s, track in enumerate(plan.tracks)
    ]
    buffer_bytes = shuffle_buffer_bytes(block_bytes)
    blocks = _blocks(_shuffle_buffers(_side_by_side(streams), buffer_bytes), plan, window, block_bytes)
    address, chunks = Address(window.epoch, window.index), next(blocks, [])
    for upcoming in blocks:
        following = replace(address, block=address.block + 1)
        yield Block(address, following, chunks)
        address, chunks = following, upcoming
    yield Block(address, Address(*divmod(window.epoch * plan.windows + window.index + 1, plan.windows)), chunks)


def _blocks(buffers: Iterator[list[Chunk]], plan: Plan, window: Window, block_bytes: int) -> Iterator[list[Chunk]]:
    """Each block is let go of as it leaves, so that one buffer is held and not two."""
    for number, buffer in enumerate(buffers):
        blocks = _cut_buffer(buffer, plan, (window.epoch, window.index, number), block_bytes)
        buffer.clear()
        while blocks:
            yield blocks.pop(0)


Paced = tuple[float, Chunk]  # a chunk, and how far through its stream it lies, from 0 to 1


def _side_by_side(streams: Iterable[Iterator[Paced]]) -> Iterator[Paced]:
    return heapq.merge(*streams, key=lambda paced: paced[0])


def _source_chunks(track: Track, index: int, start: int, stop: int, seed: int | None, size: int) -> Iterator[Paced]:
    source, holes = track.source, np.array(track.remainder.holes, np.int64).ravel()
    # A tiny source may be repeated thousands of times in a window. Read it once.
    repeated = stop - start > 2 * source.size and sum(file.size for file in source.files) <= 1 << 20
    memory: dict[tuple[int, int], list[Chunk]] = {}

    def group(span: Span) -> Iterable[Chunk]:
        key = (span.file, span.group)
        chunks = read_chunks(source, index, *key, size)
        if repeated and key not in memory:
            memory[key] = list(chunks)
        return memory.get(key, chunks)

    def unread(a: int, b: int) -> int:
        return b - a - (int(np.diff(holes.clip(a, b))[::2].sum()) if len(holes) else 0)

    done, total = 0, unread(start, stop)
    for spans in _passes(source, start, stop, seed):
        rounds = len(spans) if seed is None else -(-len(spans) // _LANES)
        for number in range(rounds):
            lanes = spans[number * len(spans) // rounds : (number + 1) * len(spans) // rounds]
            lanes = [span for span in lanes if unread(span.position + span.start, span.position + span.stop)]
            places = sum(unread(span.position + span.start, span.position + span.stop) for span in lanes)
            for pace, chunk in _side_by_side(_span_chunks(span, group(span), holes, unread) for span in lanes):
                yield (done + pace * places) / total, chunk
            done += places


def _span_chunks(
    span: Span, chunks: Iterable[Chunk], holes: np.ndarray, unread: Callable[[int, int], int]
) -> Iterator[Paced]:
    """`holes` are the edges of what a branch's parent has read."""
    start, stop = span.position + span.start, span.position + span.stop
    for chunk in chunks:
        places = span.position + chunk.rows.places
        inside = (places >= start) & (places < stop) & (np.searchsorted(holes, places, side="right") % 2 == 0)
        if inside[chunk.kept].any():
            first, last = places[inside][[0, -1]].tolist()
            pace = (unread(start, first) + unread(start, last + 1)) / 2 / unread(start, stop)
            yield pace, replace(chunk.keeping(inside), position=span.position)
        if places[-1] >= stop:
            return


def _shuffle_buffers(chunks: Iterator[Paced], buffer_bytes: int) -> Iterator[list[Chunk]]:
    buffer: list[Chunk] = []
    held = total = 0
    for pace, chunk in chunks:
        # A short tail would pack poorly, so the buffer before it takes it in.
        if held >= buffer_bytes and (total * (1 - pace) >= pace * buffer_bytes / 2 or held >= 2 * buffer_bytes):
            yield buffer
            buffer, held = [], 0
        buffer.append(chunk)
        size = chunk.bytes
        held, total = held + size, total + size
    if buffer:
        yield buffer


def _cut_buffer(buffer: list[Chunk], plan: Plan, key: tuple[int, ...], block_bytes: int) -> list[list[Chunk]]:
    if plan.seed is not None:
        buffer = [buffer[i] for i in seeded.permutation(len(buffer), plan.seed, "slab", *key)]  # seeds never change
        buffer.sort(key=lambda chunk: chunk.position // plan.tracks[chunk.source].source.size)  # pass by pass
    sizes = np.array([chunk.bytes for chunk in buffer])
    sources = np.array([chunk.source for chunk in buffer])
    paces = even_paces(sizes, sources)
    blocks: list[list[Chunk]] = [[] for _ in range(max(1, int(sizes.sum() / block_bytes + 0.25)))]
    for i in np.argsort(paces, kind="stable").tolist():
        blocks[int(paces[i] * len(blocks))].append(buffer[i])
    return [block for block in blocks if block]
