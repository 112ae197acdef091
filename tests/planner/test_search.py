"""The settings that `auto` chooses, for the shapes of public models."""

import dataclasses

import pytest

from benchmarks.shapes import shape
from packing.core.pack_limits import PackLimits
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import SPLITS, EngineSettings
from packing.model.weights.adapter_settings import Adapter
from packing.planner.gpus import GPUS
from packing.planner.search import Search
from packing.planner.tracer import Tracer

pytestmark = pytest.mark.slow

H100 = GPUS["H100"]
# With these given, a search traces only a few steps.
LIGHTEST = {"forward_tokens": None, "activation_checkpointing": True}


def search_of(model, gpu=H100, limit=None, adapter=None, quantized=False, **settings):
    asked = EngineSettings(**{"compile": False, **settings})
    blueprint = Blueprint(shape(model), adapter=adapter, quantized=quantized)
    return Search(Tracer(blueprint, asked, gpu), asked, limit or 0.8 * gpu.memory)


def test_auto_recomputes_more_as_memory_shrinks_and_always_fits():
    search = search_of("Llama-3-8B", seq_len=8192, packs_per_step=16, forward_tokens=None)
    choices = []
    for limit, can_fit in ((120e9, True), (45e9, True), (27e9, True), (10e9, False)):
        search.limit = limit
        choice = search.fastest(8)
        assert (choice.peak_memory <= limit) == can_fit
        assert choice.has_lighter == can_fit
        choices.append(choice)

    roomy, selective, tight, hopeless = (choice.settings for choice in choices)
    assert (roomy.activation_checkpointing, roomy.gathered_layers, roomy.sharding) == (False, 32, "fsdp")
    assert selective.activation_checkpointing == "selective" and len(selective.kept_products) > 3
    assert tight.kept_products == () and 0 < tight.whole_layers < 32
    assert hopeless.activation_checkpointing is True
    seconds = [choice.seconds_per_token for choice in choices]
    assert seconds == sorted(seconds)


def test_a_micro_batch_grows_to_join_divided_groups_though_its_passes_are_no_faster():
    settings = {"seq_len": 8192, "packs_per_step": 2, "activation_checkpointing": True, "share_prefixes": True}
    search = search_of("Llama-3-8B", adapter=Adapter(rank=8), **settings)

    def forward_tokens(limits):
        return (
            Search(search.tracer, search.asked.updated(limits=limits), search.limit).fastest(1).settings.forward_tokens
        )

    assert forward_tokens(PackLimits(has_groups=True)) == 8192
    assert forward_tokens(PackLimits(has_groups=True, division_costs=(2, 1, 1))) == 2 * 8192


def test_a_small_model_gets_larger_micro_batches():
    assert search_of("SmolLM2-135M", seq_len=2048, packs_per_step=4).fastest(1).settings.forward_tokens == 4 * 2048


def test_explicit_values_are_obeyed():
    given = {"sharding": "fsdp", "compile": False, **LIGHTEST}
    chosen = search_of("SmolLM2-135M", seq_len=2048, packs_per_step=2, **given).fastest(2).settings
    assert {key: getattr(chosen, key) for key in given} == given


def test_a_slow_network_keeps_the_shards_within_a_node():
    slow = dataclasses.replace(H100, network=3e9)
    search = search_of("Llama-3-8B", slow, seq_len=8192, packs_per_step=32, **LIGHTEST)
    assert search.fastest(16).settings.shard_group == 8


@pytest.mark.parametrize(
    ("model", "seq_len", "packs_per_step", "key"),
    [("Llama-3-8B", 131072, 8, "sequence_parallel"), ("Qwen3-30B-A3B", 2048, 16, "expert_parallel")],
)
def test_a_split_that_the_config_leaves_out_is_taken_when_nothing_else_fits(model, seq_len, packs_per_step, key):
    settings = {"seq_len": seq_len, "packs_per_step": packs_per_step, **LIGHTEST}
    free = search_of(model, may_split=SPLITS, **settings).fastest(8)
    fixed = search_of(model, may_split=(), **settings).fastest(8)
    assert (getattr(free.settings, key), getattr(fixed.settings, key)) == (8, 1)
    assert free.peak_memory < 0.8 * H100.memory < fixed.peak_memory


def test_the_fewest_gpus_fit_and_one_fewer_does_not():
    search = search_of("Llama-3-8B", GPUS["L40S"], limit=38e9, seq_len=8192, packs_per_step=8, **LIGHTEST)
    fewest = search.fewest_gpus()
    assert search.fastest(fewest).peak_memory <= 38e9 < search.fastest(fewest - 1).peak_memory
    search.limit = 5e9
    assert search.fewest_gpus() is None


@pytest.mark.parametrize(("model", "memory"), [("Llama-3-8B", 24e9), ("Llama-3-70B", 80e9)])
def test_qlora_fits_one_gpu_at_4096(model, memory):
    settings = {"seq_len": 4096, "packs_per_step": 2, "optimizer": "adamw_8bit", **LIGHTEST}
    search = search_of(model, limit=0.8 * memory, adapter=Adapter(), quantized=True, **settings)
    assert search.fastest(1).peak_memory <= 0.8 * memory


def test_auto_offloads_only_where_nothing_else_fits_and_the_host_has_room():
    blueprint = Blueprint(shape("Llama-3-8B"), adapter=Adapter(16, targets=("q_proj",)))
    asked = EngineSettings(100_000, packs_per_step=1, compile=False, may_offload=True, **LIGHTEST)
    search = Search(Tracer(blueprint, asked, H100), asked, limit=75e9)
    recomputed = search.fastest(1)
    assert not recomputed.settings.offload and recomputed.has_lighter  # so an OOM in the trial steps down

    search.limit = 0.85 * recomputed.peak_memory
    offloaded = search.fastest(1)
    inputs = 32 * 100_000 * 4096 * 2
    assert offloaded.settings.offload and not offloaded.has_lighter
    assert offloaded.peak_memory < recomputed.peak_memory - inputs
    assert offloaded.host_memory == pytest.approx(inputs, rel=0.03)
    assert search.fewest_gpus() == 1

    search.asked = search.asked.updated(host_memory=0.9 * inputs)
    cramped = search.fastest(1)
    assert not cramped.settings.offload and not cramped.has_lighter
