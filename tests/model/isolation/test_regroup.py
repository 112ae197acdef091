"""Modules that mix tokens outside attention are found, and run on groups of documents."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface
from transformers.models.lfm2 import modeling_lfm2

import packing
from benchmarks.families import LENGTHS, VOCAB, family_model, gradient_error, loss_alone
from benchmarks.lengths import draw_lengths
from packing.core.errors import PackingError
from packing.model.attention.varlen import VARLEN_ATTENTION
from packing.model.batch import make_batch
from packing.model.isolation.groups import group_by_length
from packing.model.isolation.prepare import prepare
from packing.model.isolation.regroup import regrouped
from packing.model.packed import PackedModel
from packing.stream.batching.cost import Cost
from tests.model.tiny import CPU, random_batch


def exact_way(model, lengths=LENGTHS, seq_len=64, dtype=torch.float32):
    """What `prepare` reports, once the gradient has been seen to be that of each document alone."""
    reference = copy.deepcopy(model)
    packed = PackedModel(model)
    prepared = prepare(packed, seq_len, dtype)
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), reference.parameters(), strict=True))
    ids = np.random.default_rng(1).integers(1, VOCAB - 1, sum(lengths))
    packed(make_batch(ids, ids, np.array(lengths), CPU)).total.backward()
    for document in np.split(ids, np.cumsum(lengths)[:-1])[::-1]:  # dynamic RoPE remembers its longest input
        loss_alone(reference, document, [len(document)]).backward()
    assert gradient_error(model, reference) < 1e-4
    return prepared


class Mixing(nn.Module):
    """A user's own, in front of an MLP."""

    def __init__(self, mix, gate=1.0):
        super().__init__()
        self.mix = mix
        self.gate = nn.Parameter(torch.full((32,), gate))

    def forward(self, states):
        return states + self.gate * self.mix(states)


def with_own_module(*arguments):
    model = family_model("Llama")
    model.model.layers[1].mlp = nn.Sequential(Mixing(*arguments), model.model.layers[1].mlp)
    return model


def shifted(states, by):
    return F.pad(states, (0, 0, by, 0))[:, : states.shape[1]]


OWN = {
    "shift": (lambda states: shifted(states, 1),),
    "running sum": (lambda states: states.cumsum(1) / 9,),
    "no gradient shows it": (lambda states: shifted(states, 2).detach(),),
    "place in the row": (lambda states: torch.arange(states.shape[1])[:, None] / 20,),
    "a gate that starts at zero": (lambda states: shifted(states, 1), 0.0),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_own_module_is_found_and_nothing_else_is_regrouped(name):
    model = with_own_module(*OWN[name])
    assert exact_way(model).way.startswith("varlen attention; 1 × Mixing run on groups")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_that_only_a_long_pack_shows_is_found(dtype):
    model = with_own_module(lambda states: 3 * shifted(states, 2048))
    assert "Mixing" in exact_way(model, [2040, 30], 2100, dtype).way


def test_a_module_that_looks_at_its_padding_gets_none():
    model = with_own_module(lambda states: torch.tensor(states.shape[1] / 4))
    assert "each length of document by itself" in exact_way(model).way


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_looks_ahead_is_refused(dtype):
    with pytest.raises(PackingError, match=r"LlamaForCausalLM is refused by the isolation check: .*later tokens"):
        packing.prepare_model(with_own_module(lambda states: states.mean(1, keepdim=True)), 64, dtype=dtype)


def test_a_model_that_does_not_run_is_named():
    with pytest.raises(PackingError, match="LlamaForCausalLM does not run on text alone: ZeroDivisionError"):
        packing.prepare_model(with_own_module(lambda states: 1 / 0), 64)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("DeepSeek V3.2", {"index_topk": 100}),
        ("MiniMax-M3", {"index_topk_blocks": 25}),
        ("Llama 4", {"text_config": {"no_rope_layers": [1, 0], "attention_chunk_size": 100, "floor_scale": 110}}),
    ],
)
def test_what_begins_past_the_short_probe_is_still_applied(name, changes):
    assert "Attention run on groups" in exact_way(family_model(name, **changes), [150, 141, 9], 300).way


def test_dynamic_rope_follows_each_documents_own_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = family_model("Llama", rope_parameters=rope, max_position_embeddings=12)
    assert "RotaryEmbedding" in exact_way(model, [29, 14, 13, 5]).way


def test_an_unknown_tensor_for_attention_is_an_error():
    model = packing.prepare_model(family_model("Llama"), 64)
    batch = random_batch([3, 5])
    states = torch.zeros(1, 2, 8, 16)
    module = model.model.layers[0].self_attn
    with pytest.raises(PackingError, match="LlamaAttention gives its attention block_indices"):
        AttentionInterface()[VARLEN_ATTENTION](
            module, states, states, states, None, segments=batch.segments, block_indices=states
        )


@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H", "DeepSeek V4", "Gemma 4"])
def test_the_same_modules_are_found_in_bfloat16(name):
    ways = [prepare(PackedModel(family_model(name)), 64, dtype).way for dtype in (torch.float32, torch.bfloat16)]
    assert ways[0] == ways[1]


@pytest.mark.parametrize("leak", [0, 1e-5, 1])
def test_a_kernel_that_takes_boundaries_is_used_only_if_it_keeps_to_them(monkeypatch, leak):
    plain = modeling_lfm2.causal_conv1d_fn
    rows = []

    def kernel(states, *args, seq_idx=None, cu_seq_lens_q=None, **kwargs):
        rows.append((len(states), seq_idx is not None))
        whole = plain(states, *args, **kwargs)
        if seq_idx is None:
            return whole
        parts = states.split(seq_idx[0].unique_consecutive(return_counts=True)[1].tolist(), dim=-1)
        return torch.lerp(torch.cat([plain(part, *args, **kwargs) for part in parts], dim=-1), whole, leak)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    model = family_model("LFM2")
    prepared = exact_way(model)
    assert ("own kernels, with no padding" in prepared.way) == (leak == 0)
    assert any("documents before it" in warning for warning in prepared.warnings) == (leak == 1e-5)
    rows.clear()
    model(**random_batch([5, 5]).inputs())
    assert rows == [(1, True) if leak == 0 else (2, False)]


@pytest.mark.parametrize("name", ["LFM2", "Nemotron", "Bloom"])
def test_recomputation_after_another_pass_has_its_own_boundaries(name):
    model = family_model(name)
    reference = copy.deepcopy(model)
    batches = [random_batch([9, 4, 3]), random_batch([2, 14], seed=1)]
    packing.prepare_model(model, 64).train().gradient_checkpointing_enable()
    sum([PackedModel(model)(batch).total for batch in batches]).backward()
    sum(loss_alone(reference, batch.input_ids[0], batch.segments.lengths) for batch in batches).backward()
    assert gradient_error(model, reference) < 1e-4


@pytest.mark.parametrize("name", ["Qwen3.5", "Mamba", "Bloom"])
def test_a_prepared_model_refuses_a_pack_with_no_boundaries_and_can_generate(name):
    model = family_model(name).eval()
    batch = random_batch([3, 5])
    expected = model.generate(batch.input_ids, max_new_tokens=4, do_sample=False)
    assert regrouped(packing.prepare_model(model, 64))
    with pytest.raises(PackingError, match="boundaries"):
        model(input_ids=batch.input_ids, position_ids=batch.position_ids)
    with pytest.raises(PackingError, match="cannot be given `pixel_values`"):
        model(**batch.inputs(), pixel_values=torch.zeros(1, 3, 8, 8))
    model.set_attn_implementation("eager")
    assert torch.equal(model.generate(batch.input_ids, max_new_tokens=4, do_sample=False), expected)


@pytest.mark.parametrize("count", [8, 40, 160])
def test_groups_of_chats_are_few_and_hold_at_most_a_tenth_more_tokens(count):
    for lengths in draw_lengths("chats", 20 * count).reshape(20, count):
        groups = group_by_length(lengths.tolist())
        assert sorted(document for group in groups for document in group) == list(range(count)) and len(groups) <= 12
        assert sum(len(group) * lengths[group].max() for group in groups) <= 1.1 * lengths.sum()


def test_the_rank_balance_counts_only_attention_as_quadratic():
    hybrid, scan, plain = (
        Cost.from_model_config(family_model(name).config) for name in ("Qwen3-Next", "Mamba", "Qwen3")
    )
    assert (hybrid.quadratic, scan.quadratic) == (plain.quadratic / 2, 0) and scan.linear > 0
