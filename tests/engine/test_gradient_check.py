"""The check of whether a model's gradient survives bfloat16."""

import copy

import pytest
import torch
from transformers import AutoConfig

from benchmarks.families import FAMILIES, family_model
from packing.engine.checks.precision import MOST_GRADIENT_ERROR, bfloat16_gradient_error
from packing.model.weights.load import load_model
from tests.model.tiny import CPU, tiny_model


def error_of_real_model(name):
    return bfloat16_gradient_error(load_model(name, AutoConfig.from_pretrained(name), "auto"), CPU, 2048)


@pytest.mark.slow
def test_a_real_model_that_bfloat16_ruins_is_far_over_the_limit():
    assert error_of_real_model("EleutherAI/pythia-70m") > 4 * MOST_GRADIENT_ERROR


@pytest.mark.slow
def test_a_sound_real_model_is_far_under_the_limit():
    assert 0 < error_of_real_model("distilbert/distilgpt2") < MOST_GRADIENT_ERROR / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_can_be_checked(name):
    assert 0 < bfloat16_gradient_error(family_model(name), CPU, 16) < MOST_GRADIENT_ERROR


def test_the_check_leaves_the_model_as_it_was():
    model = tiny_model("gpt2", resid_pdrop=0.5).half().train()
    before = copy.deepcopy(model.state_dict())
    assert bfloat16_gradient_error(model, CPU, 64) < 0.1  # which shows that it ran with no dropout
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
