"""Offloading and sliced MLPs change memory, and not the gradients."""

import weakref

import pytest
import torch

from benchmarks.families import family_model
from packing.core.errors import PackingError
from packing.engine.layers.offload import HostPages, OffloadSize
from packing.engine.random_packs import random_branches
from packing.engine.settings import EngineSettings
from packing.model.failures import is_out_of_gpu_memory
from packing.model.structure import layers_of
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.quantized import quantizable_layers, quantize
from packing.objectives.distill import Distill
from packing.stream.batching.steps import RankStep
from tests.engine.steps import SFT, engine_of, figures_of, operators_of, without_cpp, work_of
from tests.model.tiny import VOCAB, gradient, random_batch, relative_error, tiny_config, tiny_model

pytestmark = pytest.mark.usefixtures("alone")
WORK = work_of([30, 1, 30], [3], [1])


def wake_adapter(model):
    """An adapter begins as zero, which would leave half its weights with no gradient."""
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)


def wake_and_quantize(model):
    wake_adapter(model)
    quantize(model, {name: value for name, value in quantizable_layers(model).items() if "base_layer" in name})


def is_norm(module):
    return "Norm" in type(module).__name__


def sliced_in(engine):
    layer = layers_of(engine.model)[-1]
    return [
        name for name, module in layer.named_modules() if hasattr(module, "packing_slicing") and not is_norm(module)
    ]


def assert_same_step(engine, plain, work=WORK, objective=SFT):
    result = engine.forward_backward(work, objective)
    expected = plain.forward_backward(work, objective)
    assert result.loss == pytest.approx(expected.loss, rel=1e-5)
    assert (result.router_loss or 0) == pytest.approx(expected.router_loss or 0, rel=1e-5)
    assert relative_error(gradient(engine.model), gradient(plain.model)) < 1e-5
    assert engine.forward(work, objective).loss == pytest.approx(plain.forward(work, objective).loss, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "sliced"),
    [
        ("gemma3_text", {}, ["mlp"]),
        ("gpt2", {}, ["mlp"]),
        ("qwen2_moe", {}, ["mlp.experts", "mlp.shared_expert"]),
        ("gpt_oss", {}, ["mlp.experts"]),
        ("mixtral", {"adapter": Adapter(4), "before": wake_adapter}, ["mlp.experts"]),
        ("llama", {"adapter": Adapter(4), "before": wake_and_quantize}, ["mlp"]),
    ],
    ids=["a norm after the mlp", "gpt2", "a shared expert", "a mixture named mlp", "lora on experts", "qlora"],
)
def test_the_loss_the_routers_loss_and_the_gradient_equal_those_without(kind, options, sliced):
    engine = engine_of(kind, offload=True, **options)
    assert sorted(sliced_in(engine)) == sliced
    assert_same_step(engine, engine_of(kind, **options))


def test_a_hybrid_with_shared_prefixes_has_the_same_gradient():
    config = family_model("LFM2").config
    engine = engine_of(config, offload=True, share_prefixes=True)
    assert engine.sharing and sliced_in(engine) == ["feed_forward"]
    work = RankStep.made_up([random_branches(prefix=20, branch=7, count=4, vocab_size=VOCAB)])
    assert_same_step(engine, engine_of(config), work)


def test_backward_draws_the_dropout_that_forward_drew():
    """The gradient must be the slope of the loss, which the step's seed makes a plain function of the weights."""
    engine = engine_of(tiny_config("gpt2", resid_pdrop=0.5), offload=True)
    result = engine.forward_backward(WORK, SFT)
    weights = list(engine.model.parameters())
    step = 1e-2
    changes = [step * weight.grad / result.grad_norm for weight in weights]
    losses = []
    for factor in (1, -2):
        for weight, change in zip(weights, changes, strict=True):
            weight.data += factor * change
        losses.append(engine.forward_backward(WORK, SFT).loss)
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(result.grad_norm, rel=1e-2)


def test_no_input_of_a_layer_or_an_mlp_stays_on_the_device_and_the_hosts_pages_are_used_again(monkeypatch):
    engine = engine_of(tiny_config("llama", num_hidden_layers=4), offload=True)
    inputs = []
    alive = []
    for layer in layers_of(engine.model)[1:]:  # the model itself holds the first one's
        for module in (layer, layer.mlp):
            module.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    engine.model.lm_head.register_forward_pre_hook(lambda *_: alive.extend(bool(storage()) for storage in inputs))
    monkeypatch.setattr("packing.engine.layers.offload.HostPages._new_page", None)
    figures_of(engine, [[64], [5, 9], [64]])
    assert len(alive) >= 18 and not any(alive)


def test_a_pass_with_no_backward_gives_its_pages_back(monkeypatch):
    engine = engine_of("llama", offload=True)
    expected = figures_of(engine, [[64]])
    monkeypatch.setattr("packing.engine.layers.offload.HostPages._new_page", None)
    engine.packed(random_batch([64]))
    assert figures_of(engine, [[64]]) == expected


def test_an_mlp_runs_on_an_eighth_of_the_tokens_and_no_more_often_than_under_checkpointing():
    engine = engine_of("llama", offload=True)
    tokens = []
    layers_of(engine.model)[0].mlp.up_proj.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
    operators_of(engine, work_of([64]))
    assert tokens == [8] * 16


def test_a_teachers_mlps_run_in_slices_too_and_the_step_is_the_same():
    objective = Distill(teacher="given")
    engine = engine_of("llama", offload=True, teacher=tiny_model("qwen3"))
    tokens = []
    up_proj = layers_of(engine.teacher.packed.model)[0].mlp.up_proj
    up_proj.register_forward_hook(lambda _, args, __: tokens.append(args[0].shape[1]))
    assert_same_step(engine, engine_of("llama", teacher=tiny_model("qwen3")), objective=objective)
    assert max(tokens) == 8


def test_a_host_that_refuses_to_pin_is_not_taken_for_a_full_gpu(monkeypatch):
    def refuse(*_args, **_options):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(PackingError, match=r"train.offload could not pin 1\d\d GB of host memory") as error:
        HostPages(OffloadSize(layers=36, input_bytes=400_000 * 4096 * 2), pinned=True)
    assert not is_out_of_gpu_memory(error.value)


def test_pages_are_powers_of_two_and_waste_little():
    model = family_model("Llama")
    for seq_len in (90_000, 131_073, 400_000):
        size = OffloadSize.of(model, EngineSettings(seq_len).untuned(), torch.bfloat16)
        needed = model.config.num_hidden_layers * seq_len * model.config.hidden_size * 4
        assert size.page_bytes.bit_count() == 1
        assert needed <= size.total_bytes < 1.032 * needed


@pytest.mark.slow
def test_the_compiled_step_equals_the_eager_one_and_never_recompiles(monkeypatch):
    without_cpp(monkeypatch.setattr)
    options = {"adapter": Adapter(4), "before": wake_adapter}
    engine = engine_of("llama", offload=True, compile=True, **options)
    assert figures_of(engine) == pytest.approx(figures_of(engine_of("llama", **options)), rel=1e-4)
    assert engine.compiler.graphs >= 2 and engine.compiler.failure is None
    assert engine.compiler.recompiled() is None
