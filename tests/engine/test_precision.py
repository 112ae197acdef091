"""Which precision each matmul runs in."""

import pytest
import torch

from packing.core.errors import PackingError
from packing.model.heads.base import LogitMap
from packing.model.heads.cross_entropy import gradient_in_place, gradient_to_fuse
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.matmuls import use_float8
from tests.engine.steps import AWKWARD, SFT, engine_of, figures_of, operators_of, train_step, work_of
from tests.model.tiny import gradient, tiny_config, tiny_model

BF16 = torch.bfloat16


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_unsharded_experts_run_as_grouped_matmuls_in_bfloat16(alone, kind):
    engine = engine_of(kind, dtype=BF16)
    calls = operators_of(engine, work_of([9, 7])).calls
    assert [dtypes[:2] for name, dtypes in calls if name == "_grouped_mm"] == [[BF16, BF16]] * 12
    assert {weight.dtype for weight in engine.packed.parameters()} == {torch.float32}


def test_lora_does_not_cast_its_inputs_up_and_back(alone):
    engine = engine_of("llama", dtype=BF16, adapter=Adapter(4))
    input_dtypes = set()
    for name, module in engine.packed.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_pre_hook(lambda _, inputs: input_dtypes.add(inputs[0].dtype))
    assert train_step(engine, work_of([9, 7]), 1e-3).finite
    assert input_dtypes == {BF16}


@pytest.mark.parametrize("logit_map", [LogitMap(), LogitMap(scale=0.5, cap=3.0)])
def test_the_loss_that_is_compiled_equals_the_eager_one(logit_map):
    torch.manual_seed(0)
    logits = 5 * torch.randn(7, 50)
    targets = torch.randint(50, (7,))
    to_fuse = gradient_to_fuse(logits.clone(), targets, logit_map)
    torch.testing.assert_close(to_fuse, gradient_in_place(logits.clone(), targets, logit_map))


def test_float8_is_near_the_exact_gradient_and_evaluation_is_exact(alone):
    config = tiny_config("llama", initializer_range=0.02)
    rounded = engine_of(config, float8=True)
    exact = engine_of(config)
    assert rounded.packed.state_dict().keys() == exact.packed.state_dict().keys()

    work = work_of([20, 7])
    assert rounded.forward(work, SFT).loss == pytest.approx(exact.forward(work, SFT).loss)
    rounded.forward_backward(work, SFT)
    exact.forward_backward(work, SFT)
    error = (gradient(rounded.packed) - gradient(exact.packed)).norm() / gradient(exact.packed).norm()
    assert 0.01 < error < 0.1


@pytest.mark.slow
def test_float8_gets_a_multiple_of_16_for_any_token_count_and_compiles(alone):
    eager = engine_of("llama", float8=True, dtype=BF16)
    token_counts = set()
    eager.model.model.layers[0].register_forward_pre_hook(lambda _, inputs: token_counts.add(inputs[0].shape[1]))
    eager_losses = figures_of(eager)[::2]
    assert any(sum(lengths) % 16 for lengths in AWKWARD)
    assert token_counts == {16, 32, 64}

    settings = {"compile": True, "activation_checkpointing": "selective", "sharding": "fsdp"}
    compiled = engine_of("llama", float8=True, dtype=BF16, **settings)
    assert figures_of(compiled)[::2] == pytest.approx(eager_losses, rel=5e-2)
    assert compiled.compiler.graphs == 2


@pytest.mark.parametrize(
    ("gpu", "dtype", "changes", "words"),
    [
        ((8, 0), BF16, {}, "needs a GPU with float8"),
        ((9, 0), torch.float32, {}, "needs model.dtype=bfloat16"),
        ((9, 0), BF16, {"hidden_size": 24}, "no linear layer whose sizes divide"),
    ],
)
def test_float8_that_cannot_run_is_refused(gpu, dtype, changes, words):
    with pytest.raises(PackingError, match=f"train.float8.* {words}"):
        use_float8(tiny_model("llama", **changes).model.layers, dtype, gpu)
