"""Stacked experts as grouped matmuls and in 4 bits, against transformers' loop over the experts."""

import copy

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM

from packing.engine.loading.blueprint import Blueprint
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.experts import nf4
from packing.model.weights.experts.forward import experts_of, use_grouped_matmuls
from tests.model.tiny import VOCAB, tiny_config

IDS = torch.randint(VOCAB, (1, 23), generator=torch.Generator().manual_seed(0))


def plain_model(kind, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(kind, **changes), experts_implementation="eager")
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(weight, std=0.1)
    return model


def gradients(model, ids=IDS):
    model(input_ids=ids, labels=ids).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def rounded(matrix):
    """Round a matrix [out, in] as bitsandbytes does a linear layer's."""
    return dequantize_4bit(*quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4"))


def round_all(model):
    """Round the decoder's linear layers, and each expert's matrices."""
    for module in model.model.modules():
        if type(module) is torch.nn.Linear:
            module.weight.data = rounded(module.weight.data)
    for experts in experts_of(model):
        for stack in (experts.gate_up_proj, experts.down_proj):
            for matrix in stack.data.mT if experts.is_transposed else stack.data:
                matrix.copy_(rounded(matrix))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("tokens", [2, 23])  # two tokens leave some of the experts with none
def test_grouped_experts_have_the_gradients_of_a_loop(kind, tokens):
    plain = plain_model(kind, num_local_experts=6, intermediate_size=21)
    grouped = copy.deepcopy(plain)
    use_grouped_matmuls(grouped, torch.float32)
    torch.testing.assert_close(gradients(grouped, IDS[:, :tokens]), gradients(plain, IDS[:, :tokens]))


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_an_adapter_on_4_bit_experts_has_the_gradients_of_peft_on_the_dequantized_model(kind):
    import peft

    plain = plain_model(kind)
    model = Blueprint(plain.config, adapter=Adapter(rank=3, nf4_experts=True), quantized=True).apply_to(
        copy.deepcopy(plain)
    )
    assert all(weight.dtype == torch.uint8 for weight in experts_of(model)[0].down_proj.parameters())

    round_all(plain)
    peft.get_peft_model(plain, copy.deepcopy(model.peft_config["default"]))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            plain.get_parameter(name).data.copy_(torch.nn.init.normal_(weight, std=0.1))
    expected = gradients(plain)
    assert any("experts" in name for name in expected)
    torch.testing.assert_close(gradients(model), expected, atol=1e-5, rtol=1e-4)


def test_each_stack_is_quantized_as_it_loads(tmp_path):
    plain = plain_model("mixtral")
    plain.save_pretrained(tmp_path)
    with nf4.quantizing_experts_as_they_load(passes=1, device=None):
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert {weight.untyped_storage().nbytes() for weight in experts_of(model)[1].parameters()} == {4}
    Blueprint(plain.config, adapter=Adapter(nf4_experts=True), quantized=True).apply_to(model)
    round_all(plain)
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)


def test_a_stored_adapter_that_says_nothing_of_its_experts_keeps_them_unquantized():
    model = Blueprint(tiny_config("mixtral"), adapter=Adapter(**{"rank": 2}), quantized=True).skeleton()
    assert len(nf4.quantizable_stacks(model)) == 4


def test_no_dequantized_stack_is_kept_for_backward():
    config = tiny_config("mixtral", intermediate_size=256)
    model = Blueprint(config, adapter=Adapter(rank=2, nf4_experts=True), quantized=True).skeleton("cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        model(input_ids=IDS[:, :3])
    largest = max(tensor.numel() for tensor in saved if tensor.is_floating_point())
    assert largest < config.num_local_experts * config.hidden_size * 256


def test_a_stack_in_several_calls_and_with_a_short_last_block_is_rounded_an_expert_at_a_time(monkeypatch):
    monkeypatch.setattr(nf4, "_MOST_VALUES", 400)
    monkeypatch.setattr(nf4, "_VALUES_QUANTIZED_AT_ONCE", 500)
    (experts, _) = experts_of(plain_model("mixtral"))
    stack = torch.randn(5, 10, 15)
    once = torch.stack([rounded(matrix) for matrix in stack])
    twice = once + torch.stack([rounded(matrix) for matrix in stack - once])
    torch.testing.assert_close(nf4.round_stack_to_nf4(experts, stack, passes=1), once)
    torch.testing.assert_close(nf4.round_stack_to_nf4(experts, stack, passes=2), twice)
