import copy

import pytest
import torch
from transformers import AutoConfig

from benchmarks.families import FAMILIES, family_model
from packing.engine.gradient_check import MOST_GRADIENT_ERROR, bfloat16_gradient_error
from packing.model.weights.load import load_model
from tests.model.tiny import CPU, tiny_model


@pytest.mark.slow
@pytest.mark.parametrize(("name", "usable"), [("EleutherAI/pythia-70m", False), ("distilbert/distilgpt2", True)])
def test_real_models_fall_far_on_either_side_of_the_limit(name, usable):
    error = bfloat16_gradient_error(load_model(name, AutoConfig.from_pretrained(name), "auto"), CPU, 2048)
    assert error < MOST_GRADIENT_ERROR / 4 if usable else error > 4 * MOST_GRADIENT_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_can_be_checked(name):
    assert 0 < bfloat16_gradient_error(family_model(name), CPU, 16) < MOST_GRADIENT_ERROR


def test_the_check_leaves_the_model_as_it_was():
    model = tiny_model("gpt2", resid_pdrop=0.5).half().train()
    before = copy.deepcopy(model.state_dict())
    assert bfloat16_gradient_error(model, CPU, 64) < 0.1  # so with no dropout
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
