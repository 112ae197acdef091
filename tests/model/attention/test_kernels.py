"""Each back end against plain SDPA in float32, or against the mask written out."""

import numpy as np
import pytest
import torch

from packing.core.prefixes import PrefixTree
from packing.model.attention.flex import make_block_mask
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.sdpa import sdpa
from packing.model.attention.varlen import KERNELS
from tests.model.blocks import blocks_error
from tests.model.tiny import CPU, largest_error, random_batch, random_tree, tree_batch

BF16 = torch.bfloat16
FLASH = ("flash4", "flash3", "flash", "torch_varlen")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.mark.parametrize("backend", FLASH)
@pytest.mark.parametrize("window", [None, 1, 4])
def test_kernels_agree_on_windows_groups_and_narrow_values(gpu, backend, window):
    torch.manual_seed(0)
    states = [torch.randn(13, heads, size).to(BF16) for heads, size in ((4, 16), (2, 16), (2, 8))]
    segments = random_batch([10, 3]).segments
    options = AttentionOptions(scale=0.3, window=window)
    expected = sdpa(*(tensor.float() for tensor in states), segments, options)
    torch.testing.assert_close(KERNELS[backend](*states, segments, options), expected.to(BF16))


@pytest.mark.parametrize(
    ("backend", "dtype", "limit"),
    [
        ("flash4", BF16, 2e-2),
        ("torch_varlen", BF16, 2e-2),
        ("flex", torch.float32, 1e-5),
        ("sdpa", torch.float32, 1e-6),
    ],
)
def test_sinks_have_the_right_output_and_gradients(gpu, backend, dtype, limit):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(BF16) for shape in ((150, 4, 16), (150, 2, 16), (150, 2, 16), (4,))]
    segments = random_batch([140, 1, 9]).segments

    def results(kernel, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        query, key, value, sinks = leaves
        output = kernel(query, key, value, segments, AttentionOptions(window=6, sinks=sinks))
        grad_output = torch.linspace(-1, 1, output.numel()).view_as(output).bfloat16()
        return output, *torch.autograd.grad(output, leaves, grad_output.to(dtype))

    assert largest_error(results(KERNELS[backend], dtype), results(sdpa, torch.float32)) < limit


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("window", [None, 5])
def test_each_back_end_gives_a_branch_the_keys_of_its_prefix(gpu, backend, window):
    documents = random_tree(9, longest=200)
    plain = tree_batch(documents)
    shared = tree_batch(documents, share=True, multiple=16)
    places = torch.tensor(PrefixTree.of(np.concatenate(documents), np.array(plain.segments.lengths)).places)
    torch.manual_seed(0)
    states = [torch.randn(shared.input_ids.shape[1], heads, 16).to(BF16) for heads in (4, 2, 2)]
    grad_output = torch.randn(len(places), 4, 16)
    options = AttentionOptions(window=window)

    def on_the_tree(leaves):
        return KERNELS[backend](*leaves, shared.segments, options).float()[places]

    def on_whole_documents(leaves):
        return sdpa(*(leaf[places] for leaf in leaves), plain.segments, options)

    def results(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in states]
        output = attend(leaves)
        return output, *torch.autograd.grad(output, leaves, grad_output)

    dtype, limit = (BF16, 1e-2) if backend in FLASH else (torch.float32, 1e-5)
    assert largest_error(results(on_the_tree, dtype), results(on_whole_documents, torch.float32)) < limit


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("window", [None, 7])
def test_each_back_end_lets_an_image_see_itself_both_ways(gpu, backend, window):
    dtype, limit = (BF16, 1e-2) if backend in FLASH else (torch.float32, 1e-5)
    assert blocks_error(backend, CPU, dtype, window) < limit


def test_dropout_is_the_same_in_forward_and_backward():
    query, key = torch.randn(2, 9, 1, 9)
    value = torch.eye(9)[:, None].requires_grad_()  # so the output is the weights, after dropout
    output = KERNELS["sdpa"](query, key, value, random_batch([9]).segments, AttentionOptions(dropout=0.5))
    output.sum().backward()
    assert 5 < output.count_nonzero() < 40
    torch.testing.assert_close(value.grad[:, 0, 0], output.sum(0)[0])


@pytest.mark.parametrize("window", [None, 1, 129, 300])
@pytest.mark.parametrize("lengths", [[700], [128, 256, 1, 300], [127, 130, 400, 3], [5] * 90])
def test_flex_visits_exactly_the_blocks_that_are_seen_and_skips_the_rule_only_in_whole_ones(lengths, window):
    mask = make_block_mask(random_batch(lengths).segments, 768, 768, window)
    places = torch.arange(768)
    documents = torch.tensor(np.repeat(range(len(lengths) + 1), [*lengths, 768 - sum(lengths)]))
    behind = places[:, None] - places
    seen = (documents[:, None] == documents) & (behind >= 0) & (behind < (window or 768))
    assert torch.equal(mask.mask_mod(0, 0, places[:, None], places), seen)
    blocks = seen.view(6, 128, 6, 128).transpose(1, 2).flatten(2)
    assert torch.equal(mask.to_dense()[0, 0].bool(), blocks.any(-1))
    for row in range(6):
        listed = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]
        assert sorted(listed.tolist()) == blocks[row].all(-1).nonzero()[:, 0].tolist()
