"""From files to packs: `packing pack` beside the dataset preparation of TRL's SFTTrainer.

Each side prepares a few rows twice and then the corpus, in one process. The second small run is its fixed
cost for a dataset; the steady rate is the corpus's tokens over what the corpus takes beyond that.
"""

import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.common import DATA, MODEL, alternate, fresh


def _timed(prepare, corpus, folder, began):
    small = Path(folder, "small")
    small.mkdir()
    first = pq.read_table(min(Path(corpus).glob("*.parquet"))).slice(0, 4)
    pq.write_table(first, small / "rows.parquet")
    seconds = []
    for number, path in enumerate((small, small, corpus)):
        start = time.perf_counter()
        tokens, rows = prepare(str(path), Path(folder, str(number)))
        seconds.append(time.perf_counter() - start)
        if number == 0:
            start_up = time.perf_counter() - began
    steady = seconds[2] - seconds[1]
    return {"tokens": tokens, "tokens_per_s": tokens / steady, "rows_per_s": rows / steady, "start_up_s": start_up}


def ours(corpus, seq_len, actors=2, data=None):
    began = time.perf_counter()
    from packing.config_file import load_config
    from packing.data.blocks import Address
    from packing.data.open_sources import open_sources
    from packing.data.pretrained import load_pretrained
    from packing.data.spec import make_spec
    from packing.storage import Location
    from packing.stream.embedded import EmbeddedRay
    from packing.stream.pack_files import BlockWriter
    from packing.stream.pipeline import Pool, ray_blocks

    def config(path):
        return load_config({"model": {"name": MODEL}, "data": {"sources": [path], "seq_len": seq_len, **(data or {})}})

    def prepare(path, out):
        spec = specs[path] if path in specs else make_spec(config(path).data, open_sources(config(path).data), model)
        specs[path] = spec
        writer = BlockWriter(Location.of(out), spec.sources)
        counts = [written.counts[0] for written in ray_blocks(spec, Address(), 1, Pool(actors, actors), writer)]
        return sum(each.tokens for each in counts), sum(each.rows for each in counts)

    with EmbeddedRay() as ray, tempfile.TemporaryDirectory() as folder:
        model = load_pretrained(config(corpus))
        specs = {corpus: make_spec(config(corpus).data, open_sources(config(corpus).data), model)}
        ray.start(actors)
        return _timed(prepare, corpus, folder, began)


def trl_prepare(path, out, seq_len, processes, model, tokenizer, **options):
    import pyarrow.compute as pc
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = Dataset.from_parquet([str(file) for file in sorted(Path(path).glob("*.parquet"))], cache_dir=str(out))
    settings = SFTConfig(
        str(out),
        packing=True,
        packing_strategy="bfd_split",
        max_length=seq_len,
        dataset_num_proc=processes,
        use_cpu=True,
        bf16=False,
        report_to=[],
        **options,
    )
    packs = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer).train_dataset
    return pc.sum(pc.list_value_length(packs.data.table["input_ids"])).as_py(), len(rows)


def trl_parts():
    """The real tokenizer, and a model too small to cost anything."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    config = LlamaConfig(
        vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    return AutoModelForCausalLM.from_config(config), AutoTokenizer.from_pretrained(MODEL)


def trl(corpus, seq_len, processes, options=None):
    began = time.perf_counter()
    parts = trl_parts()
    with tempfile.TemporaryDirectory() as folder:
        return _timed(
            lambda *paths: trl_prepare(*paths, seq_len, processes, *parts, **options or {}), corpus, folder, began
        )


def text(runs, _scratch):
    """Text that is seen once, so that no tokenizer's cache of words is flattered."""
    corpus = DATA / "text"
    return alternate(
        {
            "packing": lambda: fresh(ours, corpus, 2048),
            "TRL, 2 processes": lambda: fresh(trl, corpus, 2048, 2),
            "TRL, 1 process": lambda: fresh(trl, corpus, 2048, None),
        },
        runs,
    )
