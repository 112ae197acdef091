"""LoRA in a run: added tokens, resuming, both exports, and bfloat16."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import packing
from tests.formats.chats import TOKENS, chat_config
from tests.model.tiny import tiny_model
from tests.support import steps_of
from tests.training.ranks import Run, weights_of
from tests.training.reference import mean_loss

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("tied", "sharding"), [(False, "ddp"), (True, "fsdp")])
def test_lora_trains_added_tokens_resumes_and_exports_both_ways(model, chat_file, tmp_path, tied, sharding):
    base = tmp_path / "base"
    tiny_model("llama", vocab_size=320, tie_word_embeddings=tied).save_pretrained(base)
    config = chat_config(base, chat_file, "phi3", seq_len=64, eval=[chat_file])
    config["model"] |= {"tokenizer": str(model), "lora": {"rank": 4}}
    config["train"] = {"packs_per_step": 3, "max_steps": 4, "lr": 2e-2, "eval_steps": 1}
    Run(config, tmp_path / "run", f"train.sharding={sharding}", ranks=2, stop_at=2)
    run = Run(config, tmp_path / "run")
    assert run["loss"] == pytest.approx(Run(config, tmp_path / "whole")["loss"], abs=1e-4)
    assert all("lora_" in name or "trainable_tokens" in name for name in weights_of(run.folder))

    merged = AutoModelForCausalLM.from_pretrained(packing.export(run.folder, out=tmp_path / "merged"))
    grown = AutoModelForCausalLM.from_pretrained(base)
    grown.resize_token_embeddings(320 + len(TOKENS))
    adapted = PeftModel.from_pretrained(grown, packing.export(run.folder, out=tmp_path / "adapter", adapter=True))
    evaluated = next(steps_of(run.job.evaluation, packs_per_step=3)).packs
    for exported in (merged, adapted):
        assert mean_loss(exported, evaluated).item() == pytest.approx(run["eval_loss"][-1], abs=1e-4)

    rows = merged.get_input_embeddings().weight
    base_rows = AutoModelForCausalLM.from_pretrained(base).get_input_embeddings().weight
    assert torch.equal(rows[1:320], base_rows[1:320])  # row 0 is the EOS, which starts as zeros, and so trains
    assert len(rows[320:].unique(dim=0)) > 2


def test_lora_under_fsdp_in_bfloat16_follows_float32(config, tmp_path):
    settings = ("model.lora.rank=4", "train.activation_checkpointing=true")
    exact = Run(config, tmp_path / "float32", *settings)
    rounded = Run(config, tmp_path / "bfloat16", *settings, "train.sharding=fsdp", "model.dtype=bfloat16", ranks=2)
    assert rounded["loss"] == pytest.approx(exact["loss"], abs=2e-2)
    assert rounded["loss"] != exact["loss"]
