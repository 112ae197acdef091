"""The planner's counts, against real runs and against arithmetic."""

import dataclasses

import pytest
import torch

from benchmarks.families import family_config
from benchmarks.shapes import shape
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import SPLITS
from packing.engine.settings import EngineSettings
from packing.engine.random_packs import fullest_step
from packing.engine.random_packs import random_packs
from packing.model.weights.adapter_settings import Adapter
from packing.planner import gpus
from packing.planner import tracer as tracing
from packing.planner.gpus import GPUS, gpu_like, listed_gpu
from packing.planner.search import Search
from packing.planner.timeline import Kernel, Span, Timeline
from packing.planner.tracer import Tracer
from packing.stream.batching.steps import RankStep
from tests.engine.steps import one_rank, step_of
from tests.model.tiny import ACCEPTED, tiny_config
from tests.support import in_ci

H100 = GPUS["H100"]
SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "vocab_size": 1000}


@pytest.fixture(autouse=True)
def _leave_no_fake_process_group():
    yield
    tracing._fake_group.cache_clear()
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "fake":
        torch.distributed.destroy_process_group()
    torch.compiler.reset()


def estimate_of(config, ranks=1, dtype="auto", adapter=None, micro_batches=None, **settings):
    settings = EngineSettings(**settings).untuned()
    tracer = Tracer(Blueprint(config, adapter=adapter), settings, H100, dtype)
    return tracer.estimate(tracer.trace(settings, ranks, micro_batches or fullest_step(settings, ranks)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "adapter", "settings"),
    [
        ("float32", None, {}),
        pytest.param("float32", None, {"activation_checkpointing": True}, marks=pytest.mark.extended),
        ("float32", Adapter(8), {"activation_checkpointing": "selective"}),
        pytest.param(
            "float32", None, {"activation_checkpointing": "selective", "compile": True}, marks=pytest.mark.extended
        ),  # by inductor
        ("bfloat16", None, {"forward_tokens": 512}),
    ],
)
def test_the_peak_is_within_five_percent_of_a_real_runs(tmp_path, monkeypatch, dtype, adapter, settings):
    """The real figure is the CPU allocator's own record."""
    config, settings = tiny_config("llama", **SMALL), {"seq_len": 256, "packs_per_step": 4, **settings}
    with one_rank(tmp_path, monkeypatch):
        step = step_of(config, dtype=getattr(torch, dtype), adapter=adapter, **settings)
        work = RankStep.made_up(fullest_step(step.settings, 1))
        step(work, 1e-3)
        with torch.profiler.profile(profile_memory=True) as profile:
            step(work, 1e-3)
    changes = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    growth = torch.tensor([each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())]).cumsum(0)
    real = sum(each.nbytes * (3 if each.requires_grad else 1) for each in step.packed.parameters()) + int(growth.max())
    planned = estimate_of(config, 1, dtype, adapter, **settings).peak_memory
    assert planned == pytest.approx(real, rel=0.05)


@pytest.mark.extended
@pytest.mark.parametrize(
    "settings",
    [{"sharding": "ddp"}, {"sharding": "fsdp", "gathered_layers": 5, "activation_checkpointing": "selective"}],
)
def test_a_few_layers_and_micro_batches_stand_for_all(monkeypatch, settings):
    config = tiny_config("gemma3_text", **SMALL | {"num_hidden_layers": 12}, layer_types=None)
    settings = {"seq_len": 256, "packs_per_step": 16, "whole_layers": 3, **settings}
    quick = estimate_of(config, 4, **settings)
    monkeypatch.setattr(Tracer, "_stand_ins", lambda self, *_: tuple(range(12)))
    whole = estimate_of(config, 4, micro_batches=[random_packs([256], 2) for _ in range(4)], **settings)
    assert quick.counts == pytest.approx(whole.counts, rel=0.01) and quick.counts["flops"] == whole.counts["flops"]
    assert quick.peak_memory == pytest.approx(whole.peak_memory, rel=0.01)


def test_flops_and_collectives_are_those_of_the_formulas():
    packs, config = random_packs([5000, 3192], 2), shape("Llama-3-8B")
    counts = estimate_of(config, 8, micro_batches=[packs], seq_len=8192, sharding="fsdp").counts
    layers, head = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 128256 * 4096
    pairs = (5000 * 5001 + 3192 * 3193) // 2
    assert counts["flops"] == pytest.approx(6 * layers * 8192 + 6 * head * 8190 + 14 * 32 * 4096 * pairs, rel=1e-5)
    # Layers are gathered twice in bfloat16, and the root once. All gradients are reduced in float32.
    assert counts["collective_bytes"] == pytest.approx(layers * (4 + 4) + 2 * head * (2 + 4), rel=1e-3)
    assert counts["host_waits"] == 1


@pytest.mark.parametrize("kind", in_ci(ACCEPTED, "llama", "gemma2", "gpt2", "qwen2_moe", "gpt_oss"))
def test_every_accepted_family_can_be_traced_and_waits_for_the_gpu_once(kind):
    types = {"layer_types": ["sliding_attention", "full_attention"] * 3} if "layer_types" in ACCEPTED[kind] else {}
    config = tiny_config(kind, num_hidden_layers=6, **types)
    assert estimate_of(config, seq_len=64, packs_per_step=1).counts["host_waits"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", in_ci(["Qwen3.5", "Gemma 4", "Nemotron-H", "DeepSeek V4", "Mamba", "Bloom"], "Qwen3.5", "Gemma 4", "Bloom")
)
def test_a_regrouped_model_is_costed_for_all_its_weights(name):
    config = family_config(name)
    short, long = (estimate_of(config, seq_len=each, packs_per_step=1) for each in (64, 128))
    assert long.counts["flops"] > 1.9 * short.counts["flops"] and long.peak_memory > short.peak_memory
    assert short.peak_memory > 12 * sum(e.numel() for e in Blueprint(config).skeleton().parameters() if e.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H"])
def test_two_short_rows_stand_for_a_scan_at_full_length(monkeypatch, name):
    settings = {"seq_len": 384, "micro_batches": [random_packs([192, 192], 2)]}
    quick = estimate_of(family_config(name), **settings)
    monkeypatch.setattr(tracing.Scans, "stand_in", lambda *_: None)
    whole = estimate_of(family_config(name), **settings)
    assert quick.counts["flops"] == pytest.approx(whole.counts["flops"], rel=0.1)
    assert quick.peak_memory == pytest.approx(whole.peak_memory, rel=0.2)


def test_mixtrals_eight_experts_are_not_padded_on_64_gpus():
    settings = {"seq_len": 8192, "packs_per_step": 128, "sharding": "fsdp", "activation_checkpointing": True}
    assert estimate_of(shape("Mixtral-8x7B"), 64, **settings).peak_memory < 41e9


def seconds_of(*kernels, spans=1):
    layers = [Span("forward", kernels=list(kernels))] * spans
    return Timeline(0, [layers], Span("optimizer")).estimate(H100, H100.attention).seconds


def test_a_collective_hides_behind_kernels_within_a_node_and_shows_between_nodes():
    product = Kernel("products", flops=650e12 * 0.01)
    assert seconds_of(product, spans=100)["products"] == pytest.approx(1)
    near, far = (Kernel("all_reduce", 1e9, ranks=ranks) for ranks in ((0, 1), (0, 8)))
    assert seconds_of(near, product, spans=100)["communication"] == 0
    assert seconds_of(far, product, spans=100)["communication"] == pytest.approx(100 / 40 - 1, rel=0.01)


def test_small_kernels_wait_for_the_host():
    seconds = seconds_of(*[Kernel("other_kernels", 1000)] * 1000)
    assert sum(seconds.values()) == pytest.approx(1000 * gpus.LAUNCH_S) and seconds["host"] > seconds["other_kernels"]


@pytest.mark.slow
def test_auto_recomputes_more_as_memory_shrinks_and_always_fits():
    asked = EngineSettings(8192, 32, compile=False)
    search = Search(Tracer(Blueprint(shape("Llama-3-8B")), asked, H100), asked, 0)
    choices = []
    for search.limit in (120e9, 45e9, 27e9, 10e9):
        choices.append(search.fastest(8))
        assert (choices[-1].peak_memory <= search.limit) == (search.limit > 10e9) == choices[-1].has_lighter
    roomy, selective, tight, hopeless = (each.settings for each in choices)
    assert (roomy.activation_checkpointing, roomy.gathered_layers, roomy.sharding) == (False, 32, "fsdp")
    assert selective.activation_checkpointing == "selective" and len(selective.kept_products) > 3
    assert tight.kept_products == () and 0 < tight.whole_layers < 32 and hopeless.activation_checkpointing is True
    assert [each.token_s for each in choices] == sorted(each.token_s for each in choices)


def choice_of(model, ranks, gpu=H100, **settings):
    asked = EngineSettings(**{"compile": False, **settings})
    return Search(Tracer(Blueprint(shape(model)), asked, gpu), asked, 0.8 * gpu.memory).fastest(ranks)


@pytest.mark.slow
def test_a_small_model_gets_larger_micro_batches_and_explicit_values_are_obeyed():
    assert choice_of("SmolLM2-135M", 1, seq_len=2048).settings.forward_tokens >= 4 * 2048
    given = {"sharding": "fsdp", "activation_checkpointing": True, "forward_tokens": None, "compile": False}
    chosen = choice_of("SmolLM2-135M", 2, seq_len=2048, **given).settings
    assert {key: getattr(chosen, key) for key in given} == given


@pytest.mark.extended
def test_a_slow_network_keeps_the_shards_within_a_node():
    slow = dataclasses.replace(H100, network=3e9)
    settings = {"seq_len": 8192, "packs_per_step": 128, "forward_tokens": None, "activation_checkpointing": True}
    assert choice_of("Llama-3-8B", 32, slow, **settings).settings.shard_group == 8


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "seq_len", "key"),
    [("Llama-3-8B", 131072, "sequence_parallel"), ("Qwen3-30B-A3B", 2048, "expert_parallel")],
)
def test_a_split_that_the_config_leaves_out_is_taken_only_when_nothing_else_fits(model, seq_len, key):
    settings = {"seq_len": seq_len, "packs_per_step": 16, "forward_tokens": None}
    free, fixed = (choice_of(model, 8, may_split=each, **settings) for each in (SPLITS, ()))
    assert (getattr(free.settings, key), getattr(fixed.settings, key)) == (8, 1)
    assert free.peak_memory < 0.8 * H100.memory < fixed.peak_memory


@pytest.mark.slow
def test_the_fewest_gpus_fit_and_one_fewer_does_not():
    asked = EngineSettings(8192, 32, compile=False)
    search = Search(Tracer(Blueprint(shape("Llama-3-8B")), asked, GPUS["L40S"]), asked, 38e9)
    fewest = search.fewest_gpus()
    assert search.fastest(fewest).peak_memory <= 38e9 < search.fastest(fewest - 1).peak_memory
    search.limit = 5e9
    assert search.fewest_gpus() is None


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA GH200 480GB", "H200"),
        ("NVIDIA GB200", "B200"),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(device, name):
    assert listed_gpu(device).name == name


def test_an_unlisted_gpu_has_its_own_memory_and_no_peak_for_mfu():
    assert listed_gpu("NVIDIA A10G") is None and gpu_like("NVIDIA A10G", (8, 6), 24e9, 4).memory == 24e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "memory"), in_ci([("Llama-3-8B", 24e9), ("Llama-3-70B", 80e9)], ("Llama-3-8B", 24e9))
)
def test_qlora_fits_one_gpu_at_4096(model, memory):
    asked = EngineSettings(4096, packs_per_step=2, compile=False, optimizer="adamw_8bit")
    tracer = Tracer(Blueprint(shape(model), adapter=Adapter(), quantized=True), asked, H100)
    assert Search(tracer, asked, 0.8 * memory).fastest(1).peak_memory <= 0.8 * memory
