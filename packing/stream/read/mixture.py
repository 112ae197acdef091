"""Mixing the sources' rows into blocks.

Each source is granted credit by its weight, and takes the rows that the credit covers. So every block has every
source's share, whatever the order of its rows, and a source that overshoots with a long row waits until it has paid.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from packing.core.stages import value_at
from packing.stream.cursor import Address, Bookmark, WindowShape
from packing.stream.read.blocks import CHUNKS_PER_BLOCK, IMAGE_THRIFT, Block, shuffle_buffer_bytes
from packing.stream.read.estimates import SourceEstimate, TokenRates
from packing.stream.read.forecast import forecast_reading, weight_changes
from packing.stream.read.shuffle import SourceReader
from packing.stream.read.source import Source
from packing.stream.settings import ReadSettings

_FULL_BLOCK = 0.9  # a block is full at this share of data.block_bytes
# Ray keeps a record of each block of a task, so a task has to end. But the next one reads its windows again.
_BLOCKS_PER_TASK = 1 << 17
_BUFFERS_PER_WINDOW = 2
_MAX_ROUNDS_PER_WINDOW = 16  # of lanes. Groups so small that this binds need no more shuffling than their own order.
_MAX_HELD_OUT_CHUNK_BYTES = 1 << 20
_ENDLESS_BUFFER_BYTES = 1 << 50
_SCATTERED_LANE_THRIFT = 64  # a buffer's edge divides groups in every lane, so such a source has far fewer


@dataclass(frozen=True)
class ReadTask:
    """How far one Ray read task goes. None means no limit."""

    epochs: int | None  # it stops where the epoch of this number, counted from 0, would begin
    max_blocks: int | None


@dataclass(frozen=True)
class Mixture:
    """The order in which a stream's rows are read, and where its blocks end."""

    settings: ReadSettings
    sources: tuple[Source, ...]
    estimates: tuple[SourceEstimate, ...]  # they serve only `passes`, and do not decide the blocks
    rates: tuple[TokenRates, ...]

    @cached_property
    def weighted(self) -> bool:
        """Whether these sources are mixed by weight. An evaluation's sources never are, whatever the config's."""
        return len(self.sources) > 1 and self.sources[0].config.weight is not None

    @cached_property
    def turns(self) -> tuple[int, ...]:
        """The token counts at which the weights change, and so a stage ends."""
        return weight_changes(self.sources)

    @cached_property
    def passes(self) -> list[float]:
        """The estimated number of passes over each source in the first epoch."""
        return forecast_reading(self.sources, self.estimates, epochs=1).passes

    def tasks(self, start: Address, epochs: int | None, wanted: float) -> list[ReadTask]:
        """Plan the reading of about `wanted` epochs from `start` on. `wanted` may be infinite."""
        if math.isinf(wanted):
            return [ReadTask(epochs, max_blocks=None)]
        stop_epoch = start.epoch + max(math.ceil(wanted), 1)
        if epochs:
            stop_epoch = min(stop_epoch, epochs)
        return [ReadTask(stop_epoch, max_blocks=_BLOCKS_PER_TASK)]

    def read(self, task: ReadTask, start: Address) -> Iterator[Block]:
        return islice(self.blocks(start, task.epochs), task.max_blocks)

    def blocks(self, start: Address, epochs: int | None) -> Iterator[Block]:
        """Yield the blocks from `start` on, until `epochs` epochs have ended or every source is exhausted."""
        address = start
        bookmarks = start.bookmarks
        if not bookmarks and self.weighted:
            # Only reading the earlier epochs shows where each source stands when this one begins.
            bookmarks = (Bookmark(),) * len(self.sources)
            if start.epoch:
                address = Address()
        elif not bookmarks:  # each epoch is one pass over every source
            bookmarks = (Bookmark(passes=start.epoch, progress=float(start.epoch)),) * len(self.sources)

        readers = [
            SourceReader(
                source,
                index,
                seed=self.settings.shuffle_seed,
                rates=self.rates[index] if self.weighted else None,
                whole_chunks=len(self.sources) == 1 or self._one_after_another,
                bookmark=bookmarks[index],
                gathers_groups=not self.settings.for_scoring,
            )
            for index, source in enumerate(self.sources)
        ]
        while not address.ended and (epochs is None or address.epoch < epochs):
            block = self._read_block(readers, address)
            address = block.following
            if block.address.epoch >= start.epoch:
                yield block

    @property
    def _one_after_another(self) -> bool:
        """Whether each source is read to its end before the next begins."""
        return not self.weighted and not self.settings.shuffle

    def _read_block(self, readers: list[SourceReader], address: Address) -> Block:
        for reader, shape in zip(readers, self._window_shapes[address.stage], strict=True):
            reader.begin_block(shape)
        address = replace(address, bookmarks=tuple(reader.bookmark for reader in readers))

        ends_stage, ends_epoch = self._fill_block(readers, address)

        next_stage = address.stage + 1 if ends_stage else address.stage
        if ends_epoch:
            for reader in readers:
                reader.done = False
                if not self.weighted:
                    reader.credit = 0.0
            following = Address(address.epoch + 1, next_stage, ended=not self._awaited(readers, next_stage))
        else:
            following = Address(address.epoch, next_stage, address.block + 1)
        following = replace(following, bookmarks=tuple(reader.bookmark for reader in readers))

        chunks = []
        ordinals = [np.zeros(0, np.int64)]
        rows_before = 0
        for reader in readers:
            for taken in reader.block_rows:
                # The token cache is keyed by whole chunks. Without it, only the kept rows need to travel.
                chunks.append(taken.chunk if self.settings.cache_dir else taken.chunk.compact())
                ordinals.append(rows_before + taken.ordinals)
            rows_before += reader.block_span
        spans = tuple(reader.block_span for reader in readers)
        return Block(address, following, chunks, spans, np.concatenate(ordinals))

    def _fill_block(self, readers: list[SourceReader], address: Address) -> tuple[bool, bool]:
        """Grant credit in rounds until the block is full. Return whether it ends its stage, and whether its epoch."""
        block_bytes = self.settings.block_bytes
        tokens_left = math.inf if address.turn_in is None else float(address.turn_in)
        size = 0
        boost = 1
        awaited = self._awaited(readers, address.stage)
        while awaited and size < _FULL_BLOCK * block_bytes and tokens_left > 0:
            weights = self._current_weights(readers, address.stage)
            if not weights:  # all the sources that are left belong to later stages
                return True, False

            # The credit that should just fill the block, going by the rows at which the sources stand.
            bytes_per_credit = math.fsum(weight * reader.bytes_per_cost() for reader, weight in weights.items())
            credit = min(boost * (block_bytes - size) / (bytes_per_credit or block_bytes), tokens_left)
            for reader, weight in weights.items():
                reader.credit += weight * credit
                reader.take(block_bytes, repeat=False)

            if self.weighted:
                if not self._awaited(readers, address.stage):
                    # The epoch has ended. The others go only as far as the last source to reach its end has gone.
                    unused = min([credit, *(max(reader.credit / weights[reader], 0) for reader in awaited)])
                    for reader, weight in weights.items():
                        reader.credit -= weight * unused
                for reader in weights:
                    reader.take(block_bytes, repeat=True)

            size_before = size
            size = sum(reader.block_bytes for reader in readers)
            tokens_left -= credit
            boost = 1 if size > size_before else 2 * boost  # if nothing was taken, the next row is longer than a block
            awaited = self._awaited(readers, address.stage)
        return address.turn_in is not None, not awaited

    def _awaited(self, readers: list[SourceReader], stage: int) -> list[SourceReader]:
        """List the sources that must yet finish a pass, in this stage or a later one, for the epoch to end."""
        weight_to_come = self._stage_weights[stage:].sum(axis=0)
        return [reader for reader in readers if weight_to_come[reader.index] and not (reader.done or reader.exhausted)]

    def _current_weights(self, readers: list[SourceReader], stage: int) -> dict[SourceReader, float]:
        """Return the share of the credit that each source gets now. Sources that get none are left out."""
        if not self.weighted:
            unfinished = self._awaited(readers, stage)
            if self._one_after_another:
                unfinished = unfinished[:1]
            # Each goes by what is left of its pass, so that all reach their ends together.
            return {
                reader: max(min(reader.passes + 1, reader.max_passes) - reader.progress, 1e-9) for reader in unfinished
            }
        weights = {
            reader: weight
            for reader, weight in zip(readers, self._stage_weights[stage].tolist(), strict=True)
            if weight and not reader.exhausted
        }
        total = math.fsum(weights.values())
        return {reader: weight / total for reader, weight in weights.items()}

    @cached_property
    def _stage_weights(self) -> np.ndarray:
        """[stages, sources]. Sources with no weights have one stage, in which each weighs its size in bytes."""
        if not self.weighted:
            pairs = zip(self.rates, self.sources, strict=True)
            return np.array([[max(rates.place_bytes * source.size, 1) for rates, source in pairs]])
        stage_starts = (0, *self.turns)
        return np.array(
            [[value_at(source.config.weight, start) for source in self.sources] for start in stage_starts], float
        )

    @cached_property
    def _window_shapes(self) -> list[list[WindowShape]]:
        """For each stage, the shape of each source's windows."""
        shapes = []
        for weights in self._stage_weights.tolist():
            total = math.fsum(weights)
            shapes.append([self._window_shape(index, weight / total) for index, weight in enumerate(weights)])
        return shapes

    def _window_shape(self, index: int, share: float) -> WindowShape:
        """Give a source its `share` of the lanes and of the shuffle buffer, which all sources divide between them."""
        source = self.sources[index]
        settings = self.settings
        share = max(share, 1 / 2 / len(self.sources))  # even a rare source is shuffled
        is_scattered = source.grouping is not None and source.grouping.scattered
        if is_scattered:  # only rows that meet in the buffer can be gathered
            share = 1
        if source.images:
            share /= IMAGE_THRIFT
        lanes = math.ceil(share * settings.shuffle_groups) if settings.shuffle else 1
        if is_scattered:
            lanes = math.ceil(lanes / _SCATTERED_LANE_THRIFT)

        chunk_bytes = max(1, settings.block_bytes // CHUNKS_PER_BLOCK)
        shared_buffer_bytes = shuffle_buffer_bytes(settings.block_bytes) if settings.shuffle else settings.block_bytes
        if is_scattered and source.grouping and source.grouping.whole:  # see whole_groups.py
            return WindowShape(len(source.groups), lanes, chunk_bytes, buffer_bytes=_ENDLESS_BUFFER_BYTES)
        if source.holdout and source.holdout.held:
            # Few rows of a chunk are kept, and filling a whole buffer could take a thousand times the reading.
            chunk_bytes = min(math.ceil(chunk_bytes / source.holdout.share), _MAX_HELD_OUT_CHUNK_BYTES)
            shared_buffer_bytes = settings.block_bytes

        group_bytes = max(self.rates[index].place_bytes * source.size / len(source.groups), 1)
        groups_to_fill_buffers = math.ceil(_BUFFERS_PER_WINDOW * share * shared_buffer_bytes / group_bytes)
        groups = min(max(lanes, groups_to_fill_buffers), len(source.groups))
        if not source.grouping:
            groups = min(groups, _MAX_ROUNDS_PER_WINDOW * lanes)
        return WindowShape(groups, lanes, chunk_bytes, buffer_bytes=math.ceil(share * shared_buffer_bytes))
