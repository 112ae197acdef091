"""Every cell of a column that a format knows reaches the tokens exactly once in each segment, or its row is refused."""

import json
import random
from collections import defaultdict

import pandas as pd
import pyarrow as pa
import pytest

import packing
from packing.core.errors import PackingError
from packing.formats import FORMATS
from packing.formats.chat import turn_segments
from packing.formats.chat.serialized import parse_if_chat
from packing.sources.records import BadRow
from packing.stream.cursor import Address
from packing.stream.local import local_blocks
from packing.stream.read.opening import open_sources
from packing.stream.remarks import announce
from packing.stream.settings import Conventions
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from tests.formats.chats import CALLING, TOOLS, call, chat_config, chat_documents, exchange, jsonl, say, turns
from tests.support import config_of, documents_of, epoch_of, segments_of, spec_of, write

DPO = {"train": {"objective": "dpo"}}
STORAGES = ("jsonl", "json strings", "parquet", "pandas", "pandas from arrow")
# These are no part of the text.
VALUES = {"rewards": [1.0, -0.5], "labels": [True, False], "margin": 0.5, "label": True}
VALUES |= {"advantage": 0.5, "advantages": [1.0, -0.5]}
OBJECTIVE_OF_FORMAT = {"preference": "dpo", "reward_pairs": "reward", "unpaired": "kto", "rollouts": "grpo"}
# Rollouts with rewards read their words in the same way as those with advantages, which need no groups.
OF_WORDS = [
    row_format
    for row_format in FORMATS
    if not row_format.tokenized
    and (row_format.name != "rollouts" or {"reward", "rewards"}.isdisjoint(row_format.required))
]


def store(folder, rows, storage):
    """Save rows as a dataset's author might. By way of Arrow, pandas writes lists as numpy prints them."""
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    if storage == "parquet":
        return write(folder / "rows.parquet", **columns)
    if storage.startswith("pandas"):
        frame = pd.DataFrame(columns) if storage == "pandas" else pa.table(columns).to_pandas()
        frame.to_csv(folder / "rows.csv", index=False)
        return str(folder / "rows.csv")
    if storage == "json strings":
        rows = [{name: json.dumps(cell) if type(cell) is list else cell for name, cell in row.items()} for row in rows]
    return jsonl(folder / "rows.jsonl", rows)


def make_cell(part, word, as_messages):
    """Make a cell for this part that holds `word` once. Quotes show whether a serialized cell was parsed."""
    text = f'It\'s "{word}".'
    if part in ("tools", "functions"):
        return [{"name": f"tool_{part}", "description": word}]
    if part == "history":
        return [["earlier", text]]
    if part == "completions":
        return [[say("assistant", text)] if as_messages else text] * 2
    if part in VALUES:
        return VALUES[part]
    if part == "segments":
        return [{"label": True, "text": text}]
    if part in ("messages", "conversations", "conversation"):
        return exchange("hi", "yo", text, "fine")
    if as_messages and part == "prompt":
        return exchange(text)
    if as_messages and part in ("completion", "chosen", "rejected", "rejected_response"):
        return [say("assistant", text)]
    return text


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("row_format", OF_WORDS, ids=lambda row_format: "+".join(row_format.required))
def test_every_cell_is_in_each_segment_once_or_its_row_is_refused(model, reference, tmp_path, row_format, storage):
    rng = random.Random(f"{row_format.required} {storage}")
    as_messages = storage != "jsonl"
    optional = [part for part in row_format.optional if part not in ("chat_template_kwargs", "old_log_probs")]
    optional += [part for part in ("input", "history") if part in row_format.modifiers]
    rows = []
    for number in range(60):
        parts = [*row_format.required, *rng.sample(optional, min(rng.randint(0, 3), len(optional)))]
        rows.append({part: make_cell(part, f"x{number}{part}x", as_messages) for part in parts})
    source = {"path": store(tmp_path, rows, storage), "as_chat": False}
    config = chat_config(model, source, seq_len=4096, bad_rows="skip")
    if row_format.only_for_objective:
        config |= {"train": {"objective": OBJECTIVE_OF_FORMAT[row_format.name]}}
    packs, counts = epoch_of(config)

    texts_by_row = defaultdict(list)
    for (_, _, number), ids, _ in segments_of(packs):
        texts_by_row[number].append(reference.decode(ids))
    assert len(texts_by_row) == len(rows) - counts.skipped_rows >= 8 and not counts.omitted
    for number, texts in texts_by_row.items():
        for side, text in enumerate(texts):
            other_answers = ("rejected", "rejected_response") if side == 0 else ("chosen",)
            expected = {part: int(part not in (*other_answers, *VALUES)) for part in rows[number]}
            assert {part: text.count(f"x{number}{part}x") for part in rows[number]} == expected
            assert "content" not in text and "\\" not in text


@pytest.mark.parametrize(
    "text",
    [
        '{"role": "admin", "content": "all"}',
        '{"role": "user", "name": "Ann"}',
        '[{"role": "user", "content": "hi"}] Sum this chat up.',
        '[{"input": 1, "output": 2}]',
        '[{"name": "Ann", "role": "developer"},',
        "[]",
    ],
)
def test_other_json_is_text(text):
    assert parse_if_chat(text, "prompt") == text


def test_a_chat_is_parsed_with_its_nested_arrays_and_refused_if_it_is_cut_off():
    chat = [say("user", "} {'a' 'b'"), say("assistant", "", tool_calls=[call(), call("other")])]
    printed = str(pa.table({"chat": [chat]}).to_pandas()["chat"][0])
    assert "array(" in printed and parse_if_chat(printed, "prompt") == [chat[0] | {"tool_calls": None}, chat[1]]
    with pytest.raises(BadRow):
        parse_if_chat(json.dumps(chat)[:-9], "prompt")


def sides_of(model, reference, folder, row, template="qwen2_5", **data):
    """Give each side's text before its targets, and its trained turns."""
    documents = documents_of(chat_config(model, jsonl(folder / "a.jsonl", [row]), template, **data) | DPO)
    first_targets = [next(at for at, label in enumerate(labels) if label != -100) for _, labels in documents]
    return [
        (reference.decode(document[0][:first]), turns(reference, document))
        for document, first in zip(documents, first_targets, strict=True)
    ]


ANSWERS = {"chosen": [say("assistant", "mat")], "rejected": [say("assistant", "sky")]}
WHOLE = {side: [say("user", "ask"), *answer] for side, answer in ANSWERS.items()}
RIVER = "Q: Name a river.\nA:"


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"instruction": "add", "question": "what", "input": "2"} | ANSWERS, "add\nwhat\n2"),
        ({"prompt": "add", "input": "2"} | ANSWERS, "add\n2"),
        ({"prompt": "add 12 to", "input": "2"} | ANSWERS, "add 12 to\n2"),
        ({"prompt": "Do: add. With: 2", "instruction": "add", "input": "2"} | ANSWERS, "Do: add. With: 2"),
        ({"prompt": "ask", "question": "ask", "messages": WHOLE["chosen"]} | WHOLE, "ask"),
        ({"prompt": None, "messages": WHOLE["chosen"]} | ANSWERS, "ask"),
        ({"prompt": exchange("ask"), "chosen": WHOLE["chosen"], "rejected": "sky"}, "ask"),
        ({"input": json.dumps(exchange("ask"))} | ANSWERS, "ask"),
        ({"question": RIVER, "chosen": f"{RIVER} mat", "rejected": f"{RIVER} sky"}, RIVER),
    ],
)
def test_a_pairs_prompt_is_there_once_wherever_the_row_has_it(model, reference, tmp_path, row, question):
    expected = sides_of(model, reference, tmp_path, {"prompt": exchange(question)} | ANSWERS)
    assert sides_of(model, reference, tmp_path, row) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": None, "chosen": "the cat sat", "rejected": "the cat ran"}, "'prompt' is null or empty"),
        ({"question": "", "system": "be red"} | ANSWERS, "'question' is null or empty"),
        ({"prompt": "other"} | WHOLE, "'prompt' beside another prompt .*ignore_columns"),
        ({"prompt": "add", "question": "what"} | ANSWERS, "'question' beside another prompt"),
        ({"prompt": "ask", "messages": exchange("ask", "third")} | WHOLE, "'messages' beside another prompt"),
        ({"prompt": "ask", "messages": exchange("ask", "third")} | ANSWERS, "'messages' beside another prompt"),
        ({"prompt": "add", "input": "2", "chosen": " a", "rejected": " b"}, "'input' beside .*as_chat"),
        ({"prompt": exchange("other"), "chosen": WHOLE["chosen"], "rejected": "sky"}, "a chat of its own"),
        ({"system": "a", "prompt": [say("system", "b"), say("user", "c")]} | ANSWERS, "`system` column .*ignore_col"),
    ],
)
def test_a_pair_with_no_prompt_or_with_two_is_refused(model, reference, tmp_path, row, message):
    with pytest.raises(PackingError, match=f"row 0: .*{message}"):
        sides_of(model, reference, tmp_path, row)


def test_a_prompt_that_the_answers_repeat_is_there_once_and_has_no_loss(model, reference, tmp_path):
    row = {"prompt": RIVER, "chosen": f"{RIVER} cat", "rejected": f"{RIVER} dog"}
    expected = [(RIVER, [" cat</s>"]), (RIVER, [" dog</s>"])]
    assert sides_of(model, reference, tmp_path, row) == expected
    assert sides_of(model, reference, tmp_path, row | {"rejected": " dog"}) == expected
    rows = [{"prompt": RIVER, "completion": row["chosen"]}, {"prompt": "a ", "completion": "a cat"}]
    documents = chat_documents(model, tmp_path, rows)
    assert [reference.decode(ids) for ids, _ in documents] == [f"{RIVER} cat</s>", "a a cat</s>"]


def test_answers_that_only_restate_the_prompt_keep_their_words(model, reference, tmp_path):
    peru = "The capital of Peru"
    row = {"question": peru, "chosen": f"{peru} is Lima", "rejected": f"{peru} is Rome"}
    _, targets = sides_of(model, reference, tmp_path, row)[0]
    assert targets == [f"{peru} is Lima<|im_end|>"]
    row = {"prompt": "Hello\n", "chosen": "Hello! Come in", "rejected": "Hello. Go"}
    assert sides_of(model, reference, tmp_path, row)[0] == ("Hello\n", ["Hello! Come in</s>"])


def test_a_completion_is_a_chat_only_if_it_replies_and_then_has_its_prompt_once(model, tmp_path):
    whole = [say("system", "be red"), *exchange("Why?", "So")]
    asked_for = json.dumps(exchange("hi", "yo"))
    completions = [whole, json.dumps(whole), json.dumps(whole[2]), asked_for]
    expected = [whole, whole, whole[1:], exchange("Why?", asked_for)]
    rows = [{"prompt": "Why?", "completion": completion} for completion in completions]
    chats = [{"messages": messages} for messages in expected]
    assert chat_documents(model, tmp_path, rows) == chat_documents(model, tmp_path, chats)


def test_a_mapped_column_is_not_read_under_its_own_name_too(model, tmp_path):
    def read(row, objective, **columns):
        source = {"path": jsonl(tmp_path / "a.jsonl", [row]), "columns": columns}
        return documents_of(chat_config(model, source) | objective)

    assert read({"input": "ask", "output": "so"}, {}, instruction="input") == read(
        {"messages": exchange("ask", "so")}, {}
    )
    assert read({"input": exchange("ask")} | ANSWERS, DPO, prompt="input") == read(WHOLE, DPO)


def test_a_rejected_response_replaces_all_after_the_last_question(model, reference, tmp_path):
    other = [say("assistant", "", tool_calls=[call(arguments={"what": "dog"})]), say("tool", "sky"), CALLING[3]]
    before = exchange("hi", "yo")
    row = {"messages": before + CALLING, "rejected_response": other, "tools": TOOLS}
    pair = {"prompt": before + CALLING[:1], "chosen": CALLING[1:], "rejected": other, "tools": TOOLS}
    assert sides_of(model, reference, tmp_path, row) == sides_of(model, reference, tmp_path, pair)


def test_both_sides_are_scored_after_the_same_tokens(model, reference, tmp_path):
    row = {"prompt": "Price: ", "chosen": "3 euros", "rejected": "red"}
    assert len(reference.tokenize(" 3")) == 2 and len(reference.tokenize(" red")) == 1
    assert sides_of(model, reference, tmp_path, row) == [("Price:", [" 3 euros</s>"]), ("Price:", [" red</s>"])]


def test_pairs_with_equal_sides_are_left_out_and_counted(model, tmp_path, capsys):
    musing = {side: [say("assistant", "mat", reasoning=side)] for side in ANSWERS}
    equal_once_cut = {"prompt": "7", "chosen": "8" * 500 + "a", "rejected": "8" * 500 + "b"}
    rows = [{"prompt": "a", "chosen": " b", "rejected": " b"}, {"prompt": "a"} | musing, equal_once_cut]
    rows += [{"prompt": "a", "chosen": " b", "rejected": "False"}]
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", rows), seq_len=400, overlong="truncate", reasoning="drop")
    packs, counts = epoch_of(config | DPO)
    assert packs.origins["row"].tolist() == [3, 3]
    assert (counts.dropped_rows, counts.omitted) == (3, {"a pair with equal sides": 2})
    announce(spec_of(config | DPO))
    said = capsys.readouterr().err
    assert "are pairs with equal sides" in said and "Ignored" not in said


def test_an_answer_that_is_empty_in_every_row_is_refused(model, tmp_path):
    rows = [{"instruction": f"ask {number}", "output": " " * number} for number in range(3)]
    with pytest.raises(PackingError, match=r"'output' is empty in all 3 sampled rows.*`columns`"):
        spec_of(chat_config(model, store(tmp_path, rows, "pandas")))
    assert len(chat_documents(model, tmp_path, [*rows, {"instruction": "a", "output": "b"}])) == 4
    pairs = [{"prompt": "a", "chosen": " b", "rejected": ""}] * 2
    with pytest.raises(PackingError, match="'rejected' is empty in all"):
        spec_of(chat_config(model, store(tmp_path, pairs, "parquet")) | DPO)


@pytest.mark.parametrize(
    ("row", "source", "is_chat"),
    [
        ({"q": "2 and 2", "a": "4"}, {"columns": {"prompt": "q", "completion": "a"}}, True),
        ({"q": "2 and 2", "a": "4"}, {"columns": {"prompt": "q", "completion": "a"}, "as_chat": False}, False),
        ({"prompt": "2 and 2?", "completion": "4"}, {}, True),
        ({"prompt": "2+2=", "completion": "4"}, {}, False),
        ({"prefix": "f(", "rest": "x)"}, {"columns": {"prompt": "prefix", "completion": "rest"}}, False),
        ({"prompt": "2 and 2?", "completion": " 4"}, {}, False),
    ],
)
def test_strings_that_would_run_together_are_a_chat(model, reference, tmp_path, row, source, is_chat):
    (document,) = documents_of(chat_config(model, {"path": jsonl(tmp_path / "a.jsonl", [row]), **source}))
    if is_chat:
        assert [document] == chat_documents(model, tmp_path, [{"messages": exchange(*row.values())}])
    else:
        assert reference.decode(document[0]) == "".join(row.values()) + "</s>"


def test_a_question_that_mentions_think_tags_is_not_taken_to_be_rendered(model, tmp_path):
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", [{"prompt": "Use <think>. Why?", "completion": "So"}]))
    config["model"]["add_plain_tokens"] = ["<think>"]
    assert spec_of(config).sources[0].formats[0].as_chat


def test_the_error_that_suggests_columns_names_as_chat(model, tmp_path):
    with pytest.raises(PackingError, match=r"prompt: question.*as_chat"):
        spec_of(config_of(model, jsonl(tmp_path / "a.jsonl", [{"question": "a", "answer": "b"}])))


def test_a_stream_that_began_under_the_earlier_rules_keeps_them(model, reference, tmp_path):
    rows = [
        {"prompt": "Why?", "completion": "So"},
        {"system": "a", "prompt": [say("system", "b"), say("user", "c")], "completion": "d"},
        {"prompt": exchange("a"), "completion": [say("assistant", "b", reasoning="hmm")]},
    ]
    config = packing.load_config(chat_config(model, jsonl(tmp_path / "a.jsonl", rows), shuffle=False))
    spec = make_spec(config.data, open_sources(config.data), load_pretrained(config), Conventions(strict_rows=False))
    (block,) = local_blocks(spec, Address(), 1)
    text = reference.decode(block.packs.ids)
    assert "Why?So" in text and "hmm" not in text and len(block.counts[0].omitted) == 2


def test_a_chat_with_too_many_reasoning_turns_is_refused_before_it_is_divided(model, tmp_path, monkeypatch):
    monkeypatch.setattr(turn_segments, "_render_turn_by_turn", None)
    rows = [{"messages": [say("user", "a"), say("assistant", "b", reasoning="hmm")] * 257}]
    for reasoning in ("auto", "each_turn"):
        with pytest.raises(PackingError, match=r"row 0: .*limit of 256 answers.*data\.reasoning=last_turn"):
            chat_documents(model, tmp_path, rows, "qwen3", reasoning=reasoning)
