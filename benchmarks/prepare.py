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
from benchmarks.common import in_new_process, spec_for, take_turns
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.pipeline import ray_blocks
from packing.runtime.placement import Pool
from packing.storage.location import Location
from packing.stream.cursor import Address
from packing.stream.pack.output import PartWriter, packs_table


def _time(pack_into, out):
    began = time.perf_counter()
    counts = pack_into(out)
    return time.perf_counter() - began, counts


def _steady_rates(set_up, corpus):
    """Return the tokens kept, and the rows and tokens a second.

    `set_up` takes a corpus and returns the function to time. That packs it into a folder, and counts rows and tokens.
    """
    with tempfile.TemporaryDirectory() as folder:
        few_rows = Path(folder, "small")
        few_rows.mkdir()
        first_file = min(Path(corpus).glob("*.parquet"))
        pq.write_table(pq.read_table(first_file).slice(0, 4), few_rows / "rows.parquet")
        pack_few_rows = set_up(str(few_rows))
        pack_corpus = set_up(corpus)

        pack_few_rows(Path(folder, "warm-up"))
        fixed_s, _ = _time(pack_few_rows, Path(folder, "fixed"))
        total_s, counts = _time(pack_corpus, Path(folder, "corpus"))
    seconds = total_s - fixed_s
    return {
        "tokens": counts["tokens"],
        "rows_per_s": counts["rows"] / seconds,
        "tokens_per_s": counts["tokens"] / seconds,
    }


def _pack(spec, actors, out):
    writer = PartWriter(Location.of(out), spec)
    rows = 0
    tokens = 0
    with writer.open:
        for block in ray_blocks(spec, Address(), epochs=1, pool=Pool(actors, actors, restart=False)):
            writer.write(packs_table(block.packs, spec.sources), "packs.parquet")
            rows += block.counts[0].rows
            tokens += block.counts[0].tokens
    return {"rows": rows, "tokens": tokens}


def measure_ours(corpus, actors=2):
    with EmbeddedRay() as embedded:
        embedded.start(cpus=actors)
        return _steady_rates(lambda path: partial(_pack, spec_for(path), actors), corpus)


def measure_trl(corpus):
    model, tokenizer = peer.tiny_model_and_tokenizer()
    return _steady_rates(lambda path: partial(peer.pack, path, model=model, tokenizer=tokenizer), corpus)


def _compare_on_same_corpus(runs, corpus):
    contenders = {
        "packing": partial(in_new_process, measure_ours, corpus),
        "TRL": partial(in_new_process, measure_trl, corpus),
    }
    results = take_turns(contenders, runs)
    assert results["packing"]["tokens"] == results["TRL"]["tokens"], "the two sides kept different numbers of tokens"
    return results


def _compare_at_scale(runs, corpus, part_for_trl):
    """Compare rates with TRL on a part of the corpus, since the whole would take it many minutes."""
    contenders = {
        "packing": partial(in_new_process, measure_ours, corpus),
        "TRL": partial(in_new_process, measure_trl, part_for_trl),
        "packing, 1 actor": partial(in_new_process, measure_ours, corpus, 1),
    }
    return take_turns(contenders, runs)


def text(runs, scratch):
    return _compare_at_scale(runs, corpora.large_text(scratch, files=32), corpora.large_text(scratch, files=1))


def text_once(runs, _scratch):
    return _compare_on_same_corpus(runs, corpora.TEXT)


def chats(runs, scratch):
    return _compare_at_scale(runs, corpora.large_chats(scratch, files=24), corpora.large_chats(scratch, files=2))


def chats_once(runs, scratch):
    return _compare_on_same_corpus(runs, corpora.gsm8k(scratch))
