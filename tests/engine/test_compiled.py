"""Compilation and recomputation in an engine of one rank: its graphs, what it repeats, and what it does on a fault."""

import functools

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from packing.core.errors import PackingError
from packing.model.attention.custom_op import attend
from packing.model.attention.varlen import KERNELS
from packing.model.weights.adapter_settings import Adapter
from tests.engine.steps import engine_of, figures_of, operators_of, train_step, work_of
from tests.model.tiny import tiny_config

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("alone")]

TWO_SHAPES = ([5, 9], [30])


@pytest.mark.parametrize(
    ("kind", "adapter", "checkpointing"), [("gpt_oss", None, "selective"), ("mixtral", Adapter(4), True)]
)
def test_one_graph_takes_any_shape_with_sinks_or_with_lora_on_experts(kind, adapter, checkpointing):
    eager = figures_of(engine_of(kind, adapter=adapter))
    recomputed = figures_of(engine_of(kind, adapter=adapter, activation_checkpointing="selective"))
    assert recomputed == pytest.approx(eager)

    engine = engine_of(kind, adapter=adapter, compile=True, activation_checkpointing=checkpointing)
    graphs = engine.compiler.graphs
    assert 1 < graphs <= 3
    assert figures_of(engine) == pytest.approx(eager, rel=1e-4)
    assert engine.compiler.graphs == graphs
    assert not engine.compiler.failure


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("settings", "matmuls", "attentions"),
    [
        ({"activation_checkpointing": True}, 12, 2),  # backward does not need a layer's last matmul
        ({"activation_checkpointing": "selective", "kept_products": (0, 1, 2, 5)}, 4, 0),
        ({"activation_checkpointing": "selective", "kept_products": (), "whole_layers": 1}, 12, 1),
    ],
    ids=["nothing", "attention and four matmuls", "the second layer's attention"],
)
def test_a_layer_repeats_only_what_it_does_not_keep(compiled, settings, matmuls, attentions):
    """`matmuls` and `attentions` are how many the two layers repeat between them."""
    operators = operators_of(engine_of("llama", compile=compiled, **settings), work_of([9, 7]))
    # Each layer has 7 matmuls in forward, and twice as many in backward. The head has 4.
    assert operators.count("mm") == 2 * 21 + 4 + matmuls
    assert operators.count("attention") == 2 + attentions


@torch.library.custom_op("flash_attn::stand_in", mutates_args=())
def takes_the_longest(states: torch.Tensor, longest: int) -> torch.Tensor:
    return torch.full_like(states, longest)


takes_the_longest.register_fake(lambda states, longest: torch.empty_like(states))


def test_the_longest_segment_is_no_constant_of_the_graph(monkeypatch):
    """flash-attn 2 and 3 take it as a number."""

    def kernel(query, key, value, segments, options):
        output = attend("sdpa", query, key, value, segments, options)
        return output * (takes_the_longest(output.detach(), segments.longest) > 0)

    monkeypatch.setitem(KERNELS, "sdpa", kernel)
    engine = engine_of("llama", compile=True, activation_checkpointing="selective")
    figures_of(engine)
    assert engine.compiler.graphs == 2
    assert operators_of(engine, work_of([9, 7])).count("stand_in") >= 2  # so the kernel above is the one in use


def add_a_graph_break(model):
    class Unsupported(LlamaMLP):
        def forward(self, states):
            torch._dynamo.graph_break()
            return super().forward(states)

    for layer in model.model.layers:
        layer.mlp.__class__ = Unsupported


@pytest.mark.parametrize(("auto", "words"), [(True, "runs eagerly"), (False, "compiled in pieces")])
def test_a_graph_break_is_reported_and_changes_no_result(auto, words):
    said = []
    settings = {"compile": True, "may_run_eager": auto, "activation_checkpointing": "selective"}
    engine = engine_of("llama", log=said.append, before=add_a_graph_break, **settings)
    (warning,) = said
    assert words in warning
    assert "graph_break" in warning
    has_compiled_layers = engine.compiler.graphs > 1  # one graph is the loss's
    assert has_compiled_layers != auto
    assert figures_of(engine, TWO_SHAPES) == pytest.approx(figures_of(engine_of("llama"), TWO_SHAPES), rel=1e-4)


def no_compiler(graph, _inputs):
    raise OSError("no C++ compiler")


def wrong_compiler(graph, _inputs):
    return lambda *inputs: [output * 1.5 for output in graph(*inputs)]


@pytest.mark.parametrize(("backend", "words"), [(no_compiler, "no C"), (wrong_compiler, "and the eager one")])
def test_a_compiler_that_fails_or_is_wrong_gives_way_under_auto_and_is_an_error_otherwise(monkeypatch, backend, words):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    said = []
    engine = engine_of("llama", compile=True, may_run_eager=True, log=said.append)
    assert words in said[0]
    assert "eagerly" in said[0]
    assert figures_of(engine, TWO_SHAPES) == pytest.approx(figures_of(engine_of("llama"), TWO_SHAPES), rel=1e-5)
    with pytest.raises(PackingError, match=f"train.compile=true, but .*{words}"):
        engine_of("llama", compile=True)


def test_dropout_compiles_although_it_cannot_be_compared():
    said = []
    engine = engine_of(tiny_config("llama", attention_dropout=0.5), compile=True, log=said.append)
    assert engine.compiler.enabled
    assert engine.compiler.graphs == 2
    assert said == []


def test_a_second_recompile_is_not_blamed_on_the_guard_of_the_first():
    engine = engine_of("llama", compile=True)
    for norm in ("input_layernorm", "post_attention_layernorm"):
        for layer in engine.model.model.layers:
            getattr(layer, norm).variance_epsilon *= 2
        train_step(engine, work_of([9, 7]), 0.0)
        first_reason = engine.compiler.recompiled().split("; ")[0]
        assert norm in first_reason
