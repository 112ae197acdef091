"""A model and its reference agree for as long as their weights do."""

import math

import pytest

from packing.model.weights.adapter_settings import Adapter
from packing.objectives.preference import Dpo
from packing.stream.batching.steps import RankStep
from tests.engine.steps import engine_of
from tests.formats.chats import jsonl
from tests.model.tiny import tiny_config
from tests.support import config_of, epoch_of, sentences


@pytest.fixture(scope="module")
def pairs(model, tmp_path_factory):
    rows = [{"prompt": prompt, "chosen": " the cat sat", "rejected": " a dog"} for prompt in sentences(3, longest=4)]
    source = jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)
    packs, _ = epoch_of(config_of(model, source, train={"objective": "dpo"}))
    return RankStep.made_up([packs])


def assert_starts_at_log_2(engine, pairs):
    for result in (engine.forward_backward(pairs, Dpo()), engine.forward(pairs, Dpo())):
        assert result.loss == pytest.approx(math.log(2), abs=1e-6)
        assert result.metrics["reward_chosen"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("gpt2", {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5}),
        ("llama", {"attention_dropout": 0.5}),  # no layer, but a number that goes to the attention function
        ("mixtral", {"router_jitter_noise": 0.5, "router_aux_loss_coef": 0.1}),
    ],
)
def test_dpo_starts_at_log_2_on_a_model_with_dropout(alone, pairs, family, rates):
    engine = engine_of(tiny_config(family, vocab_size=320, **rates), objective=Dpo())
    assert_starts_at_log_2(engine, pairs)
    assert {key: getattr(engine.model.config, key) for key in rates} == rates  # an export keeps them
    if family == "mixtral":
        assert engine.forward_backward(pairs, Dpo()).router_loss > 0


def test_dpo_starts_at_log_2_from_a_trained_adapter_with_dropout(alone, pairs):
    def as_if_trained(model):
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_()

    adapter = Adapter(rank=4, dropout=0.5)
    engine = engine_of(tiny_config("llama", vocab_size=320), adapter=adapter, before=as_if_trained, objective=Dpo())
    assert_starts_at_log_2(engine, pairs)


def test_dpo_starts_at_log_2_in_float8(alone, pairs):
    assert_starts_at_log_2(engine_of(tiny_config("llama", vocab_size=320), objective=Dpo(), float8=True), pairs)
