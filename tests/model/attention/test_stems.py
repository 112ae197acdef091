"""Attending to a shared prefix once for its branches gives what separate documents do."""

import itertools
import sys

import numpy as np
import pytest
import torch

from packing.core.prefixes import PrefixTree
from packing.model.attention import custom_op
from packing.model.attention.backends import AttentionNeeds, choose_backend, why_trees_fail
from packing.model.attention.kernels import AttentionOptions
from packing.model.attention.sdpa import sdpa
from packing.model.attention.stems import choose_stems
from packing.model.attention.tree_layout import lay_out_tree
from packing.model.attention.varlen import KERNELS
from tests.model import stand_ins
from tests.model.tiny import CPU, largest_error, prompts_with_answers, random_tree, tree_batch

BF16 = torch.bfloat16
TREES = {
    "prompts": prompts_with_answers(prompts=2, prompt=40, answers=9, answer=2),
    "a system prompt with forks": [[3] * 70 + ids for ids in random_tree(16, longest=5)],
    "every turn of a chat": [[*range(3, 3 + 5 * turn), 200] for turn in range(1, 18)],
}


def tree_of(documents):
    return PrefixTree.of(np.concatenate(documents), np.array([len(document) for document in documents]))


def tree_error(backend, documents, dtype, kv_heads=2, size=16, value_size=16, sinks=False, **options):
    """Return the largest error of the output and gradients on a tree, against its documents in float32."""
    plain = tree_batch(documents)
    shared = tree_batch(documents, share=True, multiple=16)
    places = torch.tensor(tree_of(documents).places)
    tokens = shared.input_ids.shape[1]
    torch.manual_seed(0)
    shapes = [(tokens, 4, size), (tokens, kv_heads, size), (tokens, kv_heads, value_size)] + [(4,)] * sinks
    inputs = [torch.randn(shape).to(BF16) for shape in shapes]
    grad_output = torch.randn(len(places), 4, value_size)

    def results(kernel, dtype, share):
        leaves = [tensor.float().requires_grad_() for tensor in inputs]
        settings = AttentionOptions(**options, sinks=leaves[3] if sinks else None)
        if share:
            output = kernel(*(leaf.to(dtype) for leaf in leaves[:3]), shared.segments, settings).float()[places]
        else:
            output = kernel(*(leaf[places].to(dtype) for leaf in leaves[:3]), plain.segments, settings).float()
        return output, *torch.autograd.grad(output, leaves, grad_output)

    expected = results(sdpa, torch.float32, share=False)
    return largest_error(results(KERNELS[backend], dtype, share=True), expected)


@pytest.fixture
def merges(monkeypatch):
    seen = []
    merge = custom_op.merge_by_lse
    monkeypatch.setattr(custom_op, "merge_by_lse", lambda *results: seen.append(1) or merge(*results))
    return seen


@pytest.mark.parametrize("backend", ["flash4", "flash3", "flash", "torch_varlen", "sdpa"])
@pytest.mark.parametrize("tree", TREES)
def test_a_tree_with_stems_has_the_output_and_gradients_of_its_documents(gpu, merges, backend, tree):
    dtype, limit = (torch.float32, 1e-5) if backend == "sdpa" else (BF16, 1e-2)
    assert tree_error(backend, TREES[tree], dtype) < limit
    assert merges


@pytest.mark.parametrize(
    ("backend", "dtype", "settings"),
    [
        ("flash4", BF16, {"sinks": True, "softcap": 2.0, "scale": 0.4}),
        ("flash3", BF16, {"softcap": 2.0, "value_size": 8}),
        ("flash", BF16, {"size": 20, "value_size": 20}),
        ("torch_varlen", BF16, {"sinks": True, "window": 200, "kv_heads": 4}),
        ("sdpa", torch.float32, {"sinks": True, "scale": 0.4, "window": 200, "kv_heads": 1}),
        ("sdpa", BF16, {}),
    ],
)
def test_stems_take_every_option(gpu, merges, backend, dtype, settings):
    limit = 1e-2 if dtype == BF16 else 1e-5
    assert tree_error(backend, TREES["a system prompt with forks"], dtype, **settings) < limit
    assert merges


@pytest.mark.parametrize("settings", [{"window": 9}, {"softcap": 2.0}, {"value_size": 8}])
def test_what_the_cpus_flash_kernel_lacks_is_exact_without_stems(merges, settings):
    assert tree_error("sdpa", TREES["prompts"], torch.float32, **settings) < 1e-5
    assert not merges


@pytest.mark.parametrize("seed", range(10))
def test_each_branch_has_exactly_its_path_in_its_stem_and_tail(seed):
    tree = tree_of(random_tree(60, longest=200, seed=seed))
    tokens = len(tree.tokens)
    layout = lay_out_tree(tree.lengths, tree.key_lengths, tokens, window=None, query_cost=1)
    keys_of_query = [[] for _ in range(tokens)]
    for call in layout.stems + layout.tails:
        for query, queries, key, keys in zip(*vars(call).values(), strict=True):
            for place in range(query, query + queries):
                keys_of_query[place] += tree.keys[key : key + keys].tolist()
    paths = np.split(tree.keys, tree.key_lengths.cumsum()[:-1])
    assert layout.stems
    assert keys_of_query == [path.tolist() for path, size in zip(paths, tree.lengths, strict=True) for _ in range(size)]
    assert all(call.query_lengths.sum() <= tokens / 2 and call.key_lengths.sum() <= tokens for call in layout.stems)


def test_no_other_division_into_runs_saves_more():
    lengths = np.array([400, 3, 9, 2, 30, 4, 1, 8, 2])
    prefixes = np.array([0, 390, 391, 120, 121, 140, 141, 20, 22])

    def saving(first, stop):
        return max((stop - first - 1) * prefixes[first:stop].min() - 2 * lengths[first:stop].sum(), 0)

    divisions = [[0, *cuts, 9] for count in range(9) for cuts in itertools.combinations(range(1, 9), count)]
    best = max(sum(itertools.starmap(saving, itertools.pairwise(edges))) for edges in divisions)
    stems = choose_stems(lengths, prefixes, query_cost=2)
    assert sum(map(saving, stems.first_branches, stems.first_branches + stems.branch_counts)) == best > 0


def test_pairs_and_short_prefixes_are_gathered():
    for documents in (prompts_with_answers(4, 100, 2, 5), prompts_with_answers(1, 10, 30, 40)):
        tree = tree_of(documents)
        assert not len(choose_stems(tree.lengths, tree.key_lengths - tree.lengths, query_cost=1).lengths)


def test_a_kernel_that_is_wrong_only_on_stems_is_found_before_step_1(gpu):
    def always_causal(*args, causal, **kwargs):
        return stand_ins.flash4_backward(*args, causal=True, **kwargs)

    backend = choose_backend("flash4", AttentionNeeds(16, heads_per_key=16), CPU, BF16)
    assert why_trees_fail(backend, CPU, BF16) is None
    sys.modules["flash_attn.cute.interface"]._flash_attn_bwd = always_causal
    assert "flash4 fails its check" in why_trees_fail(backend, CPU, BF16)


def test_flash3_may_take_its_window_as_one_argument_and_gives_way_without_its_backward(gpu):
    def older_backward(*args, window_size=None):
        *others, window_size, softcap = args
        stand_ins.flash3_backward(*others, *window_size, softcap)

    needs = AttentionNeeds(16, window=True)
    sys.modules["flash_attn_interface"]._flash_attn_backward = older_backward
    assert choose_backend("flash3", needs, CPU, BF16).name == "flash3"
    del sys.modules["flash_attn_interface"]._flash_attn_backward
    del sys.modules["flash_attn.cute"].flash_attn_varlen_func
    assert choose_backend("auto", needs, CPU, BF16).name == "flash"
