"""The stream in one process, with no Ray: packed blocks, and the steps that are cut from them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from packing.core.stages import BatchSize, value_at
from packing.stream.batching.cutting import cut_steps
from packing.stream.batching.scoring_steps import cut_scoring_steps
from packing.stream.batching.steps import GlobalStep
from packing.stream.cursor import Address, Cursor
from packing.stream.pack.block_packer import BlockPacker, Blocks, in_stages
from packing.stream.spec import StreamSpec


def local_blocks(spec: StreamSpec, start: Address, epochs: int | None) -> Blocks:
    """Read and pack the blocks from `start` on, within its stage. `in_stages` goes on to the next stage."""
    spec.credentials.apply()
    packer = BlockPacker(spec)
    return (part for block in spec.mixture.blocks(start, epochs) for part in packer.finished(packer(block)))


def steps_from(
    spec: StreamSpec,
    cursor: Cursor,
    packs_per_step: BatchSize,
    epochs: int | None,
    packed_from: Callable[[Address], Blocks] | None = None,
) -> Iterator[GlobalStep]:
    """Give the stream's steps from `cursor` on.

    `packed_from` gives the packed blocks from an address on. Without it, they are made in this process.
    """

    def blocks_from(address: Address, singles: int) -> Blocks:
        """`singles` is how many packs of one document are still due, for train.unpacked_steps."""
        if singles:
            # How such a block is packed depends on the blocks before it, so these cannot be made in parallel.
            spec.credentials.apply()
            packer = BlockPacker(spec)
            for block in spec.mixture.blocks(address, epochs):
                packed = packer(block, singles)
                address = block.following
                singles = packed.singles_after
                if address.epoch > block.address.epoch:  # an epoch's last step is short, but counts as a step
                    singles -= singles % value_at(packs_per_step, 0)
                yield from packer.finished(replace(packed, singles_after=singles))
                if not singles:
                    break
        if packed_from:
            yield from packed_from(address)
        else:
            yield from local_blocks(spec, address, epochs)

    blocks = in_stages(spec, cursor, blocks_from)
    if spec.reading.for_scoring:
        return cut_scoring_steps(spec, blocks, cursor, value_at(packs_per_step, 0))
    return cut_steps(spec, blocks, cursor, packs_per_step)
