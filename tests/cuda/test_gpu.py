"""The kernels and the step, on one GPU, real or a stand-in. These need no Ray, no pydantic and no network."""

import functools
import importlib.util
from contextlib import contextmanager

import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.families import family_model
from packing.api.prepare_model import prepare_model
from packing.core.columns import TOP_IDS, TOP_LOG_PROBS, Column
from packing.core.rollouts import ADVANTAGE, OLD_LOG_PROBS, ROLLOUT_COLUMNS
from packing.engine.distributed.replication import Replicated, replicate_with_ddp
from packing.engine.generation.sampling import Sampling, Way
from packing.engine.loading.blueprint import Blueprint
from packing.engine.random_packs import random_branches
from packing.model.attention.backends import PACKAGES, AttentionNeeds, choose_backend, why_not_loadable
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.varlen import KERNELS
from packing.model.devices import autocast
from packing.model.heads.top_k import TopK
from packing.model.isolation.check import IsolationCheck
from packing.model.isolation.prepare import prepare
from packing.model.isolation.regroup import regrouped
from packing.model.isolation.sharing import why_not_shared
from packing.model.packed import PackedModel
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.experts import grouped
from packing.objectives.distill import Distill
from packing.objectives.grpo import Grpo
from packing.objectives.kto import Kto
from packing.objectives.reward import Reward
from packing.stream.batching.steps import RankStep
from tests.cuda import standin
from tests.engine.steps import (
    AWKWARD,
    engine_of,
    figures_of,
    one_rank,
    operators_of,
    random_prompts,
    train_step,
    work_of,
)
from tests.model.blocks import blocks_error
from tests.model.tiny import (
    ACCEPTED,
    assert_same,
    gradient,
    packed_and_separate,
    prepared,
    prompts_with_answers,
    random_batch,
    random_tree,
    tiny_config,
    tiny_model,
    tree_batch,
)

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
BF16 = torch.bfloat16
FLASH = [*PACKAGES, "torch_varlen"]
# Large enough for every kernel, with weights as small as real ones, so that rounding is not magnified.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.02}
TUNED_SHAPES = [*AWKWARD, [700, 300], [1000] * 5]


def needs(name):
    """Skip the test if `name` is an optional package, or a back end that needs one, and that is missing."""
    if name in PACKAGES and (reason := why_not_loadable(name)):
        pytest.skip(f"{name} {reason}")
    if name in ("peft", "torchao") and not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("kind", ["Qwen3", "Qwen3-Next"])
def test_a_model_that_transformers_has_loaded_with_its_defaults_fetches_no_kernel(kind, tmp_path, monkeypatch):
    """As in a loop of your own."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    family_model(kind).save_pretrained(tmp_path)
    model = prepare_model(AutoModelForCausalLM.from_pretrained(tmp_path).to(GPU), 64)
    assert not model.train().eval().use_kernels
    assert_same(*packed_and_separate(PackedModel(model), family_model(kind).to(GPU), [10, 3, 1, 23]), 1e-4)


@pytest.mark.parametrize("backend", [*FLASH, "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2", "gpt_neox"])
def test_bfloat16_packed_equals_separate(backend, kind):
    needs(backend)
    packed, reference, _ = prepared(kind, BF16, backend, GPU, seq_len=1024)
    assert_same(*packed_and_separate(packed, reference, [300, 3, 1, 515, 64], BF16), 5e-2)


def assert_sharing_equals_whole_documents(packed, tolerance):
    assert why_not_shared(IsolationCheck(packed, BF16, 1024), tolerance) is None
    documents = random_tree(20, longest=700) + prompts_with_answers(1, 300, 12, 5)  # which have a stem
    whole_batch = tree_batch(documents, GPU, share=False)
    shared_batch = tree_batch(documents, GPU, share=True)
    assert shared_batch.computed_tokens < whole_batch.computed_tokens
    gradients = []
    for batch in (whole_batch, shared_batch):
        packed.zero_grad()
        run_forward_and_backward(packed, batch)
        gradients.append(gradient(packed))
    expected, actual = gradients
    assert (actual - expected).norm() < 5e-2 * expected.norm()


def run_forward_and_backward(packed, batch):
    with autocast(GPU, BF16):
        loss = packed(batch).total
    loss.backward()
    return loss


@contextmanager
def on_waiting_for_the_gpu(action):
    """Have torch "warn" or raise an "error" whenever the host waits for the GPU."""
    torch.cuda.set_sync_debug_mode(action)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", [*FLASH, "flex", "sdpa"])
def test_a_back_end_shares_prefixes_and_never_waits_for_the_device(backend):
    """These are one test, so that FlexAttention is compiled once for both."""
    needs(backend)
    packed, _, result = prepared("llama", BF16, backend, GPU, seq_len=1024, **SIZES)
    assert_sharing_equals_whole_documents(packed, result.isolation.tolerance)

    run_forward_and_backward(packed, random_batch([30, 20, 7], GPU))  # the first pass of a shape may compile
    with on_waiting_for_the_gpu("error"):
        run_forward_and_backward(packed, tree_batch(prompts_with_answers(1, 100, 12, 3), GPU, share=True))
        loss = run_forward_and_backward(packed, random_batch([30, 20, 7], GPU))
    assert loss.isfinite()


def test_a_hybrid_shares_prefixes_in_both_ways_and_never_waits_for_the_device():
    packed = PackedModel(family_model("Qwen3.5").to(GPU))
    tolerance = prepare(packed, 64, BF16).isolation.tolerance
    assert why_not_shared(IsolationCheck(packed, BF16, 64), tolerance) is None
    (regrouping,) = regrouped(packed).values()
    assert regrouping.passes_state

    documents = random_tree(9)
    run_forward_and_backward(packed, tree_batch(documents, GPU, share=False))
    expected = gradient(packed)
    for passes_state in (True, False):
        regrouping.passes_state = passes_state
        run_forward_and_backward(packed, tree_batch(documents, GPU, share=True))  # a shape's first pass may compile
        packed.zero_grad()
        with on_waiting_for_the_gpu("error"):
            run_forward_and_backward(packed, tree_batch(documents, GPU, share=True))
        assert (gradient(packed) - expected).norm() < 5e-2 * expected.norm()


@pytest.mark.parametrize("backend", [*FLASH, "flex", "sdpa"])
def test_a_back_end_shares_prefixes_under_a_sliding_window(backend):
    needs(backend)
    packed, _, result = prepared("mistral", BF16, backend, GPU, seq_len=1024, **SIZES)
    assert_sharing_equals_whole_documents(packed, result.isolation.tolerance)


@pytest.mark.parametrize("backend", [*FLASH, "flex", "sdpa"])
@pytest.mark.parametrize("window", [None, 7])
def test_an_image_sees_itself_both_ways(backend, window):
    needs(backend)
    assert blocks_error(backend, GPU, BF16, window) < 2e-2


@pytest.mark.parametrize("kind", ACCEPTED)
def test_float32_packed_equals_separate(kind):
    packed, reference, _ = prepared(kind, device=GPU)
    assert_same(*packed_and_separate(packed, reference, [10, 3, 1, 23]), 1e-4)


@pytest.mark.parametrize(
    ("backend", "asked", "dtype"),
    [
        ("torch_varlen", AttentionNeeds(64, sinks=True, window=True, heads_per_key=8), BF16),
        ("flash4", AttentionNeeds(128, softcap=True, sinks=True, window=True, heads_per_key=4), BF16),
        ("flash3", AttentionNeeds(256, softcap=True, window=True), BF16),
        ("flex", AttentionNeeds(256, softcap=True, window=True, heads_per_key=2), BF16),
        ("flex", AttentionNeeds(512, heads_per_key=3), BF16),
        ("flex", AttentionNeeds(64, sinks=True), torch.float32),
    ],
)
def test_sinks_caps_and_large_heads_pass_the_kernels_check(backend, asked, dtype):
    needs(backend)
    assert choose_backend(backend, asked, GPU, dtype).name == backend


@pytest.mark.parametrize("settings", [{"compile": True}, {"activation_checkpointing": "selective"}], ids=str)
def test_flex_attention_runs_inside_a_compiled_or_recomputed_layer(alone, settings):
    config = tiny_config("llama", **SIZES)
    expected = figures_of(engine_of(config, GPU, BF16), [[30, 2]])
    engine = engine_of(config, GPU, BF16, attention="flex", **settings)
    assert engine.checked.prepared.backend.name == "flex"
    assert figures_of(engine, [[30, 2]]) == pytest.approx(expected, rel=1e-2)


def test_flex_attention_compiles_nothing_after_its_first_pass():
    def attend(batch):
        states = [torch.randn(batch.computed_tokens, heads, 64, device=GPU, dtype=BF16) for heads in (4, 2, 2)]
        output = KERNELS["flex"](
            *(tensor.requires_grad_() for tensor in states), batch.segments, AttentionOptions(0.125)
        )
        output.backward(output)

    torch.compiler.reset()
    attend(random_batch([300, 1, 3, 141], GPU))
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([2], [11, 1, 17], [256], [64] * 20):
            attend(random_batch(lengths, GPU))
        attend(tree_batch(random_tree(20, longest=300), GPU, share=True))


def long_engine(kind, lora, **settings):
    """Make an engine whose packs are long enough for TUNED_SHAPES."""
    adapter = Adapter(16) if lora else None
    return engine_of(tiny_config(kind, **SIZES), GPU, BF16, adapter, seq_len=1024, **settings)


@functools.cache
def eager_figures(kind, lora):
    """Return the eager step's losses and gradient norms on TUNED_SHAPES. Several cases are held to the same ones."""
    return figures_of(long_engine(kind, lora), TUNED_SHAPES)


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
    lora = extra == "peft"
    eager = eager_figures(kind, lora)
    engine = long_engine(kind, lora, compile=True, **settings)
    assert engine.compiler.graphs == graphs
    assert figures_of(engine, TUNED_SHAPES) == pytest.approx(eager, rel=5e-2)
    assert engine.compiler.recompiled() is None

    backend = engine.checked.prepared.backend.name
    assert backend in FLASH
    if backend in ("flash4", "torch_varlen"):  # the others call operators of their own
        repeats_attention = settings.get("activation_checkpointing") is True
        assert operators_of(engine, work_of([9, 7])).count("attention") == (4 if repeats_attention else 2)

    with on_waiting_for_the_gpu("warn"), pytest.warns(UserWarning, match="synchroniz") as waits:
        train_step(engine, work_of([30, 20], [64]), 1e-5)
    if kind != "mixtral":  # whose router's loss may wait too
        assert sum("called a synchronizing" in str(warning.message) for warning in waits) == 1


@pytest.mark.parametrize(("kind", "sharding"), [("llama", "fsdp"), ("mixtral", "ddp")])
def test_a_tuned_engine_generates_from_its_weights_and_then_trains_as_before(alone, kind, sharding):
    config = tiny_config(kind, **SIZES | {"initializer_range": 0.05})
    engine = engine_of(config, GPU, BF16, sharding=sharding, compile=kind == "llama")
    before = figures_of(engine, [[30, 2]])
    prompts = random_prompts([30, 11, 3])
    sampling = Sampling(8, answers=2, temperature=1.0)
    sampled = engine.generate(prompts, sampling)
    assert engine.generator.way == Way(pads=True, shares_prefill=True)
    assert engine.generate(prompts, sampling) == sampled
    assert all(first != second for first, second in sampled)

    torch.manual_seed(0)
    plain = Blueprint(config).skeleton(str(GPU))
    shortfalls = []  # of each greedy token's logit from the largest, in float32. Rounding may swap two near ones.
    for prompt, (answer,) in zip(prompts, engine.generate(prompts, Sampling(8)), strict=True):
        with torch.no_grad():
            logits = plain(torch.tensor([prompt.ids + answer.ids[:-1]], device=GPU)).logits[0, len(prompt.ids) - 1 :]
        shortfalls += [(row.max() - row[token]).item() for row, token in zip(logits, answer.ids, strict=True)]
    assert np.mean(shortfalls) < 0.05  # a random token's is about 2

    assert figures_of(engine, [[30, 2]]) == pytest.approx(before, rel=1e-2)
    assert not engine.compiler or engine.compiler.recompiled() is None


def test_an_offloaded_step_equals_the_plain_one_and_waits_once(alone):
    """Steps of several sizes follow each other, so on a real GPU a copy that raced would give other figures."""
    engine = long_engine("llama", lora=False, offload=True, sharding="fsdp", compile=not standin.is_active())
    assert figures_of(engine, TUNED_SHAPES[-3:]) == pytest.approx(eager_figures("llama", False)[-6:], rel=2e-2)
    with on_waiting_for_the_gpu("warn"), pytest.warns(UserWarning, match="synchroniz") as waits:
        train_step(engine, work_of([30, 20], [64]), 1e-5)
    assert sum("called a synchronizing" in str(warning.message) for warning in waits) == 1


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_model_that_only_scores_is_held_in_bfloat16_and_gives_the_top_k(alone, sharding):
    config = tiny_config("llama", **SIZES)
    engine = engine_of(config, GPU, BF16, trains=False, sharding=sharding, share_prefixes=True)
    assert all(weight.dtype == BF16 and weight.grad is None for weight in engine.packed.parameters())
    work = work_of([30, 9])
    head = TopK(4)
    (values,) = engine.log_probs(work, head=head)
    log_probs, top_log_probs, _ = head.unpack(values.cpu().numpy())

    torch.manual_seed(0)
    plain = Blueprint(config).skeleton(str(GPU))
    documents = torch.as_tensor(work.micro_batches[0].ids, dtype=torch.long, device=GPU).split([30, 9])
    with torch.no_grad():
        expected = torch.cat([plain(ids[None]).logits[0, :-1].log_softmax(-1) for ids in documents])
    targets = torch.cat([ids[1:] for ids in documents])
    assert log_probs == pytest.approx(expected.gather(1, targets[:, None])[:, 0].cpu().numpy(), abs=0.03)
    assert top_log_probs == pytest.approx(expected.topk(4).values.cpu().numpy(), abs=0.03)


@pytest.mark.parametrize("teacher", ["given", None], ids=["teacher", "top k"])
def test_distillation_in_bfloat16_is_near_float32_and_waits_once(alone, teacher):
    objective = Distill(teacher=teacher, reverse_kl=0.5, sft_weight=0.1)
    (packs,) = work_of([30, 20, 9]).micro_batches
    top_k = {TOP_IDS: packs.ids[:, None], TOP_LOG_PROBS: np.full((len(packs.ids), 1), -0.5, np.float32)}
    work = RankStep.made_up([packs.with_columns(top_k)] * 2)
    sizes = SIZES | {"initializer_range": 0.05}

    def engine_on(device, dtype, **settings):
        weights = tiny_model("llama", **sizes).state_dict()
        frozen = tiny_model("qwen3", **sizes) if teacher else None
        config = tiny_config("llama", **sizes)
        return engine_of(
            config, device, dtype, before=lambda model: model.load_state_dict(weights), teacher=frozen, **settings
        )

    engine = engine_on(GPU, BF16, sharding="fsdp")
    train_step(engine, work, 0.0, objective)
    with on_waiting_for_the_gpu("warn"), pytest.warns(UserWarning, match="synchroniz") as waits:
        result = train_step(engine, work, 0.0, objective)
    assert sum("called a synchronizing" in str(warning.message) for warning in waits) == 1
    expected = train_step(engine_on(GPU, torch.float32, attention="sdpa"), work, 0.0, objective)
    assert [result.loss, result.grad_norm] == pytest.approx([expected.loss, expected.grad_norm], rel=5e-2)


def test_ddp_can_look_for_unused_weights(alone):
    engine = engine_of(tiny_config("llama", **SIZES), GPU, BF16)
    expected = figures_of(engine, [[5, 9]])
    engine.parallel = Replicated(replicate_with_ddp(engine.packed, True), unused_parameters=True)
    assert figures_of(engine, [[5, 9]]) == pytest.approx(expected, rel=1e-2)


def test_ddp_takes_its_arguments_and_experts_run_in_bfloat16(alone):
    engine = engine_of(tiny_config("mixtral", **SIZES), GPU, BF16)
    expected = figures_of(engine)
    engine.parallel = Replicated(replicate_with_ddp(engine.packed, False), unused_parameters=False)
    assert figures_of(engine) == pytest.approx(expected, rel=1e-2)
    products = [dtypes[:2] for name, dtypes in operators_of(engine, work_of([9, 7])).calls if "grouped_mm" in name]
    assert products == [[BF16, BF16]] * 12


def test_experts_take_the_triton_kernel_where_torch_has_none_and_else_a_loop_with_a_warning(alone, monkeypatch):
    def step():
        lines = []
        engine = engine_of(tiny_config("mixtral", **SIZES), GPU, BF16, log=lines.append)
        return figures_of(engine, [[30, 2]]), lines

    monkeypatch.setattr(grouped, "TORCH_KERNEL_GENERATIONS", ())
    with_triton, lines = step()
    assert lines == []

    wrong_kernel = lambda left, right, ends: left.new_zeros(len(ends), left.shape[1], right.shape[1])  # noqa: E731
    monkeypatch.setattr("packing.model.weights.experts.triton_kernels.outer_products", wrong_kernel)
    grouped.why_triton_fails.cache_clear()
    with_loop, (warning,) = step()
    grouped.why_triton_fails.cache_clear()
    assert "one by one" in warning
    assert with_triton == pytest.approx(with_loop, rel=1e-2)


@pytest.mark.parametrize(
    ("objective", "old_log_prob"),
    [(Reward(0.01), None), (Kto(), None), (Grpo(), np.nan), (Grpo(beta=0.1), -4.0)],
    ids=["reward", "kto", "grpo", "grpo-clipped-kl"],
)
def test_an_objective_has_the_loss_and_gradient_of_the_cpu(objective, old_log_prob, tmp_path, monkeypatch):
    classifier = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    config = tiny_config("llama", **SIZES, **(classifier if isinstance(objective, Reward) else {}))
    packs = random_branches(prefix=20, branch=9, count=4, vocab_size=config.vocab_size)
    packs = packs.with_columns({Column("label", "example", bool): np.array([True, False, True, True])})
    if isinstance(objective, Grpo):
        rollouts = {column: packs.column(column) for column in ROLLOUT_COLUMNS}
        rollouts[ADVANTAGE] = np.repeat(np.float32([2, 0, -1, 0.5]), packs.lengths)
        rollouts[OLD_LOG_PROBS] = np.full(len(packs.ids), old_log_prob, np.float32)
        packs = packs.with_columns(rollouts)
    weights = Blueprint(config).skeleton("cpu").state_dict()
    results = []
    for device, dtype in ((torch.device("cpu"), torch.float32), (GPU, BF16)):
        (tmp_path / device.type).mkdir()
        with one_rank(tmp_path / device.type, monkeypatch, device):
            engine = engine_of(
                config,
                device,
                dtype,
                before=lambda model: model.load_state_dict(weights),
                objective=objective,
                share_prefixes=True,
            )
            results.append(engine.forward_backward(RankStep.made_up([packs]), objective))
    on_cpu, on_gpu = results
    assert on_gpu.computed_tokens < len(packs.ids)
    assert on_gpu.loss == pytest.approx(on_cpu.loss, abs=3e-2)
    assert on_gpu.grad_norm == pytest.approx(on_cpu.grad_norm, rel=0.1)
