import json

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from packing.core import seeded
from packing.core.ragged import gather, offsets_of, ranges
from packing.stream.pack.packers import lay_out
from tests.support import shared_data

PACKERS = ["fair", "best_fit", "in_order", "wrap", "none"]
lengths = st.lists(st.integers(0, 12) | st.integers(0, 150), max_size=60).map(lambda drawn: np.array(drawn, np.int64))
capacities = st.integers(2, 64) | st.just(300)


@pytest.fixture(scope="module")
def gsm8k_lengths(smollm):
    rows = map(json.loads, shared_data("sft/gsm8k_train.jsonl").read_text().splitlines())
    documents = AutoTokenizer.from_pretrained(smollm)([row["question"] + row["answer"] for row in rows])["input_ids"]
    return np.array([len(ids) + 1 for ids in documents])


def sizes(layout):
    return np.add.reduceat(layout.length, layout.bounds[:-1]) if len(layout) else np.zeros(0, int)


@pytest.mark.parametrize("packer", PACKERS)
@given(lengths, capacities)
def test_every_token_is_placed_once_and_no_pack_is_too_long_or_empty(packer, lengths, capacity):
    layout = lay_out(lengths, capacity, packer)
    segments = zip(layout.document, layout.start, layout.length, strict=True)
    placed = sorted((document, start + i) for document, start, length in segments for i in range(length))
    assert placed == [(document, i) for document, length in enumerate(lengths) for i in range(length)]
    assert (layout.length > 0).all() and (np.diff(layout.bounds) > 0).all()
    assert (layout.bounds[0], layout.bounds[-1]) == (0, len(layout.length))
    assert (sizes(layout) <= capacity).all()


@pytest.mark.parametrize("packer", ["fair", "best_fit", "in_order", "none"])
@given(lengths, capacities)
def test_a_document_that_fits_stays_whole(packer, lengths, capacity):
    layout = lay_out(lengths, capacity, packer)
    assert np.bincount(layout.document, minlength=len(lengths)).tolist() == (-(-lengths // capacity)).tolist()


@given(lengths, capacities)
def test_each_packer_keeps_its_own_promise(lengths, capacity):
    ordered = lay_out(lengths, capacity, "in_order")
    assert (np.diff(ordered.document) >= 0).all()
    assert (sizes(ordered)[:-1] + ordered.length[ordered.bounds[1:-1]] > capacity).all()
    assert (sizes(lay_out(lengths, capacity, "wrap"))[:-1] == capacity).all()
    assert (np.diff(lay_out(lengths, capacity, "none").bounds) == 1).all()
    assert (sizes(lay_out(lengths, capacity, "best_fit")) <= capacity // 2).sum() <= 1


def test_best_fit_finds_sums_that_longest_first_alone_misses():
    assert sizes(lay_out(np.array([5, 4, 4, 3, 2, 2]), 10, "best_fit")).tolist() == [10, 10]


@pytest.mark.parametrize("capacity", [1024, 2048])
def test_best_fit_fills_gsm8k(gsm8k_lengths, capacity):
    filled = sizes(lay_out(gsm8k_lengths, capacity, "best_fit"))
    assert filled[:-1].mean() / capacity >= 0.999


def explained(layout):
    """The part of the variance of the segments' lengths that their pack explains."""
    means = np.repeat(sizes(layout) / np.diff(layout.bounds), np.diff(layout.bounds))
    return means.var() / layout.length.var()


def assert_fair(lengths, capacity):
    fair = lay_out(lengths, capacity, "fair")
    tightest = lay_out(lengths, capacity, "best_fit")
    chance = (len(fair) - 1) / (len(fair.length) - 1)
    assert len(tightest) / len(fair) >= 0.999
    assert abs(explained(fair) - chance) <= 0.08 < explained(tightest) - chance


@pytest.mark.parametrize("capacity", [1024, 2048, 16384])
def test_fair_fills_like_best_fit_and_its_packs_say_nothing_of_the_lengths(capacity):
    assert_fair(np.random.default_rng(0).lognormal(5.1, 0.35, 7000).astype(int), capacity)


@pytest.mark.parametrize("capacity", [1024, 2048])
def test_fair_on_gsm8k(gsm8k_lengths, capacity):
    assert_fair(gsm8k_lengths, capacity)


@given(lengths, capacities)
def test_fair_never_takes_more_packs_than_best_fit(lengths, capacity):
    assert len(lay_out(lengths, capacity, "fair")) <= len(lay_out(lengths, capacity, "best_fit"))


def test_best_fit_gives_the_layout_that_stored_runs_rely_on():
    state = xxhash.xxh3_64()
    for capacity, longest in ((64, 9), (64, 200), (2048, 400), (2048, 3000), (32768, 9000)):
        lengths = (seeded.fractions(np.arange(2000), capacity, longest) ** 2 * longest).astype(np.int64)
        layout = lay_out(lengths, capacity, "best_fit")
        state.update(np.concatenate([layout.document, layout.start, layout.bounds]).astype("<i8").tobytes())
    assert state.hexdigest() == "9b6c2b55674b9483"


@pytest.mark.parametrize("dtype", [np.int32, np.int64, bool])
@pytest.mark.parametrize("count", [0, 5, 2000])
def test_gather_moves_runs_with_gaps_between_them_in_any_order(dtype, count):
    rng = np.random.default_rng(count)
    room = rng.integers(0, 30, count)
    order = rng.permutation(count)
    starts = offsets_of(room)[order]
    lengths = np.maximum(room - rng.integers(0, 2, count), 0)[order]
    values = rng.integers(0, 2 if dtype is bool else 1 << 30, room.sum()).astype(dtype)
    gathered = gather(values, starts, lengths)
    assert gathered.tolist() == values[ranges(starts, lengths)].tolist()
    assert gathered.dtype == dtype and gathered.flags.writeable and not np.shares_memory(gathered, values)
