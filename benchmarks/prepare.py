"""From files to packs on disk: `packing pack` beside the dataset preparation of TRL's SFTTrainer.

For a steady rate, each side prepares a few rows twice and then the corpus, in one process. The second small run is
its fixed cost for a dataset, and is taken off the corpus's time.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import corpora, peer
from benchmarks.common import alternate, fresh, spec_for
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.placement import Pool
from packing.runtime.pipeline import ray_blocks
from packing.storage.location import Location
from packing.stream.cursor import Address
from packing.stream.pack.output import PartWriter, packs_table


def _steady(prepare, corpus):
    """`prepare` takes a corpus and gives the function to time, which takes a folder to write to."""
    with tempfile.TemporaryDirectory() as folder:
        small = Path(folder, "small")
        small.mkdir()
        pq.write_table(pq.read_table(min(Path(corpus).glob("*.parquet"))).slice(0, 4), small / "rows.parquet")
        seconds = []
        for number, work in enumerate([prepare(str(small))] * 2 + [prepare(corpus)]):
            began = time.perf_counter()
            counts = work(Path(folder, str(number)))
            seconds.append(time.perf_counter() - began)
    return {"tokens": counts["tokens"]} | {f"{key}_per_s": counts[key] / (seconds[2] - seconds[1]) for key in counts}


def ours(corpus, actors=2):
    def work(spec, out):
        writer, pool = PartWriter(Location.of(out), spec), Pool(actors, actors, restart=False)
        counts = []
        with writer.open:
            for block in ray_blocks(spec, Address(), 1, pool):
                writer.write(packs_table(block.packs, spec.sources), "packs.parquet")
                counts.append(block.counts[0])
        return {key: sum(getattr(each, key) for each in counts) for key in ("rows", "tokens")}

    with EmbeddedRay() as ray:
        ray.start(actors)
        return _steady(lambda path: partial(work, spec_for(path)), corpus)


def trl(corpus):
    parts = peer.weightless()
    return _steady(lambda path: partial(peer.pack, path, parts=parts), corpus)


def _once(runs, corpus):
    found = alternate({"packing": lambda: fresh(ours, corpus), "TRL": lambda: fresh(trl, corpus)}, runs)
    assert found["packing"]["tokens"] == found["TRL"]["tokens"], "the sides kept other tokens"
    return found


def _at_scale(runs, corpus, part):
    """TRL gets a part of the corpus, since the whole would take it many minutes."""
    return alternate(
        {
            "packing": lambda: fresh(ours, corpus),
            "TRL": lambda: fresh(trl, part),
            "packing, 1 actor": lambda: fresh(ours, corpus, 1),
        },
        runs,
    )


def text(runs, scratch):
    return _at_scale(runs, corpora.large_text(scratch, 32), corpora.large_text(scratch, 1))


def text_once(runs, _scratch):
    return _once(runs, corpora.TEXT)


def chats(runs, scratch):
    return _at_scale(runs, corpora.large_chats(scratch, 24), corpora.large_chats(scratch, 2))


def chats_once(runs, scratch):
    return _once(runs, corpora.gsm8k(scratch))
