"""QLoRA, the kinds of adapter, going on from one, and merging."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import packing
from benchmarks.families import family_config
from packing.core.errors import PackingError
from packing.engine.loading.blueprint import Blueprint
from packing.model.weights.adapter_settings import Adapter
from tests.exporting.test_export import finish, loss_of, reply
from tests.formats.chats import exchange, jsonl, say
from tests.model.tiny import tiny_config, tiny_model
from tests.model.weights.test_experts import round_all
from tests.support import config_of
from tests.training.ranks import Run, job_of, weights_of

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
WIDE = {"vocab_size": 320, "pad_token_id": None, "hidden_size": 64, "initializer_range": 0.05}
IDS = torch.arange(3, 40)[None]


def config_for(kind, model, corpus, tmp_path, shape=None, train=None, **settings):
    tiny_model(kind, **WIDE | (shape or {})).save_pretrained(tmp_path / "base")
    settings = {"name": str(tmp_path / "base"), "tokenizer": str(model), "dtype": "float32"} | settings
    train = {"max_steps": 3, "lr": 1e-2, "packs_per_step": 4, "eval_steps": 999} | (train or {})
    return config_of(settings, corpus, holdout=0.05, train=train, run={"dir": str(tmp_path / "run")})


@torch.no_grad()
def assert_exports_agree(run, base):
    """The merged model, peft's own reading of the adapter on `base`, and the run's evaluation."""
    before = base.train()(IDS).logits  # outside training, bitsandbytes repacks its weights on some CPUs
    adapted = PeftModel.from_pretrained(base, run.folder / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    torch.testing.assert_close(merged(IDS).logits, adapted.train()(IDS).logits, atol=1e-4, rtol=1e-4)
    assert (merged(IDS).logits - before).abs().max() > 1e-2 and not hasattr(merged.config, "quantization_config")
    assert loss_of(run.folder / "model", run) == pytest.approx(run["eval_loss"][-1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lora", "sharding"),
    [
        ("llama", {}, "fsdp"),
        ("llama", {"dora": True}, "ddp"),
        ("gpt2", {}, "ddp"),
        ("phi3", {"rslora": True}, "fsdp"),
    ],
)
def test_qlora_trains_what_bitsandbytes_would_and_merges_in_full_precision(
    model, corpus, tmp_path, kind, lora, sharding
):
    config = config_for(
        kind, model, corpus, tmp_path, train={"sharding": sharding}, quantize="nf4", lora=lora | {"rank": 4}
    )
    options = {"quantization_config": BitsAndBytesConfig(**NF4), "device_map": "cpu", "dtype": torch.float32}
    assert_exports_agree(finish(config, ranks=2), AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lora", "train"),
    [("gpt_oss", {}, {"sharding": "fsdp"}), ("mixtral", {"targets": ["q_proj"]}, {"expert_parallel": 2, "workers": 2})],
    ids=["adapted", "expert_parallel"],
)
def test_qlora_quantizes_stacked_experts_and_merges_into_those(model, corpus, tmp_path, kind, lora, train):
    config = config_for(kind, model, corpus, tmp_path, train=train, quantize="nf4", lora=lora | {"rank": 4})
    run = finish(config, ranks=2)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    round_all(base)
    assert_exports_agree(run, base)

    out = packing.export(run.folder, out=tmp_path / "out", into_original=True)
    unrounded = AutoModelForCausalLM.from_pretrained(out)
    original = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    expected = PeftModel.from_pretrained(original, run.folder / "adapter")
    torch.testing.assert_close(unrounded(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_under_fsdp_in_bfloat16_the_quantized_bytes_are_not_cast(model, corpus, tmp_path):
    config = config_for("llama", model, corpus, tmp_path, quantize="nf4", lora={"rank": 4}, dtype="bfloat16")
    ddp = Run(config, tmp_path / "ddp", "train.sharding=ddp", "train.max_steps=1", ranks=2)
    fsdp = Run(config, tmp_path / "fsdp", "train.sharding=fsdp", "train.max_steps=1", ranks=2)
    assert fsdp["loss"] + fsdp["grad_norm"] == pytest.approx(ddp["loss"] + ddp["grad_norm"], rel=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "lora"),
    [("nested", True), ("nested", False), ("8 bits", True)],
)
def test_a_base_that_is_stored_quantized_trains_and_exports_whole(model, corpus, tmp_path, stored, lora):
    config = config_for(
        "llama", model, corpus, tmp_path, train={"sharding": "fsdp"}, lora={"rank": 4} if lora else None
    )
    nested = NF4 | {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]}
    stored = nested if stored == "nested" else {"load_in_8bit": True}
    options = {"quantization_config": BitsAndBytesConfig(**stored), "device_map": "cpu", "dtype": torch.float32}
    AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options).save_pretrained(tmp_path / "stored")
    config["model"]["name"] = str(tmp_path / "stored")
    run = finish(config, ranks=2)
    assert loss_of(run.folder / "model", run) == pytest.approx(run["eval_loss"][-1], abs=1e-4)
    if lora and stored is nested:
        assert_exports_agree(run, AutoModelForCausalLM.from_pretrained(tmp_path / "stored", device_map="cpu"))


WHOLE = {"modules_to_save": ["lm_head", "norm", "layers.0.mlp"], "rslora": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "lora", "tied"),
    [
        ("qwen2_moe", {}, False),
        ("llama", WHOLE, True),
        ("llama", WHOLE | {"dora": True}, False),
        ("mixtral", {}, False),
        ("gpt_oss", {}, False),
        ("gpt2", {"dora": True}, True),
        ("gpt_neox", {}, False),
    ],
)
def test_each_kind_of_adapter_exports_and_can_be_gone_on_from(model, corpus, tmp_path, kind, lora, tied):
    config = config_for(kind, model, corpus, tmp_path, {"tie_word_embeddings": tied}, lora=lora | {"rank": 4})
    run = finish(config)
    assert_exports_agree(run, AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    config["model"]["lora"] = {"init_from": str(run.folder)}
    config["run"]["dir"] = str(tmp_path / "second")
    config["train"] |= {"eval_on_start": True, "sharding": "fsdp"}
    second = finish(config, ranks=2)
    assert second["initial_eval_loss"] == pytest.approx(run["eval_loss"][-1:], abs=1e-5)
    assert_exports_agree(second, AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    with pytest.raises(PackingError, match=r"model\.lora\.rank=8 differs from the adapter"):
        job_of(config, f"run.dir={tmp_path / 'third'}", "model.lora.rank=8")


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "gpt_oss", "phimoe", "Jamba", "Qwen3-VL"])
def test_the_default_targets_are_the_experts_and_no_router_or_tower(name):
    model = Blueprint(family_config(name) if name[0].isupper() else tiny_config(name), adapter=Adapter(2)).skeleton()
    trained = [weight_name for weight_name, weight in model.named_parameters() if weight.requires_grad]
    name_parts = {part for weight_name in trained for part in weight_name.split(".")}
    assert "q_proj" in name_parts and ("experts" in name_parts) == (name != "Qwen3-VL")
    assert name_parts.isdisjoint({"gate", "router", "shared_expert_gate", "visual", "lm_head"})


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_frozen_weights_stay_as_they_were_even_in_bfloat16(model, corpus, tmp_path, sharding):
    config = config_of(model, corpus, train={"max_steps": 2, "sharding": sharding})
    Run(config, tmp_path, "model.freeze=[embed_tokens, 'layers.[0]']", "model.dtype=bfloat16", ranks=2)
    after = weights_of(tmp_path)
    for name, before in load_file(model / "model.safetensors").items():
        assert torch.equal(before, after[f"model/{name}"]) == ("embed_tokens" in name or "layers.0" in name)
    with pytest.raises(PackingError, match=r"model\.freeze: no weight matches 'layer'"):
        Blueprint(tiny_config("llama"), frozen=("layer",)).skeleton()


@pytest.mark.slow
def test_qlora_with_early_stopping_then_dpo_then_a_model_that_answers_and_stops(model, tmp_path):
    tiny_model("llama", **WIDE).save_pretrained(tmp_path / "base")
    base = {"name": str(tmp_path / "base"), "tokenizer": str(model), "dtype": "float32", "quantize": "nf4"}
    chats = {
        "path": jsonl(tmp_path / "chats.jsonl", [{"messages": exchange("the cat", "a red dog")}] * 200),
        "max_rows": 4,
    }
    held = jsonl(tmp_path / "held.jsonl", [{"messages": exchange("the cat", "a red dog sat")}])
    train = {
        "epochs": 400,
        "lr": 1e-2,
        "schedule": "constant",
        "warmup": 0,
        "eval_every": 10,
        "early_stopping": 4,
        "eval_samples": 1,
    }
    lora = {"rank": 8, "modules_to_save": ["lm_head"]}
    config = config_of(
        base | {"lora": lora},
        chats,
        eval=[held],
        chat_template="chatml",
        train=train,
        run={"dir": str(tmp_path / "sft")},
    )
    sft = finish(config)
    assert sft["step"][-1] == 10 * (sft["eval_loss"].index(min(sft["eval_loss"])) + 5) < 400
    assert sft["eval_samples"][-1][0]["completion"] == "a red dog<|im_end|>" and sft["documents"][0] == 4

    pair = {"prompt": [say("user", "the cat")], "chosen": "a red dog", "rejected": "a red cat"}
    config = config_of(
        base | {"lora": {"init_from": str(tmp_path / "sft")}},
        jsonl(tmp_path / "pairs.jsonl", [pair]),
        chat_template="chatml",
        train={"objective": "dpo", "max_steps": 3, "lr": 1e-4},
        run={"dir": str(tmp_path / "dpo")},
    )
    dpo = finish(config)
    assert dpo["loss"][0] == pytest.approx(0.6931, abs=1e-4) and dpo["loss"][-1] < dpo["loss"][0]
    assert reply(tmp_path / "dpo/model") == "a red dog<|im_end|>"
    with pytest.raises(PackingError, match="which this run lacks"):
        Run(config, tmp_path / "other", "data.chat_template=alpaca", "data.seq_len=256")


@pytest.mark.slow
def test_a_target_that_matches_nothing_is_warned_of(model, corpus, tmp_path):
    lora = {"rank": 2, "targets": ["q_proj", "w2", "qproj", "lm_head"]}  # peft takes w2 for the stacked experts
    run = Run(config_for("mixtral", model, corpus, tmp_path, train={"max_steps": 1}, lora=lora), tmp_path / "run")
    assert "model.lora.targets names qproj, and no such module" in run.notices
