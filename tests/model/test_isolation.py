import numpy as np
import pytest
import torch

from packing.core.errors import PackingError
from packing.model.attention import kernels
from packing.model.attention import varlen as attention
from packing.model.attention.varlen import KERNELS
from packing.model.heads import cross_entropy as head
from packing.model.isolation.check import Check, Refused
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel, filler_batch, make_batch
from tests.model.tiny import (
    ACCEPTED,
    CPU,
    assert_same,
    gradient,
    packed_and_separate,
    prepared,
    random_batch,
    tiny_model,
)


@pytest.mark.parametrize("kind", ACCEPTED)
def test_packed_equals_separate_in_logits_loss_and_gradient(kind):
    packed, reference, _ = prepared(kind)
    assert packed.logit_map is not None
    assert_same(*packed_and_separate(packed, reference, [10, 3, 1, 23, 2]), 1e-5)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "phi"])
def test_blocks_of_queries_and_chunks_of_logits_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(kernels, "_QUERY_BLOCK", 5)
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 97 * 4)
    assert_same(*packed_and_separate(*prepared(kind)[:2], [23, 10, 3]), 1e-5)


@pytest.mark.parametrize("kind", ["mistral", "phimoe", "qwen2_moe"])
def test_a_window_longer_than_the_check_is_still_applied(kind):
    assert_same(*packed_and_separate(*prepared(kind, sliding_window=30)[:2], [50, 3]), 1e-5)


def test_a_window_key_that_the_model_ignores_is_ignored():
    assert_same(*packed_and_separate(*prepared("llama", sliding_window=4)[:2], [10, 3]), 1e-5)


def test_a_model_with_unknown_logit_handling_uses_its_own_logits():
    packed, reference, _ = prepared("gemma2")
    packed.logit_map = None
    assert_same(*packed_and_separate(packed, reference, [10, 3]), 1e-5)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda value, segments: (value, random_batch([len(value)]).segments), "documents before it"),
        (lambda value, segments: (value.roll(-1, 0), segments), "later tokens"),
    ],
)
def test_the_check_sees_a_kernel_that_leaks(monkeypatch, fault, reason):
    packed = prepared("llama")[0]
    monkeypatch.setitem(
        KERNELS, "sdpa", lambda q, k, v, segments, options: kernels.sdpa(q, k, *fault(v, segments), options)
    )
    with pytest.raises(Refused, match=reason):
        Check(packed, torch.float32, 64)(weight_gradients=False)


def test_the_check_sees_a_model_that_ignores_position_ids():
    packed = prepared("gpt2")[0]
    packed.model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.raises(Refused, match="differ from its logits alone"):
        Check(packed, torch.float32, 64)(weight_gradients=False)


@pytest.mark.parametrize("by_id", [True, False], ids=["rounding at one id", "a fault at one place"])
def test_in_bfloat16_only_what_shows_for_other_ids_too_is_a_fault(by_id):
    packed = prepared("llama", torch.bfloat16)[0]
    check = Check(packed, torch.bfloat16, 64)
    ids = check.short.input_ids

    def magnify(_module, _args, kwargs, output):
        if kwargs["input_ids"].shape == ids.shape and (not by_id or kwargs["input_ids"][0, 5] == ids[0, 5]):
            output.logits[0, 5] *= -1
        return output

    packed.logit_map = None
    packed.model.register_forward_hook(magnify, with_kwargs=True)
    assert check.difference(check._logits(together=True), check._reference_logits()) > 0.1
    if by_id:
        assert check(weight_gradients=False).difference < 0.02
    else:
        with pytest.raises(Refused, match="differ from its logits alone"):
            check(weight_gradients=False)


@pytest.mark.parametrize("training", [True, False])
def test_changing_one_document_does_not_move_its_neighbour(training):
    packed, _, _ = prepared("llama")
    packed.train(training)
    batch = random_batch([7, 9])
    before = packed(**batch.inputs()).logits[0]
    batch.input_ids[0, :7] = 5
    after = packed(**batch.inputs()).logits[0]
    assert torch.equal(before[7:], after[7:])
    assert not torch.allclose(before[:7], after[:7])


def test_boundaries_are_not_reused_by_the_next_batch():
    packed, reference, _ = prepared("llama")
    packed(random_batch([3, 5]))
    assert_same(*packed_and_separate(packed, reference, [8]), 1e-5)


def test_a_call_without_boundaries_is_an_error_not_a_leak():
    packed, _, _ = prepared("llama")
    batch = random_batch([3, 5])
    assert packed.model.config._attn_implementation == attention.NAME
    with pytest.raises(PackingError, match="boundaries"):
        packed.model(input_ids=batch.input_ids, position_ids=batch.position_ids)


def test_offsets_positions_and_targets():
    batch = random_batch([3, 1, 1, 2])
    assert batch.segments.cu_seqlens.tolist() == [0, 3, 4, 5, 7]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 0, 0, 1]]
    assert random_batch([3, 4]).predictors.tolist() == [0, 1, 3, 4, 5]


def test_packs_of_1_and_99_targets_give_one_gradient_however_split():
    packed, _, _ = prepared("llama", seq_len=128)
    whole = random_batch([2, 100], weight=1 / 100)
    packed(whole)[0].backward()
    expected = gradient(packed)
    packed.zero_grad()
    for ids in whole.input_ids[0].split([2, 100]):
        packed(make_batch(ids.numpy(), ids.numpy(), np.array([len(ids)]), CPU, 1 / 100))[0].backward()
    torch.testing.assert_close(gradient(packed), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("batch", [filler_batch(CPU), random_batch([1, 1])], ids=["filler", "no targets"])
def test_a_batch_without_loss_gives_every_weight_a_zero_gradient(batch):
    packed, _, _ = prepared("llama")
    total, *_ = packed(batch)
    total.backward()
    assert total == 0
    assert all(p.grad is not None and not p.grad.any() for p in packed.parameters())


def test_weights_and_gradients_stay_float32_under_bfloat16():
    packed, reference, _ = prepared("llama", torch.bfloat16)
    assert_same(*packed_and_separate(packed, reference, [10, 3, 23], torch.bfloat16), 5e-2)
    assert {(p.dtype, p.grad.dtype) for p in packed.parameters()} == {(torch.float32, torch.float32)}


@pytest.mark.parametrize("weight_gradients", [False, True])
def test_the_check_leaves_what_trains_as_it_was_and_tells_ddp_of_unused_weights(weight_gradients):
    model = tiny_model("llama")
    model.get_input_embeddings().requires_grad_(False)
    model.tower = torch.nn.Linear(2, 2)
    before = [each.requires_grad for each in model.parameters()]
    found = prepare(PackedModel(model), 64, torch.float32, weight_gradients=weight_gradients)
    assert [each.requires_grad for each in model.parameters()] == before
    assert all(each.grad is None for each in model.parameters())
    assert found.isolation.unused_parameters == weight_gradients
