"""The rows of GRPO, and their groups' statistics."""

import random
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import packing
from packing.core.errors import PackingError
from packing.core.rollouts import (
    ADVANTAGE,
    GROUP_DEVIATION,
    GROUP_MEAN,
    GROUP_SHARE,
    GROUP_SIZE,
    OLD_LOG_PROBS,
    ROLLOUT_REWARD,
)
from packing.core.tokens import IGNORE
from packing.stream.pack.output import packs_table, split_into_rows
from packing.stream.read import whole_groups
from packing.stream.read.blocks import read_chunks
from tests.formats.chats import chat_config, exchange, jsonl, say
from tests.support import config_of, epoch_of, segments_of, spec_of

GRPO = {"objective": "grpo"}
ROW = {"input_ids": [5, 6, 7, 8, 9], "labels": [IGNORE, IGNORE, 7, IGNORE, 9], "reward": 1.0}


def parquet(path, rows, row_group=None):
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=row_group)
    return str(path)


def statistics_of(packs):
    """List each example's reward, with its group's size, mean and deviation."""
    columns = (ROLLOUT_REWARD, GROUP_SIZE, GROUP_MEAN, GROUP_DEVIATION)
    return np.array(sorted(zip(*(packs.columns[column].tolist() for column in columns), strict=True)))


def expected_of(*groups):
    rows = [(reward, len(group), np.mean(group), statistics.stdev(group)) for group in groups for reward in group]
    return pytest.approx(np.array(sorted(rows)))


def test_every_kind_of_row_gives_the_same_rollouts(model, tmp_path):
    question = [say("user", "2 + 2?")]
    answers = {"4": 1.0, "five": 0.0, "six or so": -2.0}
    data = {"chat_template": "chatml", "seq_len": 256, "train": GRPO}

    def read(rows, save=jsonl, name="a.jsonl"):
        packs, _ = epoch_of(config_of(model, save(tmp_path / name, rows), **data))
        assert statistics_of(packs) == expected_of(list(answers.values()))
        olds = np.split(packs.columns[OLD_LOG_PROBS], packs.offsets[1:-1])
        segments = zip(segments_of(packs), olds, strict=True)
        return sorted(((ids, labels, old.tolist()) for (_, ids, labels), old in segments), key=lambda row: len(row[0]))

    plain = read([{"prompt": question, "completion": text, "reward": reward} for text, reward in answers.items()])
    assert all(np.isnan(old).all() for _, _, old in plain)
    expected = [(ids, labels, [0 if label == IGNORE else -label / 4 for label in labels]) for ids, labels, _ in plain]
    by_target = [[value for value in old if value] for _, _, old in expected]
    by_token = [old for _, _, old in expected]

    for olds in (by_target, by_token):
        values = [{"reward": reward, "old_log_probs": old} for reward, old in zip(answers.values(), olds, strict=True)]
        for cells in (
            [{"prompt": question, "completion": text} for text in answers],
            [{"messages": [*question, say("assistant", text)], "group": "sum"} for text in answers],
            [{"instruction": "2 + 2?", "output": text} for text in answers],
            [{"input_ids": ids, "labels": labels, "prompt": "a", "completion": "b"} for ids, labels, _ in plain],
        ):
            rows = [row | row_values for row, row_values in zip(cells, values, strict=True)]
            assert read(rows) == read(rows, parquet, "a.parquet") == expected
        listed = [{"prompt": question, "responses": list(answers), "rewards": list(answers.values())}]
        assert read([listed[0] | {"old_log_probs": olds}], parquet, "a.parquet") == expected


def test_values_for_each_token_lose_their_padding(model, tmp_path):
    row = {"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]}
    row |= {"advantages": [1, 2, 3, 4], "old_log_probs": [-1, -2, -3, -4]}
    packs, _ = epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", [row]), train=GRPO))
    assert packs.columns[ADVANTAGE].tolist() == [0, 0, 4] and packs.columns[OLD_LOG_PROBS].tolist() == [0, 0, -4]


def test_a_trace_of_several_segments_counts_once_in_its_group(model, tmp_path):
    long_trace = exchange("Go", "<think>\na\n</think>\n\nleft", "And?", "<think>\nb\n</think>\n\nright")
    rows = [{"messages": long_trace, "reward": 3}, {"messages": exchange("Go", "stop"), "reward": 0}]
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", rows), "qwen3", train=GRPO)
    packs, _ = epoch_of(config)
    deviation = statistics.stdev([3, 0])
    assert statistics_of(packs) == pytest.approx(np.array([(reward, 2, 1.5, deviation) for reward in (0, 3, 3)]))


def test_a_rollout_that_is_not_trained_on_still_counts_in_its_group_also_once_packed(model, tmp_path):
    masked = ROW | {"labels": [IGNORE] * 5, "reward": 5.0}
    too_long = {"input_ids": [5] * 99, "labels": [IGNORE] + [5] * 98, "reward": 6.0}
    rows = [row | {"group": 0} for row in (ROW, masked, too_long)]
    config = config_of(model, jsonl(tmp_path / "a.jsonl", rows), overlong="drop", train=GRPO)
    packs, _ = epoch_of(config)
    expected = pytest.approx(np.array([(1, 3, 4, statistics.stdev([1, 5, 6]))]))
    assert statistics_of(packs) == expected
    assert packs.columns[GROUP_SHARE].tolist() == [1]  # so the group is counted as one

    spec = spec_of(config)
    pq.write_table(packs_table(split_into_rows(packs, spec), spec.sources), tmp_path / "packed.parquet")
    assert statistics_of(epoch_of(config_of(model, tmp_path / "packed.parquet", train=GRPO))[0]) == expected


def test_a_rollout_in_no_group_is_not_split_from_its_prompt(model, tmp_path):
    row = {"input_ids": [5] * 99, "labels": [IGNORE] + [5] * 98, "advantage": 1}
    with pytest.raises(PackingError, match=r"99 tokens do not fit .* A rollout is never split"):
        epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", [row]), train=GRPO, overlong="split"))


def test_each_list_is_a_group_and_so_is_each_repeat_of_a_source(model, tmp_path):
    lists = [{"prompt": "a", "completions": [" b", " c"], "rewards": rewards} for rewards in ([0, 1], [5, 9])]
    repeated = {"path": jsonl(tmp_path / "b.jsonl", [ROW, ROW | {"reward": 4}]), "weight": 9}
    sources = [{"path": jsonl(tmp_path / "a.jsonl", lists), "weight": 1}, repeated]
    packs, _ = epoch_of(config_of(model, *sources, train=GRPO))
    assert packs.num_examples > 8
    assert np.unique(statistics_of(packs), axis=0) == expected_of([0, 1], [5, 9], [1, 4])


@pytest.mark.parametrize("data", [{}, {"shuffle": False}, {"holdout": 0.3}])
def test_groups_whose_rows_lie_far_apart_are_whole_or_refused(model, tmp_path, monkeypatch, data):
    """Two rounds of sampling are two files. Each looks sorted, and they are many shuffle buffers."""
    rng = random.Random(0)
    groups = [[rng.random() for _ in range(4)] for _ in range(300)]
    for first in (0, 2):
        rows = [ROW | {"group": key, "reward": group[first + n]} for key, group in enumerate(groups) for n in (0, 1)]
        parquet(tmp_path / f"{first}.parquet", rows, row_group=50)
    config = config_of(model, tmp_path, block_bytes=500, train=GRPO, **data)
    packs, _ = epoch_of(config)
    trained = {600 * file + row for _, file, row in packs.origins.tolist()}
    assert statistics_of(packs) == expected_of(*(group for key, group in enumerate(groups) if 2 * key in trained))
    assert "holdout" in data or len(trained) == 1200

    monkeypatch.setattr(whole_groups, "_MAX_SCATTERED_BYTES", 1000)
    with pytest.raises(PackingError, match=r"0\.parquet, row \d+ and .*2\.parquet, row \d+ are in one group.*Sort"):
        spec_of(config)
    assert not spec_of(config_of(model, tmp_path / "0.parquet", train=GRPO)).sources[0].grouping.scattered


@pytest.mark.parametrize("row_group", [7, None])
def test_of_a_large_table_only_the_column_of_groups_is_read_to_its_end(model, tmp_path, monkeypatch, row_group):
    rows = [ROW | {"group": f"task {number // 3}", "reward": number} for number in range(300)]
    path = parquet(tmp_path / "a.parquet", [*rows, rows[200]], row_group)
    (source,) = spec_of(config_of(model, {"path": path, "split": "train[:300]"}, train=GRPO)).sources
    survey = whole_groups.survey_groups(source)

    rows_read_whole = []

    def counting_chunks(*args):
        for chunk in read_chunks(*args):
            rows_read_whole.extend(chunk.kept)
            yield chunk

    monkeypatch.setattr(whole_groups, "read_chunks", counting_chunks)
    monkeypatch.setattr(whole_groups, "_MAX_SCATTERED_BYTES", 1000)
    monkeypatch.setattr(whole_groups, "_SURVEY_CHUNK_BYTES", 100)
    assert whole_groups.survey_groups(source) == survey and not survey.scattered
    assert len(rows_read_whole) < 30
    with pytest.raises(PackingError, match=r"row 198 and .*row 300 are in one group"):
        spec_of(config_of(model, path, train=GRPO))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": None}, "'reward' is null or missing"),
        ({"reward": float("nan")}, "'reward' is null or missing"),
        ({"reward": float("inf")}, "'reward' has a value that is not a finite number"),
        ({"reward": "good"}, "'reward' has a value that is not a finite number"),
        ({"reward": [1, 2]}, "'reward' has a list in place of one number"),
        ({"old_log_probs": [-1] * 4}, r"'old_log_probs' has neither .*4 values for 5 tokens, of which 2 are targets"),
        ({"old_log_probs": [-1, float("nan")]}, r"'old_log_probs' has a value that is not .* \(nan at index 1\)"),
        ({"old_log_probs": [-1, None]}, "'old_log_probs' has a value that is not a finite number"),
        ({"old_log_probs": -3}, "'old_log_probs' is one number"),
        ({"old_log_probs": [2, 3]}, "'old_log_probs' is above 0 for every target"),
        ({"old_log_probs": None}, "'old_log_probs' is null or missing"),
        ({"group": None}, "the row has a reward, and is in no group"),
        ({"advantage": 1}, "the row has 'advantage', which the first rows of its file lack"),
    ],
)
def test_a_bad_rollout_is_refused_by_row_and_column(model, tmp_path, change, message):
    good = ROW | {"group": 7, "old_log_probs": [-1, -2]}
    with pytest.raises(PackingError, match=rf"a\.jsonl, row 100: {message}"):
        epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", [good] * 100 + [good | change]), train=GRPO))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "completion": " b"}], "lacks the columns of rollouts with a `reward` or an `advantage`"),
        ([{"input_ids": [5, 6]}], r"input_ids \+ reward, which .* such as \{reward: my_reward\}"),
        ([ROW | {"group": 0}, ROW | {"group": 1}], "No two rows of the source 'a' have the same value in 'group'"),
        ([{"prompt": "a", "completions": [" b", " c"], "rewards": [1]}], "'rewards' and 'completions' differ in len"),
        ([{"prompt": "a", "completions": [" b", " c"], "rewards": [1, None]}], "'rewards' has a value that is not"),
    ],
)
def test_rows_with_nothing_to_compare_are_refused(model, tmp_path, rows, message):
    with pytest.raises(PackingError, match=message):
        epoch_of(config_of(model, jsonl(tmp_path / "a.jsonl", rows), train=GRPO))


def test_rollouts_in_a_csv_file_are_inspected(model, tmp_path):
    lines = [f"Say: ,{answer},{number}" for number in range(5) for answer in ("cat,1", "dog,0.5")]
    (tmp_path / "a.csv").write_text("\n".join(["prompt,completion,score,group", *lines]))
    source = {"path": str(tmp_path / "a.csv"), "columns": {"reward": "score"}}
    config = config_of(model, source, train=GRPO)
    assert statistics_of(epoch_of(config)[0]) == expected_of(*[[1, 0.5]] * 5)
    groups = packing.inspect(config)["groups"]["a"]
    assert (groups["group_by"], groups["groups"]) == ("group", 5)
