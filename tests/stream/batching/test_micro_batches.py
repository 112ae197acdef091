"""Prefix trees, and examples regrouped across a step's packs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packing.core.prefixes import PrefixTree
from packing.core.ragged import offsets_of
from packing.core.tokens import Packs
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import GlobalStep, RankStep, split_step
from packing.stream.pack.packers import lay_out
from tests.support import segments_of

DOCUMENTS = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=14), min_size=1, max_size=24)
LLAMA_8B = Cost(4.5e10, 786_432)


def prefixes_of(documents):
    return {tuple(document[:size]) for document in documents for size in range(1, len(document) + 1)}


@given(DOCUMENTS, st.integers(0, 50))
def test_a_tree_has_each_distinct_prefix_once_and_each_branch_sees_its_own_document(documents, trunk):
    documents = [[7] * trunk + document for document in documents]
    ids = np.concatenate(documents).astype(np.int32)
    tree = PrefixTree.of(ids, np.array(list(map(len, documents))))
    ends = [tuple(document[: at + 1]) for document in documents for at in range(len(document))]
    assert len(tree.tokens) == tree.lengths.sum() == len(prefixes_of(documents))
    assert [ends[token] for token in tree.tokens[tree.places]] == ends
    for keys, stop, size in zip(
        np.split(tree.keys, tree.key_lengths.cumsum()[:-1]), tree.lengths.cumsum(), tree.lengths, strict=True
    ):
        assert keys[-size:].tolist() == list(range(stop - size, stop))
        last = ends[tree.tokens[keys[-1]]]
        assert [ends[token] for token in tree.tokens[keys]] == [last[: at + 1] for at in range(len(last))]


def step_of(examples, seq_len):
    """Each example is a list of documents."""
    layout = lay_out(np.array([sum(map(len, example)) for example in examples]), seq_len, "in_order")
    segments = [document for example in examples for document in example]
    ids = np.concatenate(segments).astype(np.int32)
    bounds = offsets_of(np.array(list(map(len, examples))))
    example_numbers = np.repeat(np.arange(len(examples)), np.diff(bounds))
    packs = Packs.of(ids, ids, np.array(list(map(len, segments))), bounds[layout.bounds], example_numbers)
    packs.origins["row"] = example_numbers
    return GlobalStep(RankStep.made_up([packs]).info, packs)


def computed(packs):
    return len(prefixes_of([ids for _, ids, _ in segments_of(packs)]))


@given(
    st.lists(DOCUMENTS.map(lambda documents: documents[:2]), min_size=1, max_size=30), st.integers(1, 5), st.booleans()
)
def test_regrouping_keeps_every_example_whole_and_every_micro_batch_within_its_size(examples, ranks, share):
    step = step_of([[np.repeat(document, 40) for document in example] for example in examples], 1120)
    parts = split_step(step, ranks, LLAMA_8B, Batching(None, 1120, share, lockstep=ranks % 2))
    batches = [packs for part in parts for packs in part.micro_batches]
    assert sorted(segment for packs in batches for segment in segments_of(packs)) == sorted(segments_of(step.packs))
    assert sum(len(set(packs.origins["row"])) for packs in batches) == len(examples)
    assert all(len(PrefixTree.of(packs.ids, packs.lengths).tokens if share else packs.ids) <= 1120 for packs in batches)
    assert {part.num_micro_batches for part in parts} == {max(len(part.micro_batches) for part in parts)}


def test_examples_with_one_prefix_come_together_from_all_packs():
    rng = np.random.default_rng(0)
    prompts = rng.integers(1, 999, (4, 900))
    examples = [[np.append(prompts[row % 4], [1000 + row] * 20)] for row in range(32)]
    parts = split_step(step_of(examples, 2048), 4, LLAMA_8B, Batching(None, 2048, share=True))
    assert [[computed(packs) for packs in part.micro_batches] for part in parts] == [[900 + 8 * 20]] * 4


@pytest.mark.parametrize("lockstep", [False, True])
def test_one_pack_a_rank_is_balanced_although_nothing_is_shared(lockstep):
    lengths = [16384, 16384, *[512] * 192]
    step = step_of([[np.full(size, row)] for row, size in enumerate(lengths)], 32768)
    whole = split_step(step, 4, LLAMA_8B, Batching(lockstep=lockstep))
    regrouped = split_step(step, 4, LLAMA_8B, Batching(regrouped_tokens=65536, lockstep=lockstep))
    assert whole[0].imbalance > 1.19 and regrouped[0].imbalance < 1.01
