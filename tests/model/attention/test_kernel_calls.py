"""Attention that takes several kernel calls gives what one call would."""

import numpy as np
import pytest
import torch

from packing.core.prefixes import PrefixTree
from packing.model.attention import kernel_calls, tree_layout
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.sdpa import sdpa
from packing.model.attention.varlen import KERNELS
from tests.model import stand_ins
from tests.model.blocks import blocks_error
from tests.model.tiny import CPU, random_batch, random_tree, tree_batch


def forget_calls():
    kernel_calls._layout_on_device.cache_clear()
    kernel_calls.calls_within_segments.cache_clear()
    kernel_calls.calls_with_gathered_keys.cache_clear()


@pytest.fixture
def limit_segments(monkeypatch):
    def limit(count):
        monkeypatch.setattr(kernel_calls, "MOST_SEGMENTS", count)
        monkeypatch.setattr(tree_layout, "MOST_SEGMENTS", count)
        forget_calls()

    yield limit
    forget_calls()


@pytest.fixture
def calls(monkeypatch, limit_segments):
    """The segments and keys of each call of a flash kernel, under a limit of three segments."""
    seen = []
    forward = stand_ins._forward

    def noting(query, key, value, cu_seqlens, *settings):
        seen.append((len(cu_seqlens) - 1, len(key)))
        return forward(query, key, value, cu_seqlens, *settings)

    monkeypatch.setattr(stand_ins, "_forward", noting)
    limit_segments(3)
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


@pytest.mark.parametrize("backend", ["flash4", "flash3", "flash", "torch_varlen"])
@pytest.mark.parametrize(
    ("window", "expected"),
    [(None, [(3, 63), (3, 3), (1, 60)]), (61, [(3, 63), (3, 3), (1, 60)]), (50, [(2, 111), (2, 100), (2, 100)])],
    ids=["a stem", "a window that hides nothing", "only the keys in the window"],
)
def test_a_long_prefix_is_gathered_once_and_backward_repeats_no_forward(calls, backend, window, expected):
    batch = tree_batch([[*range(3, 63), last] for last in range(70, 76)], share=True)
    query, key, value = torch.randn(3, batch.computed_tokens, 2, 16).bfloat16().requires_grad_()
    KERNELS[backend](query, key, value, batch.segments, AttentionOptions(window=window)).sum().backward()
    assert calls == expected


def test_an_image_sees_itself_both_ways_in_several_calls(calls, limit_segments):
    limit_segments(1)
    assert blocks_error("torch_varlen", CPU, torch.bfloat16, window=None) < 1e-2
    assert {segments for segments, _ in calls} == {1}


def test_each_call_draws_its_own_dropout_and_the_same_again_in_backward(limit_segments):
    limit_segments(1)
    torch.manual_seed(0)
    query, key = torch.randn(2, 9, 1, 9).repeat(1, 2, 1, 1)  # two equal segments
    value = torch.eye(9).repeat(2, 1)[:, None].requires_grad_()  # so the output is the weights, after dropout
    output = KERNELS["sdpa"](query, key, value, random_batch([9, 9]).segments, AttentionOptions(dropout=0.5))
    output.sum().backward()
    assert not torch.equal(output[:9], output[9:])
    torch.testing.assert_close(value.grad[:, 0, 0], output.view(2, 9, 9).sum(1).flatten())
