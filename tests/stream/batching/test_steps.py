from dataclasses import replace
from itertools import islice

import pytest

from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import assign_to_ranks, split_step
from tests.support import config_of, segments_of, shared_data, spec_of, steps_of, write


@pytest.mark.parametrize(("packs", "sizes"), [(8, [4, 4]), (9, [4, 4, 1]), (1, [1])])
@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_the_last_step_of_an_epoch_is_trained_on_and_never_empty(model, tmp_path, packs, sizes, block_bytes):
    file = write(tmp_path / "a.parquet", input_ids=[[5] * 64] * packs + [[]])
    infos = [
        step.info
        for step in steps_of(spec_of(config_of(model, file, block_bytes=block_bytes, shuffle=False)), epochs=2)
    ]
    assert [(info.epoch, info.packs) for info in infos] == [(epoch, size) for epoch in (1, 2) for size in sizes]
    assert [info.number for info in infos if info.ends_epoch] == [len(sizes), 2 * len(sizes)]
    assert (infos[-1].cursor.tokens, infos[-1].cursor.counts[0].dropped_rows) == (2 * 64 * packs, 2)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_every_pack_is_assigned_to_one_rank(model, corpus, ranks):
    step = next(steps_of(spec_of(config_of(model, corpus)), 5))
    parts = split_step(step, ranks, Cost(1, 1))
    assert len(parts) == ranks
    assert sorted(
        segment for part in parts for packs in part.micro_batches for segment in segments_of(packs)
    ) == sorted(segments_of(step.packs))


@pytest.mark.parametrize(("ranks", "budget"), [(2, None), (2, 140), (7, None)])
def test_steps_that_travel_together_are_assigned_as_they_are_alone(model, corpus, ranks, budget):
    def contents(part):
        return (
            part.info.number,
            part.num_micro_batches,
            part.imbalance,
            [batch.digest() for batch in part.micro_batches],
        )

    steps = list(steps_of(spec_of(config_of(model, corpus)), 5))[-4:]
    for rank, sent in enumerate(assign_to_ranks(steps, ranks, Cost(1, 1), Batching(budget))):
        assert list(map(contents, sent)) == [
            contents(split_step(step, ranks, Cost(1, 1), Batching(budget))[rank]) for step in steps
        ]


def test_a_token_budget_joins_packs_into_forward_passes(model, corpus):
    step = next(steps_of(spec_of(config_of(model, corpus)), 5))
    assert [len(batch) for batch in split_step(step, 1, Cost(1, 1), Batching(140))[0].micro_batches] == [2, 2, 1]


def test_the_cost_of_an_8b_model():
    from transformers import LlamaConfig

    cost = Cost.from_model_config(LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8))
    assert (cost.linear, cost.quadratic) == (pytest.approx(4.5e10, rel=0.01), 786_432)


def test_ranks_are_balanced_on_long_and_short_documents(smollm):
    from benchmarks.balance import measure

    shared_data("text")  # the benchmark reads it
    imbalance = measure()
    assert imbalance["by cost"] <= 1.03 < imbalance["round-robin"]


@pytest.mark.parametrize("packer", ["best_fit", "wrap"])
@pytest.mark.parametrize(("block_bytes", "unpacked"), [(500, 9), (1 << 20, 3), (4000, 45)])
def test_unpacked_steps_lose_nothing_and_resume_anywhere(model, corpus, packer, block_bytes, unpacked):
    config = config_of(model, corpus / "0.parquet", block_bytes=block_bytes, packing=packer)
    spec = spec_of(config)
    steps = list(steps_of(spec, 3, 2, replace(spec.start(), singles=3 * unpacked)))
    assert [step.info.documents == step.info.packs for step in steps[:unpacked]] == [True] * unpacked
    assert any(step.info.documents > step.info.packs for step in steps[unpacked : unpacked + 2])

    def tokens(some):
        return sorted((origin, token) for step in some for origin, ids, _ in segments_of(step.packs) for token in ids)

    assert tokens(steps) == tokens(steps_of(spec, 3, 2))
    for done, step in enumerate(steps[: unpacked + 3], 1):
        following = islice(steps_of(spec, 3, 2, step.info.cursor), 2)  # the next turn goes on from their cursor
        assert [later.info for later in following] == [later.info for later in steps[done : done + 2]]


def test_what_grows_with_the_sources_is_serialized_once_for_all_ranks(model, corpus):
    steps = list(steps_of(spec_of(config_of(model, corpus)), 16))[:2]
    parts = assign_to_ranks(steps, 8, Cost(1, 1))
    assert len({id(part.pickled_headers) for part in parts}) == 1
    assert [[sent.info for sent in part] for part in parts] == [[steps[0].info, steps[1].info]] * 8
