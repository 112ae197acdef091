"""Which files of a folder are trained on, held against what `datasets` gives for the same folder."""

import os
from dataclasses import replace

import pytest
import yaml

from packing.api.load_config import load_config
from packing.core.errors import PackingError
from packing.stream.read.opening import evaluation_sources, open_sources
from packing.stream.settings import NEW_STREAM
from tests.support import config_of

SHARD = "data/{}-00000-of-00001.jsonl"


def make_folder(folder, names, subsets=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"text": "a"}\n{"text": "b"}\n')
    if subsets:
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': subsets})}---\nA card.\n")
    return str(folder)


def files_of(source, evaluation=(), conventions=NEW_STREAM):
    data = load_config(config_of("model", source, eval=list(evaluation))).data
    sources = open_sources(data, conventions=conventions)
    evaluation_sources(data, sources, conventions=conventions)
    return [file.name for file in sources[0].files]


def card(**paths):
    return [{"config_name": "default", "data_files": [{"split": split, "path": paths[split]} for split in paths]}]


@pytest.mark.parametrize(
    ("names", "subsets"),
    [
        (["a.jsonl", "b/latest.jsonl"], None),
        ([SHARD.format("train"), "stray.jsonl", "data/old.jsonl", "train_old.jsonl", "eval_results.jsonl"], None),
        ([SHARD.format(split) for split in ("train", "hard", "test_gen")], None),
        (["train.jsonl", "x-training_2.jsonl", "dev.jsonl", "val.jsonl", "test.jsonl", "eval.jsonl", "a.jsonl"], None),
        (["train/a.jsonl", "train/test_cases.jsonl", "test/train.jsonl", "train_old.jsonl"], None),
        (["a.jsonl", "b.jsonl", "c.jsonl", "test.jsonl"], card(train=["./a.jsonl", "b.*"], small="a.jsonl")),
        (["a.jsonl", "train_b.jsonl", "c.jsonl"], [{"config_name": "x", "data_files": ["a.jsonl", "train_b.jsonl"]}]),
        (["en/train.jsonl", "en/test.jsonl", "fr/train.jsonl"], [{"config_name": "en", "data_dir": "en"}]),
    ],
)
def test_each_split_has_the_files_that_datasets_gives_it(tmp_path, names, subsets):
    from datasets import load_dataset_builder

    folder = make_folder(tmp_path / "rows", names, subsets)
    data_files = load_dataset_builder(folder, cache_dir=str(tmp_path / "cache")).config.data_files
    expected = {str(split): sorted(os.path.relpath(file, folder) for file in data_files[split]) for split in data_files}
    assert {split: files_of({"path": folder, "split": split}) for split in expected} == expected
    if len(expected) == 1:
        assert files_of(folder) == expected["train"]
    else:
        with pytest.raises(PackingError, match="`split`"):
            files_of(folder)


@pytest.mark.parametrize(
    ("training", "other"),
    [
        ("chats.jsonl", "test.jsonl"),
        ("chats.jsonl", "Chats_Valid.jsonl"),
        ("chats.jsonl", "eval/a.jsonl"),
        ("train.jsonl", "extra.jsonl"),
        ("training_data/train.jsonl", "training_data/test.jsonl"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
    ],
)
def test_a_folder_that_may_hold_evaluation_data_needs_a_split_or_data_eval(tmp_path, training, other):
    folder = make_folder(tmp_path, [training, other])
    for path in (folder, f"{folder}/**/*.jsonl"):
        with pytest.raises(PackingError, match="`split`"):
            files_of(path)
        assert files_of({"path": path, "split": "train"}) == [training]
        assert files_of(path, [f"{folder}/{other}"]) == [training]
        assert files_of({"path": path, "split": "all"}) == sorted([training, other])


def test_shards_whose_name_is_no_split_are_the_training_split(tmp_path):
    folder = make_folder(tmp_path, [SHARD.format("part")])
    for split in ("train", "part", None):
        assert files_of({"path": folder, "split": split}) == [SHARD.format("part")]


def test_a_stray_file_is_named(tmp_path, capsys):
    assert files_of(make_folder(tmp_path, ["data/train-0.jsonl", "stray.jsonl"])) == ["data/train-0.jsonl"]
    assert ": stray.jsonl. To read one" in capsys.readouterr().err


def test_the_test_split_is_not_trained_on_for_being_the_last_one_left(tmp_path):
    folder = make_folder(tmp_path, ["test.jsonl", "valid.jsonl"])
    with pytest.raises(PackingError, match="holds the splits test, validation"):
        files_of(folder, [f"{folder}/valid.jsonl"])


@pytest.mark.parametrize(
    "spelling", ["rows/b.jsonl", "./x/../rows//b.jsonl", "rows/b.*", "soft.jsonl", "hard.jsonl", "linked/b.jsonl"]
)
def test_a_file_of_data_eval_is_left_out_under_any_name(tmp_path, monkeypatch, capsys, spelling):
    monkeypatch.chdir(tmp_path)
    folder = make_folder(tmp_path / "rows", ["a.jsonl", "b.jsonl"])
    os.symlink("rows/b.jsonl", "soft.jsonl")
    os.link("rows/b.jsonl", "hard.jsonl")
    os.symlink("rows", "linked")
    for source in (folder, "linked", "rows/*.jsonl", {"path": folder, "split": "all"}):
        assert files_of(source, [spelling]) == ["a.jsonl"]
        assert "since data.eval has them: b.jsonl." in capsys.readouterr().err


def test_rows_are_on_both_sides_only_if_the_two_entries_are_the_same(tmp_path):
    folder = make_folder(tmp_path, ["a.jsonl"])
    file = f"{folder}/a.jsonl"
    for entry in (folder, {"path": file, "split": "train[:1]"}, {"path": file, "max_rows": 1}):
        with pytest.raises(PackingError, match=r"a\.jsonl are in data\.eval, and would also be trained on"):
            files_of(file, [entry])
    assert files_of(file, [file]) == ["a.jsonl"]


def test_a_stream_that_began_with_all_files_keeps_them(tmp_path):
    folder = make_folder(tmp_path, ["chats.jsonl", "test.jsonl"], card(train="chats.jsonl"))
    as_begun = replace(NEW_STREAM, strict_splits=False)
    assert files_of(folder, [f"{folder}/test.jsonl"], as_begun) == ["chats.jsonl", "test.jsonl"]
