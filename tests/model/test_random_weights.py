"""Making a model's random weights a layer at a time."""

import pytest
import torch

from benchmarks.families import family_config
from packing.engine.loading.blueprint import Blueprint
from packing.model.weights.random_weights import RandomWeights
from tests.model.tiny import tiny_config


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "Qwen3-MoE", "gpt-oss", "Qwen3-Next", "Mamba"])
def test_a_layer_at_a_time_gives_weights_like_transformers_own(name):
    width_key = "n_embd" if name == "GPT-2" else "hidden_size"
    config = family_config(name, **{width_key: 128})
    random_weights = RandomWeights(Blueprint(config).skeleton(), 0)
    assert random_weights.possible()
    made = {}
    for part in range(len(random_weights.parts)):
        made |= random_weights.make(part)
    assert {tensor.device.type for tensor in random_weights.tensors.values()} == {"meta"}

    whole = Blueprint(config).skeleton("cpu")
    expected = dict([*whole.named_parameters(), *whole.named_buffers()])
    assert made.keys() == expected.keys()
    for key, tensor in expected.items():
        assert made[key].isfinite().all(), key
        if tensor.numel() > 1000:  # enough for the spread to show
            assert made[key].std().item() == pytest.approx(tensor.std().item(), rel=0.15), key
        elif (tensor == tensor.flatten()[0]).all() and tensor.numel() > 1:  # as a norm's weight or a bias is
            assert torch.equal(made[key], tensor), key

    again = random_weights.make(1)
    assert again
    assert all(torch.equal(tensor, made[key]) for key, tensor in again.items())


def test_a_weight_that_only_its_constructor_fills_rules_that_out():
    model = Blueprint(tiny_config("llama")).skeleton()
    model.model.layers[1].gate = torch.nn.Parameter(torch.ones(3, device="meta"))
    assert not RandomWeights(model, 0).possible()
