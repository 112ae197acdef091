"""The stream made in this process, with no Ray. The pipeline runs the same functions."""

from collections.abc import Iterator

from packing.data.block_packer import BlockPacker, PackedBlock
from packing.data.blocks import Address, Block, read_window
from packing.data.plan import Window
from packing.data.spec import StreamSpec
from packing.stream.cursor import Cursor
from packing.stream.steps import Step, cut_steps


def blocks_of(spec: StreamSpec, window: Window, start: Address) -> Iterator[Block]:
    """Blocks before `start` are read, since parquet cannot seek, but go no further."""
    return (block for block in read_window(spec.plan, window, spec.config.block_bytes) if block.address >= start)


def local_blocks(spec: StreamSpec, start: Address, epochs: int | None) -> Iterator[PackedBlock]:
    pack = BlockPacker(spec)
    for window in spec.plan.windows_from(start.epoch, start.window, epochs):
        yield from map(pack, blocks_of(spec, window, start))


def local_steps(spec: StreamSpec, cursor: Cursor, packs_per_step: int, epochs: int | None) -> Iterator[Step]:
    return cut_steps(spec, local_blocks(spec, cursor.address, epochs), cursor, packs_per_step)
