"""What groups save over an epoch, and that `inspect` and the estimates say so."""

import random

import pytest

import packing
from benchmarks.groups import count_savings, paths_of
from packing.reports import survey
from packing.stream.read import sample
from tests.stream.read.test_grouping import save, shuffled, tree_of, words
from tests.support import epoch_of, spec_of


def answered_ids(prompts):
    """Make 8 rows for each prompt, which together have five times as many tokens as distinct ones."""
    rng = random.Random(0)
    return [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        for prompt in (rng.choices(range(2, 320), k=64) for _ in range(prompts))
        for answer in (rng.choices(range(2, 320), k=6) for _ in range(8))
    ]


@pytest.fixture(scope="module")
def scattered(model, tmp_path_factory):
    """160 prompts in about four blocks, in a random order."""
    path = save(tmp_path_factory.mktemp("groups") / "a.parquet", shuffled(answered_ids(160)), row_group=100)
    return tree_of(model, path, seq_len=256, block_bytes=180_000)


def test_an_epoch_computes_each_prompt_once(scattered):
    counted = count_savings(spec_of(scattered))
    assert counted["saving"] > 4.9 and counted["possible"] < 5.1


def test_the_paths_of_a_tree_share_their_answers_too(model, tmp_path):
    rng = random.Random(0)

    def message(depth):
        is_answer = depth % 2 == 1
        replies = 0 if depth == 3 else rng.randint(0, 2) if is_answer else rng.randint(2, 3)
        return {
            "role": "assistant" if is_answer else "prompter",
            "text": words(30 if is_answer else 6, rng.random()),
            "replies": [message(depth + 1) for _ in range(replies)],
        }

    chats = [chat for _ in range(60) for chat in paths_of(message(0))]
    counted = count_savings(
        spec_of(tree_of(model, save(tmp_path / "a.jsonl", chats), seq_len=2048, block_bytes=60_000))
    )
    assert counted["saving"] > 0.97 * counted["possible"] > 1.5


@pytest.mark.parametrize("is_large", [False, True])
def test_inspect_and_the_estimates_count_packs_of_whole_groups(scattered, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(survey, "_TEXT_BYTES", 160_000)
        monkeypatch.setattr(sample, "_TOKENIZED_ROWS", 100)
    packs, _ = epoch_of(scattered)
    result = packing.inspect(scattered)
    assert result["estimated"] == is_large
    assert result["groups"]["a"].pop("group_by") == "auto"
    expected = {"groups": 160, "examples_per_group": 8, "saving": 5}
    assert result["groups"] == {"a": pytest.approx(expected, rel=0.01)}
    assert len(packs) == 80 == pytest.approx(result["packs"], rel=0.02)
    assert result["fill"] == pytest.approx(2 * 112 / 256, rel=0.02)
    assert result["examples_per_step"] == pytest.approx(128, rel=0.02)
    assert result["run"]["steps"] in (10, 11)
    assert spec_of(scattered).remarks.shared > 0.79


def test_inspect_counts_each_answer_of_a_list_as_an_example(model, tmp_path):
    rows = [{"prompt": f"{n}: ", "completions": ["a", "b", "c"], "labels": [True, True, False]} for n in range(4)]
    tree = tree_of(model, save(tmp_path / "a.jsonl", rows))
    result = packing.inspect(tree)
    assert result["examples_per_step"] == 12 == spec_of(tree).epoch.rows * spec_of(tree).epoch.examples_per_row
    assert any("'labels' marks as bad" in warning for warning in result["warnings"])
    assert "examples in a group" in result._repr_html_()
