"""One source's rows in their shuffled order, from a bookmark on, in bounded memory.

A pass takes the source's row groups in a seeded order, a window at a time. Several groups of a window are read side
by side, each in a lane. Their chunks gather in a shuffle buffer and leave it in a seeded order, and the rows of each
chunk are taken in a seeded order too. In a grouped source, the related rows of a whole buffer leave it together.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from packing.core import seeded
from packing.stream.cursor import Bookmark, WindowShape
from packing.stream.read.blocks import CHUNKS_PER_BLOCK, Chunk, read_chunks
from packing.stream.read.estimates import TokenRates
from packing.stream.read.gathering import gather_groups
from packing.stream.read.source import Source
from packing.stream.read.whole_groups import read_whole_groups

# A mixture may repeat so tiny a source thousands of times, so its chunks are kept in memory.
_TINY_SOURCE_FILES = 16
_TINY_SOURCE_BYTES = 1 << 20


@dataclass(frozen=True)
class TakenRows:
    """Rows of one chunk that a reader has given to the current block."""

    chunk: Chunk  # its kept rows are those
    ordinals: np.ndarray  # [kept rows]: the index of each among all the rows that the reader has passed in this block


@dataclass(frozen=True)
class _LanePiece:
    """Chunks that go into one buffer. There are several only where a whole group reaches from one into the next."""

    chunks: list[Chunk]  # those that keep any row
    places: int  # the places of its row group that it covers, whether their rows are kept or not
    pace: float  # how far through its row group it lies, from 0 to 1


@dataclass(frozen=True)
class _Buffer:
    """The content of one filling of the shuffle buffer."""

    chunks: list[Chunk]
    places: int
    ends_window: bool


@dataclass(frozen=True)
class _ShuffledRows:
    """Rows that have left the shuffle buffer: one chunk, or in a grouped source all of the buffer's.

    The arrays are in the order in which the rows are taken.
    """

    chunks: list[Chunk]
    owners: np.ndarray  # [rows]: the index of each one's chunk
    rows: np.ndarray  # [rows]: its index in that chunk
    cost_before: np.ndarray  # [rows + 1]: the cost of the rows before each, and last the cost of all
    due: np.ndarray  # [rows]: a row is taken once credit and `cost_before` have passed this
    progress: np.ndarray  # [rows + 1]: the source's progress before each row, and last after all, in passes
    first_row: int  # the number of the window's rows that come before these
    ends_window: bool


class _Order(NamedTuple):
    """These are as in `_ShuffledRows`."""

    owners: np.ndarray
    rows: np.ndarray
    cost_before: np.ndarray
    due: np.ndarray


class SourceReader:
    """Gives a source's rows to one block after another, as far as the credit that the mixture grants it covers them.

    A row's cost is its estimated tokens under `rates`. With no rates, it is the row's share of a pass. With
    `whole_chunks`, a chunk's rows fall due together, so blocks end between chunks.
    """

    def __init__(
        self,
        source: Source,
        index: int,
        *,
        seed: int | None,
        rates: TokenRates | None,
        whole_chunks: bool,
        bookmark: Bookmark,
        gathers_groups: bool = True,
    ) -> None:
        self.source = source
        self.index = index
        self.seed = seed
        self.rates = rates
        self.whole_chunks = whole_chunks
        self.gathers_groups = gathers_groups and source.grouping is not None
        self.max_passes = source.config.max_epochs or math.inf

        # Where the source stands: see `Bookmark`.
        self.passes = bookmark.passes
        self.group = bookmark.group
        self.taken = bookmark.taken
        self.progress = bookmark.progress
        self.credit = bookmark.credit
        self.done = bookmark.done
        self.skip = bookmark.skip
        self.begun = bookmark.begun
        self.shape = bookmark.shape
        self.next_shape = bookmark.next_shape

        # What the current block has got.
        self.block_rows: list[TakenRows] = []
        self.block_span = 0  # rows passed, whether they were taken or skipped
        self.block_bytes = 0

        self._window_chunks: Iterator[_ShuffledRows] | None = None
        self._current_chunk: _ShuffledRows | None = None
        self._pass_order: tuple[int, np.ndarray, np.ndarray] | None = None  # a pass's number, groups and edges
        self._remembered_lanes: dict[tuple[int, int, int], list[_LanePiece]] | None = None
        if rates and _is_tiny(source):
            self._remembered_lanes = {}

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(
            passes=self.passes,
            group=self.group,
            taken=self.taken,
            progress=self.progress,
            credit=self.credit,
            done=self.done,
            skip_hex=f"{self.skip:x}",
            shape=self.shape,
            next_shape=self.next_shape,
            begun=self.begun,
        )

    @property
    def exhausted(self) -> bool:
        """Whether the source has reached its max_epochs."""
        return self.progress >= self.max_passes

    def begin_block(self, shape: WindowShape) -> None:
        """Start a new block. Windows that are opened during it get `shape`."""
        self.block_rows = []
        self.block_span = 0
        self.block_bytes = 0
        if not (self.skip or self.begun):  # they count rows in the parent's order, which another shape would change
            self.next_shape = shape

    def bytes_per_cost(self) -> float:
        """Return how many bytes a unit of credit buys where the source now stands."""
        current = self._load_chunk()
        if not current:
            return 0.0
        return sum(chunk.bytes for chunk in current.chunks) / float(current.cost_before[-1])

    def take(self, max_bytes: int, repeat: bool) -> None:
        """Give the block the rows that the credit covers, up to about `max_bytes` more.

        Unless it may `repeat`, the source stops at the end of its pass.
        """
        byte_limit = self.block_bytes + max_bytes
        while (repeat or not self.done) and not self.exhausted and self.block_bytes < byte_limit:
            current = self._load_chunk()
            if not current:
                continue
            start = self.taken - current.first_row
            rows_covered = int(np.searchsorted(current.due, current.cost_before[start] + self.credit))
            rows_allowed = int(np.searchsorted(current.progress, self.max_passes))
            if self._keeps_groups_whole and 0 < rows_allowed < len(current.rows):  # the last group is finished
                rows_allowed = int(np.searchsorted(current.due, current.due[rows_allowed - 1], side="right"))
            stop = min(rows_covered, rows_allowed)
            self.progress = max(self.progress, float(current.progress[start]))
            if stop <= start:
                return
            self._give_rows(current, start, stop)
            if stop == len(current.rows):
                self._current_chunk = None
                if current.ends_window:
                    self._close_window()
                del current  # it may be a whole buffer, and the next one is about to fill

    def _give_rows(self, current: _ShuffledRows, start: int, stop: int) -> None:
        """Give the block the chunk's rows `start:stop`, but for those that a branch's parent has finished."""
        count = stop - start
        given = np.arange(count)  # counted from `start`
        self.credit -= float(current.cost_before[stop] - current.cost_before[start])
        if self.skip:
            is_skipped = _lowest_bits(self.skip, count)
            self.skip >>= count
            costs = np.diff(current.cost_before[start : stop + 1])
            self.credit += math.fsum(costs[is_skipped])  # a skipped row is free
            given = given[~is_skipped]
        if self.begun:
            for begun in self.begun:
                if begun.row < count:  # only its rest costs anything
                    cost = current.cost_before[start + begun.row + 1] - current.cost_before[start + begun.row]
                    self.credit += float(cost) * begun.trained_share
            self.begun = tuple(begun._replace(row=begun.row - count) for begun in self.begun if begun.row >= count)
        if len(given):
            # By chunk, and within each in file order, as a chunk's kept rows are.
            given = given[np.lexsort((current.rows[start + given], current.owners[start + given]))]
            for of_chunk in np.split(given, np.flatnonzero(np.diff(current.owners[start + given])) + 1):
                chunk = replace(
                    current.chunks[current.owners[start + of_chunk[0]]], kept=current.rows[start + of_chunk]
                )
                self.block_rows.append(TakenRows(chunk, ordinals=self.block_span + of_chunk))
                self.block_bytes += chunk.bytes
        self.block_span += count
        self.taken = current.first_row + stop
        self.progress = float(current.progress[stop])

    def _load_chunk(self) -> _ShuffledRows | None:
        """Return the chunk that holds the next row. If the window turns out to have none, close it and return None."""
        if not self._current_chunk:
            self.shape = self.shape or self.next_shape
            self._window_chunks = self._window_chunks or self._read_window()
            self._current_chunk = next(self._window_chunks, None)
            if not self._current_chunk:
                self._close_window()
        return self._current_chunk

    def _window_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the window's groups, [groups, 3], and their edges, [groups + 1], in places from the pass's start."""
        assert self.shape
        if not self._pass_order or self._pass_order[0] != self.passes:
            groups, edges = self.source.pass_order(self.passes, self.seed)
            self._pass_order = (self.passes, groups, edges - edges[0])
        _, groups, edges = self._pass_order
        stop = self.group + self.shape.groups
        if stop + self.shape.groups > len(groups):  # what is left would make a short window, so this one takes it in
            stop = len(groups)
        return groups[self.group : stop], edges[self.group : stop + 1]

    def _close_window(self) -> None:
        groups, edges = self._window_groups()
        self.group += len(groups)
        self.progress = self.passes + int(edges[-1]) / self.source.size
        self.taken = 0
        self.shape = None
        self._window_chunks = None
        if self.group == len(self.source.groups):
            self.passes += 1
            self.group = 0
            self.done = True

    def _read_window(self) -> Iterator[_ShuffledRows]:
        """Yield the window's chunks in shuffled order, from the one that holds the bookmark's row on.

        Earlier chunks are read too, since parquet cannot seek within a group, but go no further.
        """
        assert self.shape
        groups, edges = self._window_groups()
        pass_places = self.source.size
        buffer_start = int(edges[0])
        rows_before_buffer = 0
        for number, buffer in enumerate(_fill_buffers(self._read_lanes(groups), self.shape.buffer_bytes)):
            buffer_stop = int(edges[-1]) if buffer.ends_window else buffer_start + buffer.places
            buffer_places = buffer_stop - buffer_start
            buffer_key = (self.source.key, self.passes, self.group, number)
            chunks = buffer.chunks
            buffer_rows = sum(len(chunk.kept) for chunk in chunks)
            passes_per_byte = max(buffer_places, 1) / pass_places / sum(chunk.bytes for chunk in chunks)

            # The list is changed in place and emptied, so that each chunk is freed once its rows have been taken.
            if self.seed is not None:
                chunks[:] = [chunks[i] for i in seeded.permutation(len(chunks), self.seed, "chunks", *buffer_key)]
            chunks.reverse()
            row_stop = 0
            while chunks:
                leaving = [chunks.pop() for _ in range(len(chunks) if self.gathers_groups else 1)]
                row_start = row_stop
                row_stop += sum(len(chunk.kept) for chunk in leaving)
                if rows_before_buffer + row_stop <= self.taken:
                    continue
                # The buffer's places are spread evenly over its rows.
                places = buffer_start + buffer_places * np.arange(row_start, row_stop + 1) / buffer_rows
                order = self._order_groups if self.gathers_groups else self._order_rows
                owners, rows, cost_before, due = order(leaving, passes_per_byte, (*buffer_key, row_start))
                yield _ShuffledRows(
                    chunks=leaving,
                    owners=owners,
                    rows=rows,
                    cost_before=cost_before,
                    due=due,
                    progress=self.passes + places / pass_places,
                    first_row=rows_before_buffer + row_start,
                    ends_window=buffer.ends_window and not chunks,
                )
            leaving = []  # or it would stay in memory while the next buffer fills
            rows_before_buffer += buffer_rows
            buffer_start = buffer_stop

    def _costs(self, sizes: np.ndarray, passes_per_byte: float) -> np.ndarray:
        return self.rates.tokens(sizes) if self.rates else sizes * passes_per_byte

    def _order_groups(self, chunks: list[Chunk], passes_per_byte: float, key: tuple[int | str, ...]) -> _Order:
        """Shuffle the groups of a buffer and cost their rows. A group's rows fall due together, so no block cuts it."""
        assert self.shape
        seed_key = None if self.seed is None else (self.seed, *key)
        most_bytes = None if self._keeps_groups_whole else CHUNKS_PER_BLOCK * self.shape.chunk_bytes
        gathered = gather_groups(chunks, seed_key, most_bytes)
        cost_before = np.append(0.0, self._costs(gathered.sizes, passes_per_byte).cumsum())
        group_edges = cost_before[gathered.bounds]
        due_within_group = np.full(len(group_edges) - 1, 0.5)
        if self.seed is not None:
            due_within_group = seeded.fractions(np.arange(len(due_within_group)), self.seed, "due", self.index, *key)
        due = np.repeat(group_edges[:-1] + due_within_group * np.diff(group_edges), np.diff(gathered.bounds))
        return _Order(gathered.owners, gathered.rows, cost_before, due)

    def _order_rows(self, chunks: list[Chunk], passes_per_byte: float, key: tuple[int | str, ...]) -> _Order:
        """Shuffle one chunk's kept rows and cost them."""
        (chunk,) = chunks
        rows = chunk.kept
        due_within_row = np.full(len(rows), 0.5)
        if self.seed is not None:
            # The order is not seeded by the source's index, which a branch may change.
            rows = rows[seeded.permutation(len(rows), self.seed, "rows", *key)]
            # A row falls due at a random point of its cost, so that neither long nor short rows are favoured.
            due_within_row = seeded.fractions(np.arange(len(rows)), self.seed, "due", self.index, *key)

        costs = self._costs(chunk.sizes[rows], passes_per_byte)
        cost_before = np.append(0.0, costs.cumsum())
        if self.whole_chunks:
            due = np.full(len(rows), cost_before[-1] / 2)
        else:
            due = cost_before[:-1] + due_within_row * costs
        return _Order(np.zeros(len(rows), np.int64), rows, cost_before, due)

    def _read_lanes(self, groups: np.ndarray) -> Iterator[_LanePiece]:
        """Read the groups in rounds. Those of one round are read side by side, at the same pace."""
        assert self.shape
        chunk_bytes = self.shape.chunk_bytes
        rounds = max(1, len(groups) // self.shape.lanes)
        for round_groups in np.array_split(groups, rounds):
            lanes = [self._lane(file, group, length, chunk_bytes) for file, group, length in round_groups.tolist()]
            yield from heapq.merge(*lanes, key=lambda piece: piece.pace)

    def _lane(self, file: int, group: int, length: int, chunk_bytes: int) -> Iterable[_LanePiece]:
        pieces = self._read_lane(file, group, length, chunk_bytes)
        if self._remembered_lanes is None or not self.passes:
            return pieces
        key = (file, group, chunk_bytes)
        if key not in self._remembered_lanes:
            self._remembered_lanes[key] = list(pieces)
        return self._remembered_lanes[key]

    def _read_lane(self, file: int, group: int, length: int, chunk_bytes: int) -> Iterator[_LanePiece]:
        if self._keeps_groups_whole:
            chunks_and_stops = read_whole_groups(self.source, self.index, file, group, chunk_bytes)
        else:
            single_chunks = read_chunks(self.source, self.index, file, group, chunk_bytes)
            chunks_and_stops = (([chunk], int(chunk.rows.places[-1]) + 1) for chunk in single_chunks)

        start = 0
        for chunks, stop in chunks_and_stops:
            kept_chunks = [self._compact_if_sparse(chunk) for chunk in chunks if len(chunk.kept)]
            yield _LanePiece(kept_chunks, places=stop - start, pace=(start + stop) / 2 / length)
            start = stop

    def _compact_if_sparse(self, chunk: Chunk) -> Chunk:
        """Keep a few kept rows from holding all the others in memory."""
        selects_few = self.source.selection and 4 * len(chunk.kept) < len(chunk.sizes)
        return chunk.compact() if selects_few or self.source.gives_held_out_rows else chunk

    @property
    def _keeps_groups_whole(self) -> bool:
        return self.source.grouping is not None and self.source.grouping.whole


def _is_tiny(source: Source) -> bool:
    return len(source.files) <= _TINY_SOURCE_FILES and sum(file.size for file in source.files) <= _TINY_SOURCE_BYTES


def _lowest_bits(number: int, count: int) -> np.ndarray:
    """Return the lowest `count` bits of a number as booleans, the least significant first."""
    packed = (number % (1 << count)).to_bytes(count // 8 + 1, "little")
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little") > 0


def _fill_buffers(pieces: Iterator[_LanePiece], buffer_bytes: int) -> Iterator[_Buffer]:
    """Gather the chunks that keep any row into buffers of about `buffer_bytes`. No buffer is empty."""
    chunks: list[Chunk] = []
    held_bytes = 0
    places = 0
    for piece in pieces:
        if piece.chunks:
            # A full buffer waits for the next row: only then is it known not to be the window's last.
            if held_bytes >= buffer_bytes:
                yield _Buffer(chunks, places, ends_window=False)
                chunks = []
                held_bytes = 0
                places = 0
            chunks += piece.chunks
            held_bytes += sum(chunk.bytes for chunk in piece.chunks)
        places += piece.places
    if chunks:
        yield _Buffer(chunks, places, ends_window=True)
