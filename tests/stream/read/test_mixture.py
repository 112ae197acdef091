from itertools import islice

import numpy as np
import pytest
import xxhash

from packing.config.schema import TrainConfig
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import local_blocks
from packing.stream.pack.output import describe_account
from packing.training.schedule import forecast_run, limit_reached, make_schedule
from tests.support import SHARED, config_of, public_data, sentences, spec_of, steps_of, write


def shares(steps, source=0):
    return np.array([[step.packs.by_source(step.packs.lengths, 2)[source], step.info.tokens] for step in steps])


@pytest.mark.parametrize("block_bytes", [1000, 1 << 20])
def test_weights_are_shares_of_tokens_and_a_small_source_repeats_reshuffled(model, tmp_path, block_bytes):
    long = write(tmp_path / "long.parquet", 100, text=sentences(2000, longest=40))
    short = write(tmp_path / "short.parquet", text=sentences(300, longest=4))
    spec = spec_of(config_of(model, {"path": long, "weight": 3}, {"path": short, "weight": 1}, block_bytes=block_bytes))
    steps = list(steps_of(spec))
    own, total = shares(steps).sum(axis=0)
    assert own / total == pytest.approx(0.75, abs=0.005)
    origins = np.concatenate([step.packs.origins for step in steps])
    assert sorted(origins["row"][origins["source"] == 0]) == list(range(2000))
    rows = origins["row"][origins["source"] == 1]
    times = np.bincount(rows)
    assert len(times) == 300 and times.min() >= 5 and times.max() - times.min() <= 1
    assert rows[:300].tolist() != rows[300:600].tolist()
    assert f"read about {len(rows) / 300:.1f} times" in describe_account(spec, steps[-1].info.cursor.counts)


def test_fifty_small_sources_come_as_evenly_as_if_each_document_were_drawn(model, tmp_path):
    large = {"path": write(tmp_path / "large.parquet", 2000, text=sentences(40_000)), "weight": 0.9}
    small = [{"path": write(tmp_path / f"{i}.parquet", text=sentences(100, i)), "weight": 0.002} for i in range(50)]
    spec = spec_of(config_of(model, large, *small, seq_len=256, block_bytes=1 << 17))
    for per_step in (8, 256):
        steps = list(steps_of(spec, per_step))[:-1]
        lengths = np.concatenate([step.packs.lengths for step in steps])
        own = np.array([step.packs.by_source(step.packs.lengths, 51) for step in steps])
        own = own / own.sum(axis=1, keepdims=True)
        unit = lengths @ lengths / lengths.sum() / (256 * per_step)
        print(own[:, 0].std(), np.sqrt(0.09 * unit), own[:, 1:].std(axis=0).max(), np.sqrt(0.002 * unit))
        assert own[:, 0].mean() == pytest.approx(0.9, abs=0.005) and own[:, 0].std() <= 2 * np.sqrt(0.9 * 0.1 * unit)
        assert own[:, 1:].std(axis=0).max() <= 2 * np.sqrt(0.002 * 0.998 * unit)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("descending", [False, True])
def test_rows_in_the_order_of_their_length_keep_their_share_and_the_schedule_its_end(
    model, tmp_path, monkeypatch, descending, overlong, groups
):
    for name, size in (("_FRONT_BYTES", 1 << 14), ("_WHOLE_BYTES", 1 << 17), ("_CHUNK_BYTES", 1 << 12)):
        monkeypatch.setattr(f"packing.stream.read.sample.{name}", size)  # so that these groups are large ones
    texts = sorted(sentences(9000, longest=6) + sentences(3000, 1, longest=200), key=len, reverse=descending)
    sources = [
        write(tmp_path / "ordered.parquet", 12000 // groups, text=texts),
        write(tmp_path / "b.parquet", text=sentences(2000)),
    ]
    spec = spec_of(
        config_of(
            model, *({"path": e, "weight": 1} for e in sources), block_bytes=1 << 14, seq_len=128, overlong=overlong
        )
    )
    steps = list(steps_of(spec, 8))
    for part in np.array_split(shares(steps), 8):
        assert part[:, 0].sum() / part[:, 1].sum() == pytest.approx(0.5, abs=0.02)
    assert make_schedule(TrainConfig(), spec, spec.start(), True).steps == pytest.approx(len(steps), rel=0.05)


def test_so_do_rows_whose_front_gives_no_sign_of_it(model, tmp_path, monkeypatch):
    monkeypatch.setattr("packing.stream.read.sample._FRONT_BYTES", 1 << 14)
    texts = sentences(9000, longest=3)[1000:] + sentences(2000, 1, longest=300)
    paths = [write(tmp_path / "a.parquet", text=texts), write(tmp_path / "b.parquet", text=sentences(2000))]
    spec = spec_of(config_of(model, *({"path": each, "weight": 1} for each in paths), seq_len=512))
    steps = list(steps_of(spec, 8))
    assert np.divide(*shares(steps).sum(axis=0)) == pytest.approx(0.5, abs=0.02)
    assert make_schedule(TrainConfig(), spec, spec.start(), True).steps == pytest.approx(len(steps), rel=0.05)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return [write(folder / f"{name}.parquet", 200, text=sentences(1000, i)) for i, name in enumerate("abc")]


@pytest.mark.parametrize("block_bytes", [5000, 4 << 20])
def test_weights_change_at_their_token_counts(model, three, block_bytes):
    weights = [[[0, 3], ["3e4", 0]], [[0, 1], [60_000, 3]], [[0, 0], [60_000, 1]]]
    sources = [{"path": path, "weight": each} for path, each in zip(three, weights, strict=True)]
    spec = spec_of(config_of(model, *sources, block_bytes=block_bytes))
    cursors = [step.info.cursor for step in islice(steps_of(spec, 4, None), 1500)]
    at = {
        mark: min(cursors, key=lambda each: abs(each.tokens - mark)).source_tokens for mark in (30_000, 59_000, 300_000)
    }
    assert at[30_000] == pytest.approx({"a": 22_500, "b": 7500, "c": 0}, abs=500)
    assert at[59_000]["c"] == 0 and at[59_000]["a"] == at[300_000]["a"]
    ahead = forecast_run(TrainConfig(max_tokens=cursors[-1].tokens), spec, spec.start())
    assert [each for each, _ in ahead.shares] == [0, 30_000, 60_000] and ahead.shares[2][1] == [0, 0.75, 0.25]
    ends = [step.info.cursor for step in steps_of(spec, 4, 1)][-1]
    assert ends.counts[2].rows == 1000 and ends.source_tokens["c"] == pytest.approx(
        (ends.tokens - 60_000) / 4, rel=0.02
    )


@pytest.mark.parametrize("weighted", [True, False])
def test_max_epochs_caps_a_source_and_the_run_ends_when_all_are_capped(model, three, weighted):
    sources = [
        {"path": path, "max_epochs": cap, "weight": weight if weighted else None}
        for path, cap, weight in zip(three, (0.3, 2, 2.5), (1, 5, 1), strict=True)
    ]
    spec, train = spec_of(config_of(model, *sources, block_bytes=9000)), TrainConfig(max_tokens="1e12")
    steps = list(steps_of(spec, 8, None))
    assert [each.rows for each in steps[-1].info.cursor.counts] == [300, 2000, 2500]
    assert [limit_reached(train, step.info.cursor) for step in steps[-2:]] == [None, "every source's max_epochs"]
    assert forecast_run(train, spec, spec.start()).passes == [0.3, 2, 2.5]
    schedule = make_schedule(train, spec, spec.start(), True)
    assert schedule.steps == pytest.approx(len(steps), rel=0.02) and not schedule.in_tokens


@pytest.mark.parametrize("weights", [(None, None), (1, 2)])
def test_a_later_epoch_is_found_without_a_cursor(model, three, weights):
    spec = spec_of(
        config_of(model, *({"path": p, "weight": w} for p, w in zip(three, weights, strict=False)), block_bytes=9000)
    )
    whole = [each.packs.digest() for each in local_blocks(spec, Address(), 3) if each.address.epoch == 2]
    assert [each.packs.digest() for each in local_blocks(spec, Address(2), 3)] == whole


def test_version_2_gives_the_stream_that_stored_runs_rely_on(model, three):
    sources = [{"path": path, "weight": [[0, i], [9000, 1]], "max_epochs": 1.5} for i, path in enumerate(three)]
    spec = spec_of(config_of(model, *sources, block_bytes=3000, holdout=0.1))
    origins = np.concatenate([step.packs.origins for step in steps_of(spec, 4, None)])
    assert xxhash.xxh3_64_hexdigest(origins.tobytes()) == "38456fd9be3c5b29"


@public_data
@pytest.mark.parametrize("seed", range(4))
def test_text_and_gsm8k_keep_their_shares_over_an_epoch_and_over_any_50_steps(smollm, seed):
    maths = {
        "path": str(SHARED / "sft/gsm8k_train.jsonl"),
        "weight": 0.3,
        "columns": {"prompt": "question", "completion": "answer"},
    }
    spec = spec_of(config_of(smollm, {"path": str(SHARED / "text"), "weight": 0.7}, maths, seq_len=2048, seed=seed))
    totals = np.cumsum([[0, 0], *shares(steps_of(spec, 8))], axis=0)
    own, total = (totals[50:] - totals[:-50]).T
    print(totals[-1, 0] / totals[-1, 1], np.abs(own / total - 0.7).max())
    assert totals[-1, 0] / totals[-1, 1] == pytest.approx(0.7, abs=0.02)
    assert np.abs(own / total - 0.7).max() <= 0.05
