"""A row with a list of answers gives what separate rows would, with each answer's reward and label."""

import pandas as pd
import pytest
import torch

import packing
from packing.core.columns import GROUP_KEYS
from packing.core.errors import PackingError
from packing.objectives.base import Targets
from packing.stream.cursor import Address
from packing.stream.local import local_blocks
from packing.stream.pack.output import packs_table
from tests.stream.read.test_grouping import assistant, save, tree_of, user
from tests.support import documents_of, epoch_of, spec_of

ROW = {"prompt": "Name a colour: ", "completions": ["red", "green", "blue"]}
RATED = [ROW | {"prompt": f"{n}: ", "rewards": [n, 0.5, -1.0], "labels": [True, False, True]} for n in range(3)]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("prompt", "answers"),
    [
        ("Name a colour: ", ["red", "green"]),
        ("Which colour?", ["Red.", "Green."]),
        ([user("Which colour?")], ["Red.", "Green."]),
        ([user("Hi"), assistant("Hello"), user("Which colour?")], [assistant("Red."), assistant("Green.")]),
        ("Which colour?", [[assistant("Red."), user("Sure?"), assistant("Yes.")], [assistant("Green.")]]),
    ],
)
def test_each_answer_gives_the_tokens_of_a_row_of_its_own(model, tmp_path, ending, prompt, answers):
    listed = save(tmp_path / f"a.{ending}", [{"prompt": prompt, "completions": answers}])
    separate = save(tmp_path / "b.jsonl", [{"prompt": prompt, "completion": answer} for answer in answers])
    assert sorted(documents_of(tree_of(model, listed))) == sorted(documents_of(tree_of(model, separate)))


@pytest.mark.parametrize(
    ("prompt", "answers"), [("prompt", "responses"), ("Question", "answers"), ("instruction", "outputs")]
)
def test_the_usual_column_names_are_known(model, tmp_path, prompt, answers):
    path = tmp_path / "a.csv"
    pd.DataFrame([{prompt: ROW["prompt"], answers: ROW["completions"], "scores": [1, 2, 3]}]).to_csv(path, index=False)
    packs, _ = epoch_of(tree_of(model, path))
    assert {column.name: sorted(values) for column, values in packs.user_columns().items()} == {"reward": [1, 2, 3]}


def values_by_text(packs, tokenizer):
    """Give the reward and the label that an objective finds for each segment."""
    targets = Targets.of(packs, torch.device("cpu"))
    by_target = zip(
        targets.segment.tolist(), *(targets.columns[name].tolist() for name in ("reward", "label")), strict=True
    )
    return {
        (tokenizer.decode(packs.ids[slice(*packs.offsets[segment : segment + 2])], skip_special_tokens=True), *values)
        for segment, *values in by_target
    }


def test_an_objective_finds_each_answers_values_also_in_packed_data(model, tokenizer, tmp_path):
    tree = tree_of(model, save(tmp_path / "a.jsonl", RATED))
    expected = {
        (row["prompt"] + answer, reward, label)
        for row in RATED
        for answer, reward, label in zip(row["completions"], row["rewards"], row["labels"], strict=True)
    }
    packs, counts = epoch_of(tree)
    assert values_by_text(packs, tokenizer) == expected
    assert (counts.rows, packs.num_examples) == (3, 9)
    assert len(set(zip(packs.origins["row"], packs.column(GROUP_KEYS), strict=True))) == 3
    assert len(set(packs.column(GROUP_KEYS)) - {0}) == 3

    spec = spec_of(tree)
    (block,) = local_blocks(spec, Address(), 1)
    packed = save(tmp_path / "packed.parquet", packs_table(block.packs, spec.sources).to_pylist())
    assert values_by_text(epoch_of(tree_of(model, packed))[0], tokenizer) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"completions": []}, "'completions' is an empty list"),
        ({"completions": None}, "'completions' is null or missing"),
        ({"completions": ["a", None, "c"]}, "'completions' has a null.*index 1"),
        ({"completions": 5}, "'completions' is not a list"),
        ({"rewards": [1, 2]}, "'rewards' and 'completions' differ in length.*2 values for 3 answers"),
        ({"rewards": None}, "'rewards' is null or missing"),
        ({"rewards": [1, None, 2]}, "'rewards' has a value that is not a finite number.*index 1"),
        ({"rewards": [1, 2, float("nan")]}, "'rewards' has a value that is not a finite number.*index 2"),
        ({"labels": [1, 0, 2]}, "'labels' has a value that is neither true nor false.*index 2"),
    ],
)
def test_a_bad_list_is_named_with_its_row(model, tmp_path, cells, message):
    path = save(tmp_path / "a.jsonl", [*RATED, RATED[0] | cells])
    with pytest.raises(PackingError, match=f"a.jsonl, row 3: {message}"):
        epoch_of(tree_of(model, path))
    packs, counts = epoch_of(tree_of(model, path, bad_rows="skip"))
    assert (counts.skipped_rows, packs.num_examples) == (1, 9)


def test_rewards_that_begin_late_in_a_file_are_not_lost(model, tmp_path):
    with pytest.raises(PackingError, match="row 100: the row has 'rewards'"):
        epoch_of(tree_of(model, save(tmp_path / "a.jsonl", [ROW] * 100 + [ROW | {"rewards": [1, 2, 3]}])))


def test_plain_fine_tuning_refuses_bad_answers_and_warns_of_rewards(model, tmp_path, capsys):
    tree = tree_of(model, save(tmp_path / "a.jsonl", RATED))
    with pytest.raises(PackingError, match="answers of 'a' that 'labels' marks as bad"):
        next(iter(packing.Batches(tree)))
    next(iter(packing.Batches(tree, "data.sources.0.ignore_columns=[labels]")))
    assert "whatever its reward in 'rewards'" in capsys.readouterr().err
