"""A traced step's memory and counts, against real runs and against arithmetic."""

import pytest
import torch

from benchmarks.families import family_config
from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import fullest_step, random_branches, random_packs
from packing.engine.settings import EngineSettings
from packing.model.isolation import regroup
from packing.model.weights.adapter_settings import Adapter
from packing.objectives.base import Objective
from packing.objectives.grpo import Grpo
from packing.planner.gpus import GPUS
from packing.planner.tracer import Tracer
from packing.planner.tracing.scans import Scans
from packing.stream.batching.steps import RankStep
from tests.engine.steps import engine_of, one_rank, train_step
from tests.model.tiny import ACCEPTED, tiny_config

SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "vocab_size": 1000}


def estimate_of(config, ranks=1, dtype="auto", adapter=None, micro_batches=None, objective=None, **settings):
    settings = EngineSettings(**settings).untuned()
    tracer = Tracer(Blueprint(config, adapter=adapter), settings, GPUS["H100"], dtype, objective=objective)
    return tracer.estimate(tracer.trace(settings, ranks, micro_batches or fullest_step(settings, ranks)))


def measure_peak(engine):
    """Return the peak of a real step, by the CPU allocator's own record."""
    work = RankStep.made_up(fullest_step(engine.settings, 1))
    train_step(engine, RankStep.made_up(work.micro_batches[:1]), lr=1e-3)
    with torch.profiler.profile(profile_memory=True) as profile:
        train_step(engine, work, lr=1e-3)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    growth = torch.tensor([event.nbytes() for event in events]).cumsum(0)
    weights_and_moments = sum(
        weight.nbytes * (3 if weight.requires_grad else 1) for weight in engine.packed.parameters()
    )
    return weights_and_moments + int(growth.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "adapter", "settings"),
    [
        pytest.param("float32", None, {}, id="plain"),
        pytest.param("float32", None, {"activation_checkpointing": True}, id="checkpointing"),
        pytest.param("float32", Adapter(8), {"activation_checkpointing": "selective"}, id="lora"),
        pytest.param("float32", None, {"activation_checkpointing": "selective", "compile": True}, id="inductor"),
        pytest.param("bfloat16", None, {"forward_tokens": 512, "packs_per_step": 4}, id="bfloat16"),
    ],
)
def test_the_peak_is_within_five_percent_of_a_real_runs(tmp_path, monkeypatch, dtype, adapter, settings):
    config = tiny_config("llama", **SMALL)
    settings = {"seq_len": 256, "packs_per_step": 2, **settings}
    with one_rank(tmp_path, monkeypatch):
        real = measure_peak(engine_of(config, dtype=getattr(torch, dtype), adapter=adapter, **settings))
    planned = estimate_of(config, dtype=dtype, adapter=adapter, **settings).peak_memory
    assert planned == pytest.approx(real, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"sharding": "ddp"},
        {"sharding": "fsdp", "gathered_layers": 1, "activation_checkpointing": "selective", "whole_layers": 3},
    ],
    ids=["ddp", "fsdp"],
)
def test_a_few_layers_and_micro_batches_stand_for_all(monkeypatch, settings):
    layer_types = ["full_attention"] * 3 + ["sliding_attention"] * 2 + ["full_attention"] * 2
    config = tiny_config("gemma3_text", **SMALL | {"num_hidden_layers": 7}, layer_types=layer_types)
    settings = {"seq_len": 256, "packs_per_step": 16, **settings}
    sampled = estimate_of(config, ranks=4, **settings)

    monkeypatch.setattr("packing.planner.tracer.choose_stand_ins", lambda *_: tuple(range(7)))
    whole = estimate_of(config, ranks=4, micro_batches=[random_packs([256], 2) for _ in range(4)], **settings)
    assert sampled.counts["flops"] == whole.counts["flops"]
    assert sampled.counts == pytest.approx(whole.counts, rel=0.01)
    assert sampled.peak_memory == pytest.approx(whole.peak_memory, rel=0.01)


def test_flops_and_collectives_are_those_of_the_formulas():
    packs = random_packs([5000, 3192], 2)
    counts = estimate_of(shape("Llama-3-8B"), ranks=8, micro_batches=[packs], seq_len=8192, sharding="fsdp").counts
    layer_weights = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    head_weights = 128256 * 4096
    causal_pairs = (5000 * 5001 + 3192 * 3193) // 2
    flops = 6 * layer_weights * 8192 + 6 * head_weights * 8190 + 14 * 32 * 4096 * causal_pairs
    assert counts["flops"] == pytest.approx(flops, rel=1e-5)
    # Layers are gathered twice in bfloat16, and the root once. All gradients are reduced in float32.
    assert counts["collective_bytes"] == pytest.approx(layer_weights * (4 + 4) + 2 * head_weights * (2 + 4), rel=1e-3)
    assert counts["host_waits"] == 1


def test_a_tree_is_costed_for_its_stems_and_for_the_memory_of_gathered_keys():
    """With a small vocabulary, width and MLP, the peak is in attention."""
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 64, "head_dim": 128, "num_key_value_heads": 32}
    config = shape("Llama-3-8B", num_hidden_layers=1, **sizes)
    tree = random_branches(8000, 32, 32, vocab_size=1 << 20)
    plain = estimate_of(config, micro_batches=[random_packs([9024], 2)], seq_len=9024, share_prefixes=False)
    shared = estimate_of(config, micro_batches=[tree], seq_len=9024, share_prefixes=True)
    assert plain.seconds["shared_keys"] == plain.shared_keys_memory == 0
    assert shared.shared_keys_memory > 2 * (2 * 9024) * 2 * 32 * 128 * 2  # two keys a token, and their gradients
    assert plain.peak_memory < shared.peak_memory < plain.peak_memory + 1.01 * shared.shared_keys_memory
    copying_each_prefix = 31 * 8000 * 2 * 32 * 128 * 2 * 4  # keys and values, read and written, in both passes
    assert copying_each_prefix / 31 < shared.counts["bytes"] - plain.counts["bytes"] < copying_each_prefix / 2


@pytest.mark.parametrize("kind", ACCEPTED)
def test_every_accepted_family_can_be_traced_and_waits_for_the_gpu_once(kind):
    """Of four layers, the third is skipped."""
    changes = {"num_hidden_layers": 4}
    if "layer_types" in ACCEPTED[kind]:
        changes["layer_types"] = ["sliding_attention"] * 3 + ["full_attention"]
    assert estimate_of(tiny_config(kind, **changes), seq_len=64, packs_per_step=1).counts["host_waits"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 4", "Nemotron-H", "DeepSeek V4", "Mamba", "MiniMax", "Bloom"])
def test_a_regrouped_model_is_costed_for_all_its_weights(name):
    config = family_config(name)
    short = estimate_of(config, seq_len=64, packs_per_step=1)
    long = estimate_of(config, seq_len=128, packs_per_step=1)
    assert long.counts["flops"] > 1.9 * short.counts["flops"]
    assert long.peak_memory > short.peak_memory
    weights = sum(weight.numel() for weight in Blueprint(config).skeleton().parameters() if weight.requires_grad)
    assert short.peak_memory > 12 * weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H"])
def test_two_short_rows_stand_for_a_scan_at_full_length(monkeypatch, name):
    settings = {"seq_len": 384, "micro_batches": [random_packs([192, 192], 2)]}
    extrapolated = estimate_of(family_config(name), **settings)
    monkeypatch.setattr(Scans, "replace_in", lambda *_: None)
    whole = estimate_of(family_config(name), **settings)
    assert extrapolated.counts["flops"] == pytest.approx(whole.counts["flops"], rel=0.1)
    assert extrapolated.peak_memory == pytest.approx(whole.peak_memory, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("passes_state", [True, False], ids=["passing state", "whole paths"])
def test_two_short_rows_stand_for_a_scan_over_a_tree(monkeypatch, passes_state):
    name = "Qwen3.5"
    monkeypatch.setattr(regroup, "may_pass_state", lambda _: passes_state)
    tree = random_branches(prefix=128, branch=64, count=5, vocab_size=300)
    settings = {"seq_len": 448, "share_prefixes": True, "micro_batches": [tree]}
    extrapolated = estimate_of(family_config(name), **settings)
    monkeypatch.setattr(Scans, "replace_in", lambda *_: None)
    whole = estimate_of(family_config(name), **settings)
    assert extrapolated.counts["flops"] == pytest.approx(whole.counts["flops"], rel=0.2)
    assert 0.9 * whole.peak_memory < extrapolated.peak_memory < 1.5 * whole.peak_memory


def test_mixtrals_eight_experts_are_not_padded_on_64_gpus():
    settings = {"seq_len": 8192, "packs_per_step": 128, "sharding": "fsdp", "activation_checkpointing": True}
    assert estimate_of(shape("Mixtral-8x7B"), ranks=64, **settings).peak_memory < 41e9


def test_grpo_has_room_for_a_step_with_old_log_probs_and_for_one_without():
    config = tiny_config("llama", vocab_size=50_000)
    weighted, by_log_probs, grpo = (
        estimate_of(config, objective=objective, seq_len=256) for objective in (None, Objective(), Grpo())
    )
    assert weighted.peak_memory != by_log_probs.peak_memory
    assert grpo.peak_memory == max(weighted.peak_memory, by_log_probs.peak_memory)
    assert grpo.counts == by_log_probs.counts != weighted.counts
