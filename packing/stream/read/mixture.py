"""Mixing the sources' rows into blocks.

Each source is given credit by its weight, and takes the rows that this covers. So every block has every source's share,
whatever the order of its rows, and a source that overshoots with a long row waits until it has paid for it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from packing.config.schema import DataConfig
from packing.core.stages import value_at
from packing.core.tokens import offsets_of
from packing.stream.cursor import Address, Bookmark, Shape
from packing.stream.read.blocks import CHUNKS_PER_BLOCK, IMAGE_THRIFT, Block, shuffle_buffer_bytes
from packing.stream.read.forecast import forecast, turns_of
from packing.stream.read.sample import Estimate, TokenRates
from packing.stream.read.shuffle import SourceReader
from packing.stream.read.source import Source

_FULL = 0.9  # of data.block_bytes
_TASK_BLOCKS = 1 << 17  # Ray keeps a record of each. The next task has to read its windows again, so they are many.
_WINDOW_BUFFERS = 2
_MOST_ROUNDS = 16  # of lanes in a window. Groups that are this small need no more shuffle than their own order.
_HELD_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Mixture:
    config: DataConfig
    sources: tuple[Source, ...]
    estimates: tuple[Estimate, ...]
    rates: tuple[TokenRates, ...]

    @cached_property
    def weighted(self) -> bool:
        return len(self.sources) > 1 and self.sources[0].config.weight is not None

    @cached_property
    def turns(self) -> tuple[int, ...]:
        return turns_of(self.sources)

    @cached_property
    def passes(self) -> list[float]:
        return forecast(self.sources, self.estimates, epochs=1).passes

    @property
    def extents(self) -> list[Any]:
        return [each.to_json() for each in self.rates]

    def tasks(self, start: Address, epochs: int | None, wanted: float) -> list[Any]:
        if math.isinf(wanted):
            return [(epochs, None)]
        return [(min(start.epoch + max(math.ceil(wanted), 1), epochs or math.inf), _TASK_BLOCKS)]

    def read(self, task: Any, start: Address) -> Iterator[Block]:
        return islice(self.blocks(start, task[0]), task[1])

    def blocks(self, start: Address, epochs: int | None) -> Iterator[Block]:
        # Without weights, an epoch begins with a pass. With them, only reading the earlier epochs shows where.
        passes = 0 if self.weighted else start.epoch
        bookmarks = start.bookmarks or (Bookmark(passes, progress=float(passes)),) * len(self.sources)
        address = Address() if start.epoch and self.weighted and not start.bookmarks else start
        seed, alone = self.config.seed if self.config.shuffle else None, len(self.sources) == 1 or self._one_by_one
        readers = [
            SourceReader(source, s, seed, self.rates[s] if self.weighted else None, alone, bookmarks[s])
            for s, source in enumerate(self.sources)
        ]
        while not address.ended and (epochs is None or address.epoch < epochs):
            block = self._block(readers, address)
            address = block.following
            if block.address.epoch >= start.epoch:
                yield block

    @property
    def _one_by_one(self) -> bool:
        return not self.weighted and not self.config.shuffle

    def _block(self, readers: list[SourceReader], address: Address) -> Block:
        for reader, shape in zip(readers, self._shapes[address.stage], strict=True):
            reader.begin_block(shape)
        address = replace(address, bookmarks=tuple(each.bookmark for each in readers))
        turned, ends_epoch = self._fill(readers, address)
        following = Address(address.epoch, address.stage + turned, address.block + 1)
        if ends_epoch:
            for reader in readers:
                reader.done, reader.credit = False, reader.credit if self.weighted else 0.0
            following = Address(address.epoch + 1, following.stage, ended=not self._awaited(readers, following.stage))
        following = replace(following, bookmarks=tuple(each.bookmark for each in readers))
        spans = tuple(each.span for each in readers)
        given = [
            (*each, first) for r, first in zip(readers, offsets_of(np.array(spans)), strict=False) for each in r.given
        ]
        chunks = [chunk if self.config.cache_dir else chunk.compact() for chunk, *_ in given]
        ordinals = np.concatenate([np.zeros(0, np.int64), *(first + own for _, own, first in given)])
        return Block(address, following, chunks, spans, ordinals)

    def _fill(self, readers: list[SourceReader], address: Address) -> tuple[bool, bool]:
        """Returns whether the stage ends with this block, and whether the epoch does."""
        block_bytes, stage = self.config.block_bytes, address.stage
        left = math.inf if address.turn_in is None else float(address.turn_in)  # tokens
        size, boost = 0, 1
        while (awaited := self._awaited(readers, stage)) and size < _FULL * block_bytes and left > 0:
            if not (weights := self._weights(readers, stage)):  # all that are left belong to later stages
                return True, False
            density = math.fsum(weight * reader.density() for reader, weight in weights.items())
            amount = min(boost * (block_bytes - size) / (density or block_bytes), left)
            for reader, weight in weights.items():
                reader.credit += weight * amount
                reader.take(block_bytes, repeat=False)
            if self.weighted:
                if not self._awaited(readers, stage):  # the others go only as far as the last to reach its end
                    spare = min([amount, *(max(each.credit / weights[each], 0) for each in awaited)])
                    for reader, weight in weights.items():
                        reader.credit -= weight * spare
                for reader in weights:
                    reader.take(block_bytes, repeat=True)
            before, size, left = size, sum(each.bytes for each in readers), left - amount
            boost = 1 if size > before else 2 * boost  # the next row is longer than a block
        return address.turn_in is not None, not awaited

    def _awaited(self, readers: list[SourceReader], stage: int) -> list[SourceReader]:
        """Those that the epoch still waits for, in this stage or a later one."""
        wanted = self._stage_weights[stage:].sum(axis=0)
        return [each for each in readers if wanted[each.index] and not each.done and not each.spent]

    def _weights(self, readers: list[SourceReader], stage: int) -> dict[SourceReader, float]:
        if not self.weighted:  # so that all reach their ends together
            unread = self._awaited(readers, stage)[: 1 if self._one_by_one else None]
            return {each: max(min(each.passes + 1, each.cap) - each.progress, 1e-9) for each in unread}
        weights = {r: w for r, w in zip(readers, self._stage_weights[stage].tolist(), strict=True) if w and not r.spent}
        total = math.fsum(weights.values())
        return {reader: weight / total for reader, weight in weights.items()}

    @cached_property
    def _stage_weights(self) -> np.ndarray:
        """[stage, source]"""
        if not self.weighted:
            return np.array([[max(r.place_bytes * s.size, 1) for r, s in zip(self.rates, self.sources, strict=True)]])
        return np.array([[value_at(each.config.weight, at) for each in self.sources] for at in (0, *self.turns)], float)

    @cached_property
    def _shapes(self) -> list[list[Shape]]:
        """[stage][source]. The sources divide the lanes and the shuffle buffer by their shares."""
        block_bytes, stages = self.config.block_bytes, self._stage_weights.tolist()

        def shape(source: Source, rates: TokenRates, share: float) -> Shape:
            share = max(share, 1 / 2 / len(self.sources)) / (IMAGE_THRIFT if source.images else 1)
            held = source.holdout.share if source.holdout and source.holdout.held else None
            lanes = math.ceil(share * self.config.shuffle_groups) if self.config.shuffle else 1
            # Filling a whole buffer with held-out rows would take a thousand times the reading.
            whole = shuffle_buffer_bytes(block_bytes) if self.config.shuffle and not held else block_bytes
            group_bytes = max(rates.place_bytes * source.size / len(source.groups), 1)
            groups = min(max(lanes, math.ceil(_WINDOW_BUFFERS * share * whole / group_bytes)), _MOST_ROUNDS * lanes)
            chunk_bytes = max(1, block_bytes // CHUNKS_PER_BLOCK)
            chunk_bytes = min(math.ceil(chunk_bytes / held), _HELD_CHUNK_BYTES) if held else chunk_bytes
            return Shape(min(groups, len(source.groups)), lanes, chunk_bytes, math.ceil(share * whole))

        shares = [[each / math.fsum(weights) for each in weights] for weights in stages]
        return [list(map(shape, self.sources, self.rates, each)) for each in shares]
