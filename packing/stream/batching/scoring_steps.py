"""Cutting packed blocks into the steps of `score`, which saves its progress a whole block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from packing.core.tokens import Packs
from packing.stream.batching.steps import GlobalStep, StepInfo
from packing.stream.cursor import Cursor, add_counts
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.spec import StreamSpec


def cut_scoring_steps(
    spec: StreamSpec, blocks: Iterable[PackedBlock], cursor: Cursor, packs_per_step: int
) -> Iterator[GlobalStep]:
    """Cut one epoch into steps, from the beginning of the cursor's block.

    A step's cursor stands after the last block whose packs all lie in that step or in earlier ones.
    """
    pieces: list[Packs] = []
    free_packs = packs_per_step
    counts = cursor.counts

    def make_step() -> GlobalStep:
        packs = Packs.join(pieces)
        return GlobalStep(StepInfo.of(packs, len(spec.names), epoch=1, digest="", cursor=cursor), packs)

    for block in blocks:
        next_pack = 0
        while next_pack < len(block.packs):
            if not free_packs:  # a full step has waited until now, since the last one must carry the epoch's end
                yield make_step()
                pieces = []
                free_packs = packs_per_step
            pieces.append(block.packs.slice(next_pack, next_pack + free_packs))
            next_pack += len(pieces[-1])
            free_packs -= len(pieces[-1])
        counts = add_counts(counts, block.counts)
        if not block.following.part:  # a block with images comes in parts
            cursor = replace(cursor, address=block.following, counts=counts)

    if pieces:
        yield make_step()
    else:
        spec.require_yield(counts)
