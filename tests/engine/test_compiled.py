"""Compilation and recomputation change speed and memory, and nothing else."""

import functools

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from packing.core.errors import PackingError
from packing.engine.engine import TrainStep
from packing.model.attention.varlen import KERNELS, attend
from packing.model.weights.adapter import Adapter
from tests.engine.steps import figures_of, operators_of, step_of, without_cpp, work_of
from tests.model.tiny import tiny_config, tiny_model
from tests.support import config_of, in_ci, spec_of, steps_of
from tests.training.ranks import Run
from tests.training.reference import plain_loop

pytestmark = pytest.mark.slow

TUNED = ("train.compile=true", "train.activation_checkpointing=selective")
# The family, its settings, and its kinds of layer.
MODELS = {
    "llama": ("llama", [], 1),
    "gemma 3": ("gemma3_text", [], 2),
    "mixture": ("mixtral", [], 1),
    "lora": ("llama", ["model.lora.rank=4"], 1),
}


@pytest.fixture(scope="module")
def run(model, corpus, tmp_path_factory):
    train = {"packs_per_step": 3, "max_steps": 20, "lr": 1e-3, "eval_every": 10, "eval_steps": 1}
    config = config_of(model, corpus, packing="in_order", holdout=0.1, train=train)

    @functools.cache
    def run(name, *settings, ranks=1, before=without_cpp):
        folder, (kind, own, _) = tmp_path_factory.mktemp("run"), MODELS[name]
        types = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kind == "gemma3_text" else {}
        tiny_model(kind, vocab_size=320, num_hidden_layers=4, pad_token_id=None, **types).save_pretrained(
            folder / "base"
        )
        names = (f"model.name={folder / 'base'}", f"model.tokenizer={model}")
        return Run(config, folder / "run", *names, *own, *settings, ranks=ranks, before=before)

    return run


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    in_ci(
        [
            *(
                (name, ranks, layout)
                for name in MODELS
                for ranks, layout in ((1, "sharding=ddp"), (2, "sharding=fsdp"))
            ),
            ("llama", 2, "sharding=ddp"),
            ("llama", 2, "sequence_parallel=2"),
            ("mixture", 2, "expert_parallel=2"),
        ],
        ("gemma 3", 1, "sharding=ddp"),
        ("lora", 2, "sharding=fsdp"),
        ("mixture", 2, "expert_parallel=2"),
    ),
)
def test_twenty_compiled_and_recomputed_steps_equal_the_eager_ones(run, name, ranks, layout):
    tuned, eager = run(name, *TUNED, f"train.{layout}", ranks=ranks), run(name)
    assert tuned["batch_digest"] == eager["batch_digest"] and len(set(tuned["tokens"])) > 10
    for key in ("loss", "eval_loss"):
        assert tuned[key] == pytest.approx(eager[key], abs=1e-4)
    assert tuned["aux_loss"] == pytest.approx(eager["aux_loss"], abs=1e-4)
    assert tuned["grad_norm"] == pytest.approx(eager["grad_norm"], rel=1e-4)
    assert tuned["compiled_graphs"] == [MODELS[name][2] + 1] * 20 and "Warning" not in tuned.notices


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kind", "adapter", "recompute"), [("gpt_oss", None, "selective"), ("mixtral", Adapter(4), True)]
)
def test_one_graph_takes_any_shape_with_sinks_or_with_lora_on_experts(alone, kind, adapter, recompute):
    eager = figures_of(step_of(kind, adapter=adapter))
    assert figures_of(step_of(kind, adapter=adapter, activation_checkpointing="selective")) == pytest.approx(eager)
    step = step_of(kind, adapter=adapter, compile=True, activation_checkpointing=recompute)
    graphs = step.compiler.graphs
    assert figures_of(step) == pytest.approx(eager, rel=1e-4)
    assert 1 < graphs == step.compiler.graphs <= 3 and not step.compiler.failure


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_repeats_only_what_it_does_not_keep(alone, compiled):
    def repeated(**settings):
        operators = operators_of(step_of("llama", compile=compiled, **settings), work_of([9, 7]))
        # Each of the two layers has 7 products, and twice as many in backward. The head has 4.
        return (operators.count("mm") - 4) / 2 - 21, operators.count("attention") / 2 - 1

    selective = {"activation_checkpointing": "selective"}
    assert repeated(activation_checkpointing=True) == (6, 1)  # backward does not need the last product
    assert repeated(**selective, kept_products=(0, 1, 2, 5)) == (2, 0)
    assert repeated(**selective, kept_products=(), whole_layers=1) == (6, 0.5)


@torch.library.custom_op("flash_attn::stand_in", mutates_args=())
def takes_the_longest(states: torch.Tensor, longest: int) -> torch.Tensor:
    return torch.full_like(states, longest)


takes_the_longest.register_fake(lambda states, longest: torch.empty_like(states))


def test_the_longest_segment_is_no_constant_of_the_graph(alone, monkeypatch):
    """flash-attn 2 and 3 take it as a number."""

    def kernel(query, key, value, segments, options):
        output = attend("sdpa", query, key, value, segments, options)
        return output * (takes_the_longest(output.detach(), segments.longest) > 0)

    monkeypatch.setitem(KERNELS, "sdpa", kernel)
    step = step_of("llama", compile=True, activation_checkpointing="selective")
    figures_of(step)
    assert step.compiler.graphs == 2


def with_a_graph_break(model):
    class Unsupported(LlamaMLP):
        def forward(self, states):
            torch._dynamo.graph_break()
            return super().forward(states)

    for layer in model.model.layers:
        layer.mlp.__class__ = Unsupported


@pytest.mark.parametrize(("auto", "words"), [(True, "runs eagerly"), (False, "compiled in pieces")])
def test_a_graph_break_is_reported_and_changes_no_result(alone, auto, words):
    said, settings = [], {"compile": True, "may_run_eager": auto, "activation_checkpointing": "selective"}
    step = step_of("llama", log=said.append, before=with_a_graph_break, **settings)
    assert len(said) == 1 and words in said[0] and "graph_break" in said[0]
    assert (step.compiler.graphs > 1) != auto
    shapes = ([5, 9], [30])
    assert figures_of(step, shapes) == pytest.approx(figures_of(step_of("llama"), shapes), rel=1e-4)


def no_compiler(graph, _inputs):
    raise OSError("no C++ compiler")


def wrong_compiler(graph, _inputs):
    return lambda *inputs: [each * 1.5 for each in graph(*inputs)]


@pytest.mark.parametrize(("backend", "words"), [(no_compiler, "no C"), (wrong_compiler, "and the eager one")])
def test_a_compiler_that_fails_or_is_wrong_gives_way_under_auto_and_is_an_error_otherwise(
    alone, monkeypatch, backend, words
):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    said, shapes = [], ([5, 9], [30])
    step = step_of("llama", compile=True, may_run_eager=True, log=said.append)
    assert words in said[0] and "eagerly" in said[0]
    assert figures_of(step, shapes) == pytest.approx(figures_of(step_of("llama"), shapes), rel=1e-5)
    with pytest.raises(PackingError, match=f"train.compile=true, but .*{words}"):
        step_of("llama", compile=True)


def test_dropout_compiles_although_it_cannot_be_compared(alone):
    said = []
    step = step_of(tiny_config("llama", attention_dropout=0.5), compile=True, log=said.append)
    assert step.compiler.enabled and step.compiler.graphs == 2 and not said


def test_a_second_recompile_is_not_blamed_on_the_guard_of_the_first(alone):
    step = step_of("llama", compile=True)
    layers = step.packed.model.model.layers
    reasons = []
    for norm in ("input_layernorm", "post_attention_layernorm"):
        for layer in layers:
            getattr(layer, norm).variance_epsilon *= 2
        step(work_of([9, 7]), 0.0)
        reasons.append(step.compiler.recompiled().split("; ")[0])
    assert "input_layernorm" in reasons[0] and "post_attention_layernorm" in reasons[1]


def test_a_recompile_on_any_rank_is_reported_with_its_reason(run):
    def change_a_layer():
        without_cpp()
        call = TrainStep.__call__

        def changing(self, work, *rest):
            if work.info.number == 2 and torch.distributed.get_rank() == 1:
                self.packed.model.model.layers[0].input_layernorm.variance_epsilon *= 2
            return call(self, work, *rest)

        TrainStep.__call__ = changing

    notices = run("llama", "train.compile=true", "train.max_steps=3", ranks=2, before=change_a_layer).notices
    (warning,) = [each for each in notices.splitlines() if "Warning" in each]
    assert "step 2 had to compile again" in warning and "variance_epsilon" in warning


def test_the_step_that_inductor_compiles_equals_a_plain_loop_and_compiles_once(model, corpus, tmp_path):
    config = config_of(model, corpus, packing="in_order", train={"packs_per_step": 2, "max_steps": 20, "lr": 3e-3})
    run = Run(config, tmp_path, *TUNED)
    losses, norms, _ = plain_loop(model, steps_of(spec_of(config), 2), run["lr"])
    assert run["loss"] == pytest.approx(losses, abs=1e-4) and run["grad_norm"] == pytest.approx(norms, rel=1e-4)
    assert run["compiled_graphs"] == [2] * 20
