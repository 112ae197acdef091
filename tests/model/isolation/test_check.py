import pytest
import torch
from transformers import AutoConfig

import packing
from packing.core.errors import PackingError
from packing.model.attention import sdpa
from packing.model.attention.varlen import KERNELS, VARLEN_ATTENTION
from packing.model.devices import emulated
from packing.model.heads.base import CHUNK_LOGITS
from packing.model.isolation.check import IsolationCheck, IsolationRefused
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel
from packing.model.structure import attention_of
from packing.model.weights.load import load_model
from tests.model.tiny import (
    ACCEPTED,
    CPU,
    assert_same,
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
    monkeypatch.setattr(sdpa, "_QUERY_BLOCK", 5)
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 97 * 4)
    assert_same(*packed_and_separate(*prepared(kind)[:2], [23, 10, 3]), 1e-5)


@pytest.mark.parametrize("kind", ["mistral", "phimoe", "qwen2_moe"])
def test_a_window_longer_than_the_check_is_still_applied(kind):
    assert_same(*packed_and_separate(*prepared(kind, sliding_window=30)[:2], [50, 3]), 1e-5)


def test_a_window_key_that_the_model_ignores_is_ignored():
    assert_same(*packed_and_separate(*prepared("llama", sliding_window=4)[:2], [10, 3]), 1e-5)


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
        KERNELS, "sdpa", lambda q, k, v, segments, options: sdpa.sdpa(q, k, *fault(v, segments), options)
    )
    with pytest.raises(IsolationRefused, match=reason):
        IsolationCheck(packed, torch.float32, 64).run(weight_gradients=False)


def test_the_check_sees_a_model_that_ignores_position_ids():
    packed = prepared("gpt2")[0]
    packed.model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.raises(IsolationRefused, match="differ from its logits alone"):
        IsolationCheck(packed, torch.float32, 64).run(weight_gradients=False)


@pytest.mark.parametrize("by_id", [True, False], ids=["rounding at one id", "a fault at one place"])
def test_in_bfloat16_only_what_shows_for_other_ids_too_is_a_fault(by_id):
    packed = prepared("llama", torch.bfloat16)[0]
    check = IsolationCheck(packed, torch.bfloat16, 64)
    ids = check.short.input_ids

    def magnify(_module, _args, kwargs, output):
        if kwargs["input_ids"].shape == ids.shape and (not by_id or kwargs["input_ids"][0, 5] == ids[0, 5]):
            output.logits[0, 5] *= -1
        return output

    packed.logit_map = None
    packed.model.register_forward_hook(magnify, with_kwargs=True)
    assert check.difference(check.packed_logits(), check.reference_logits()) > 0.1
    if by_id:
        assert check.run(weight_gradients=False).difference < 0.02
    else:
        with pytest.raises(IsolationRefused, match="differ from its logits alone"):
            check.run(weight_gradients=False)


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
    assert attention_of(packed.model) == VARLEN_ATTENTION
    with pytest.raises(PackingError, match="boundaries"):
        packed.model(input_ids=batch.input_ids, position_ids=batch.position_ids)


@pytest.mark.parametrize("weight_gradients", [False, True])
def test_the_check_leaves_what_trains_as_it_was_and_tells_ddp_of_unused_weights(weight_gradients):
    model = tiny_model("llama")
    model.get_input_embeddings().requires_grad_(False)
    model.tower = torch.nn.Linear(2, 2)
    before = [parameter.requires_grad for parameter in model.parameters()]
    result = prepare(PackedModel(model), 64, torch.float32, weight_gradients=weight_gradients)
    assert [parameter.requires_grad for parameter in model.parameters()] == before
    assert all(parameter.grad is None for parameter in model.parameters())
    assert result.isolation.unused_parameters == weight_gradients


def test_a_model_with_large_attention_scores_passes_the_check_in_bfloat16():
    name = "EleutherAI/pythia-160m"
    try:
        model = load_model(name, AutoConfig.from_pretrained(name), torch.float32)
    except (OSError, PackingError):
        pytest.skip(f"{name} cannot be downloaded")
    with emulated(CPU, torch.bfloat16):
        packing.prepare_model(model, 64, dtype=torch.bfloat16)
    assert attention_of(model) == VARLEN_ATTENTION
