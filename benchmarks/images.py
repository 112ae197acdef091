"""Rows with images: pixels made a second, memory as the corpus grows tenfold, and tokens against padded batches."""

import io
import threading
import time

import numpy as np
import PIL.Image
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import alternate, fresh, spec_for
from benchmarks.memory import held_by
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.placement import Pool
from packing.runtime.pipeline import ray_blocks
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import BlockPacker

VLM = {"name": "HuggingFaceTB/SmolVLM-256M-Instruct"}
TILES = {"default": {}, "one tile": {"do_image_splitting": False, "size": {"longest_edge": 512}}}
SEQ_LEN, BATCH = 4096, 8


def corpus(scratch, rows):
    """JPEGs of 240 to 640 pixels a side, in row groups of 100. A fifth of the rows have none, and a fifth two."""
    file, rng = scratch / f"images-{rows}.parquet", np.random.default_rng(0)
    scene = PIL.Image.fromarray(rng.integers(0, 256, (400, 400, 3), np.uint8)).resize((2400, 2400))

    def picture():
        (x, y), (width, height), saved = rng.integers(0, 1700, 2), rng.integers(240, 641, 2), io.BytesIO()
        scene.crop((x, y, x + width, y + height)).save(saved, "JPEG")
        return {"bytes": saved.getvalue()}

    def row():
        count, words = rng.choice([0, 1, 1, 1, 2]), int(rng.lognormal(4, 0.8))
        turns = {"user": "<image>" * count + "What is this?", "assistant": "It is a picture. " * (words // 4 + 1)}
        return {
            "messages": [{"role": k, "content": e} for k, e in turns.items()],
            "images": [picture() for _ in range(count)],
        }

    if not file.exists():
        first = pa.Table.from_pylist([row() for _ in range(100)])
        with pq.ParquetWriter(file, first.schema) as writer:
            writer.write_table(first)
            for _ in range(rows // 100 - 1):
                writer.write_table(pa.Table.from_pylist([row() for _ in range(100)], first.schema))
    return str(file)


def through_actors(source, tiles, actors):
    """The rate is from the first pixels on."""
    spec = spec_for(source, model=VLM, seq_len=SEQ_LEN, processor_kwargs=TILES[tiles])
    held, done = [], threading.Event()

    def watch():
        while not done.wait(2):
            held.append(held_by(psutil.Process()) / 1e6)

    with EmbeddedRay() as ray:
        ray.start(actors)
        threading.Thread(target=watch, daemon=True).start()
        blocks = ray_blocks(spec, Address(), 1, Pool(actors, actors, restart=False))
        next(blocks)
        began, parts = time.perf_counter(), [(each.counts[0].images, len(held)) for each in blocks]
        seconds = time.perf_counter() - began
        done.set()
    return {
        "images_per_s": sum(images for images, _ in parts) / seconds,
        "peak_mb": max(held),
        "peak_in_first_tenth_mb": max(held[: parts[len(parts) // 10][1]]),
    }


def against_padding(source):
    spec = spec_for(source, model=VLM, seq_len=SEQ_LEN)
    blocks = [each.packs for each in map(BlockPacker(spec), spec.plan.blocks(Address(), 1))]
    lengths = np.random.default_rng(0).permutation(np.concatenate([each.lengths for each in blocks]))
    batches = lengths[: len(lengths) // BATCH * BATCH].reshape(-1, BATCH)
    fill = lengths.sum() / sum(map(len, blocks)) / SEQ_LEN
    return {"fill": fill, "tokens_saved": 1 - batches.sum() / (BATCH * batches.max(axis=1).sum())}


def images(runs, scratch):
    def actors(rows, tiles, count):
        return lambda: fresh(through_actors, corpus(scratch, rows), tiles, count)

    contenders = {"default tiles, 1 actor": actors(200, "default", 1), "one tile, 1 actor": actors(2000, "one tile", 1)}
    contenders |= {f"{rows:,} images, 2 actors": actors(rows, "one tile", 2) for rows in (3000, 30_000)}
    return alternate(contenders, runs) | alternate({"padded": lambda: against_padding(corpus(scratch, 2000))}, 1)
