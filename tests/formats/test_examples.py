"""Rows of several segments: reasoning in every turn, and preference pairs."""

import csv
import json
import re

import pytest

import packing
from packing.core.errors import PackingError
from tests.formats.chats import CALLING, TEMPLATES, TOOLS, chat_config, chat_documents, exchange, jsonl, say, turns
from tests.support import documents_of, epoch_of, segments_of


def reasoned(count):
    messages = []
    for i in range(count):
        messages += [say("user", f"ask {i}"), say("assistant", f"reply {i}", reasoning_content=f"muse {i}")]
    return messages


@pytest.mark.parametrize("reasoning", ["auto", "each_turn"])
@pytest.mark.parametrize("seq_len", [2048, 330])
def test_every_turn_trains_once_on_its_reasoning_in_its_context_at_inference(
    model, reference, tmp_path, reasoning, seq_len
):
    chat = reasoned(4)
    template = (TEMPLATES / "qwen3.jinja").read_text()
    source = jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    packs, counts = epoch_of(chat_config(model, source, "qwen3", reasoning=reasoning, seq_len=seq_len))
    segments = sorted((segment[1:] for segment in segments_of(packs)), key=lambda segment: len(segment[0]))
    assert [turns(reference, segment) for segment in segments] == [
        [f"<think>\nmuse {i}\n</think>\n\nreply {i}<|im_end|>"] for i in range(4)
    ]
    for i, (ids, labels) in enumerate(segments):
        prompt = reference.apply_chat_template(chat[: 2 * i + 1], chat_template=template, add_generation_prompt=True)
        assert ids[: next(at for at, label in enumerate(labels) if label != -100)] == prompt["input_ids"]
    assert (counts.rows, counts.omitted, counts.tokens) == (1, {}, counts.input_tokens)
    assert (len(packs) == 1) == (seq_len == 2048)


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "phi3"])
def test_turns_that_extend_each_other_stay_one_segment(model, tmp_path, template):
    weighted = [*exchange("a", "b", "c"), say("assistant", "d", weight=0), *exchange("e", "f", "g")]
    rows = [{"messages": exchange("a", "b", "c", "d", "e", "f")}, {"messages": weighted}]
    assert chat_documents(model, tmp_path, rows, template, reasoning="each_turn") == chat_documents(
        model, tmp_path, rows, template
    )


def test_a_tool_loop_keeps_its_reasoning_in_one_segment_and_a_new_question_begins_another(model, reference, tmp_path):
    loop = [message | {"reasoning_content": f"muse {i}"} if i % 2 else message for i, message in enumerate(CALLING)]
    documents = chat_documents(model, tmp_path, [{"messages": loop + reasoned(1), "tools": TOOLS}], "qwen3")
    assert sorted([turn[8:14] for turn in turns(reference, document)] for document in documents) == [
        ["muse 0"],
        ["muse 1", "muse 3"],
    ]


def test_auto_splits_only_where_that_keeps_reasoning_and_each_turn_keeps_it_under_any_template(
    model, reference, tmp_path
):
    plain = [{"messages": exchange("a", "b", "c", "d")}]
    thinking = [{"messages": reasoned(2)}]
    assert len(chat_documents(model, tmp_path, plain, "qwen3")) == 1
    assert len(chat_documents(model, tmp_path, thinking, "llama3_1")) == 1
    documents = chat_documents(model, tmp_path, thinking, "llama3_1", reasoning="each_turn")
    trained = [turn for document in documents for turn in turns(reference, document)]
    assert sorted(re.findall(r"muse \d", "".join(trained))) == ["muse 0", "muse 1"]


PROMPT = [say("system", "be brief"), *exchange("hi", "yo", "where")]
GOOD = say("assistant", "mat")
BAD = say("assistant", "no idea")
SHAREGPT = [{"from": who, "value": text} for who, text in (("human", "hi"), ("gpt", "yo"), ("human", "where"))]
PAIRS = {
    "messages": {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
    "answers as text": {"prompt": PROMPT, "chosen": "mat", "rejected": "no idea"},
    "whole chats": {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
    "UltraFeedback": {
        "prompt": "where",
        "chosen": [*PROMPT, GOOD],
        "rejected": [*PROMPT, BAD],
        "messages": [*PROMPT, GOOD],
    },
    "ShareGPT": {"system": "be brief", "conversations": SHAREGPT}
    | {side: {"from": "gpt", "value": text} for side, text in (("chosen", "mat"), ("rejected", "no idea"))},
    "Alpaca": {
        "system": "be brief",
        "history": [["hi", "yo"]],
        "instruction": "where",
        "chosen": "mat",
        "rejected": "no idea",
    },
    "ms-swift": {"messages": [*PROMPT, GOOD], "rejected_response": "no idea"},
}


def pair_config(model, source, **data):
    return chat_config(model, source, **data) | {"train": {"objective": "dpo"}}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_each_side_of_a_pair_is_what_fine_tuning_makes_of_it(model, tmp_path, name, kind):
    expected = chat_documents(model, tmp_path, [{"prompt": PROMPT, "completion": [answer]} for answer in (GOOD, BAD)])
    row = PAIRS[name]
    source = tmp_path / f"pairs.{kind}"
    jsonl(source, [row])
    if kind == "csv":
        with source.open("w") as file:
            csv.writer(file).writerows(
                [row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]]
            )
    packs, counts = epoch_of(pair_config(model, source))
    assert [segment[1:] for segment in segments_of(packs)] == expected
    assert packs.examples.tolist() == [0, 0] and counts.rows == 1


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "the cat", "chosen": " sat", "rejected": " slowly ran"},
        {"chosen": "the cat sat", "rejected": "the cat slowly ran"},
    ],
)
def test_pairs_of_texts_take_no_template(model, tmp_path, row):
    expected = chat_documents(
        model, tmp_path, [{"prompt": "the cat", "completion": answer} for answer in (" sat", " slowly ran")]
    )
    assert documents_of(pair_config(model, jsonl(tmp_path / "a.jsonl", [row]))) == expected


@pytest.mark.parametrize("packer", ["best_fit", "wrap"])
def test_only_a_side_that_exceeds_seq_len_is_cut_and_its_pair_is_counted(model, tmp_path, packer):
    sizes = [(2, 3, 4), (2, 40, 3), (2, 3, 40), (2, 40, 50), (19, 3, 3), (2, 29, 29), (32, 3, 3)]
    rows = [{"prompt": "7" * p, "chosen": "8" * c, "rejected": "9" * r} for p, c, r in sizes]
    config = pair_config(model, jsonl(tmp_path / "a.jsonl", rows), seq_len=32, packing=packer)
    whole = documents_of(config | {"data": config["data"] | {"seq_len": 999}})
    packs, counts = epoch_of(config)
    sides = [
        (ids[:size], labels[:size])
        for (ids, labels), size in zip(whole, [6, 8, 32, 6, 6, 32, 32, 32, 23, 23, 32, 32], strict=False)
    ]
    assert documents_of(config) == sides and packs.continues.tolist() == [False, True] * 6
    assert (counts.truncated_rows, counts.dropped_rows) == (3, 1)
    assert counts.input_tokens == counts.tokens + counts.truncated_tokens + counts.dropped_tokens
    inspected = packing.inspect(config)
    numbers = counts.numbers()
    assert numbers.pop("images") == numbers.pop("image_tokens") == 0 and "images" not in inspected
    assert numbers.pop("free_tokens") and 0.7 < inspected["fill"] <= 1
    assert {key: inspected[key] for key in numbers} == numbers
    config["data"]["overlong"] = "drop"
    assert epoch_of(config)[1].dropped_rows == 4
    config["data"]["overlong"] = "split"
    with pytest.raises(PackingError, match=r"a.jsonl, row 1: .* Each side of a pair must fit"):
        epoch_of(config)


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"asked": "where", "chosen": "mat", "rejected": "tree"}, "data.seed=0", "row 0: the pair has no prompt"),
        ({"prompt": "a", "chosen": True, "rejected": False}, "data.seed=0", "'chosen' is neither text nor messages"),
        ({"messages": exchange("a", "b")}, "data.seed=0", "lacks the columns of preference pairs"),
        (PAIRS["messages"], "train.objective=sft", "Set train.objective=dpo"),
        (PAIRS["messages"], "data.targets=all", "data.targets=all cannot be combined"),
        (PAIRS["messages"], "data.sources.0.format=messages", "train.objective=dpo cannot train on"),
        (PAIRS["messages"], "train.simpo_gamma=1", "train.simpo_gamma is for train.objective=simpo"),
        (PAIRS["messages"], "data.keep_columns=[score]", "row 0: 'score', in data.keep_columns"),
    ],
)
def test_what_is_no_pair_or_has_no_effect_is_refused(model, tmp_path, row, override, message):
    with pytest.raises(PackingError, match=message):
        packing.inspect(pair_config(model, jsonl(tmp_path / "a.jsonl", [row])), override)
