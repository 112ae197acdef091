"""Several sources in one stream: their shares of the tokens, stages of weights, and caps on their epochs."""

from itertools import islice

import numpy as np
import pytest
import xxhash

from packing.checkpoint.limits import limit_reached
from packing.config.train import TrainConfig
from packing.stream.cursor import Address
from packing.stream.local import local_blocks
from packing.stream.pack.account import describe_account
from packing.stream.read import sample
from packing.training.job.run_length import forecast_run
from packing.training.job.schedule import make_schedule
from tests.support import config_of, sentences, shared_data, spec_of, steps_of, write


def tokens_by_source(steps, sources=2):
    """Return [steps, sources]."""
    return np.array([step.packs.by_source(step.packs.lengths, sources) for step in steps])


def first_share(tokens):
    """Return the first source's share of `tokens` [steps, sources]."""
    return tokens[:, 0].sum() / tokens.sum()


def equally_weighted(*paths):
    return [{"path": path, "weight": 1} for path in paths]


@pytest.mark.parametrize("block_bytes", [1000, 1 << 20])
def test_weights_are_shares_of_tokens_and_a_small_source_repeats_reshuffled(model, tmp_path, block_bytes):
    long = write(tmp_path / "long.parquet", 100, text=sentences(700, longest=40))
    short = write(tmp_path / "short.parquet", text=sentences(100, longest=4))
    spec = spec_of(config_of(model, {"path": long, "weight": 3}, {"path": short, "weight": 1}, block_bytes=block_bytes))
    steps = list(steps_of(spec))
    assert first_share(tokens_by_source(steps)) == pytest.approx(0.75, abs=0.005)

    origins = np.concatenate([step.packs.origins for step in steps])
    assert sorted(origins["row"][origins["source"] == 0]) == list(range(700))
    short_rows = origins["row"][origins["source"] == 1]
    times_read = np.bincount(short_rows)
    assert len(times_read) == 100 and times_read.min() >= 5 and times_read.max() - times_read.min() <= 1
    assert short_rows[:100].tolist() != short_rows[100:200].tolist()
    assert f"read about {len(short_rows) / 100:.1f} times" in describe_account(spec, steps[-1].info.cursor.counts)


def test_fifty_small_sources_come_as_evenly_as_if_each_document_were_drawn(model, tmp_path):
    large = {"path": write(tmp_path / "large.parquet", 2000, text=sentences(20_000)), "weight": 0.9}
    small = [
        {"path": write(tmp_path / f"{seed}.parquet", text=sentences(50, seed)), "weight": 0.002} for seed in range(50)
    ]
    spec = spec_of(config_of(model, large, *small, seq_len=256, block_bytes=1 << 17))
    for packs_per_step in (8, 256):
        steps = list(steps_of(spec, packs_per_step))[:-1]
        tokens = tokens_by_source(steps, 51)
        shares = tokens / tokens.sum(axis=1, keepdims=True)
        # If each document were drawn by itself, a share p of a step would have the variance p (1 - p) times this.
        lengths = np.concatenate([step.packs.lengths for step in steps])
        variance_unit = lengths @ lengths / lengths.sum() / (256 * packs_per_step)
        assert shares[:, 0].mean() == pytest.approx(0.9, abs=0.005)
        assert shares[:, 0].std() <= 2 * np.sqrt(0.9 * 0.1 * variance_unit)
        assert shares[:, 1:].std(axis=0).max() <= 2 * np.sqrt(0.002 * 0.998 * variance_unit)


@pytest.fixture(scope="module")
def unordered(tmp_path_factory):
    return write(tmp_path_factory.mktemp("unordered") / "b.parquet", text=sentences(2000))


@pytest.fixture(scope="module")
def short_and_long_texts():
    return sentences(4500, longest=6) + sentences(1500, 1, longest=200)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("descending", [False, True])
def test_rows_in_the_order_of_their_length_keep_their_share_and_the_schedule_its_end(
    model, tmp_path, monkeypatch, short_and_long_texts, unordered, descending, overlong, groups
):
    # So that these groups are large ones.
    monkeypatch.setattr(sample, "_FRONT_BYTES", 1 << 13)
    monkeypatch.setattr(sample, "_WHOLE_BYTES", 1 << 16)
    monkeypatch.setattr(sample, "_CHUNK_BYTES", 1 << 11)
    texts = sorted(short_and_long_texts, key=len, reverse=descending)
    ordered = write(tmp_path / "ordered.parquet", len(texts) // groups, text=texts)
    sources = equally_weighted(ordered, unordered)
    spec = spec_of(config_of(model, *sources, block_bytes=1 << 14, seq_len=128, overlong=overlong))
    steps = list(steps_of(spec, 8))
    for eighth in np.array_split(tokens_by_source(steps), 8):
        assert first_share(eighth) == pytest.approx(0.5, abs=0.02)
    assert make_schedule(TrainConfig(), spec, spec.start()).steps == pytest.approx(len(steps), rel=0.05)


def test_so_do_rows_whose_front_gives_no_sign_of_their_order(model, tmp_path, monkeypatch, unordered):
    monkeypatch.setattr(sample, "_FRONT_BYTES", 1 << 14)
    texts = sentences(9000, longest=3)[1000:] + sentences(2000, 1, longest=300)
    ordered = write(tmp_path / "a.parquet", text=texts)
    spec = spec_of(config_of(model, *equally_weighted(ordered, unordered), seq_len=512))
    steps = list(steps_of(spec, 8))
    assert first_share(tokens_by_source(steps)) == pytest.approx(0.5, abs=0.02)
    assert make_schedule(TrainConfig(), spec, spec.start()).steps == pytest.approx(len(steps), rel=0.05)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The files of the sources a, b and c, with 1,000 rows each."""
    folder = tmp_path_factory.mktemp("three")
    return [write(folder / f"{name}.parquet", 200, text=sentences(1000, seed)) for seed, name in enumerate("abc")]


@pytest.mark.parametrize("block_bytes", [5000, 4 << 20])
def test_weights_change_at_their_token_counts(model, three, block_bytes):
    sources = [
        {"path": three[0], "weight": [[0, 3], ["3e4", 0]]},
        {"path": three[1], "weight": [[0, 1], [60_000, 3]]},
        {"path": three[2], "weight": [[0, 0], [60_000, 1]]},
    ]
    spec = spec_of(config_of(model, *sources, block_bytes=block_bytes))
    cursors = [step.info.cursor for step in steps_of(spec, 4, epochs=1)]
    last = cursors[-1]

    def source_tokens_at(tokens):
        return min(cursors, key=lambda cursor: abs(cursor.tokens - tokens)).source_tokens

    assert source_tokens_at(30_000) == pytest.approx({"a": 22_500, "b": 7500, "c": 0}, abs=500)
    assert source_tokens_at(59_000)["c"] == 0
    assert last.counts[2].rows == 1000
    assert last.source_tokens["c"] == pytest.approx((last.tokens - 60_000) / 4, rel=0.02)

    # The last weights hold in the next epoch too.
    *_, later = islice(steps_of(spec, 4, epochs=None, cursor=last), 40)
    assert later.info.cursor.source_tokens["c"] > last.source_tokens["c"]
    assert later.info.cursor.source_tokens["a"] == source_tokens_at(59_000)["a"]

    forecast = forecast_run(TrainConfig(max_tokens=later.info.cursor.tokens), spec, spec.start())
    assert [stage.tokens for stage in forecast.shares] == [0, 30_000, 60_000]
    assert forecast.shares[2].shares == [0, 0.75, 0.25]


@pytest.mark.parametrize("weights", [(1, 5, 1), (None, None, None)], ids=["weighted", "unweighted"])
def test_max_epochs_caps_a_source_and_the_run_ends_when_all_are_capped(model, three, weights):
    sources = [
        {"path": path, "max_epochs": max_epochs, "weight": weight}
        for path, max_epochs, weight in zip(three, (0.3, 2, 2.5), weights, strict=True)
    ]
    spec = spec_of(config_of(model, *sources, block_bytes=9000))
    train = TrainConfig(max_tokens="1e12")
    steps = list(steps_of(spec, 8, None))
    assert [counts.rows for counts in steps[-1].info.cursor.counts] == [300, 2000, 2500]
    assert [limit_reached(train, step.info.cursor) for step in steps[-2:]] == [None, "every source's max_epochs"]
    assert forecast_run(train, spec, spec.start()).passes == [0.3, 2, 2.5]
    schedule = make_schedule(train, spec, spec.start())
    assert schedule.steps == pytest.approx(len(steps), rel=0.02) and not schedule.in_tokens


@pytest.mark.parametrize("weights", [(None, None), (1, 2)])
def test_a_later_epoch_is_found_without_a_cursor(model, three, weights):
    sources = [{"path": path, "weight": weight} for path, weight in zip(three, weights, strict=False)]
    spec = spec_of(config_of(model, *sources, block_bytes=30_000))
    from_the_start = [block.packs.digest() for block in local_blocks(spec, Address(), 3) if block.address.epoch == 2]
    assert len(from_the_start) > 2
    assert [block.packs.digest() for block in local_blocks(spec, Address(2), 3)] == from_the_start


def test_the_stream_is_the_one_that_stored_runs_rely_on(model, three):
    sources = [
        {"path": path, "weight": [[0, number], [9000, 1]], "max_epochs": 1.5} for number, path in enumerate(three)
    ]
    spec = spec_of(config_of(model, *sources, block_bytes=3000, holdout=0.1))
    origins = np.concatenate([step.packs.origins for step in steps_of(spec, 4, None)])
    assert xxhash.xxh3_64_hexdigest(origins.tobytes()) == "38456fd9be3c5b29"


@pytest.mark.parametrize("seed", range(4))
def test_text_and_gsm8k_keep_their_shares_over_an_epoch_and_over_any_50_steps(smollm, seed):
    text = {"path": str(shared_data("text")), "weight": 0.7}
    maths = {
        "path": str(shared_data("sft/gsm8k_train.jsonl")),
        "weight": 0.3,
        "columns": {"prompt": "question", "completion": "answer"},
    }
    spec = spec_of(config_of(smollm, text, maths, seq_len=2048, seed=seed))
    tokens = tokens_by_source(steps_of(spec, 8))
    assert first_share(tokens) == pytest.approx(0.7, abs=0.02)
    shares_of_50_steps = [first_share(tokens[start : start + 50]) for start in range(len(tokens) - 49)]
    assert min(shares_of_50_steps) >= 0.65 and max(shares_of_50_steps) <= 0.75
