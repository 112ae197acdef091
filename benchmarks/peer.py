"""TRL, as its users call it. Run as a script, this is the whole of packing a corpus with it."""

import sys
from pathlib import Path

from benchmarks.common import MODEL


def rows_of(corpus, out):
    from datasets import Dataset

    return Dataset.from_parquet([str(file) for file in sorted(Path(corpus).glob("*.parquet"))], cache_dir=str(out))


def trainer(model, tokenizer, rows, out, **options):
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(str(out), use_cpu=True, bf16=False, report_to=[], save_strategy="no", **options)
    return SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)


def weightless():
    """A model too small to cost anything, and the real tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    config = LlamaConfig(
        vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    return AutoModelForCausalLM.from_config(config), AutoTokenizer.from_pretrained(MODEL)


def pack(corpus, out, parts):
    """The rows read and the tokens kept. `bfd_split` is the strategy that loses no token."""
    import pyarrow.compute as pc

    rows = rows_of(corpus, out)
    options = {"packing": True, "packing_strategy": "bfd_split", "max_length": 2048, "dataset_num_proc": 2}
    packs = trainer(*parts, rows, out, **options).train_dataset.data.table
    return {"rows": len(rows), "tokens": pc.sum(pc.list_value_length(packs["input_ids"])).as_py()}


if __name__ == "__main__":
    print(pack(sys.argv[1], sys.argv[2], weightless())["tokens"])
