"""Whether packing costs quality: a small model fine-tuned on part of GSM8K, packed and unpacked.

Both see the same rows for the same epochs, with about the same tokens in a step.
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import packing
from benchmarks.common import DATA, read_json_lines, summarize
from tests.support import config_of, epoch_of
from tests.training.ranks import Run

COLUMNS = {"prompt": "question", "completion": "answer"}
VOCAB_SIZE = 2048  # a real vocabulary would be most of the model's cost
PACKS_PER_STEP = 2


def _write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def _train_tokenizer(texts):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE, special_tokens=["</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def _pretrain_base_model(scratch, rows):
    """Train a new tokenizer and model on these rows as plain text, and return the model's folder."""
    texts = [f"{row['question']}\n{row['answer']}" for row in rows]
    untrained = scratch / "new"
    _train_tokenizer(texts).save_pretrained(untrained)
    torch.manual_seed(0)
    model_config = LlamaConfig(
        vocab_size=VOCAB_SIZE, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=2
    )
    AutoModelForCausalLM.from_config(model_config).save_pretrained(untrained)

    source = _write_rows(scratch / "text.jsonl", [{"text": text} for text in texts])
    config = config_of(untrained, source, seq_len=512, train={"packs_per_step": 4, "lr": 3e-3})
    run = Run(config, scratch / "base-run", ranks=2)
    return packing.export(run.folder, out=scratch / "base")


def _fine_tune(config, folder, packer, packs_per_step, seed):
    overrides = (f"data.packing={packer}", f"train.packs_per_step={packs_per_step}", f"data.seed={seed}")
    run = Run(config, folder, *overrides, ranks=2)
    return {"held_out_loss": run["eval_loss"][-1], "tokens_per_step": run["consumed_tokens"][-1] / len(run.metrics)}


def quality(runs, scratch):
    scratch /= "quality"
    scratch.mkdir()
    train_rows = read_json_lines(DATA / "sft/gsm8k_train.jsonl")
    test_rows = read_json_lines(DATA / "sft/gsm8k_test.jsonl")
    base = _pretrain_base_model(scratch, train_rows[2000:5000])  # rows that the fine-tunes do not see
    source = {"path": _write_rows(scratch / "0.jsonl", train_rows[:2000]), "columns": COLUMNS, "as_chat": False}
    held_out = {"path": _write_rows(scratch / "1.jsonl", test_rows[:500]), "columns": COLUMNS, "as_chat": False}
    config = config_of(base, source, seq_len=1024, eval=[held_out], train={"lr": 2e-3})

    packs, _ = epoch_of(config)
    rows_per_step = round(PACKS_PER_STEP * len(packs.lengths) / len(packs))
    contenders = {"packed": ("best_fit", PACKS_PER_STEP), "unpacked": ("none", rows_per_step)}
    results = {}
    for name, (packer, packs_per_step) in contenders.items():
        by_seed = [_fine_tune(config, scratch / f"{name}-{seed}", packer, packs_per_step, seed) for seed in range(runs)]
        results[name] = summarize(by_seed)
    return results
