"""Branches of streams whose rows take several packs."""

import functools
import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from packing.checkpoint.record import place_for_metrics, place_from_metrics
from packing.stream.branch import branch_cursor
from tests.checkpoint.stored import stored_and_read
from tests.formats.chats import chat_config, jsonl
from tests.formats.test_examples import reasoned
from tests.support import config_of, segments_of, spec_of, steps_of, write

PACKERS = ["fair", "best_fit", "in_order", "wrap", "none"]


def tokens_of(steps):
    segments = [segment for step in steps for segment in segments_of(step.packs)]
    return Counter((source, row, token) for (source, _, row), ids, _ in segments for token in ids)


def with_packing(spec, **settings):
    return replace(spec, packing=replace(spec.packing, **settings))


def branch_of(spec, cursor, singles=0):
    start = branch_cursor(spec, stored_and_read(cursor), spec.names, list(range(len(spec.sources))), singles)
    return stored_and_read(start)


def steps_of_a_lineage(rng, make_spec):
    """Return one epoch's steps, through a run and three branches, each of the one before and cut at a random step."""
    steps = []
    for generation in range(4):
        spec = make_spec()
        cursor = branch_of(spec, steps[-1].info.cursor, singles=rng.choice([0, 0, 6])) if steps else None
        rest = list(steps_of(spec, rng.randint(1, 3), cursor=cursor))
        assert rest, "the stream ended before its epoch did"
        steps += rest if generation == 3 else rest[: rng.randint(1, max(len(rest) // 2, 1))]
        if steps[-1].info.ends_epoch:
            break
    return steps


@pytest.fixture(scope="module")
def documents():
    """For each of two sources, rows in which no token occurs twice."""
    rng = random.Random(0)
    return [[rng.sample(range(2, 320), rng.choice([3, 20, 90, 300])) for _ in range(count)] for count in (12, 5)]


@pytest.fixture(scope="module")
def spec_of_documents(model, documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    paths = [write(folder / f"{index}.parquet", 3, input_ids=rows) for index, rows in enumerate(documents)]

    @functools.cache
    def make(shuffle=True, block_bytes=1 << 20, weight=None):
        sources = [{"path": path, "weight": weight, "max_epochs": 1} for path in paths]
        return spec_of(config_of(model, *sources, shuffle=shuffle, block_bytes=block_bytes))

    return make


@pytest.mark.parametrize("seed", range(40))
def test_branches_train_on_every_token_of_long_documents_once(spec_of_documents, documents, seed):
    rng = random.Random(seed)

    def make_spec():
        spec = spec_of_documents(seed % 4 > 0, rng.choice([1500, 1 << 20]), rng.choice([None, 1]))
        return with_packing(spec, seq_len=rng.choice([16, 37, 64, 200]), packer=rng.choice(PACKERS))

    expected = [(source, row, token) for source in (0, 1) for row, ids in enumerate(documents[source]) for token in ids]
    steps = steps_of_a_lineage(rng, make_spec)
    assert tokens_of(steps) == Counter(expected)
    counts = steps[-1].info.cursor.counts
    assert [source_counts.rows for source_counts in counts] == [12, 5]
    assert sum(source_counts.tokens for source_counts in counts) == len(expected)
    assert sum(source_counts.target_tokens for source_counts in counts) == steps[-1].info.cursor.target_tokens


@pytest.fixture(scope="module")
def chats(model, tmp_path_factory):
    """Each turn is a segment of its own, of up to 330 tokens."""
    rows = [{"messages": reasoned(turns)} for turns in (4, 1, 3, 4, 2, 4)]
    source = jsonl(tmp_path_factory.mktemp("chats") / "a.jsonl", rows)
    return spec_of(chat_config(model, source, "qwen3", reasoning="each_turn", seq_len=2048))


@pytest.mark.parametrize("seed", range(20))
def test_branches_train_on_every_segment_of_a_chat_once(chats, seed):
    rng = random.Random(seed)
    packers = PACKERS if seed % 2 else [packer for packer in PACKERS if packer != "wrap"]
    steps = steps_of_a_lineage(
        rng, lambda: with_packing(chats, seq_len=rng.choice([330, 400, 700]), packer=rng.choice(packers))
    )
    unbroken = list(steps_of(chats))
    assert tokens_of(steps) == tokens_of(unbroken)
    if "wrap" not in packers:
        segments = [sorted(part for step in run for part in segments_of(step.packs)) for run in (steps, unbroken)]
        assert segments[0] == segments[1]


def test_a_branch_with_longer_packs_gets_the_rows_that_its_parent_dropped(spec_of_documents):
    spec = spec_of_documents()
    first = next(steps_of(with_packing(spec, seq_len=20, overlong="drop"), 1))
    rest = steps_of(spec, cursor=branch_of(spec, first.info.cursor))
    assert tokens_of([first, *rest]) == tokens_of(steps_of(spec))


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
@pytest.mark.parametrize("block_bytes", [1500, 1 << 20])
def test_a_branch_counts_each_row_once(spec_of_documents, overlong, block_bytes):
    spec = with_packing(spec_of_documents(block_bytes=block_bytes), seq_len=100, overlong=overlong)
    *cursors, end = [step.info.cursor for step in steps_of(spec, 1)]
    assert sum(counts.truncated_rows + counts.dropped_rows for counts in end.counts)
    for cursor in cursors:
        *_, last = steps_of(spec, cursor=branch_of(spec, cursor))
        assert last.info.cursor.counts == end.counts


def test_a_row_that_has_other_tokens_in_the_branch_is_trained_on_whole(chats):
    first = next(steps_of(with_packing(chats, seq_len=330, packer="none"), 5))
    spec = with_packing(chats, chat=replace(chats.packing.chat, reasoning="drop"))
    start = branch_of(spec, first.info.cursor)
    begun = len(start.address.bookmarks[0].begun)
    rest = tokens_of(steps_of(spec, cursor=start))
    assert begun
    assert len({row for _, row, _ in rest}) == 6 - start.address.bookmarks[0].skip.bit_count()
    assert rest.items() <= tokens_of(steps_of(spec)).items()


def test_a_branch_resumes_and_is_traced_among_the_rows_that_it_finishes(spec_of_documents):
    parent = list(steps_of(spec_of_documents(), 2))
    spec = with_packing(spec_of_documents(block_bytes=1500), seq_len=37)
    infos = [step.info for step in steps_of(spec, 3, cursor=branch_of(spec, parent[3].info.cursor))]
    for before, info in pairwise(infos):
        assert next(steps_of(spec, 3, cursor=stored_and_read(before.cursor))).info == info
        assert place_from_metrics(place_for_metrics(before.cursor)).address == before.cursor.address
