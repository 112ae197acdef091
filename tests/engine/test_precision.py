"""Which precision each product runs in."""

import pytest
import torch

from packing.core.errors import PackingError
from packing.model.heads.cross_entropy import LogitMap, slope_in_place, slope_to_fuse
from packing.model.weights.adapter import Adapter
from packing.model.weights.matmuls import use_float8
from tests.engine.steps import AWKWARD, figures_of, operators_of, step_of, work_of
from tests.model.tiny import gradient, tiny_config, tiny_model

BF16 = torch.bfloat16


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_unsharded_experts_run_as_grouped_products_in_bfloat16(alone, kind):
    step = step_of(kind, dtype=BF16)
    products = [dtypes[:2] for name, dtypes in operators_of(step, work_of([9, 7])).calls if name == "_grouped_mm"]
    assert products == [[BF16, BF16]] * 12
    assert {each.dtype for each in step.packed.parameters()} == {torch.float32}


def test_lora_does_not_cast_its_inputs_up_and_back(alone):
    step = step_of("llama", dtype=BF16, adapter=Adapter(4))
    seen = set()
    for name, module in step.packed.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_pre_hook(lambda _, args: seen.add(args[0].dtype))
    assert step(work_of([9, 7]), 1e-3).finite and seen == {BF16}


@pytest.mark.parametrize("logit_map", [LogitMap(), LogitMap(0.5, 3.0)])
def test_the_loss_that_is_compiled_equals_the_eager_one(logit_map):
    torch.manual_seed(0)
    raw, wanted = 5 * torch.randn(7, 50), torch.randint(50, (7,))
    torch.testing.assert_close(slope_to_fuse(raw, wanted, logit_map), slope_in_place(raw, wanted, logit_map))


def test_float8_is_near_the_exact_gradient_and_evaluation_is_exact(alone):
    config = tiny_config("llama", initializer_range=0.02)
    low, exact = step_of(config, float8=True), step_of(config)
    assert low.packed.state_dict().keys() == exact.packed.state_dict().keys()
    work = work_of([20, 7])
    assert low.evaluate([work], 1).source_losses == pytest.approx(exact.evaluate([work], 1).source_losses)
    for each in (low, exact):
        each.backward(work)
    assert 0.01 < (gradient(low.packed) - gradient(exact.packed)).norm() / gradient(exact.packed).norm() < 0.1


@pytest.mark.slow
def test_float8_gets_a_multiple_of_16_for_any_token_count_and_compiles(alone):
    step, tokens = step_of("llama", float8=True, dtype=BF16), set()
    step.packed.model.model.layers[0].register_forward_pre_hook(lambda _, args: tokens.add(args[0].shape[1]))
    eager = figures_of(step)
    assert tokens == {16, 32, 64} and any(sum(each) % 16 for each in AWKWARD)
    settings = {"compile": True, "activation_checkpointing": "selective", "sharding": "fsdp"}
    compiled = step_of("llama", float8=True, dtype=BF16, **settings)
    assert figures_of(compiled)[::2] == pytest.approx(eager[::2], rel=5e-2) and compiled.compiler.graphs == 2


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
