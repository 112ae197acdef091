"""The saved model is the one that was trained, and it works."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import packing
from packing.core.errors import PackingError
from packing.core.tokens import Packs
from packing.exporting import merge, model_folder
from packing.exporting.layout import Layout
from packing.storage.location import Location
from tests.bucket import serving
from tests.formats.chats import CALLING, TEMPLATES, exchange, jsonl, say
from tests.model.tiny import tiny_model
from tests.support import config_of, sentences, spec_of, steps_of
from tests.training.ranks import Run
from tests.training.reference import mean_loss

CHATML = ["<|im_start|>", "<|im_end|>"]
HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|return|>", "<|call|>"]
FAMILIES = {
    "qwen3": CHATML,
    "gptoss": HARMONY,
    "llama3": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "phi3": ["<|user|>", "<|assistant|>", "<|end|>"],
    "mistral": [],
    "deepseek_r1_distill": ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"],
}
ANSWER = say("assistant", "a red dog", reasoning="the blue sky")


def memorising(model, tmp_path, template="qwen3", answer=ANSWER, steps=60, **settings):
    file = jsonl(tmp_path / "a.jsonl", [{"messages": [say("user", "the cat"), answer]}])
    settings = {"name": str(model), "dtype": "float32", "add_tokens": FAMILIES[template]} | settings
    train = {"max_steps": steps, "lr": 1e-2, "schedule": "constant"}
    data = {"seq_len": 512, "chat_template": str(TEMPLATES / f"{template}.jinja"), "eval": [file]}
    return config_of(settings, file, train=train, run={"dir": str(tmp_path / "run")}, **data)


def finish(config, **options):
    """The ranks train, and the command exports."""
    run = Run(config, Path(packing.load_config(config).run.dir), **options)
    packing.train(config)
    return run


@torch.no_grad()
def loss_of(folder, run):
    packs = Packs.join([step.packs for step in steps_of(run.job.evaluation)])
    return mean_loss(AutoModelForCausalLM.from_pretrained(folder), packs)


def reply(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([say("user", "the cat")], add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder)
    if (folder / "adapter_config.json").exists():  # transformers takes the base model's
        model.generation_config = GenerationConfig.from_pretrained(folder)
    ids = model.generate(**prompt, max_new_tokens=90, do_sample=False)
    return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], **options)


@pytest.mark.slow
@pytest.mark.parametrize("template", FAMILIES)
def test_a_model_that_has_memorised_a_chat_gives_the_answer_and_stops(model, tmp_path, template):
    run = finish(memorising(model, tmp_path, template))
    assert loss_of(tmp_path / "run/model", run) == pytest.approx(run["eval_loss"][-1], abs=1e-4)
    text = reply(tmp_path / "run/model")
    end = {"gptoss": "<|return|>", "mistral": "</s>"}.get(template) or FAMILIES[template][-1]
    assert text.endswith(f"a red dog{end}") and text.count("dog") == 1
    assert "the blue sky" in text


@pytest.mark.parametrize(
    ("template", "tokens", "stops"),
    [
        ("gptoss", HARMONY, ["<|return|>", "<|call|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>", "<channel|>"], ["<turn|>", "<|tool_response>"]),
        ("olmo3_instruct", CHATML, ["</s>", "<|im_end|>"]),
    ],
)
def test_generation_stops_only_where_an_answer_or_a_call_ends(model, tmp_path, template, tokens, stops):
    file = jsonl(tmp_path / "a.jsonl", [{"messages": CALLING}, {"messages": exchange(*"abcd")}])
    settings = {"name": str(model), "add_tokens": tokens}
    spec = spec_of(config_of(settings, file, seq_len=2048, chat_template=str(TEMPLATES / f"{template}.jinja")))
    assert list(spec.stop_tokens) == [spec.tokenizer.added[token] for token in stops]


def test_a_stop_token_of_another_tokenizer_is_replaced(model, corpus, tmp_path):
    tiny_model("llama", vocab_size=320, eos_token_id=77).save_pretrained(tmp_path / "base")
    settings = {"name": str(tmp_path / "base"), "tokenizer": str(model)}
    finish(config_of(settings, corpus, train={"max_steps": 1}, run={"dir": str(tmp_path / "run")}))
    assert json.loads((tmp_path / "run/model/generation_config.json").read_text())["eos_token_id"] == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tied", "targets", "tokens", "sharding"),
    [
        ("llama", True, ["q_proj", "lm_head"], [], "ddp"),
        ("llama", True, ["q_proj", "embed_tokens"], [], "ddp"),
        ("llama", True, ["lm_head", "embed_tokens"], [], "fsdp"),
        ("llama", True, ["q_proj", "lm_head"], CHATML, "ddp"),
        ("llama", False, ["q_proj", "lm_head"], CHATML, "ddp"),
        ("llama", True, ["q_proj", "embed_tokens"], CHATML, "ddp"),
        ("llama", True, [], CHATML, "fsdp"),
        ("phi", False, [], CHATML, "ddp"),  # its head has a bias
    ],
)
def test_every_export_of_a_lora_run_has_the_runs_evaluation_loss(
    model, tmp_path, kind, tied, targets, tokens, sharding
):
    base = tiny_model(kind, vocab_size=320, tie_word_embeddings=tied, pad_token_id=None)
    base.save_pretrained(tmp_path / "base")
    lora = {"rank": 4, "targets": targets}
    config = memorising(tmp_path / "base", tmp_path, steps=5, tokenizer=str(model), lora=lora, add_tokens=tokens)
    config["train"]["sharding"] = sharding
    run = finish(config)
    assert run["eval_loss"][-1] < run["loss"][0] - 0.1
    folders = ["model"] if tokens else ["model", "adapter"]  # the adapter's base lacks the new tokens' rows
    for folder in folders:
        assert loss_of(tmp_path / "run" / folder, run) == pytest.approx(run["eval_loss"][-1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_an_end_token_that_the_base_cannot_tell_from_unused_ones(model, tmp_path, tied):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(CHATML, special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "base")
    base = tiny_model("llama", vocab_size=520, tie_word_embeddings=tied, pad_token_id=None, eos_token_id=0)
    head = base.lm_head.weight.data
    head[320:] = head[320] * (1 + 1e-3 * torch.randn_like(head[320:]))
    base.save_pretrained(tmp_path / "base")
    run = finish(memorising(tmp_path / "base", tmp_path, lora={"rank": 16}, add_tokens=[], steps=100))
    assert "uses <|im_start|>, <|im_end|>, which" in run.notices
    assert reply(tmp_path / "run/model").endswith("a red dog<|im_end|>")
    assert reply(tmp_path / "run/adapter").endswith("a red dog<|im_end|>")
    assert loss_of(tmp_path / "run/model", run) == pytest.approx(run["eval_loss"][-1], abs=1e-4)


def test_decoding_keeps_a_plain_token(model, tmp_path):
    answer = say("assistant", "<plan>a dog</plan>")
    finish(memorising(model, tmp_path, "llama3", answer, add_plain_tokens=["<plan>", "</plan>"]))
    assert reply(tmp_path / "run/model", skip_special_tokens=True) == answer["content"]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "run/model")("<plan>")["input_ids"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 4, "merge": False}])
def test_the_best_model_is_exported_beside_the_last(model, tmp_path, lora):
    few = jsonl(tmp_path / "few.jsonl", [{"text": text} for text in sentences(4, seed=4, longest=8)])
    held_out = jsonl(tmp_path / "held.jsonl", [{"text": text} for text in sentences(30, seed=30, longest=8)])
    train = {"max_steps": 40, "lr": 2e-2, "eval_every": 2}
    keeping = {"dir": str(tmp_path / "run"), "keep_best": True, "keep_checkpoints": 1}
    settings = {"name": str(model), "lora": lora, "dtype": "float32"}
    run = finish(config_of(settings, few, eval=[held_out], train=train, run=keeping))
    best = min(run["eval_loss"])
    last = run["eval_loss"][-1]
    assert best < last - 0.01
    assert [loss_of(tmp_path / "run" / name, run) for name in ("best", "model")] == pytest.approx(
        [best, last], abs=1e-4
    )


def test_an_adapter_is_merged_into_its_own_base_alone(model, corpus, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    config = config_of(
        {"name": str(base), "lora": {}}, corpus, train={"max_steps": 1}, run={"dir": str(tmp_path / "run")}
    )
    Run(config, tmp_path / "run")
    other = AutoModelForCausalLM.from_pretrained(model)
    other.model.layers[1].mlp.up_proj.weight.data += 1
    other.save_pretrained(base)
    with pytest.raises(PackingError, match="another base model"):
        packing.export(tmp_path / "run", out=tmp_path / "out")
    shutil.rmtree(base)
    with pytest.raises(PackingError, match="no longer in"):
        packing.export(tmp_path / "run", out=tmp_path / "out")
    AutoModelForCausalLM.from_pretrained(packing.train(config, f"model.name={model}").model_dir)


def lora_run(model, corpus, tmp_path, kind):
    """One step, with new tokens, so that an export has to rebuild the embedding and the head."""
    tiny_model(kind, vocab_size=320, pad_token_id=None).save_pretrained(tmp_path / "base")
    settings = {"name": str(tmp_path / "base"), "tokenizer": str(model), "lora": {"rank": 2}, "add_tokens": CHATML}
    Run(config_of(settings, corpus, train={"max_steps": 1, "lr": 1e-2, "warmup": 0}), tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_merge_holds_one_shard_at_a_time_and_the_shards_add_up_to_the_model(
    model, corpus, tmp_path, monkeypatch, kind
):
    run = lora_run(model, corpus, tmp_path, kind)
    whole = load_file(f"{packing.export(run, out=tmp_path / 'whole')}/model.safetensors")
    assert whole.keys() == load_file(tmp_path / "base/model.safetensors").keys()

    make_stored = Layout.make_stored
    earlier_tensors = []

    def read_after_freeing(self, conversions, read):
        assert not any(reference() is not None for reference in earlier_tensors)
        tensors = make_stored(self, conversions, read)
        earlier_tensors.extend(weakref.ref(tensor) for tensor in tensors.values())
        return tensors

    monkeypatch.setattr(Layout, "make_stored", read_after_freeing)
    monkeypatch.setattr(model_folder, "_SHARD_BYTES", 20_000)
    monkeypatch.setattr(merge, "_BLOCK_VALUES", 1000)
    out = Path(packing.export(run, out=tmp_path / "shards"))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(earlier_tensors) == len(whole) and len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    sharded = {name: load_file(out / file)[name] for name, file in index["weight_map"].items()}
    torch.testing.assert_close(sharded, whole, atol=1e-7, rtol=0)  # a mean of rows is summed by blocks


def test_a_merged_model_goes_to_object_storage(model, corpus, tmp_path):
    run = lora_run(model, corpus, tmp_path, "llama")
    local = load_file(f"{packing.export(run, out=tmp_path / 'local', dtype='bfloat16')}/model.safetensors")
    with serving() as bucket:
        packing.export(run, out=bucket("merged"), dtype="bfloat16")
        uploaded = load((Location.of(bucket("merged")) / "model.safetensors").read())
    assert {tensor.dtype for tensor in uploaded.values()} == {torch.bfloat16}
    torch.testing.assert_close(uploaded, local, atol=0, rtol=0)
