"""The real kernels. `make test-gpu` runs these on a bare host, with no Ray, no pydantic and no network."""

import importlib.util

import pytest
import torch

from benchmarks.shapes import shape
from packing.model.adapter import Adapter
from packing.model.backends import PACKAGES, Needs, _unloadable, autocast, choose_backend
from packing.model.isolation import Check
from packing.model.sharing import why_not_shared
from packing.stream.steps import RankStep
from packing.training.build import Blueprint
from packing.training.planner.process import planner
from packing.training.settings import StepSettings
from packing.training.tuning import gpu_of_the_ranks, tune
from packing.training.warm_up import fullest_step, warm_up
from tests.model.blocks import blocks_error
from tests.model.tiny import (
    ACCEPTED,
    assert_same,
    gradient,
    packed_and_separate,
    prepared,
    random_batch,
    random_tree,
    tiny_config,
    tree_batch,
)
from tests.training.steps import AWKWARD, figures_of, one_rank, operators_of, step_of, work_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]
GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
FLASH = [*PACKAGES, "torch_varlen"]
# Large enough for every kernel, with weights as small as real ones, so that rounding is not magnified.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.02}


def needs(name):
    if name in PACKAGES and (reason := _unloadable(name)):
        pytest.skip(f"{name} {reason}")
    if name in ("peft", "torchao") and not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.fixture
def alone(tmp_path, monkeypatch):
    with one_rank(tmp_path, monkeypatch, GPU):
        yield


@pytest.mark.parametrize("backend", [*FLASH, "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "gpt_neox"])
def test_bfloat16_packed_equals_separate(backend, kind):
    needs(backend)
    packed, reference, _ = prepared(kind, BF16, backend, GPU, seq_len=1024)
    assert_same(*packed_and_separate(packed, reference, [300, 3, 1, 515, 64], BF16), 5e-2)


@pytest.mark.parametrize("backend", [*FLASH, "flex", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_shared_prefixes_pass_their_check_and_equal_whole_documents(backend, kind):
    needs(backend)
    packed, _, found = prepared(kind, BF16, backend, GPU, seq_len=1024, **SIZES)
    assert why_not_shared(Check(packed, BF16, 1024), found.isolation.tolerance) is None
    gradients = []
    for share in (False, True):
        packed.zero_grad()
        with autocast(GPU, BF16):
            loss = packed(tree_batch(random_tree(20, longest=700), GPU, share=share)).total
        loss.backward()
        gradients.append(gradient(packed))
    assert (gradients[0] - gradients[1]).norm() < 5e-2 * gradients[0].norm()


@pytest.mark.parametrize("backend", [*FLASH, "flex", "sdpa"])
@pytest.mark.parametrize("window", [None, 7])
def test_an_image_sees_itself_both_ways(backend, window):
    needs(backend)
    assert blocks_error(backend, GPU, BF16, window) < 2e-2


@pytest.mark.parametrize("kind", ACCEPTED)
def test_float32_packed_equals_separate(kind):
    assert_same(*packed_and_separate(*prepared(kind, device=GPU)[:2], [10, 3, 1, 23]), 1e-4)


@pytest.mark.parametrize(
    ("backend", "asked", "dtype"),
    [
        ("torch_varlen", Needs(64, sinks=True, window=True, heads_per_key=8), BF16),
        ("flash4", Needs(128, softcap=True, sinks=True, window=True, heads_per_key=4), BF16),
        ("flash3", Needs(256, softcap=True, window=True), BF16),
        ("flex", Needs(256, softcap=True, window=True, heads_per_key=2), BF16),
        ("flex", Needs(512, heads_per_key=3), BF16),
        ("flex", Needs(64, sinks=True), torch.float32),
    ],
)
def test_sinks_caps_and_large_heads_pass_the_kernels_check(backend, asked, dtype):
    needs(backend)
    assert choose_backend(backend, asked, GPU, dtype).name == backend


@pytest.mark.parametrize("backend", [*FLASH, "flex", "sdpa"])
def test_a_micro_batch_never_waits_for_the_device(backend):
    needs(backend)
    packed, _, _ = prepared("llama", BF16, backend, GPU, **SIZES)
    for mode in ("default", "error"):  # the first pass may compile
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with autocast(GPU, BF16):
                loss, *_ = packed(random_batch([30, 20, 7], GPU))
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("kind", "extra", "graphs", "settings"),
    [
        ("llama", None, 2, {}),
        ("llama", None, 2, {"activation_checkpointing": "selective", "sharding": "fsdp", "gathered_layers": 1}),
        ("gemma3_text", None, 3, {"activation_checkpointing": "selective"}),
        ("mixtral", None, 2, {"activation_checkpointing": True}),
        ("llama", "peft", 2, {"activation_checkpointing": "selective"}),
        ("llama", "torchao", 2, {"float8": True}),
    ],
    ids=["plain", "fsdp", "gemma 3", "mixture", "lora", "float8"],
)
def test_the_tuned_step_equals_the_eager_one_compiles_once_and_waits_once(alone, kind, extra, graphs, settings):
    needs(extra)
    common = (tiny_config(kind, **SIZES), GPU, BF16, Adapter(16) if extra == "peft" else None)
    shapes = [*AWKWARD, [700, 300], [5000]]
    eager = figures_of(step_of(*common, seq_len=8192), shapes)
    step = step_of(*common, seq_len=8192, compile=True, **settings)
    assert step.compiler.graphs == graphs
    assert figures_of(step, shapes) == pytest.approx(eager, rel=5e-2)
    assert step.compiler.recompiled() is None
    repeats_attention = settings.get("activation_checkpointing") is True
    if step.prepared.backend.name in ("flash4", "torch_varlen"):
        assert operators_of(step, work_of([9, 7])).count("attention") == (4 if repeats_attention else 2)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            step(work_of([30, 20], [64]), 1e-5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if kind != "mixtral":  # whose router's loss may wait too
        assert sum("called a synchronizing" in str(each.message) for each in waits) == 1


def test_ddp_takes_its_arguments_and_experts_run_in_bfloat16(alone):
    step = step_of(tiny_config("mixtral", **SIZES), GPU, BF16)
    expected = figures_of(step)
    step.replicated, step.wrapped = True, step._replicate()
    assert figures_of(step) == pytest.approx(expected, rel=1e-2)
    products = [dtypes[:2] for name, dtypes in operators_of(step, work_of([9, 7])).calls if name == "_grouped_mm"]
    assert products == [[BF16, BF16]] * 12


def built(config, settings):
    return step_of(config, GPU, BF16, **vars(settings))


def test_the_planned_peak_is_within_a_tenth_of_the_measured_one(alone):
    config, asked = shape("SmolLM2-135M"), StepSettings(2048, 16, activation_checkpointing="selective")
    with planner() as call:
        arguments = (Blueprint(config), asked, gpu_of_the_ranks(GPU)[0], "auto", 1, 8e9)
        choice = call("packing.training.planner.search:choose", *arguments)
    before, step = torch.cuda.memory_allocated(), built(config, choice.settings)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        step(RankStep.made_up(fullest_step(step.settings, 1, config.vocab_size)), 1e-5)
    measured = torch.cuda.max_memory_allocated() - before
    print(f"\nPeak memory: {measured / 1e9:.2f} GB measured, {choice.peak_memory / 1e9:.2f} GB planned")
    assert measured == pytest.approx(choice.peak_memory, rel=0.1)


def test_the_trial_runs_out_of_memory_where_a_step_would_and_lighter_settings_then_fit(alone):
    config, asked = shape("SmolLM2-135M"), StepSettings(2048, 16, compile=False)
    first = tune(Blueprint(config), asked, "auto", GPU, print, 12e9)
    second = tune(Blueprint(config), asked, "auto", GPU, print, first.lower_limit / 2)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 0.9 * first.lower_limit
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        warm_up(built(config, second.settings), trial=True)
        with pytest.raises(torch.OutOfMemoryError):
            warm_up(built(config, first.settings), trial=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
