"""A batch's tensors, and the loss and gradient that the packed model makes of them."""

import numpy as np
import pytest
import torch

from packing.model.batch import filler_batch, make_batch
from tests.model.tiny import CPU, assert_same, gradient, packed_and_separate, prepared, random_batch


def test_offsets_positions_and_targets():
    batch = random_batch([3, 1, 1, 2])
    assert batch.segments.cu_seqlens.tolist() == [0, 3, 4, 5, 7]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 0, 0, 1]]
    assert random_batch([3, 4]).predictors.tolist() == [0, 1, 3, 4, 5]


def test_packs_of_1_and_99_targets_give_one_gradient_however_split():
    packed, _, _ = prepared("llama", seq_len=128)
    whole = random_batch([2, 100], weight=1 / 100)
    packed(whole).total.backward()
    expected = gradient(packed)
    packed.zero_grad()
    for ids in whole.input_ids[0].split([2, 100]):
        packed(make_batch(ids.numpy(), ids.numpy(), np.array([len(ids)]), CPU, 1 / 100)).total.backward()
    torch.testing.assert_close(gradient(packed), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("batch", [filler_batch(CPU), random_batch([1, 1])], ids=["filler", "no targets"])
def test_a_batch_without_loss_gives_every_weight_a_zero_gradient(batch):
    packed, _, _ = prepared("llama")
    total = packed(batch).total
    total.backward()
    assert total == 0
    assert all(p.grad is not None and not p.grad.any() for p in packed.parameters())


def test_weights_and_gradients_stay_float32_under_bfloat16():
    packed, reference, _ = prepared("llama", torch.bfloat16)
    assert_same(*packed_and_separate(packed, reference, [10, 3, 23], torch.bfloat16), 5e-2)
    assert {(p.dtype, p.grad.dtype) for p in packed.parameters()} == {(torch.float32, torch.float32)}


def test_a_model_with_unknown_logit_handling_uses_its_own_logits():
    packed, reference, _ = prepared("gemma2")
    packed.logit_map = None
    assert_same(*packed_and_separate(packed, reference, [10, 3]), 1e-5)
