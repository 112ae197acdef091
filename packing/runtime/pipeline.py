"""The Ray Data pipeline: read tasks make blocks, and a pool of actors tokenizes and packs them."""

import logging
import math
import os
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from packing.core.errors import PackingError
from packing.core.tokens import offsets_of
from packing.runtime import compat
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import BlockPacker, Blocks
from packing.stream.pack.decoding import decoded, in_batches, largest_batch, parts_of
from packing.stream.pack.output import packs_table
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec

# The two differ, or Ray would fuse the stages and give one actor a whole read task. Together they fit one CPU.
_READ_CPUS, _ACTOR_CPUS = 0.05, 0.9
_MEASURING_CPUS, _DECODERS_EACH = 0.04, 3  # with images, the pool decodes, and a few more actors tokenize and pack
PIPELINE_ERRORS = (ray.exceptions.RayError, OSError)  # after which it may be started again
_LOST = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError)
_MOST_LOSSES = 5  # with no block between them
_FIRST_EPOCHS, _MOST_EPOCHS = 4, 1 << 20  # at most, in the first dataset and in any
_ALIGNMENT = 16


@dataclass(frozen=True)
class Pool:
    """How many tokenizer actors there may be."""

    least: int
    most: int
    restart: bool = True  # whether Ray restarts one that dies; it then logs a harmless error for each pool


def ray_blocks(
    spec: StreamSpec, start: Address, epochs: int | None, pool: Pool, wanted_packs: float = math.inf
) -> Blocks:
    """The packed blocks from `start` on, in order.

    `wanted_packs` is no limit. It only keeps a short run from preparing what it will not reach.
    """
    # Each further dataset starts its actors anew, so the first allows for a poor estimate.
    wanted, losses = min(2 * wanted_packs / max(spec.epoch.packs, 1), _FIRST_EPOCHS), 0
    while not start.ended and (epochs is None or start.epoch < epochs):
        # Ray would run a lost read task again from its beginning, which may lie hours back.
        dataset = block_dataset(spec, spec.plan.tasks(start, epochs, wanted), start, pool, max_retries=0)
        try:
            for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for block in _blocks_in(table):
                    start, losses = block.following, 0
                    yield block
            wanted = min(4 * wanted, _MOST_EPOCHS)
        except _LOST:
            if (losses := losses + 1) > _MOST_LOSSES:
                raise


def block_dataset(spec: StreamSpec, tasks: list[Any], start: Address, pool: Pool, **read_options: Any) -> Any:
    dataset = ray.data.from_arrow([serialize(task) for task in tasks])
    _configure(dataset.context, spec, pool)
    warnings.filterwarnings("ignore", ".*ray_remote_args")  # the only way to set max_restarts and max_retries
    readers = 1 if pool.most <= 2 else 2  # the second task's blocks wait in memory for the first's
    blocks = dataset.map_batches(
        _read,
        fn_args=(spec, start),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=_READ_CPUS,
        compute=ray.data.TaskPoolStrategy(size=min(readers, len(tasks))),
        **read_options,
    )
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # it counts read tasks, not blocks
    stages: list[tuple[type, float, int]] = [(_Packer, _ACTOR_CPUS, 1)]
    if spec.processor:
        stages = [(_Packer, _MEASURING_CPUS, _DECODERS_EACH), (_Decoder, _ACTOR_CPUS, 1)]
    for actor, cpus, divisor in stages:
        least, most = (math.ceil(each / divisor) for each in (pool.least, pool.most))
        blocks = blocks.map_batches(
            actor,
            fn_constructor_args=(spec,),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=cpus,
            max_restarts=-1 if pool.restart else 0,
            compute=ray.data.ActorPoolStrategy(min_size=least, max_size=most, max_tasks_in_flight_per_actor=4),
        )
    return blocks


def packs_dataset(spec: StreamSpec, epoch: int, pool: Pool) -> Any:
    """One row for each pack of an epoch, which counts from 0."""
    blocks = block_dataset(spec, spec.plan.tasks(Address(epoch), epoch + 1, math.inf), Address(epoch), pool)
    blocks.context.target_max_block_size = max(1, spec.config.block_bytes // 2)  # or each pack would be a Ray block
    return blocks.map_batches(
        _rows,
        fn_args=(spec.sources, bool(spec.remarks.weighted)),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0.01,
    )


def _blocks_in(table: pa.Table) -> Iterator[PackedBlock]:
    return (block for batch in deserialize(table) for block in batch)


def _rows(table: pa.Table, sources: tuple[Source, ...], weighted: bool) -> pa.Table:
    return pa.concat_tables(packs_table(block.packs, sources, weighted) for block in _blocks_in(table))


def _configure(context: Any, spec: StreamSpec, pool: Pool) -> None:
    """`context` is the dataset's own copy, so the user's other datasets are not affected."""
    # The scheduler collects a task's outputs only ten times a second. Those with images are large, and come slowly.
    compat.pace_pipeline(context, waiting_outputs=2 if spec.processor else 8)
    context.execution_options.preserve_order = True
    # Left alone, Ray Data runs ahead of a slow consumer until half the object store is full. With less than
    # this, the actors run dry while a reader gathers its next shuffle buffer.
    ahead = max(spec.config.block_bytes, 1 << 16) * (48 + 8 * pool.most)
    if spec.processor:
        # Each of the three stages then has a third for itself, or the reader's files would crowd out the pixels. Half
        # of that is for tasks in flight.
        context.op_resource_reservation_ratio = 1.0
        ahead = max(ahead, 6 * largest_batch(spec) * pool.most)
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=ahead)
    context.target_max_block_size = 1
    context.execution_no_progress_timeout_s = -1  # training may pause for as long as it likes
    context.enable_progress_bars = context.enable_rich_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _read(table: pa.Table, spec: StreamSpec, start: Address) -> Iterator[pa.Table]:
    try:
        spec.credentials.apply()
        for task in deserialize(table):
            yield from map(serialize, spec.plan.read(task, start))
    except PackingError as error:
        yield serialize(error)


class _Packer:
    def __init__(self, spec: StreamSpec) -> None:
        # An actor has one CPU, and each tokenizer would start a thread for every core of the node.
        os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false")
        spec.credentials.apply()
        self.pack = BlockPacker(spec)
        self.pack.tokenize.encoder.encode([""])  # loads the tokenizer before Ray counts this actor as ready

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        try:
            for block in map(self.pack, deserialize(table)):
                yield from map(serialize, in_batches(parts_of(block)) if self.pack.spec.processor else [[block]])
        except PackingError as error:
            yield serialize(error)


class _Decoder:
    def __init__(self, spec: StreamSpec) -> None:
        os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
        spec.credentials.apply()
        assert spec.processor
        self.spec, self.loaded = spec, spec.processor.own  # before Ray counts this actor as ready

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        done: list[PackedBlock] = []
        try:
            for part in _blocks_in(table):
                done.append(decoded(self.spec, part))
            yield serialize(done)
        except PackingError as error:
            yield from map(serialize, (done, error))


def serialize(value: Any) -> pa.Table:
    """As a table of one row, which Ray Data can neither merge nor split. Arrays are read in place at the other end.

    A user's error travels as a value too. It arrives in stream order, with no traceback, and is not retried.
    """
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(value, 5, buffer_callback=arrays.append)), *(each.raw() for each in arrays)]
    sizes = np.array([len(part) for part in parts])
    starts = _starts(sizes)
    data = pa.allocate_buffer(starts[-1])
    view = memoryview(data).cast("B")
    for start, part in zip(starts.tolist(), parts, strict=False):
        view[start : start + len(part)] = part
    return pa.table({"data": _cell(data), "sizes": _cell(pa.py_buffer(sizes))})


def deserialize(table: pa.Table) -> Iterator[Any]:
    for row in range(table.num_rows):
        data, sizes = _content(table["data"], row), np.frombuffer(_content(table["sizes"], row), np.int64)
        parts = [data.slice(*place) for place in zip(_starts(sizes).tolist(), sizes.tolist(), strict=False)]
        value = pickle.loads(parts[0], buffers=parts[1:])
        if isinstance(value, PackingError):
            raise value
        yield value


def _starts(sizes: np.ndarray) -> np.ndarray:
    return offsets_of(sizes + -sizes % _ALIGNMENT)


def _cell(data: pa.Buffer) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, data.size])), data])


def _content(cells: pa.ChunkedArray, row: int) -> pa.Buffer:
    """`cells[row]` would be a copy."""
    cell = cells.slice(row, 1).chunk(0)
    start, stop = np.frombuffer(cell.buffers()[1], np.int64, 2, 8 * cell.offset).tolist()
    return cell.buffers()[2].slice(start, stop - start)
