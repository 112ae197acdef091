"""What `packing.Engine` makes of a call's rows."""

import io

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
import torch

from packing import PackingError
from tests.formats.chats import exchange, jsonl
from tests.support import config_of, documents_of, sentences
from tests.training.own_loop.plain import (
    assert_same_log_probs,
    engine_of,
    plain_log_probs,
    plain_model,
    rollouts,
)


def with_cells(rows, convert):
    return [row | {name: convert(row[name]) for name in ("input_ids", "labels")} for row in rows]


def reversed_list(cell):
    return cell[::-1]


CONTAINERS = {
    "dicts": list,
    "generator": iter,
    "arrays": lambda rows: with_cells(rows, np.array),
    "tensors": lambda rows: with_cells(rows, torch.tensor),
    "arrow": pa.Table.from_pylist,
    "pandas": pd.DataFrame,
    "dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows) - 1, -1, -1)),
    "transformed": lambda rows: datasets.Dataset.from_list(with_cells(rows, reversed_list)).with_transform(
        lambda batch: {name: list(map(reversed_list, batch[name])) for name in ("input_ids", "labels")}
    ),
    "chosen columns": lambda rows: datasets.Dataset.from_list([row | {"weight": 0} for row in rows]).with_format(
        "torch", columns=["input_ids", "labels"]
    ),
    "columns": lambda rows: datasets.Dataset.from_list(rows)[:],
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_log_probs_are_those_of_each_row_alone_in_the_rows_order(engine, model, container):
    rows = rollouts()
    rows.insert(3, rows[0] | {"labels": [-100] * len(rows[0]["labels"])})
    plain = plain_model(model)
    assert_same_log_probs(engine.log_probs(CONTAINERS[container](rows)), [plain_log_probs(plain, row) for row in rows])


def test_prefixes_are_shared_in_any_order_of_the_rows(engine):
    rows = rollouts(prompts=3, answers=8, prompt_tokens=50)
    result = engine.forward_backward(rows)
    answer_tokens = sum(len(row["input_ids"]) - 50 for row in rows)
    assert result["tokens"] == 24 * 50 + answer_tokens
    assert result["computed_tokens"] == 3 * 50 + answer_tokens


def test_rows_of_several_formats_in_one_call_get_the_tokens_that_a_stream_gives(engine, model, tmp_path):
    texts = sentences(4, longest=4)
    rows = [
        {"messages": exchange(texts[0], "a"), "metadata": object()},
        {"text": texts[1]},
        {"prompt": texts[2], "completion": " red"},
        {"text": texts[3]},
    ]
    plain = plain_model(model)
    expected = []
    for number, row in enumerate(rows):
        file = jsonl(tmp_path / f"{number}.jsonl", [{key: row[key] for key in row.keys() - {"metadata"}}])
        ((ids, labels),) = documents_of(config_of(model, file, chat_template="alpaca"))
        expected.append(plain_log_probs(plain, {"input_ids": ids, "labels": labels}))
    assert_same_log_probs(engine.log_probs(rows), expected)


def test_a_pair_gives_the_chosen_answer_and_then_the_rejected(engine):
    pair = {"prompt": "the cat", "chosen": " sat on the mat", "rejected": " flew"}
    sides = engine.log_probs([{"prompt": "the cat", "completion": pair[side]} for side in ("chosen", "rejected")])
    assert_same_log_probs(engine.log_probs([pair]), [np.concatenate(sides)])


def test_as_chat_is_decided_by_the_first_good_call_whose_prompts_are_strings(chat_model):
    question = [{"prompt": "What is it?", "completion": "cat"}]
    beginning = [{"prompt": "the cat", "completion": " sat"}]
    with engine_of(chat_model) as engine:
        engine.log_probs([{"prompt": exchange("a", "b")[:1], "completion": "b"}])
        with pytest.raises(PackingError, match="do not fit"):
            engine.log_probs([{"prompt": "the cat", "completion": " sat" * 100}])
        for rows in (question, beginning):
            assert_same_log_probs(engine.log_probs(rows), engine.log_probs(rows, as_chat=True))


def test_a_call_takes_the_keys_of_a_source(engine):
    renamed = engine.log_probs([{"body": "the cat sat"}], columns={"text": "body"})
    assert_same_log_probs(renamed, engine.log_probs([{"text": "the cat sat"}]))
    with pytest.raises(PackingError, match=r"rows\[0\] lacks the columns .* the call's `columns`"):
        engine.log_probs([{"body": "the cat sat"}])
    with pytest.raises(PackingError, match="Did you mean 'columns'"):
        engine.log_probs([{"body": "the cat sat"}], colums={"text": "body"})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"input_ids": [5, 999], "labels": [5, 6]}, "outside the vocabulary"),
        ({"input_ids": [5, 1.5], "labels": [5, 6]}, "not a list of integers"),
        ({"input_ids": "five"}, "not valid JSON"),
        ({"input_ids": [5, 2**70], "labels": [5, 6]}, "not a list of integers"),
        ({"input_ids": object()}, "type object"),
        ({"labels": [5]}, "another length"),
        ({"input_ids": None, "text": None}, "lacks the columns"),
        ({"input_ids": None, "labels": None, "text": "café".encode("cp1252")}, "not UTF-8"),
        ({"input_ids": [5] * 65, "labels": [5] * 65}, "65 tokens do not fit data.seq_len=64"),
        ({"input_ids": None, "labels": None, "text": "cat " * 200}, "do not fit data.seq_len=64"),
        ({"input_ids": [5] * 4097, "labels": [5] * 4097}, "more than this one's 4,096 positions"),
    ],
)
def test_a_bad_row_is_named_and_changes_no_gradient(engine, change, reason):
    rows = rollouts()
    engine.forward_backward(rows)
    expected = engine.optim_step(lr=0)["grad_norm"]

    engine.forward_backward(rows)
    rows[7] |= change
    with pytest.raises(PackingError, match=rf"^rows\[7\].*{reason}"):
        engine.forward_backward(rows)
    assert engine.optim_step(lr=0)["grad_norm"] == expected


@pytest.mark.parametrize("rows", ["a text", ["a text"], {"text": "a text"}, None])
def test_what_is_no_list_of_rows_is_refused(engine, rows):
    with pytest.raises(PackingError, match="should be a"):
        engine.log_probs(rows)


@pytest.mark.parametrize("rows", [[], [{"input_ids": [5, 6], "labels": [-100, -100]}], [{"input_ids": [5]}]])
def test_a_call_with_no_target_computes_nothing_and_makes_no_step(engine, rows):
    assert [len(values) for values in engine.log_probs(rows)] == [0] * len(rows)
    result = engine.forward_backward(rows)
    assert (result["loss"], result["computed_tokens"], result["rows"]) == (0, 0, len(rows))
    assert engine.optim_step(lr=1) == {"step": 0, "lr": 1, "grad_norm": 0, "skipped": True}


def test_rows_that_the_config_lets_be_cut_or_skipped_are_counted(model, capsys):
    rows = [{"input_ids": list(range(2, 102))}, {"input_ids": [999, 5]}, {"input_ids": [5, 6, 7]}]
    with engine_of(model, "data.overlong=truncate", "data.bad_rows=skip") as engine:
        assert [len(values) for values in engine.log_probs(rows)] == [63, 0, 2]
        result = engine.forward_backward(rows)
    assert (result["truncated_rows"], result["left_out_rows"], result["target_tokens"]) == (1, 1, 65)
    said = capsys.readouterr().err
    assert said.count("rows[0] has over 64 tokens") == said.count("rows[1]: 'input_ids' has an id outside") == 1


def test_with_no_seq_len_a_row_may_be_as_long_as_the_model_takes(family_run_config, monkeypatch):
    monkeypatch.setattr("packing.training.job.own_loop.USUAL_SEQ_LEN", 16)
    base = family_run_config("Mistral")["model"]["name"]
    window = "model.overrides={sliding_window: 24, max_position_embeddings: 60}"  # beyond the planned length
    row = {"input_ids": list(range(2, 62))}
    plain = plain_model(base)
    plain.config.sliding_window = 24
    with engine_of(base, "data.seq_len=auto", window) as engine:
        assert_same_log_probs(engine.log_probs([row]), [plain_log_probs(plain, row)])
        with pytest.raises(PackingError, match=r"rows\[0\]: 61 tokens do not fit"):
            engine.log_probs([{"input_ids": [5] * 61}])


def test_an_image_may_be_a_picture_or_its_bytes(vlm):
    def row(image):
        return {"messages": exchange("<image> what", "a cat"), "images": [image]}

    pictures = [PIL.Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    file = io.BytesIO()
    pictures[0].save(file, "PNG")
    with engine_of(vlm("LLaVA"), "data.seq_len=128") as engine:
        red, blue, red_again = engine.log_probs([row(pictures[0]), row(pictures[1]), row(file.getvalue())])
        assert_same_log_probs([red_again], [red])
        assert np.abs(red - blue).max() > 1e-4
        assert engine.forward_backward([row(pictures[0]), {"text": "the cat"}])["loss"] > 0
        with pytest.raises(PackingError, match=r"rows\[1\]: an image cannot be decoded"):
            engine.log_probs([row(pictures[1]), row(file.getvalue()[:60])])
