"""Attention that takes several kernel calls gives what one call would."""

import numpy as np
import pytest
import torch

from packing.core.prefixes import PrefixTree
from packing.model.attention import kernel_calls
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.sdpa import sdpa
from packing.model.attention.varlen import KERNELS
from tests.model import stand_ins
from tests.model.blocks import blocks_error
from tests.model.tiny import CPU, random_batch, random_tree, tree_batch


@pytest.fixture
def calls(monkeypatch):
    """The segments and keys of each call of a flash kernel, under a limit of three segments."""
    seen = []
    forward = stand_ins._forward

    def noting(query, key, value, cu_seqlens, *settings):
        seen.append((len(cu_seqlens) - 1, len(key)))
        return forward(query, key, value, cu_seqlens, *settings)

    monkeypatch.setattr(stand_ins, "_forward", noting)
    monkeypatch.setattr(kernel_calls, "MOST_SEGMENTS", 3)
    library = stand_ins.install(monkeypatch)
    yield seen
    library._destroy()


@pytest.mark.parametrize("backend", ["flash4", "torch_varlen", "sdpa"])
@pytest.mark.parametrize("share", [False, True])
def test_several_calls_keep_to_both_limits_and_give_the_same_output_and_gradients(calls, backend, share):
    documents = random_tree(14, longest=90)
    plain = tree_batch(documents)
    batch = tree_batch(documents, share=share)
    places = torch.arange(plain.computed_tokens)
    if share:
        places = torch.tensor(PrefixTree.of(np.concatenate(documents), np.array(plain.segments.lengths)).places)
    torch.manual_seed(0)
    states = [torch.randn(batch.computed_tokens, heads, 16).bfloat16() for heads in (4, 2, 2)]
    sinks = torch.randn(4).bfloat16()
    outer = torch.randn(len(places), 4, 16)

    def results(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in (*states, sinks)]
        output = attend(leaves[:3], AttentionOptions(window=30, sinks=leaves[3]))
        return output, *torch.autograd.grad(output, leaves, outer)

    def in_calls(leaves, options):
        return KERNELS[backend](*leaves, batch.segments, options).float()[places]

    def whole_documents(leaves, options):
        return sdpa(*(leaf[places] for leaf in leaves), plain.segments, options)

    actual = results(in_calls, torch.float32 if backend == "sdpa" else torch.bfloat16)
    for tensor, expected in zip(actual, results(whole_documents, torch.float32), strict=True):
        assert (tensor - expected).norm() / expected.norm() < (1e-5 if backend == "sdpa" else 2e-2)
    if backend != "sdpa":
        assert len(calls) > 2
        assert all(segments <= 3 and keys <= 2 * batch.computed_tokens for segments, keys in calls)


def test_many_branches_of_a_long_prefix_are_divided_by_their_keys(calls):
    batch = tree_batch([[*range(3, 63), last] for last in range(70, 76)], share=True)
    query, key, value = torch.randn(3, batch.computed_tokens, 2, 16).bfloat16()
    KERNELS["torch_varlen"](query, key, value, batch.segments, AttentionOptions())
    assert batch.computed_tokens == 66 and calls == [(2, 122)] * 3


def test_an_image_sees_itself_both_ways_in_several_calls(calls, monkeypatch):
    monkeypatch.setattr(kernel_calls, "MOST_SEGMENTS", 1)
    assert blocks_error("torch_varlen", CPU, torch.bfloat16, window=None) < 1e-2
    assert {segments for segments, _ in calls} == {1}


def test_each_call_draws_its_own_dropout_and_the_same_again_in_backward(monkeypatch):
    monkeypatch.setattr(kernel_calls, "MOST_SEGMENTS", 1)
    torch.manual_seed(0)
    query, key = torch.randn(2, 9, 1, 9).repeat(1, 2, 1, 1)  # two equal segments
    value = torch.eye(9).repeat(2, 1)[:, None].requires_grad_()  # so the output is the weights, after dropout
    output = KERNELS["sdpa"](query, key, value, random_batch([9, 9]).segments, AttentionOptions(dropout=0.5))
    output.sum().backward()
    assert not torch.equal(output[:9], output[9:])
    torch.testing.assert_close(value.grad[:, 0, 0], output.view(2, 9, 9).sum(1).flatten())
