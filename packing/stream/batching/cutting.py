"""Cutting packed blocks into steps, each with the cursor after it."""

from collections.abc import Iterable, Iterator

from packing.core.stages import BatchSize, value_at
from packing.core.tokens import Packs
from packing.stream.batching.steps import GlobalStep, StepInfo
from packing.stream.cursor import Address, Counts, Cursor, add_counts
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.spec import StreamSpec


def cut_steps(
    spec: StreamSpec, blocks: Iterable[PackedBlock], cursor: Cursor, packs_per_step: BatchSize
) -> Iterator[GlobalStep]:
    """Cut the packs of `blocks` into steps, from the cursor on. The first block must be the cursor's.

    An epoch's last step may be short, and is never empty.
    """
    step = _OpenStep(spec, cursor, packs_per_step)
    counts = cursor.counts
    next_pack = cursor.pack  # within the block
    for block in blocks:
        while True:
            # A full step is held until the next pack is seen: only then is it known not to end the epoch.
            if not step.free_packs and next_pack < len(block.packs):
                finished = step.finish(block, block.address, next_pack, counts, block.singles)
                yield finished
                step = _OpenStep(spec, finished.info.cursor, packs_per_step)
            if next_pack == 0:  # a cursor inside a block has counted that block already
                counts = add_counts(counts, block.counts)
            next_pack += step.take_packs(block.packs, next_pack)
            if next_pack == len(block.packs):
                break
        next_pack = 0
        if block.following.epoch > block.address.epoch:
            spec.require_yield(counts)
            if step.pieces:
                finished = step.finish(block, block.following, next_pack, counts, block.singles_after)
                yield finished
                step = _OpenStep(spec, finished.info.cursor, packs_per_step)


class _OpenStep:
    """A step that is being filled with packs."""

    def __init__(self, spec: StreamSpec, before: Cursor, packs_per_step: BatchSize) -> None:
        self.spec = spec
        self.before = before
        self.pieces: list[Packs] = []  # one from each block
        self.free_packs: int = value_at(packs_per_step, before.tokens)

    def take_packs(self, packs: Packs, start: int) -> int:
        """Take as many packs from `start` on as there is room for, and return how many that was."""
        count = min(self.free_packs, len(packs) - start)
        if count:
            self.pieces.append(packs.slice(start, start + count))
            self.free_packs -= count
        return count

    def finish(
        self, block: PackedBlock, next_address: Address, next_pack: int, counts: tuple[Counts, ...], singles: int
    ) -> GlobalStep:
        """Make the step, with a cursor that points to the pack `next_pack` of the block at `next_address`.

        `block` is the latest that has been seen. It is the one at `next_address`, unless it has ended the epoch.
        """
        before = self.before
        names = self.spec.names
        epoch = block.address.epoch
        packs = Packs.join(self.pieces)

        source_tokens = dict(before.source_tokens)
        for name, tokens in zip(names, packs.by_source(packs.lengths, len(names)), strict=True):
            source_tokens[name] = source_tokens.get(name, 0) + tokens

        epoch_part = 0.0
        if next_address.epoch == epoch and next_address.bookmarks:
            epoch_part = len(packs.ids) / max(self.spec.epoch.tokens, 1)
            if before.address.epoch == epoch:  # a branch may have found nothing left of its parent's epoch
                epoch_part += before.epoch_part

        # A branch that starts from inside a block must know which of its rows have been trained on.
        spans: tuple[int, ...] = ()
        rows_read = b""
        rows_begun = b""
        counts_ahead: tuple[Counts, ...] = ()
        packs_read = next_address.part + next_pack
        if packs_read:
            spans = block.spans
            rows_read, rows_begun = block.progress.after(packs_read)
            counts_ahead = block.counts_ahead(next_pack)

        cursor = Cursor(
            address=next_address,
            pack=next_pack,
            step=before.step + 1,
            packs=before.packs + len(packs),
            documents=before.documents + len(packs.lengths),
            target_tokens=before.target_tokens + int(packs.segment_targets.sum()),
            free_tokens=before.free_tokens + int(packs.free_tokens(self.spec.packing.seq_len).sum()),
            source_tokens=source_tokens,
            counts=counts,
            singles=singles,
            epoch_part=epoch_part,
            spans=spans,
            read=rows_read,
            begun=rows_begun,
            counts_ahead=counts_ahead,
            images_digest=block.images_digest if next_address == block.address else "",
        )
        images = int(packs.image_counts.sum())
        info = StepInfo.of(packs, len(names), epoch=epoch + 1, digest=packs.digest(), cursor=cursor, images=images)
        return GlobalStep(info, packs)
