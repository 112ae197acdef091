"""The stream made in this process, with no Ray. The pipeline runs the same functions."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from packing.data.block_packer import BlockPacker, PackedBlock
from packing.data.blocks import Address, Block, read_window
from packing.data.plan import Window
from packing.data.spec import StreamSpec
from packing.stream.cursor import Cursor
from packing.stream.steps import Step, cut_steps


def blocks_of(spec: StreamSpec, window: Window, start: Address) -> Iterator[Block]:
    """Blocks before `start` are read, since parquet cannot seek, but go no further."""
    spec.credentials.apply()
    return (block for block in read_window(spec.plan, window, spec.config.block_bytes) if block.address >= start)


def _raw_blocks(spec: StreamSpec, start: Address, epochs: int | None) -> Iterator[Block]:
    for window in spec.plan.windows_from(start.epoch, start.window, epochs):
        yield from blocks_of(spec, window, start)


def local_blocks(spec: StreamSpec, start: Address, epochs: int | None) -> Iterator[PackedBlock]:
    return map(BlockPacker(spec), _raw_blocks(spec, start, epochs))


def steps_from(
    spec: StreamSpec,
    cursor: Cursor,
    packs_per_step: int,
    epochs: int | None,
    packed_from: Callable[[Address], Iterator[PackedBlock]] | None = None,
) -> Iterator[Step]:
    """`packed_from` gives the blocks from an address on; by default they are made here."""

    def blocks() -> Iterator[PackedBlock]:
        # How a block of the unpacked steps is packed depends on those before it, so these cannot run in parallel.
        address, singles, pack = cursor.address, cursor.singles, BlockPacker(spec)
        for block in _raw_blocks(spec, address, epochs) if singles else ():
            packed = pack(block, singles)
            address, singles = block.following, packed.singles_after
            if address.epoch > block.address.epoch:  # an epoch's last step is short, but is a step
                singles -= singles % packs_per_step
            yield replace(packed, singles_after=singles)
            if not singles:
                break
        yield from packed_from(address) if packed_from else local_blocks(spec, address, epochs)

    return cut_steps(spec, blocks(), cursor, packs_per_step)
