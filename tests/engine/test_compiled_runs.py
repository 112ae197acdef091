"""In a whole run, compilation and recomputation change speed and memory, and nothing else."""

import functools
from dataclasses import dataclass, field

import pytest
import torch.distributed as dist

from packing.engine.engine import Engine
from tests.engine.steps import without_cpp
from tests.model.tiny import tiny_model
from tests.support import config_of, spec_of, steps_of
from tests.training.ranks import Run, assert_same_training, patch_rank
from tests.training.reference import plain_loop

pytestmark = pytest.mark.slow

TUNED = ("train.compile=true", "train.activation_checkpointing=selective")
STEPS = 6


@dataclass(frozen=True)
class Model:
    kind: str
    changes: dict = field(default_factory=dict)
    lora: dict | None = None
    graphs: int = 2  # one for each kind of layer, and one for the loss


MODELS = {
    "llama": Model("llama"),
    "gemma 3": Model("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 2}, graphs=3),
    "mixture": Model("mixtral"),
    "lora": Model("llama", lora={"rank": 4}),
}


@pytest.fixture(scope="module")
def config_for(model, corpus, tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("base")
        changes = {"vocab_size": 320, "num_hidden_layers": 4, "pad_token_id": None, **MODELS[name].changes}
        tiny_model(MODELS[name].kind, **changes).save_pretrained(folder)
        base = {"name": str(folder), "tokenizer": str(model), "dtype": "float32", "lora": MODELS[name].lora}
        train = {"packs_per_step": 3, "max_steps": STEPS, "lr": 1e-3, "eval_every": 3, "eval_steps": 1}
        return config_of(base, corpus, packing="in_order", holdout=0.1, train=train)

    return make


@pytest.fixture(scope="module")
def eager_run(config_for, tmp_path_factory):
    return functools.cache(lambda name: Run(config_for(name), tmp_path_factory.mktemp("eager")))


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        *((name, 2, "train.sharding=fsdp") for name in MODELS),
        ("llama", 2, "train.sharding=ddp"),
        ("llama", 2, "train.sequence_parallel=2"),
        ("mixture", 2, "train.expert_parallel=2"),
    ],
)
def test_compiled_and_recomputed_steps_equal_the_eager_ones(config_for, eager_run, tmp_path, name, ranks, layout):
    tuned = Run(config_for(name), tmp_path, *TUNED, layout, ranks=ranks, before=without_cpp)
    eager = eager_run(name)
    assert_same_training(tuned, eager)
    if name == "mixture":
        assert tuned["aux_loss"] == pytest.approx(eager["aux_loss"], abs=1e-4)
    assert len(set(tuned["tokens"])) > STEPS / 2  # so the graphs have met many shapes
    assert tuned["compiled_graphs"] == [MODELS[name].graphs] * STEPS
    assert "Warning" not in tuned.notices


def test_a_recompile_on_any_rank_is_reported_with_its_reason(config_for, tmp_path):
    def change_a_layer_of_the_second_rank():
        without_cpp()
        forward_backward = Engine.forward_backward

        def changing(engine, work, *rest, **options):
            if work.info.number == 2 and dist.get_rank() == 1:
                engine.model.model.layers[0].input_layernorm.variance_epsilon *= 2
            return forward_backward(engine, work, *rest, **options)

        patch_rank(Engine, "forward_backward", changing)

    settings = ("train.compile=true", "train.max_steps=3")
    run = Run(config_for("llama"), tmp_path, *settings, ranks=2, before=change_a_layer_of_the_second_rank)
    (warning,) = [line for line in run.notices.splitlines() if "Warning" in line]
    assert "step 2 had to compile again" in warning
    assert "variance_epsilon" in warning


def test_the_step_that_inductor_compiles_equals_a_plain_loop_and_compiles_once(model, corpus, tmp_path):
    """Its time goes into building C++, so it can afford many steps."""
    config = config_of(model, corpus, packing="in_order", train={"packs_per_step": 2, "max_steps": 20, "lr": 3e-3})
    run = Run(config, tmp_path, *TUNED)
    losses, norms, _ = plain_loop(model, steps_of(spec_of(config), packs_per_step=2), run["lr"])
    assert run["loss"] == pytest.approx(losses, abs=1e-4)
    assert run["grad_norm"] == pytest.approx(norms, rel=1e-4)
    assert run["compiled_graphs"] == [2] * 20
