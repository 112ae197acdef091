"""With shared prefixes, scans, convolutions and sparse attention give each document what it has alone."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

from benchmarks.families import VOCAB, family_model, gradient_error, loss_alone
from packing.compat.transformers import unwrap_kernel_module
from packing.core.errors import PackingError
from packing.engine.random_packs import forked_micro_batch
from packing.model.batch import make_batch
from packing.model.isolation.check import IsolationCheck
from packing.model.isolation.prepare import prepare
from packing.model.isolation.regroup import regrouped, state_passing_candidates
from packing.model.isolation.sharing import describe_sharing, why_not_shared
from packing.model.isolation.trees.scan_plan import MOST_KEPT, ScanPlan
from packing.model.packed import PackedModel
from tests.model.isolation.test_regroup import shifted, with_own_module
from tests.model.tiny import CPU

PASS_STATE = ["Qwen3-Next", "Qwen3.5", "Kimi Linear", "Nemotron-H", "Granite 4", "LFM2", "Falcon-H1", "Mamba 2"]
SEE_PATHS = ["MiniMax", "Jamba", "RecurrentGemma", "Mamba", "Llama 4", "DeepSeek V3.2", "GLM-5", "DeepSeek V4"]
SEE_PATHS += ["MiniMax-M3", "Qwen4-MoE"]


def documents_of(tree, rng, prefix=(), first_id=1):
    """List a tree's paths. It is a list of lengths, or of `(length, tree)`. A length of 0 ends a document at a fork."""
    documents = []
    for number, node in enumerate(tree):
        length, children = node if isinstance(node, tuple) else (node, None)
        run = [first_id + number, *rng.integers(1, VOCAB - 1, length)][:length]
        documents += documents_of(children, rng, (*prefix, *run)) if children else [[*prefix, *run]]
    return documents


def batch_of(tree, **options):
    documents = documents_of(tree, np.random.default_rng(0))
    ids = np.concatenate(documents)
    lengths = np.array([len(document) for document in documents])
    return make_batch(ids, ids, lengths, CPU, share=True, **options), ids, lengths


# Forks at four depths, some a token apart; runs of unlike length at one depth; a bare prefix; a document by itself.
CHATS = [(1, [(13, [0, 3, (1, [2, (9, [1, (7, [4, 2])])])]), (8, [5, (6, [1, 3])])]), (2, [1, 1]), 6]


def sharing(model, seq_len=64, dtype=torch.float32):
    packed = PackedModel(model)
    packed.router_coefficient = 0
    tolerance = prepare(packed, seq_len, dtype).isolation.tolerance
    assert why_not_shared(IsolationCheck(packed, dtype, seq_len), tolerance) is None
    return packed


def assert_exact(packed, reference, tree=CHATS):
    batch, ids, lengths = batch_of(tree, multiple=8)
    loss = packed(batch).total
    expected = loss_alone(reference, ids, lengths)
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert gradient_error(packed.model, reference) < 1e-4


@pytest.mark.parametrize("name", PASS_STATE + SEE_PATHS)
def test_a_tree_has_the_loss_and_gradient_of_each_document_alone(name):
    packed = sharing(family_model(name))
    assert ("sees each path whole" in describe_sharing(packed)) == (name in SEE_PATHS)
    assert_exact(packed, family_model(name))


@pytest.mark.parametrize("name", ["Qwen3-Next", "Mamba 2"])
def test_in_bfloat16_the_check_lets_a_scan_pass_its_state(name):
    assert "passes a prefix's state" in describe_sharing(sharing(family_model(name), dtype=torch.bfloat16))


def test_a_users_own_module_sees_each_path_whole():
    model = with_own_module(lambda states: shifted(states, 1).cumsum(1) / 9)
    reference = copy.deepcopy(model)
    packed = sharing(model)
    assert describe_sharing(packed) == "on; Mixing sees each path whole"
    assert_exact(packed, reference)


def test_padding_leaves_mamba2s_state_alone_though_its_time_step_has_a_floor():
    model = family_model("Mamba 2", time_step_limit=(0.2, 0.5))
    reference = copy.deepcopy(model)
    packed = sharing(model)
    assert "passes" in describe_sharing(packed)
    assert_exact(packed, reference)


def test_longrope_refuses_a_tree_that_no_check_has_seen():
    packed = PackedModel(family_model("Phi-3 with LongRoPE"))
    prepare(packed, 64, torch.float32)
    with pytest.raises(PackingError, match="cannot take a batch with shared prefixes"):
        packed(batch_of(CHATS)[0])


@pytest.mark.parametrize("fault", [None, "forgets the state", "no gradient through the state", "raises"])
def test_a_kernel_like_flas_is_called_once_for_each_depth_or_if_it_is_faulty_on_whole_paths(monkeypatch, fault):
    in_torch = inspect.unwrap(unwrap_kernel_module(modeling_qwen3_next.torch_chunk_gated_delta_rule))
    convolve = inspect.unwrap(unwrap_kernel_module(modeling_qwen3_next.causal_conv1d_fn))
    scanned = []

    def convolution(states, *args, seq_idx=None, activation=None, **_):
        sizes = states.shape[-1] if seq_idx is None else seq_idx[0].bincount().tolist()
        return torch.cat([convolve(part, *args, activation=activation) for part in states.split(sizes, -1)], -1)

    def scan(q, k, v, g, beta, initial_state=None, output_final_state=False, cu_seqlens=None, **_):
        scanned.append(q.shape[:2].numel())
        if fault and initial_state is not None:
            assert fault != "raises"
            initial_state = None if fault == "forgets the state" else initial_state.detach()
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        if cu_seqlens is None:
            return in_torch(q, k, v, g, beta, initial_state=initial_state, **options)
        sizes = cu_seqlens.diff().tolist()
        initial = [None] * len(sizes) if initial_state is None else initial_state.split(1)
        runs = zip(initial, *(tensor.split(sizes, 1) for tensor in (q, k, v, g, beta)), strict=True)
        outputs, states = zip(*(in_torch(*run, initial_state=state, **options) for state, *run in runs), strict=True)
        return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None

    monkeypatch.setattr(modeling_qwen3_next, "causal_conv1d_fn", convolution)
    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", scan)
    packed = sharing(family_model("Qwen3-Next"))
    assert all(regrouping.native for regrouping in regrouped(packed).values())
    assert ("sees each path whole" in describe_sharing(packed)) == bool(fault)
    assert_exact(packed, family_model("Qwen3-Next"))
    if not fault:
        scanned.clear()
        packed(batch_of([(20, [3, 30, (9, [1, 8])]), (12, [2, 5])])[0])
        assert scanned == [20 + 12, 3 + 30 + 9 + 2 + 5, 1 + 8]


def test_mamba2s_fused_kernel_takes_no_tree_and_still_takes_other_packs(monkeypatch):
    packed = sharing(family_model("Mamba 2"))
    calls = []
    monkeypatch.setattr(modeling_mamba2, "mamba2_split_conv1d_scan_combined", lambda *_, **__: calls.append("fused"))
    packed(batch_of(CHATS)[0])
    assert not calls
    packed(batch_of([5, 9])[0])
    assert calls


def test_tiny_forks_make_no_depth_and_answers_of_like_length_share_a_call():
    answers = [(1, [(2, [90, 100, 70]), 110]), (1, [80, 75]), 120, 95]
    batch = batch_of([(3, [(1000, answers), (900, answers)])])[0]
    (stage,) = ScanPlan.of(batch.segments).stages
    assert [call.shape for call in stage.calls] == [(2, 1003), (16, 120)]


@pytest.mark.parametrize("chunk", [64, 256])
def test_the_trial_makes_a_scan_keep_as_many_chunks_as_it_ever_will(chunk):
    packs = forked_micro_batch(tokens=8192, seq_len=2048, vocab_size=50_000)
    batch = make_batch(packs.ids, packs.labels, packs.lengths, CPU, share=True)
    kept_calls = ScanPlan.of(batch.segments, chunk).stages[-1].calls
    kept_chunks = sum(rows * math.ceil(width / chunk) for rows, width in (call.shape for call in kept_calls))
    assert 8192 - 65 < batch.computed_tokens <= 8192
    assert kept_chunks * chunk == pytest.approx(MOST_KEPT * 8192, rel=0.03)


@pytest.mark.parametrize("name", ["Qwen3-Next", "Mamba 2", "MiniMax"])
def test_a_module_keeps_about_as_much_for_backward_on_any_tree_as_on_a_row_of_its_size(name):
    model = family_model(name, **({"chunk_size": 64} if name == "Mamba 2" else {}))
    packed = PackedModel(model)
    prepare(packed, 64, torch.float32)
    for module in state_passing_candidates(model):
        module.packing_regrouping.passes_state = True

    def saved_bytes(tree):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            packed(batch_of(tree)[0])
        return sum(storage.nbytes() for storage in storages.values())

    assert saved_bytes([(256, [4] * 32)]) < MOST_KEPT * saved_bytes([256 + 4 * 32])
