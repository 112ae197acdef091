"""The weights that a run starts from, and which rank holds them."""

import pytest
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from packing.engine.loading.build import set_precision
from packing.engine.loading.initial_weights import InitialWeights
from packing.training.worker.settings import initial_weights
from tests.formats.chats import TOKENS, chat_config, exchange, jsonl
from tests.model.tiny import tiny_model
from tests.support import config_of, sentences
from tests.training.ranks import Run, job_of, patch_rank, weights_of


def forbid_the_whole_model():
    patch_rank(InitialWeights, "load", lambda *_: pytest.fail("this rank made the whole model"))


def test_lora_freezes_weights_in_the_compute_precision(model, corpus):
    job = job_of(config_of(model, corpus), "model.lora.rank=2")
    adapted = initial_weights(job).load(print).model
    set_precision(adapted, torch.bfloat16)
    kinds = {(weight.requires_grad, weight.dtype) for weight in adapted.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize(
    ("initialise", "words"), [(False, "Warning: the data uses <|end|>,"), (True, "<|end|> start from the mean")]
)
def test_untrained_template_tokens_are_warned_of_or_initialised(model, tmp_path, initialise, words):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "base")
    base = tiny_model("llama", vocab_size=340, pad_token_id=None)
    base.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<|end|>")] = 0
    base.save_pretrained(tmp_path / "base")
    rows = [{"messages": exchange(text, "a red bird")} for text in sentences(20, longest=4)]
    config = chat_config(tmp_path / "base", jsonl(tmp_path / "chats.jsonl", rows), "phi3")
    config["model"]["init_untrained_tokens"] = initialise

    said = []
    head = initial_weights(job_of(config)).load(said.append).model.lm_head
    assert words in "\n".join(said)
    has_no_empty_row = head.weight.any(dim=1).all()
    assert has_no_empty_row == initialise


@pytest.mark.slow
def test_under_fsdp_only_the_first_rank_loads_weights_and_bfloat16_keeps_them_float32(model, corpus, tmp_path):
    def forbid_it_on_the_second_rank():
        if dist.get_rank() == 1:
            forbid_the_whole_model()

    config = config_of(model, corpus, train={"packs_per_step": 3, "max_steps": 3, "lr": 3e-3})
    exact = Run(config, tmp_path / "exact")
    settings = ("train.sharding=fsdp", "model.dtype=bfloat16")
    run = Run(config, tmp_path / "run", *settings, ranks=2, before=forbid_it_on_the_second_rank)
    assert run["loss"] == pytest.approx(exact["loss"], abs=2e-2)
    assert run["loss"] != exact["loss"]
    assert {tensor.dtype for tensor in weights_of(run.folder).values()} == {torch.float32}


@pytest.mark.slow
def test_from_scratch_has_the_same_weights_in_any_layout_and_no_rank_builds_them_all(model, corpus, tmp_path):
    def model_weights(run):
        return {name: tensor for name, tensor in weights_of(run.folder).items() if name.startswith("model/")}

    scratch = {"name": str(model), "dtype": "float32", "from_scratch": True, "add_tokens": ["<new>"]}
    config = config_of(scratch, corpus, train={"max_steps": 1, "lr": 0})
    whole = model_weights(Run(config, tmp_path / "whole"))
    sharded = model_weights(
        Run(config, tmp_path / "fsdp", "train.sharding=fsdp", ranks=2, before=forbid_the_whole_model)
    )
    torch.testing.assert_close(sharded, whole, rtol=0, atol=0)
    first_layer, second_layer = (whole[f"model/model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1))
    assert not torch.equal(first_layer, second_layer)
