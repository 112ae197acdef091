"""Whatever bears on the loss is honoured, or refused by name."""

import csv
import json

import pytest

import packing
from packing.core.columns import LOSS_WEIGHTS
from packing.core.errors import PackingError
from tests.formats.chats import chat_config, chat_documents, exchange, jsonl, say, turns
from tests.support import config_of, documents_of, epoch_of, spec_of, steps_of, write

IDS = [5, 6, 7, 8]
NO = -100
CHAT = exchange("a cat", "a dog")


@pytest.fixture(params=["jsonl", "parquet", "csv"])
def save(request, tmp_path):
    def save(*rows):
        names = list({name: 1 for row in rows for name in row})
        path = tmp_path / f"rows.{request.param}"
        if request.param == "csv":
            with path.open("w", newline="") as file:
                cells = [{k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows]
                csv.writer(file).writerows([names, *([row.get(name, "") for name in names] for row in cells)])
        elif request.param == "parquet":
            write(path, **{name: [row.get(name) for row in rows] for name in names})
        else:
            jsonl(path, rows)
        return str(path)

    return save


def weights_of(config):
    """Map each row's number to the weights of its targets."""
    packs = epoch_of(config)[0]
    weights = packs.column(LOSS_WEIGHTS)
    edges = packs.offsets
    return {
        int(row): weights[start:stop][packs.labels[start:stop] != NO].tolist()
        for row, start, stop in zip(packs.origins["row"], edges, edges[1:], strict=False)
    }


@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask", "loss_mask", "Assistant_Masks"])
def test_a_mask_chooses_the_targets(model, save, name):
    file = save({"input_ids": IDS, name: [0, 0, 1, 1]}, {"input_ids": IDS})
    assert documents_of(config_of(model, file)) == [(IDS, [NO, NO, 7, 8]), (IDS, [NO, 6, 7, 8])]


def test_masks_and_labels_all_apply_also_to_packs_and_padded_rows(model, save):
    row = {"input_ids": [*IDS, 9, 0], "labels": [5, 6, NO, 8, 9, 0], "attention_mask": [1] * 5 + [0]}
    row |= {"completion_mask": [False] * 2 + [True] * 4, "assistant_masks": [1, 1, 1, 1, 0, 1]}
    assert documents_of(config_of(model, save(row))) == [([*IDS, 9], [NO, NO, NO, 8, NO])]
    packed = save({"input_ids": IDS * 2, "seq_lengths": [4, 4], "completion_mask": [0, 0, 1, 1, 0, 0, 0, 1]})
    assert documents_of(config_of(model, packed)) == [(IDS, [NO, NO, 7, 8]), (IDS, [NO, NO, NO, 8])]


def test_positions_that_start_again_begin_a_document(model, save):
    file = save(
        {"input_ids": [*IDS, 9], "position_ids": [0, 1, 2, 0, 1], "attention_mask": [1] * 5},
        {"input_ids": [0, 0, 5, 6], "position_ids": [1, 1, 0, 1], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": IDS, "position_ids": [7, 8, 0, 1], "attention_mask": [1] * 4},
    )
    config = config_of(model, file, seq_len=3, shuffle=False, packing="in_order", overlong="error")
    assert [ids for ids, _ in documents_of(config)] == [[5, 6, 7], [8, 9], [5, 6], [5, 6], [7, 8]]
    counts = epoch_of(config)[1]
    assert (counts.rows, counts.tokens, counts.target_tokens) == (3, 11, 6)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"position_ids": [0, 1, 5, 6]}, "'position_ids' neither counts up nor starts again"),
        ({"position_ids": [0, 1, 2, 1]}, "'position_ids' neither"),
        ({"completion_mask": [0, 1]}, "'completion_mask' has another length"),
        ({"loss_scale": [1.0, -1.0, 1.0, 1.0]}, "'loss_scale' is not all from 0"),
        ({"weight": -2}, "'weight' is not a weight"),
        ({"weight": "0,5"}, "'weight' is not a weight"),
        ({"weight": [1, 1, 0, 0]}, "'weight' is not a weight"),
    ],
)
def test_a_modifier_that_cannot_be_honoured_is_a_bad_row(model, save, more, reason):
    file = save({"input_ids": IDS}, {"input_ids": IDS} | more, {"input_ids": [8, 7]})
    with pytest.raises(PackingError, match=f"row 1: {reason}"):
        epoch_of(config_of(model, file))
    assert [ids for ids, _ in documents_of(config_of(model, file, bad_rows="skip"))] == [IDS, [8, 7]]


@pytest.mark.parametrize(
    ("late", "documents"),
    [
        ({"labels": [NO, NO, NO, 8]}, [(IDS, [NO, NO, NO, 8])]),
        ({"attention_mask": [1, 1, 0, 0]}, [([5, 6], [NO, 6])]),
        ({"completion_mask": [0, 0, 0, 1]}, [(IDS, [NO, NO, NO, 8])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [NO, 6]), ([7, 8], [NO, 8])]),
        ({"weight": 0}, []),
    ],
)
def test_a_column_counts_however_late_it_first_appears(model, tmp_path, late, documents):
    file = jsonl(tmp_path / "a.jsonl", [{"input_ids": IDS}] * 300 + [{"input_ids": IDS} | late])
    assert documents_of(config_of(model, file))[299:] == [(IDS, [NO, 6, 7, 8]), *documents]


@pytest.mark.parametrize(
    "off",
    [{"train": False}, {"training": False}, {"loss_weight": 0}, {"loss": "false"}, {"loss_scale": 0}, {"masked": True}],
)
@pytest.mark.parametrize("targets", ["assistant", "all"])
def test_a_turn_can_be_taken_out_of_the_loss(model, reference, tmp_path, off, targets):
    chat = [say("user", "a"), say("assistant", "wrong", **off), *exchange("b", "right")]
    trained = "".join(turns(reference, chat_documents(model, tmp_path, [{"messages": chat}], targets=targets)[0]))
    assert "right" in trained and "wrong" not in trained


def test_a_users_turn_has_a_loss_only_if_it_asks_for_one(model, reference, tmp_path):
    chat = [say("user", "a", train=True), say("assistant", "b"), say("user", "c", weight=1), say("assistant", "d")]
    (document,) = chat_documents(model, tmp_path, [{"messages": chat}])
    assert turns(reference, document) == ["a<|im_end|>", "b<|im_end|>", "d<|im_end|>"]


def test_the_weights_of_a_row_and_of_its_turns_multiply(model, save):
    chat = [say("user", "a"), say("assistant", "b", weight=0.25), *exchange("c", "d")]
    file = save(*({"messages": chat, "weight": weight} for weight in (2.0, 0.0, 1.0)))
    assert weights_of(chat_config(model, file)) == {0: [0.5, 0.5, 2, 2], 2: [0.25, 0.25, 1, 1]}
    assert epoch_of(chat_config(model, file))[1].dropped_rows == 1


def test_any_column_can_be_the_weight_and_the_cache_keeps_it(model, save, tmp_path):
    file = save(*({"text": "a", "score": i % 3 / 2, "weight": 70} for i in range(90)))
    source = {"path": file, "columns": {"weight": "score"}}
    assert weights_of(config_of(model, source)) == {i: [i % 3 / 2] for i in range(90) if i % 3}

    def digests(cache_dir):
        config = config_of(model, source, holdout=0.5, block_bytes=400, seq_len=2, cache_dir=cache_dir)
        return [step.info.digest for step in steps_of(spec_of(config), 1)]

    uncached = digests(None)
    cold = digests(str(tmp_path / "cache"))
    warm = digests(str(tmp_path / "cache"))
    assert len(uncached) > 10 and uncached == cold == warm


@pytest.mark.parametrize(
    "more",
    [
        {"label": False},
        {"kto_tag": 0},
        {"rejected": "a fish"},
        {"rejected_response": "a fish"},
        {"images": ["cat.png"]},
        {"image": "cat.png"},
        {"audios": ["a.wav"]},
        {"history": [["a", "b"]]},
    ],
    ids=lambda more: next(iter(more)),
)
@pytest.mark.parametrize("row", [{"messages": CHAT}, {"prompt": "a", "completion": "b"}], ids=["chat", "strings"])
def test_a_row_of_another_objective_is_refused_unless_its_column_is_ignored(model, save, row, more):
    file = save(row, row | more)
    with pytest.raises(PackingError, match=f"row 1: '{next(iter(more))}' .*ignore_columns"):
        epoch_of(chat_config(model, file))
    counts = epoch_of(chat_config(model, file, bad_rows="skip"))[1]
    assert (counts.skipped_rows, counts.input_tokens) == (1, counts.tokens)
    first, second = documents_of(chat_config(model, {"path": file, "ignore_columns": list(more)}))
    assert first == second


def test_preference_pairs_are_refused_unless_one_side_is_named(model, save):
    file = save({"prompt": "a", "chosen": " cat", "rejected": " dog"})
    with pytest.raises(PackingError, match="'chosen' and 'rejected'"):
        epoch_of(config_of(model, file))
    documents = documents_of(config_of(model, {"path": file, "columns": {"completion": "chosen"}}))
    assert documents == documents_of(config_of(model, save({"prompt": "a", "completion": " cat"})))


def test_an_image_that_is_stored_in_parquet_is_refused_and_a_null_one_is_not(model, tmp_path):
    images = [{"bytes": None, "path": None}, None, {"bytes": b"\x89PNG", "path": None}]
    with pytest.raises(PackingError, match="row 2: 'image' holds more than text"):
        epoch_of(chat_config(model, write(tmp_path / "a.parquet", messages=[CHAT] * 3, image=images)))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "a", "completion": "b", "system": "be red"}, "'system' has no place"),
        ({"messages": [CHAT[0], say("assistant", "b", train_detail=[{"begin_offset": 0}])]}, "'train_detail'"),
        ({"messages": [CHAT[0], say("assistant", [{"type": "text", "text": "b", "train": False}])]}, "own `train`"),
        ({"messages": [say("user", "a", images=["a.png"]), CHAT[1]]}, "a message has 'images'"),
        ({"messages": CHAT, "loss_scale": "last_round"}, "'loss_scale' is not a weight"),
    ],
)
def test_what_else_bears_on_the_loss_is_refused_by_name(model, tmp_path, row, reason):
    with pytest.raises(PackingError, match=reason):
        chat_documents(model, tmp_path, [row])


@pytest.mark.parametrize(
    ("row", "more", "ignored"),
    [
        ({"text": "a cat"}, {"label": False, "image": "a.png", "weight": "2 kg"}, "image, label, weight"),
        ({"messages": CHAT}, {"label": "maths", "rejected": False, "id": 3}, "id, label, rejected"),
        ({"messages": CHAT}, {"label": True, "images": [], "weight": 1}, None),
    ],
)
def test_a_column_that_only_shares_a_name_changes_nothing_and_is_listed_once(model, save, capsys, row, more, ignored):
    plain = documents_of(chat_config(model, save(row)))
    config = chat_config(model, save(row | more))
    assert documents_of(config) == plain
    list(packing.Batches(config))
    listed = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Ignored")]
    assert listed == packing.inspect(config)["details"]["notes"] == [f"Ignored in 'rows': {ignored}."] * bool(ignored)


def test_a_key_of_a_message_that_the_template_never_reads_is_listed(model, tmp_path):
    rows = [{"messages": [CHAT[0], say("assistant", "b", score=3, weight=1)], "id": 1}]
    config = chat_config(model, {"path": jsonl(tmp_path / "a.jsonl", rows), "ignore_columns": ["ID"]})
    assert packing.inspect(config)["details"]["sources"]["a"]["ignored"] == ["score (in a message)"]


def test_a_column_that_plays_another_part_is_no_modifier(model, save):
    source = {"path": save({"prompt": "a", "label": "false"}), "columns": {"completion": "label"}}
    documents = documents_of(config_of(model, source))
    assert documents == documents_of(config_of(model, save({"prompt": "a", "completion": "false"})))
