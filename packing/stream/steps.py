"""Cutting packed blocks into steps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packing.data.block_packer import PackedBlock
from packing.data.blocks import Address
from packing.data.counts import add_counts
from packing.data.packs import Packs
from packing.data.spec import StreamSpec
from packing.stream.cursor import Cursor


@dataclass(frozen=True)
class StepInfo:
    """What every rank knows of a whole step."""

    epoch: int  # from 1
    packs: int
    documents: int
    tokens: int
    target_tokens: int
    target_documents: int  # segments that have a target
    source_targets: tuple[int, ...]
    squared_lengths: int  # summed over the segments, for the cost of attention
    digest: str
    cursor: Cursor  # after the step

    @property
    def number(self) -> int:
        return self.cursor.step

    @property
    def ends_epoch(self) -> bool:
        return self.cursor.address.epoch >= self.epoch


@dataclass(frozen=True)
class Step:
    info: StepInfo
    packs: Packs


def cut_steps(spec: StreamSpec, blocks: Iterable[PackedBlock], cursor: Cursor, packs_per_step: int) -> Iterator[Step]:
    """`blocks` begin with the cursor's block. An epoch's last step may be short, and is never empty."""
    held: list[Packs] = []
    counts, offset, room = cursor.counts, cursor.pack, packs_per_step

    def finish(epoch: int, address: Address, singles: int) -> Step:
        nonlocal cursor, held, room
        packs = Packs.join(held)
        targets = int(packs.segment_targets.sum())
        by_source = dict(cursor.source_tokens)
        for source, tokens in zip(spec.sources, packs.by_source(packs.lengths, len(counts)), strict=True):
            by_source[source.name] += tokens
        cursor = Cursor(
            address=address,
            pack=offset,
            step=cursor.step + 1,
            packs=cursor.packs + len(packs),
            documents=cursor.documents + len(packs.lengths),
            target_tokens=cursor.target_tokens + targets,
            source_tokens=by_source,
            counts=counts,
            singles=singles,
        )
        held, room = [], packs_per_step
        info = StepInfo(
            epoch=epoch + 1,
            packs=len(packs),
            documents=len(packs.lengths),
            tokens=len(packs.ids),
            target_tokens=targets,
            target_documents=int((packs.segment_targets > 0).sum()),
            source_targets=tuple(packs.by_source(packs.segment_targets, len(counts))),
            squared_lengths=int(packs.lengths @ packs.lengths),
            digest=packs.digest(),
            cursor=cursor,
        )
        return Step(info, packs)

    for block in blocks:
        epoch = block.address.epoch
        while True:
            # A full step is held until the next pack is seen: only then is it known not to end the epoch.
            if not room and offset < len(block.packs):
                yield finish(epoch, block.address, block.singles)
            if offset == 0:
                counts = add_counts(counts, block.counts)
            taken = min(room, len(block.packs) - offset)
            if taken:
                held.append(block.packs.slice(offset, offset + taken))
            offset, room = offset + taken, room - taken
            if offset == len(block.packs):
                break
        offset = 0
        if block.following.epoch > epoch:
            spec.require_yield(counts)
            if held:
                yield finish(epoch, block.following, block.singles_after)
