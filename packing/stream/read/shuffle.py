"""One source's rows in their shuffled order, from a bookmark on, in bounded memory.

A pass takes the source's groups in a seeded order, a window at a time. Several of those are read side by side.
Their chunks gather in a shuffle buffer, and leave it in a seeded order.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from packing.core import seeded
from packing.stream.cursor import Bookmark, Shape
from packing.stream.read.blocks import Chunk, read_chunks
from packing.stream.read.sample import TokenRates
from packing.stream.read.source import Source

_REMEMBERED_BYTES = 1 << 20  # so tiny a source may be repeated thousands of times, and is read once


@dataclass(frozen=True)
class _Piece:
    """A chunk that has left the buffer. The arrays are in the order in which its rows are taken."""

    chunk: Chunk
    rows: np.ndarray
    spent: np.ndarray  # the cost of the rows before each, and of all
    due: np.ndarray  # a row is taken once this much is owed. It lies at random within the row, so none is favoured.
    progress: np.ndarray  # like `spent`, in passes
    first: int  # rows of the window before it
    last: bool  # of its window


class SourceReader:
    """A row's cost is its estimated tokens under `rates`, and without them its part of a pass."""

    def __init__(
        self,
        source: Source,
        index: int,
        seed: int | None,
        rates: TokenRates | None,
        whole_chunks: bool,
        bookmark: Bookmark,
    ) -> None:
        self.source, self.index, self.seed, self.rates, self.whole_chunks = source, index, seed, rates, whole_chunks
        self.cap = source.config.max_epochs or math.inf
        self.passes, self.group, self.taken, self.progress, self.credit, self.done, self.skip = bookmark[:7]
        self.shape, self.coming = bookmark.shape, bookmark.coming
        self.given: list[tuple[Chunk, np.ndarray]] = []  # in this block, each with its rows' ordinals
        self.span = self.bytes = 0
        self._pieces: Iterator[_Piece] | None = None
        self._piece: _Piece | None = None
        self._order: tuple[int, np.ndarray, np.ndarray] | None = None
        tiny = len(source.files) <= 16 and sum(file.size for file in source.files) <= _REMEMBERED_BYTES
        self._memory: dict[tuple[int, int, int], list[Chunk]] | None = {} if tiny and rates else None

    @property
    def bookmark(self) -> Bookmark:
        place = (self.passes, self.group, self.taken, self.progress)
        return Bookmark(*place, self.credit, self.done, self.skip, self.shape, self.coming)

    @property
    def spent(self) -> bool:
        return self.progress >= self.cap

    def begin_block(self, shape: Shape) -> None:
        self.given, self.span, self.bytes = [], 0, 0
        if not self.skip:  # else the bits stand for rows in the parent's order
            self.coming = shape

    def density(self) -> float:
        """Bytes for each unit of cost, where it stands."""
        piece = self._current()
        return piece.chunk.bytes / float(piece.spent[-1]) if piece else 0.0

    def take(self, most_bytes: int, repeat: bool) -> None:
        """The rows that its credit covers. Unless it may `repeat`, it stops once it is done."""
        most_bytes += self.bytes
        while (repeat or not self.done) and not self.spent and self.bytes < most_bytes:
            if not (piece := self._current()):
                continue
            start = self.taken - piece.first
            stop = int(np.searchsorted(piece.due, piece.spent[start] + self.credit))
            stop = min(stop, int(np.searchsorted(piece.progress, self.cap)))
            self.progress = max(self.progress, float(piece.progress[start]))
            if stop <= start:
                return
            self._give(piece, start, stop)
            if stop == len(piece.rows):
                self._piece = None
                if piece.last:
                    self._close_window()

    def _give(self, piece: _Piece, start: int, stop: int) -> None:
        new = np.arange(stop - start)
        self.credit -= float(piece.spent[stop] - piece.spent[start])
        if self.skip:
            bits = np.frombuffer((self.skip % (1 << len(new))).to_bytes(len(new) // 8 + 1, "little"), np.uint8)
            skipped = np.unpackbits(bits, count=len(new), bitorder="little") > 0
            self.credit += math.fsum(np.diff(piece.spent[start : stop + 1])[skipped])
            self.skip, new = self.skip >> len(new), new[~skipped]
        if len(new):
            new = new[np.argsort(piece.rows[start + new])]
            chunk = Chunk(self.index, piece.chunk.file, piece.chunk.rows, piece.chunk.sizes, piece.rows[start + new])
            self.given.append((chunk, self.span + new))
            self.bytes += chunk.bytes
        self.span, self.taken = self.span + stop - start, piece.first + stop
        self.progress = float(piece.progress[stop])

    def _current(self) -> _Piece | None:
        """None if it has only got past a window that has no row."""
        if not self._piece:
            self.shape = self.shape or self.coming
            self._pieces = self._pieces or self._window()
            self._piece = next(self._pieces, None)
            if not self._piece:
                self._close_window()
        return self._piece

    def _groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The window's, and the places of the pass that lie before each and after the last."""
        assert self.shape
        if not self._order or self._order[0] != self.passes:
            groups, edges = self.source.pass_order(self.passes, self.seed)
            self._order = self.passes, groups, edges - edges[0]
        _, groups, edges = self._order
        stop = self.group + self.shape.groups
        stop = stop if stop + self.shape.groups <= len(groups) else len(groups)
        return groups[self.group : stop], edges[self.group : stop + 1]

    def _close_window(self) -> None:
        groups, edges = self._groups()
        self.group, self.progress = self.group + len(groups), self.passes + int(edges[-1]) / self.source.size
        self.taken, self.shape, self._pieces = 0, None, None
        if self.group == len(self.source.groups):
            self.passes, self.group, self.done = self.passes + 1, 0, True

    def _window(self) -> Iterator[_Piece]:
        """Buffers before the bookmark are read, since parquet cannot seek, but go no further."""
        assert self.shape
        (groups, edges), first, size = self._groups(), 0, self.source.size
        begin = int(edges[0])
        for number, (buffer, places, last) in enumerate(_buffers(self._chunks(groups), self.shape.buffer_bytes)):
            end, key = int(edges[-1]) if last else begin + places, (self.source.key, self.passes, self.group, number)
            rows, given = sum(len(each.kept) for each in buffer), 0
            per_byte = max(end - begin, 1) / size / sum(each.bytes for each in buffer)
            if self.seed is not None:
                buffer[:] = [buffer[i] for i in seeded.permutation(len(buffer), self.seed, "chunks", *key)]
            buffer.reverse()
            while buffer:
                chunk, before = buffer.pop(), given
                given += len(chunk.kept)
                if first + given > self.taken:
                    progress = self.passes + (begin + (end - begin) * np.arange(before, given + 1) / rows) / size
                    arrays = self._costed(chunk, per_byte, (self.index, *key, before))
                    yield _Piece(chunk, *arrays, progress, first + before, last and not buffer)
            first, begin = first + rows, end

    def _costed(
        self, chunk: Chunk, per_byte: float, key: tuple[int | str, ...]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, within = chunk.kept, np.full(len(chunk.kept), 0.5)
        if self.seed is not None:  # the order must not follow the source's index, which a branch may change
            rows = rows[seeded.permutation(len(rows), self.seed, "rows", *key[1:])]
            within = seeded.fractions(np.arange(len(rows)), self.seed, "due", *key)
        costs = self.rates.tokens(chunk.sizes[rows]) if self.rates else chunk.sizes[rows] * per_byte
        spent = np.append(0.0, costs.cumsum())
        return rows, spent, np.full(len(rows), spent[-1] / 2) if self.whole_chunks else spent[:-1] + within * costs

    def _chunks(self, groups: np.ndarray) -> Iterator[tuple[Chunk, int]]:
        """Each with the places that it stands for."""
        assert self.shape
        chunk_bytes = self.shape.chunk_bytes
        for lanes in np.array_split(groups, max(1, len(groups) // self.shape.lanes)):
            paced = [self._lane(file, group, size, chunk_bytes) for file, group, size in lanes.tolist()]
            yield from (each[1:] for each in heapq.merge(*paced, key=lambda each: each[0]))

    def _lane(self, file: int, group: int, size: int, chunk_bytes: int) -> Iterator[tuple[float, Chunk, int]]:
        """Each chunk comes after how far through its group it lies, from 0 to 1."""
        key, done = (file, group, chunk_bytes), 0
        chunks: Iterable[Chunk] = read_chunks(self.source, self.index, *key)
        if self._memory is not None and self.passes:
            chunks = self._memory[key] = self._memory.get(key) or list(chunks)
        for chunk in chunks:
            before, done = done, int(chunk.rows.places[-1]) + 1
            # A few kept rows would hold all the others in memory.
            few = (self.source.holdout and self.source.holdout.held) or (
                self.source.selection and 4 * len(chunk.kept) < len(chunk.sizes)
            )
            yield (before + done) / 2 / size, chunk.compact() if few else chunk, done - before


def _buffers(chunks: Iterator[tuple[Chunk, int]], buffer_bytes: int) -> Iterator[tuple[list[Chunk], int, bool]]:
    """Each with its places, and whether it is the last."""
    buffer: list[Chunk] = []
    held = places = 0
    for chunk, own in chunks:
        if len(chunk.kept):
            if held >= buffer_bytes:
                yield buffer, places, False
                buffer, held, places = [], 0, 0
            buffer.append(chunk)
            held += chunk.bytes
        places += own
    if buffer:
        yield buffer, places, True
