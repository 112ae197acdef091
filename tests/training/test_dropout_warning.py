"""What dropout costs on data with shared prefixes is said at the start, with the keys that cause it."""

import re

import pytest
import transformers

import packing
from packing.api.load_config import load_config
from packing.training.job.dropout import _keys_against_dropout
from tests.formats.chats import jsonl
from tests.model.tiny import prompts_with_answers
from tests.support import config_of
from tests.training.ranks import Run

LORA = ("model.lora.rank=4", "model.lora.dropout=0.1")


def config_with(model, folder, answers):
    rows = [{"input_ids": ids} for ids in prompts_with_answers(64 // answers, 20, answers, 4, vocab=320)]
    train = {"packs_per_step": 4, "max_steps": 1}
    return config_of(model, jsonl(folder / "a.jsonl", rows), packing="in_order", shuffle=False, train=train)


@pytest.fixture
def config(model, tmp_path):
    return config_with(model, tmp_path, answers=8)


def said(result):
    return [warning for warning in result["warnings"] if warning.startswith("Dropout")]


def test_inspect_names_the_cost_and_keys_that_remove_it(config):
    settings = (*LORA, "model.overrides.attention_dropout=0.2")
    inspection = packing.inspect(config, *settings)
    (warning,) = said(inspection)
    counts = inspection["prefix_sharing"]
    assert f"{counts['tokens'] / counts['computed_tokens']:.1f}× the tokens" in warning
    remedies = re.findall(r"model\.\S+", warning)
    assert remedies == ["model.lora.dropout=0", "model.overrides.attention_dropout=0.0"]
    assert not said(packing.inspect(config, *settings, *remedies))


def test_nothing_is_said_where_dropout_costs_nothing(config, model, tmp_path):
    assert not said(packing.inspect(config, *LORA, "train.share_prefixes=false"))
    assert not said(packing.inspect(config_with(model, tmp_path, answers=1), *LORA))
    pairs = [{"prompt": "a long prompt " * 3, "chosen": f"yes {row}", "rejected": "no"} for row in range(20)]
    preferences = config_of(model, jsonl(tmp_path / "pairs.jsonl", pairs), seq_len=256)
    assert said(packing.inspect(preferences, *LORA, "train.objective=simpo"))
    assert not said(packing.inspect(preferences, *LORA, "train.objective=dpo"))


@pytest.mark.parametrize(
    ("model_config", "keys"),
    [
        (transformers.GPT2Config(), {"resid_pdrop", "embd_pdrop", "attn_pdrop"}),
        (transformers.LlamaConfig(hidden_dropout=0.1), set()),
        (transformers.Gemma3Config(text_config={"attention_dropout": 0.1}), {"text_config.attention_dropout"}),
    ],
    ids=["not another head's", "not a key that nothing reads", "a multimodal model's decoder"],
)
def test_the_keys_are_those_that_the_decoder_reads(config, model_config, keys):
    remedies = _keys_against_dropout(load_config(config, ()), model_config)
    assert set(remedies) == {f"model.overrides.{key}=0.0" for key in keys}


@pytest.mark.slow
def test_train_and_plan_say_the_same(config, tmp_path, forked_planner):
    (warning,) = said(packing.inspect(config, *LORA))
    assert said(packing.plan(config, *LORA, "train.compile=false")) == [warning]
    assert f"Warning: {warning}" in Run(config, tmp_path / "run", *LORA).notices
