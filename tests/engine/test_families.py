"""Every family of the docs' table is exact in the engine, also when compiled and under LoRA."""

import copy
from dataclasses import replace

import pytest
import torch

import packing
from benchmarks.families import (
    FAMILIES,
    LENGTHS,
    VOCAB,
    family_config,
    family_model,
    gradient_error,
    loss_alone,
    way_of,
)
from packing.engine.generation.sampling import Sampling, Way
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import random_packs
from packing.model.batch import make_batch
from packing.model.isolation.probe import probe
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.towers import parked_tensors
from packing.stream.batching.steps import RankStep
from tests.engine.steps import SFT, engine_of, figures_of, random_prompts
from tests.model.tiny import CPU
from tests.support import ROOT

SHAPES = ([5, 9, 3], [64], [1], [2, 2], [20, 19, 1], [4] * 15)
USUAL_FAMILIES = ("Llama", "Qwen3-MoE", "gpt-oss", "GPT-2", "Gemma 4", "Qwen3-VL", "Qwen3.5", "Nemotron-H", "Bloom")


def assert_generates_as_plain_passes(engine, reference):
    """Check that each token of a greedy answer is the likeliest one in a pass with no cache and no padding."""
    prompts = random_prompts([19, 7, 3], VOCAB - 1)
    for prompt, answers in zip(prompts, engine.generate(prompts, Sampling(4, answers=2)), strict=True):
        assert answers[0] == answers[1]
        with torch.no_grad():
            ids = torch.tensor([prompt.ids + answers[0].ids[:-1]])
            logits = reference(input_ids=ids, use_cache=False).logits[0, len(prompt.ids) - 1 :]
        assert answers[0].ids == logits.argmax(-1).tolist()


def documented_families(way):
    """List the families in the row of docs/models.md for a way of keeping documents apart."""
    (row,) = [line for line in (ROOT / "docs/models.md").read_text().splitlines() if f"| {way} |" in line]
    return row.split("|")[2].strip().split(", ")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_engine_and_an_own_loop_equal_each_document_alone(alone, name):
    model = family_model(name)
    reference = copy.deepcopy(model)
    packs = random_packs(LENGTHS, VOCAB - 1)
    targets = sum(LENGTHS) - len(LENGTHS)
    expected = loss_alone(reference, packs.ids, LENGTHS) / targets
    expected.backward()

    def copy_weights(skeleton):
        skeleton.load_state_dict(model.state_dict(), strict=False)  # the skeleton has no towers

    engine = engine_of(family_config(name), before=copy_weights, activation_checkpointing=True)
    engine.packed.router_coefficient = 0
    assert_generates_as_plain_passes(engine, reference)  # and the step below shows that this leaves nothing behind
    if name in USUAL_FAMILIES:
        assert engine.generator.way == Way(pads=True, shares_prefill=True)
    assert engine.forward_backward(RankStep.made_up([packs]), SFT).loss == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(engine.model, reference) < 1e-4
    assert name in documented_families(way_of(engine.packed))

    inputs = make_batch(packs.ids, packs.labels, packs.lengths, CPU).inputs()
    labels = torch.tensor(packs.labels[None]).long()
    # As one of two micro-batches, so a loss that ignored `num_items_in_batch` would show.
    loss = 2 * packing.prepare_model(model, 64)(**inputs, labels=labels, num_items_in_batch=2 * targets).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(model, reference) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "adapter", "least_graphs"),
    [("Qwen3.5", Adapter(4), 2), ("Nemotron-H", None, 2), ("Gemma 4", None, 2), ("Bloom", None, 1)],
    ids=["Qwen3.5", "Nemotron-H", "Gemma 4", "Bloom"],
)
def test_compiled_steps_equal_eager_ones_and_no_shape_compiles_again(alone, name, adapter, least_graphs):
    """Bloom's whole decoder runs on groups, so only its loss is compiled."""
    settings = {"adapter": adapter, "activation_checkpointing": "selective"}
    eager = figures_of(engine_of(family_config(name), **settings), SHAPES)
    said = []
    engine = engine_of(family_config(name), compile=True, log=said.append, **settings)
    graphs = engine.compiler.graphs
    assert graphs >= least_graphs
    assert figures_of(engine, SHAPES) == pytest.approx(eager, rel=1e-4)
    assert engine.compiler.graphs == graphs
    assert said == []


@pytest.mark.parametrize("name", ["Nemotron-H", "Mamba 2", "Jamba"])
def test_lora_trains_every_adapter_of_a_model_with_scans(alone, name):
    engine = engine_of(family_config(name), adapter=Adapter(2))
    engine.forward_backward(RankStep.made_up([random_packs(LENGTHS, VOCAB - 1)]), SFT)
    gradients = {key: weight.grad for key, weight in engine.packed.named_parameters() if "lora_B" in key}
    assert gradients
    assert [key for key, gradient in gradients.items() if gradient is None or not gradient.any()] == []


def test_short_and_long_documents_reach_the_same_weights_where_the_whole_decoder_runs_on_groups(alone, monkeypatch):
    """Otherwise FSDP's ranks would reduce different gradients."""

    def use_it_on_long_documents(mlp, _inputs, output):
        return output + 0 * mlp.compressor if output.shape[1] > 8 else output

    def add_a_rare_weight(model):
        mlp = model.model.layers[1].mlp
        mlp.compressor = torch.nn.Parameter(torch.ones(1))
        mlp.register_forward_hook(use_it_on_long_documents)

    def find_it_opaque(*arguments):
        return replace(probe(*arguments), opaque="this test says so")

    monkeypatch.setattr("packing.model.isolation.prepare.probe", find_it_opaque)
    engine = engine_of("llama", before=add_a_rare_weight, activation_checkpointing=True)
    assert "the whole decoder" in engine.checked.prepared.way

    def weights_reached(length):
        engine.zero_grad()
        engine.forward_backward(RankStep.made_up([random_packs([length], vocab_size=32)]), SFT)
        return {name for name, weight in engine.model.named_parameters() if weight.grad is not None}

    by_long = weights_reached(64)
    assert "model.layers.1.mlp.compressor" in by_long
    assert weights_reached(2) == by_long


def test_the_towers_reach_no_device():
    model = Blueprint(family_config("Qwen3-VL")).skeleton("cpu").to("meta")
    assert [name for name, _ in model.named_parameters() if "visual" in name] == []
    assert {tensor.device for name, tensor in parked_tensors(model).items() if "visual" in name} == {CPU}
    assert {tensor.device for tensor in parked_tensors(model).values()} == {CPU}
