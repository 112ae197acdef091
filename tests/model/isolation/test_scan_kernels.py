"""A package's kernel behind transformers' own dispatcher, where its backward raises as fla's does on some Hoppers."""

import inspect
import sys
import types

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.models.qwen3_next import modeling_qwen3_next

from benchmarks.families import family_model
from packing.compat.transformers import unwrap_kernel_module
from packing.engine.checks.precision import bfloat16_gradient_error
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel
from tests.model.tiny import CPU, assert_same, packed_and_separate

FLA = """
import torch

class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output):
        calls.append("forward")
        return output.clone()

    @staticmethod
    def backward(ctx, gradient):
        if raises:
            raise RuntimeError("Triton >= 3.4.0 and < 3.7.1 on Hopper GPUs produces incorrect results")
        return gradient

def chunk_gated_delta_rule(query, key, value, g, beta, output_final_state, use_qk_l2norm_in_kernel):
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    output, state = in_torch(query, key, value, g, beta, **options)
    return Scan.apply(output), state
"""


@pytest.fixture
def fla(monkeypatch):
    function = unwrap_kernel_module(modeling_qwen3_next.torch_chunk_gated_delta_rule)
    package = types.ModuleType("fla.ops.gated_delta_rule")
    vars(package).update(in_torch=inspect.unwrap(function), calls=[], raises=False)
    exec(FLA, vars(package))
    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla"))
    sys.modules["fla"].__spec__ = inspect.__spec__
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)  # so it takes CPU tensors
    dispatch = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")
    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", dispatch(package.in_torch))
    return package


@pytest.mark.parametrize("raises", [False, True])
def test_a_kernel_is_kept_unless_it_raises_and_the_model_is_exact_either_way(fla, raises):
    fla.raises = raises
    packed = PackedModel(family_model("Qwen3-Next"))
    prepared = prepare(packed, 64, torch.float32)
    assert "1 × Qwen3NextGatedDeltaNet run on groups" in prepared.way
    told = [warning for warning in prepared.warnings if "flash-linear-attention fails on this GPU" in warning]
    assert ["on Hopper GPUs" in warning for warning in told] == ([True] if raises else [])

    fla.calls.clear()
    assert_same(*packed_and_separate(packed, family_model("Qwen3-Next"), [10, 3, 1, 23]), 1e-4)
    assert bool(fla.calls) != raises


def test_the_check_of_the_precision_needs_no_kernel_and_leaves_it_in_place(fla):
    fla.raises = True
    model = family_model("Qwen3-Next")
    assert bfloat16_gradient_error(model, CPU, 64) < 0.5 and not fla.calls
    model(input_ids=torch.arange(9)[None], use_cache=False)
    assert fla.calls
