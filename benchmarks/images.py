"""Rows with images: images made a second, memory as the corpus grows tenfold, and tokens against padded batches."""

import io
import threading
import time

import numpy as np
import PIL.Image
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import in_new_process, spec_for, take_turns
from benchmarks.memory import memory_of_process_tree
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.pipeline import ray_blocks
from packing.runtime.placement import Pool
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import BlockPacker

VLM = {"name": "HuggingFaceTB/SmolVLM-256M-Instruct"}
TILES = {"default": {}, "one tile": {"do_image_splitting": False, "size": {"longest_edge": 512}}}
SEQ_LEN = 4096
PADDED_BATCH_SIZE = 8
ROWS_PER_GROUP = 100


def _random_jpeg(scene, rng):
    """Crop a picture of 240 to 640 pixels a side from the scene."""
    left, top = rng.integers(0, 1700, 2)
    width, height = rng.integers(240, 641, 2)
    encoded = io.BytesIO()
    scene.crop((left, top, left + width, top + height)).save(encoded, "JPEG")
    return {"bytes": encoded.getvalue()}


def _random_row(scene, rng):
    """Make a chat. A fifth of them have no image, and a fifth have two."""
    image_count = rng.choice([0, 1, 1, 1, 2])
    words = int(rng.lognormal(4, 0.8))
    return {
        "messages": [
            {"role": "user", "content": "<image>" * image_count + "What is this?"},
            {"role": "assistant", "content": "It is a picture. " * (words // 4 + 1)},
        ],
        "images": [_random_jpeg(scene, rng) for _ in range(image_count)],
    }


def write_corpus(scratch, rows):
    """Write a parquet file of chats about JPEGs, unless it is there, and return its path."""
    file = scratch / f"images-{rows}.parquet"
    if file.exists():
        return str(file)
    rng = np.random.default_rng(0)
    scene = PIL.Image.fromarray(rng.integers(0, 256, (400, 400, 3), np.uint8)).resize((2400, 2400))

    def make_row_group(schema=None):
        return pa.Table.from_pylist([_random_row(scene, rng) for _ in range(ROWS_PER_GROUP)], schema)

    first_group = make_row_group()
    with pq.ParquetWriter(file, first_group.schema) as writer:
        writer.write_table(first_group)
        for _ in range(rows // ROWS_PER_GROUP - 1):
            writer.write_table(make_row_group(first_group.schema))
    return str(file)


def through_actors(source, tiles, actors):
    """Measure the pipeline's rate from its first block on, and its memory every two seconds."""
    spec = spec_for(source, model=VLM, seq_len=SEQ_LEN, processor_kwargs=TILES[tiles])
    readings_mb = []
    finished = threading.Event()

    def watch_memory():
        while not finished.wait(2):
            readings_mb.append(memory_of_process_tree(psutil.Process()) / 1e6)

    image_count = 0
    readings_by_block = []  # how many readings there were when each block came
    with EmbeddedRay() as embedded:
        embedded.start(cpus=actors)
        threading.Thread(target=watch_memory, daemon=True).start()
        blocks = ray_blocks(spec, Address(), epochs=1, pool=Pool(actors, actors, restart=False))
        next(blocks)
        began = time.perf_counter()
        for block in blocks:
            image_count += block.counts[0].images
            readings_by_block.append(len(readings_mb))
        seconds = time.perf_counter() - began
        finished.set()
    readings_in_first_tenth = readings_by_block[len(readings_by_block) // 10]
    return {
        "images_per_s": image_count / seconds,
        "peak_mb": max(readings_mb),
        "peak_in_first_tenth_mb": max(readings_mb[:readings_in_first_tenth]),
    }


def against_padding(source):
    """Measure how full the packs are, and what share of padded batches of the same rows would be padding."""
    spec = spec_for(source, model=VLM, seq_len=SEQ_LEN)
    pack_block = BlockPacker(spec)
    packs_by_block = [pack_block(block).packs for block in spec.mixture.blocks(Address(), epochs=1)]
    pack_count = sum(len(packs) for packs in packs_by_block)
    lengths = np.random.default_rng(0).permutation(np.concatenate([packs.lengths for packs in packs_by_block]))

    batch_count = len(lengths) // PADDED_BATCH_SIZE
    batches = lengths[: batch_count * PADDED_BATCH_SIZE].reshape(batch_count, PADDED_BATCH_SIZE)
    padded_tokens = PADDED_BATCH_SIZE * batches.max(axis=1).sum()
    return {"fill": lengths.sum() / pack_count / SEQ_LEN, "tokens_saved": 1 - batches.sum() / padded_tokens}


def images(runs, scratch):
    def contender(rows, tiles, actors):
        return lambda: in_new_process(through_actors, write_corpus(scratch, rows), tiles, actors)

    pipelines = {
        "default tiles, 1 actor": contender(200, "default", actors=1),
        "one tile, 1 actor": contender(2000, "one tile", actors=1),
        "3,000 images, 2 actors": contender(3000, "one tile", actors=2),
        "30,000 images, 2 actors": contender(30_000, "one tile", actors=2),
    }
    padding = {"padded": lambda: against_padding(write_corpus(scratch, 2000))}
    return take_turns(pipelines, runs) | take_turns(padding, runs=1)
