"""What many tests need: small corpora, and the stream made without Ray."""

import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing.config.loading import load_config
from packing.core.tokens import Packs
from packing.stream.cursor import Address, Counts
from packing.stream.local import local_blocks, steps_from
from packing.stream.read.opening import open_sources
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
public_data = pytest.mark.public_data  # TEMPORARY
PACKING = [sys.executable, "-m", "packing"]
WORDS = "the a cat dog bird sat ran flew on over under red green blue mat tree sky and then slowly".split()  # noqa: SIM905


def shared_data(name):
    """Return a file or folder of the public datasets beside the checkout, or skip the test if they are not there."""
    if not SHARED.is_dir():
        pytest.skip(f"it reads public datasets from {SHARED}, which this machine does not have")
    path = SHARED / name
    assert path.exists(), f"{path} is missing"
    return path


def sentences(count, seed=0, longest=30):
    rng = random.Random(seed)
    return [f"{i} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for i in range(count)]


def write(path, group=None, options=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group, **(options or {}))
    return str(path)


def config_of(model, *sources, train=None, run=None, **data):
    return {
        "model": model if isinstance(model, dict) else {"name": str(model), "dtype": "float32"},
        "data": {"sources": [s if isinstance(s, dict) else str(s) for s in sources], "seq_len": 64, **data},
        "train": train or {},
        "run": run or {},
    }


def spec_of(tree):
    config = load_config(tree)
    return make_spec(config.data, open_sources(config.data), load_pretrained(config))


def epoch_of(tree):
    """The first epoch's packs, and its total counts."""
    spec = spec_of(tree)
    blocks = list(local_blocks(spec, Address(), 1))
    counts = [sum(column, Counts()) for column in zip(*(block.counts for block in blocks), strict=True)]
    spec.require_yield(counts)
    return Packs.join([block.packs for block in blocks]), sum(counts, Counts())


def steps_of(spec, packs_per_step=4, epochs=1, cursor=None):
    return steps_from(spec, cursor or spec.start(), packs_per_step, epochs)


def segments_of(packs):
    """(source, file, row), ids and labels of each segment."""
    edges = packs.offsets.tolist()
    return [
        (origin, packs.ids[a:b].tolist(), packs.labels[a:b].tolist())
        for origin, a, b in zip(packs.origins.tolist(), edges, edges[1:], strict=False)
    ]


def documents_of(tree):
    """The ids and labels of each segment, in the order of the rows."""
    return [(ids, labels) for _, ids, labels in sorted(segments_of(epoch_of(tree)[0]), key=lambda each: each[0])]


def in_ci(cases, *chosen):  # TEMPORARY
    """The other cases are left to `make test-extended`."""
    assert all(each in cases for each in chosen)
    values = [(each if isinstance(each, tuple) else (each,), each in chosen) for each in cases]
    return [pytest.param(*each, marks=() if kept else pytest.mark.extended) for each, kept in values]
