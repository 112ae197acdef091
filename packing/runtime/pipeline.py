"""The Ray Data pipeline: read tasks make blocks, and a pool of actors tokenizes and packs them.

    read tasks ─ Block ─▶ _Packer actors ─ list of PackedBlock ─▶ (with images: _Decoder actors) ─▶ the consumer

Each value travels as a table of one row: see `envelopes.py`.
"""

import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence

import pyarrow as pa
import ray.data

from packing.core.errors import PackingError
from packing.runtime import compat
from packing.runtime.envelopes import deserialize, serialize
from packing.runtime.placement import Pool
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import BlockPacker, Blocks
from packing.stream.pack.decoding import decode_part, in_batches, largest_batch, split_into_parts
from packing.stream.pack.output import packs_table, split_into_rows
from packing.stream.pack.packed_block import PackedBlock
from packing.stream.read.mixture import ReadTask
from packing.stream.spec import StreamSpec

PIPELINE_ERRORS = (ray.exceptions.RayError, OSError)  # after these, the pipeline may be started again
_PROCESS_LOST = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.ObjectLostError)
_MAX_LOSSES = 5  # of processes, with no block between them

# These two differ, or Ray would fuse the stages and give one actor a whole read task. Together they fit one CPU.
_READ_CPUS = 0.05
_ACTOR_CPUS = 0.9
# With images, the pool's actors decode, which is most of the work, and a few more actors tokenize and pack.
_IMAGE_PACKER_CPUS = 0.04
_DECODERS_PER_PACKER = 3
_TO_ROWS_CPUS = 0.01

_MAX_EPOCHS_IN_FIRST_DATASET = 4
_MAX_EPOCHS_IN_A_DATASET = 1 << 20


def ray_blocks(
    spec: StreamSpec, start: Address, epochs: int | None, pool: Pool, wanted_packs: float = math.inf
) -> Blocks:
    """Yield the packed blocks from `start` on, in order.

    A Ray dataset is finite, so a long stream is a series of them, each four times as long as the last.
    `wanted_packs` is no limit. It sizes the first, so that a short run does not prepare what it will not reach.
    """
    # Each further dataset starts its actors anew, so the first has twice the estimate.
    dataset_epochs = min(2 * wanted_packs / max(spec.epoch.packs, 1), _MAX_EPOCHS_IN_FIRST_DATASET)
    losses = 0
    while not start.ended and (epochs is None or start.epoch < epochs):
        # Ray would run a lost read task again from its beginning, which may lie hours back. This loop goes on from the
        # last block instead.
        tasks = spec.mixture.tasks(start, epochs, dataset_epochs)
        dataset = build_block_dataset(spec, tasks, start, pool, retry_read_tasks=False)
        try:
            for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for block in _packed_blocks_in(table):
                    start = block.following
                    losses = 0
                    yield block
            dataset_epochs = min(4 * dataset_epochs, _MAX_EPOCHS_IN_A_DATASET)
        except _PROCESS_LOST:
            losses += 1
            if losses > _MAX_LOSSES:
                raise


def build_packs_dataset(spec: StreamSpec, epoch: int, pool: Pool) -> "ray.data.Dataset":
    """Build a lazy dataset with one row for each pack of an epoch, which counts from 0."""
    start = Address(epoch)
    blocks = build_block_dataset(spec, spec.mixture.tasks(start, epoch + 1, math.inf), start, pool)
    blocks.context.target_max_block_size = max(1, spec.reading.block_bytes // 2)  # or each pack would be a Ray block
    return blocks.map_batches(
        _to_rows,
        fn_args=(spec,),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=_TO_ROWS_CPUS,
        compute=ray.data.TaskPoolStrategy(size=2 * pool.most),  # or Ray would start a process for each waiting block
    )


def build_block_dataset(
    spec: StreamSpec, tasks: Sequence[ReadTask], start: Address, pool: Pool, retry_read_tasks: bool = True
) -> "ray.data.Dataset":
    """Build a lazy dataset that runs the read tasks, and has a serialized list of packed blocks in each row."""
    # `ray_remote_args` is the only way to set max_restarts and max_retries.
    warnings.filterwarnings("ignore", ".*ray_remote_args")
    # Ray compares the pool with the number of read tasks, but each task makes many blocks.
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")

    dataset = ray.data.from_arrow([serialize(task) for task in tasks])
    _configure(dataset.context, spec, pool)
    readers = 1 if pool.most <= 2 else 2  # a second reader's blocks wait in memory until the first has finished
    retries = {} if retry_read_tasks else {"max_retries": 0}
    blocks = dataset.map_batches(
        _read,
        fn_args=(spec, start),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=_READ_CPUS,
        compute=ray.data.TaskPoolStrategy(size=min(readers, len(tasks))),
        **retries,
    )
    if not spec.processor:
        return _map_on_actors(blocks, _Packer, spec, pool, _ACTOR_CPUS)
    packers = Pool(
        least=math.ceil(pool.least / _DECODERS_PER_PACKER),
        most=math.ceil(pool.most / _DECODERS_PER_PACKER),
        restart=pool.restart,
    )
    packed = _map_on_actors(blocks, _Packer, spec, packers, _IMAGE_PACKER_CPUS)
    return _map_on_actors(packed, _Decoder, spec, pool, _ACTOR_CPUS)


def _map_on_actors(
    dataset: "ray.data.Dataset", actor_class: type, spec: StreamSpec, pool: Pool, cpus: float
) -> "ray.data.Dataset":
    return dataset.map_batches(
        actor_class,
        fn_constructor_args=(spec,),
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=cpus,
        max_restarts=-1 if pool.restart else 0,
        compute=ray.data.ActorPoolStrategy(min_size=pool.least, max_size=pool.most, max_tasks_in_flight_per_actor=4),
    )


def _configure(context: "ray.data.DataContext", spec: StreamSpec, pool: Pool) -> None:
    """Make a dataset ordered, quiet and bounded. `context` is its own copy, so other datasets are not affected."""
    # The scheduler collects a task's outputs only ten times a second. Those with images are large, and come slowly.
    compat.pace_pipeline(context, waiting_outputs=2 if spec.processor else 8)
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # each table goes on as soon as it is made

    # Left alone, Ray Data runs ahead of a slow consumer until half the object store is full. With less than this,
    # the actors run dry while a reader gathers its next shuffle buffer.
    bytes_ahead = max(spec.reading.block_bytes, 1 << 16) * (48 + 8 * pool.most)
    if spec.processor:
        # Each of the three stages then has a third for itself, or the reader's files would crowd out the pixels. Half
        # of that third is for tasks in flight.
        context.op_resource_reservation_ratio = 1.0
        bytes_ahead = max(bytes_ahead, 6 * largest_batch(spec) * pool.most)
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=bytes_ahead)

    context.execution_no_progress_timeout_s = -1  # training may pause for as long as it likes
    context.enable_progress_bars = False
    context.enable_rich_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _packed_blocks_in(table: pa.Table) -> Iterator[PackedBlock]:
    for blocks in deserialize(table):
        yield from blocks


def _read(table: pa.Table, spec: StreamSpec, start: Address) -> Iterator[pa.Table]:
    """Run the read tasks in `table`, and yield each block of rows."""
    try:
        spec.credentials.apply()
        for task in deserialize(table):
            for block in spec.mixture.read(task, start):
                yield serialize(block)
    except PackingError as error:
        yield serialize(error)


class _Packer:
    """An actor that tokenizes and packs blocks of rows."""

    def __init__(self, spec: StreamSpec) -> None:
        # An actor has one CPU, and each tokenizer would start a thread for every core of the node.
        os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false")
        spec.credentials.apply()
        self.has_images = bool(spec.processor)
        self.packer = BlockPacker(spec)
        self.packer.tokenize.encoder.encode([""])  # loads the tokenizer before Ray counts this actor as ready

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        try:
            for block in deserialize(table):
                packed = self.packer(block)
                if self.has_images:  # a whole block's pixels would be too large, so it is decoded in parts
                    for parts in in_batches(split_into_parts(packed)):
                        yield serialize(parts)
                else:
                    yield serialize([packed])
        except PackingError as error:
            yield serialize(error)


class _Decoder:
    """An actor that turns the image files in parts of packed blocks into pixels."""

    def __init__(self, spec: StreamSpec) -> None:
        os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
        spec.credentials.apply()
        self.spec = spec
        assert spec.processor
        _ = spec.processor.wrapped  # loads the processor before Ray counts this actor as ready

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        parts: list[PackedBlock] = []
        try:
            for part in _packed_blocks_in(table):
                parts.append(decode_part(self.spec, part))
            yield serialize(parts)
        except PackingError as error:
            yield serialize(parts)  # those before the bad one are still trained on
            yield serialize(error)


def _to_rows(table: pa.Table, spec: StreamSpec) -> pa.Table:
    """Turn packed blocks into a table with a row for each pack, as `packing pack` writes them."""
    rows = [split_into_rows(block.packs, spec) for block in _packed_blocks_in(table)]
    return pa.concat_tables(packs_table(packs, spec.sources, bool(spec.remarks.weighted)) for packs in rows)
