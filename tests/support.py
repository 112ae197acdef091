"""What many tests need: small corpora, and the stream made without Ray."""

import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing.api.load_config import load_config
from packing.core.tokens import Packs
from packing.stream.cursor import Address, Counts
from packing.stream.local import local_blocks, steps_from
from packing.stream.read.opening import open_sources
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
NO_SHARED_DATA = f"it reads public datasets from {SHARED}, which this machine does not have"
PACKING = [sys.executable, "-m", "packing"]
WORDS = "the a cat dog bird sat ran flew on over under red green blue mat tree sky and then slowly".split()  # noqa: SIM905


def shared_data(name):
    """Return a file or folder of the public datasets beside the checkout, or skip the test if they are not there."""
    if not SHARED.is_dir():
        pytest.skip(NO_SHARED_DATA)
    path = SHARED / name
    assert path.exists(), f"{path} is missing"
    return path


def sentences(count, seed=0, longest=30):
    """Make texts that all differ: each is its number, then up to `longest` random words."""
    rng = random.Random(seed)
    return [f"{i} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for i in range(count)]


def write(path, group=None, options=None, **columns):
    """Write a parquet file with `group` rows to a row group, and return its path as a string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group, **(options or {}))
    return str(path)


def config_of(model, *sources, train=None, run=None, **data):
    """Make a config tree. `model` is a folder or the whole model section, and other keywords are keys of `data`."""
    if not isinstance(model, dict):
        model = {"name": str(model), "dtype": "float32"}
    listed_sources = [source if isinstance(source, dict) else str(source) for source in sources]
    return {
        "model": model,
        "data": {"sources": listed_sources, "seq_len": 64, **data},
        "train": train or {},
        "run": run or {},
    }


def spec_of(tree):
    config = load_config(tree)
    return make_spec(config.data, open_sources(config.data), load_pretrained(config))


def epoch_of(tree):
    """Return the first epoch's packs, and its counts summed over the sources."""
    spec = spec_of(tree)
    blocks = list(local_blocks(spec, Address(), 1))
    counts = [sum(column, Counts()) for column in zip(*(block.counts for block in blocks), strict=True)]
    spec.require_yield(counts)
    return Packs.join([block.packs for block in blocks]), sum(counts, Counts())


def steps_of(spec, packs_per_step=4, epochs=1, cursor=None):
    return steps_from(spec, cursor or spec.start(), packs_per_step, epochs)


def segments_of(packs):
    """List the origin (source, file, row), the ids and the labels of each segment."""
    edges = packs.offsets.tolist()
    return [
        (origin, packs.ids[start:stop].tolist(), packs.labels[start:stop].tolist())
        for origin, start, stop in zip(packs.origins.tolist(), edges[:-1], edges[1:], strict=True)
    ]


def documents_of(tree):
    """List the ids and the labels of each segment of the first epoch, in the order of the rows."""
    packs, _ = epoch_of(tree)
    segments = sorted(segments_of(packs), key=lambda segment: segment[0])
    return [(ids, labels) for _, ids, labels in segments]
