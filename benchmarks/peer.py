"""TRL, as its users call it. Run as a script, this is the whole of packing a corpus with it."""

import sys
from pathlib import Path

from benchmarks.common import MODEL


def read_rows(corpus, cache_folder):
    from datasets import Dataset

    files = [str(file) for file in sorted(Path(corpus).glob("*.parquet"))]
    return Dataset.from_parquet(files, cache_dir=str(cache_folder))


def make_trainer(model, tokenizer, rows, out, **options):
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(str(out), use_cpu=True, bf16=False, report_to=[], save_strategy="no", **options)
    return SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)


def take_step(trainer, optimizer, rows, batch_size):
    """Take one optimizer step on these of the trainer's tokenized rows, `batch_size` of them in a pass."""
    import torch

    total = 0
    for start in range(0, len(rows), batch_size):
        batch = trainer.data_collator(rows[start : start + batch_size])
        loss = trainer.compute_loss(trainer.model.train(), batch) * batch_size / len(rows)
        loss.backward()
        total += loss.item()
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    return {"loss": total}


def tiny_model_and_tokenizer():
    """Return a model too small to cost anything, and the real tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    config = LlamaConfig(
        vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    return AutoModelForCausalLM.from_config(config), AutoTokenizer.from_pretrained(MODEL)


def pack(corpus, out, model, tokenizer):
    """Pack a corpus, and count the rows read and the tokens kept."""
    import pyarrow.compute as pc

    rows = read_rows(corpus, out)
    # `bfd_split` is the strategy that loses no token.
    options = {"packing": True, "packing_strategy": "bfd_split", "max_length": 2048, "dataset_num_proc": 2}
    packs = make_trainer(model, tokenizer, rows, out, **options).train_dataset.data.table
    return {"rows": len(rows), "tokens": pc.sum(pc.list_value_length(packs["input_ids"])).as_py()}


if __name__ == "__main__":
    print(pack(sys.argv[1], sys.argv[2], *tiny_model_and_tokenizer())["tokens"])
