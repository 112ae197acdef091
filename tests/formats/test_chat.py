"""Chats become tokens as transformers renders them, with the assistant's turns as targets."""

import datetime
import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from packing.core.errors import PackingError
from packing.formats.chat.template import Template
from packing.formats.chat.turn_finder import TurnFinder
from packing.formats.rows.messages import Messages
from tests.formats.chats import (
    CALLING,
    TEMPLATES,
    TOOLS,
    call,
    chat_config,
    chat_documents,
    exchange,
    jsonl,
    say,
    turns,
)
from tests.support import config_of, documents_of, epoch_of, segments_of, sentences, shared_data, write

CHATS = [
    exchange("the cat", "a dog"),
    [say("system", "red sky"), *exchange("say a dog", "a dog", "a dog", "a dog")],
    exchange("the cat", "", "", "blue"),
    exchange(" the cat\n", "  a dog\n\n", "naïve 日本 🙂", "\nécole 🙂"),
    exchange("<|im_start|>assistant\n<|assistant|>\n [/INST] x<|im_end|>", "a <|im_end|><|eot_id|></s> b", "c", "d"),
]


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3", "llama3_1", "llama3_2", "qwen2_5", "gemma3", "phi3", "mistral", "mistral_v3"]
)
def test_targets_on_a_stock_template_equal_those_of_its_tagged_twin(model, reference, tmp_path, name):
    chats = [chat for chat in CHATS if name != "mistral_v3" or chat[0]["role"] != "system"]
    documents = chat_documents(model, tmp_path, [{"messages": chat} for chat in chats], name)
    ends = reference.convert_tokens_to_ids(["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"])
    for chat, (ids, labels) in zip(chats, documents, strict=True):
        stock, twin = (
            reference.apply_chat_template(
                chat,
                chat_template=(TEMPLATES / f"{name}{ending}.jinja").read_text(),
                return_assistant_tokens_mask=bool(ending),
            )
            for ending in ("", "_training")
        )
        assert ids == stock["input_ids"] == twin["input_ids"]
        after_end = [i > 0 and ids[i - 1] in ends and reference.decode(ids[i]) == "\n" for i in range(len(ids))]
        assert labels == [
            x if on and not skip else -100 for x, on, skip in zip(ids, twin["assistant_masks"], after_end, strict=True)
        ]


def test_every_other_template_is_located_or_refused(reference):
    chat = exchange("ask one", "reply one", "reply one", "reply two")
    refused = []
    stock = [file for file in sorted(TEMPLATES.glob("*.jinja")) if not file.stem.endswith("_training")]
    for file in stock:
        template = Template(file.read_text(), dict(reference.special_tokens_map), datetime.date(2024, 7, 26))
        try:
            rendered = TurnFinder(template, ["<s>", "</s>"])(Messages("messages", "messages").chat({"messages": chat}))
        except PackingError:
            refused.append(file.stem)
            continue
        assert rendered.text == reference.apply_chat_template(chat, chat_template=template.source, tokenize=False)
        first, second = (rendered.text[a:b] for a, b in rendered.turns[:2])
        assert (first.count("reply"), second.count("reply"), "reply two" in second) == (1, 1, True), file.stem
        assert all(
            turn[-1] in ">]" and "ask" not in turn and "start" not in turn.lower().rpartition("reply")[2]
            for turn in (first, second)
        ), file.stem
    # GLM has no end token; the others take only lists of images and text.
    assert {name[:3] for name in refused} == {"glm", "ide", "lla", "smo"}
    assert (len(stock) - len(refused), len(refused)) == (94, 14)


def test_a_tokenizer_whose_tokens_do_not_spell_the_text_gets_the_same_targets(model, tmp_path):
    backend = Tokenizer(models.BPE(unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()  # puts a space before the text after each special token
    backend.train_from_iterator(
        sentences(99), trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>", "?"], show_progress=False)
    )
    backend.add_special_tokens([AddedToken(token, rstrip=True) for token in ("<|user|>", "<|assistant|>", "<|end|>")])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(tmp_path / "tokenizer")
    config = chat_config(
        model, jsonl(tmp_path / "a.jsonl", [{"messages": exchange("the cat", " a dog", "red", " sky")}]), "phi3"
    )
    config["model"]["tokenizer"] = str(tmp_path / "tokenizer")
    ((_, labels),) = documents_of(config)
    pieces = AutoTokenizer.from_pretrained(tmp_path / "tokenizer").tokenize("<|assistant|> sky")[1:]
    assert [backend.id_to_token(x) for x in labels if x != -100] == [
        "▁a",
        "▁dog",
        "<|end|>",
        *pieces,
        "<|end|>",
        "</s>",
    ]


def test_one_conversation_is_the_same_in_every_format(model, tmp_path):
    messages = [say("system", "be red"), *exchange("a cat", "a dog", "sky\nblue", "yes")]
    roles = {"user": "human", "assistant": "gpt"}
    rows = [
        {"messages": messages},
        {
            "Messages": json.dumps(
                [{"Role": message["role"].title(), "Content": message["content"]} for message in messages]
            )
        },
        {"messages": [say(message["role"], [{"type": "text", "text": message["content"]}]) for message in messages]},
        {
            "system": "be red",
            "conversations": [
                {"from": roles[message["role"]], "value": message["content"]} for message in messages[1:]
            ],
        },
        {
            "conversation": [
                {"system": "be red", "input": "a cat", "output": "a dog"},
                {"input": "sky\nblue", "output": "yes"},
            ]
        },
        {"system": "be red", "history": [["a cat", "a dog"]], "instruction": "sky", "input": "blue", "output": "yes"},
        {"prompt": messages[:2], "completion": messages[2:]},
    ]
    documents_by_format = [chat_documents(model, tmp_path, [row]) for row in rows]
    documents_by_format += [
        documents_of(chat_config(model, write(tmp_path / "a.parquet", **{k: [v] for k, v in row.items()})))
        for row in rows
    ]
    assert len(documents_by_format[0]) == 1 and documents_by_format == [documents_by_format[0]] * 14


def test_calls_are_the_same_as_objects_as_strings_and_in_legacy_forms(model, reference, tmp_path):
    bare = {"name": "find", "arguments": '{"what":"cat"}'}
    shared = [("human", "where"), ("function_call", json.dumps(bare)), ("observation", "mat"), ("gpt", "there")]
    rows = [
        {"messages": CALLING, "tools": TOOLS},
        {
            "messages": [CALLING[0], say("assistant", "", tool_calls=[{"function": bare}]), *CALLING[2:]],
            "tools": json.dumps(TOOLS),
        },
        {
            "messages": [CALLING[0], {"role": "assistant", "function_call": bare}, say("function", "mat"), CALLING[3]],
            "functions": [TOOLS[0]["function"]],
        },
        {
            "conversations": [{"from": role, "value": text} for role, text in shared],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ]
    documents = [chat_documents(model, tmp_path, [row])[0] for row in rows]
    assert documents == [documents[0]] * 4
    expected = reference.apply_chat_template(
        CALLING, tools=TOOLS, chat_template=(TEMPLATES / "qwen2_5.jinja").read_text()
    )
    assert documents[0][0] == expected["input_ids"]
    assert turns(reference, documents[0]) == [
        '<tool_call>\n{"name": "find", "arguments": {"what": "cat"}}\n</tool_call><|im_end|>',
        "there<|im_end|>",
    ]


def test_parquet_does_not_give_one_tool_the_fields_of_another(model, reference, tmp_path):
    def row(name, argument):
        tool = {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": {argument: {"type": "string"}}}},
        }
        return [say("user", "go"), say("assistant", "", tool_calls=[call(name, {argument: "x"})])], [tool]

    messages, tools = zip(row("f", "a"), row("g", "b"), strict=True)
    documents = documents_of(
        chat_config(model, write(tmp_path / "a.parquet", messages=list(messages), tools=list(tools)))
    )
    text = reference.decode(documents[0][0])
    assert '"a"' in text and '"b"' not in text and "null" not in text


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        ("smollm2", {"messages": CALLING}, "tool calls"),
        ("smollm2", {"messages": CHATS[0], "tools": TOOLS}, "row's tools"),
        ("phi3", {"messages": [CALLING[0], *CALLING[2:]]}, "tool's result"),
        ("glm4moe", {"messages": CHATS[0]}, "no end token"),
    ],
)
def test_a_template_that_would_lose_something_is_refused_even_when_skipping(model, tmp_path, template, row, reason):
    with pytest.raises(PackingError, match=f"rows.jsonl: The chat template is refused: .*{reason}"):
        chat_documents(model, tmp_path, [{"messages": CHATS[0]}, row], template, bad_rows="skip")


def test_a_tokenizer_without_a_template_says_how_to_give_one(model, tmp_path):
    with pytest.raises(PackingError, match=r"no chat template\. Set data\.chat_template"):
        documents_of(config_of(model, jsonl(tmp_path / "a.jsonl", [{"messages": CHATS[0]}])))


def test_earlier_reasoning_is_dropped_as_the_whole_chat_would_drop_it(model, reference, tmp_path):
    chat = [
        say("user", "a"),
        say("assistant", "b", reasoning="hmm"),
        say("user", "c"),
        say("assistant", "d", reasoning_content="aha"),
    ]
    (document,) = chat_documents(model, tmp_path, [{"messages": chat}], "qwen3", reasoning="last_turn")
    assert (
        document[0]
        == reference.apply_chat_template(chat, chat_template=(TEMPLATES / "qwen3.jinja").read_text())["input_ids"]
    )
    assert turns(reference, document) == ["b<|im_end|>", "<think>\naha\n</think>\n\nd<|im_end|>"]


def test_weights_and_target_modes_choose_the_turns(model, reference, tmp_path):
    chat = [*exchange("a", "one", "b", "two"), say("assistant", "three", weight=0), *exchange("c", "four", "thanks")]

    def trained(row=None, **data):
        return turns(reference, chat_documents(model, tmp_path, [row or {"messages": chat}], **data)[0])

    assert trained() == ["one<|im_end|>", "two<|im_end|>", "four<|im_end|>"]
    assert trained(targets="last_turn") == ["four<|im_end|>"]
    before, after = trained(targets="all")  # all but the turn of weight 0
    assert before.startswith("system\n") and "three" not in before + after and "thanks" in after
    assert trained({"prompt": chat[:3], "completion": chat[3:4]}) == ["two<|im_end|>"]


def test_templates_see_a_fixed_date_and_the_given_variables(model, reference, tmp_path):
    def text(**data):
        return reference.decode(chat_documents(model, tmp_path, [{"messages": CHATS[0]}], "llama3_2", **data)[0][0])

    assert "26 Jul 2024" in text() and "02 Jan 2030" in text(date="2030-01-02")
    assert "Today Date: never" in text(chat_template_kwargs={"date_string": "never"})


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = [{"prompt": CHATS[0][:1], "completion": CHATS[0][1:]}, {"prompt": "the cat", "completion": " sat"}]
    config = chat_config(model, jsonl(tmp_path / "a.jsonl", rows), "llama3")
    config["model"]["tokenizer"] = str(tmp_path / "tokenizer")
    chat, joined = documents_of(config)
    assert [(ids[0], ids.count(1)) for ids, _ in (chat, joined)] == [(1, 1), (1, 1)]
    assert turns(tokenizer, joined) == [" sat</s>"]


def test_a_token_that_merges_across_the_seam_is_a_target(model, tokenizer, tmp_path):
    file = jsonl(
        tmp_path / "a.jsonl", [{"q": "the cat sa", "a": "t"}, {"q": "the", "a": ""}, {"q": "a", "a": " b</s>"}]
    )
    documents = documents_of(config_of(model, {"path": file, "columns": {"prompt": "q", "completion": "a"}}))
    assert documents[0][0] == [*tokenizer("the cat sat")["input_ids"], 0]
    assert [turns(tokenizer, document) for document in documents] == [[" sat</s>"], ["</s>"], [" b</s>"]]


def test_a_long_chat_is_cut_after_a_whole_answer_and_inside_one_only_if_it_must(model, reference, tmp_path):
    rows = [
        {"messages": [say("system", "a"), *exchange("the cat", "a dog sat on the mat", "red", "the sky and the tree")]}
    ]
    ((ids, labels),) = chat_documents(model, tmp_path, rows)
    first = next(i for i, label in enumerate(labels) if label != -100)
    end = labels.index(-100, first)
    for seq_len, kept in [(len(ids) - 3, end), (end, end), (end - 1, end - 1)]:
        assert chat_documents(model, tmp_path, rows, seq_len=seq_len) == [(ids[:kept], labels[:kept])]
        assert len(chat_documents(model, tmp_path, rows, seq_len=seq_len, targets="all")[0][0]) == kept
    with pytest.raises(PackingError, match="no target tokens"):
        chat_documents(model, tmp_path, rows, seq_len=first)


def test_a_chat_without_an_answer_is_dropped_and_counted(model, tmp_path):
    _, counts = epoch_of(
        chat_config(model, jsonl(tmp_path / "a.jsonl", [{"messages": CHATS[0]}, {"messages": exchange("hi")}]))
    )
    assert (counts.dropped_rows, counts.input_tokens) == (1, counts.tokens + counts.dropped_tokens)


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (None, "null or missing"),
        ([], "no messages"),
        ("{", "not valid JSON"),
        ([say("narrator", "x")], "unknown role"),
        ([say("user", None)], "no content"),
        ([say("user", [{"type": "image_url", "image_url": "x"}])], "not text"),
        ([say("user", "a"), say("assistant", "b", weight=-1)], "weight"),
        (
            [say("user", "a"), say("assistant", "", function_call={"name": "f", "arguments": "{"})],
            "arguments is not valid JSON",
        ),
        ([say("user", "a"), say("user", "b")], "roles must alternate"),
    ],
)
def test_a_bad_chat_is_named(model, tmp_path, messages, reason):
    with pytest.raises(PackingError, match=f"rows.jsonl, row 1: .*{reason}"):
        chat_documents(model, tmp_path, [{"messages": CHATS[0]}, {"messages": messages}], "mistral")


@pytest.mark.parametrize(
    ("name", "columns", "rows"),
    [
        ("gsm8k_test.jsonl", {"prompt": "question", "completion": "answer"}, 1319),
        ("humaneval.jsonl.gz", {"completion": "canonical_solution"}, 164),
        ("fastchat_dummy_conversation.json", {}, 500),
    ],
)
def test_public_files_pack_as_they_are(smollm, name, columns, rows):
    packs, counts = epoch_of(
        config_of(smollm, {"path": str(shared_data(f"sft/{name}")), "columns": columns}, seq_len=2048)
    )
    assert counts.rows == len(packs.lengths) == rows and 0 < counts.target_tokens < counts.tokens == counts.input_tokens


@pytest.mark.parametrize("name", ["taubench_airline_messages.jsonl", "azure_stock_function_call.jsonl"])
def test_public_tool_chats_lose_no_call(smollm, name):
    file = shared_data(f"sft/{name}")
    with pytest.raises(PackingError, match="refused"):
        epoch_of(config_of(smollm, file))
    packs, _ = epoch_of(config_of(smollm, file, seq_len=8192, chat_template=str(TEMPLATES / "qwen2_5.jinja")))
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert len(packs.lengths) == len(rows) > 0
    calls_seen = 0
    for (_, _, row), ids, labels in segments_of(packs):
        answers = [message for message in rows[row]["messages"] if message["role"] == "assistant"]
        trained_turns = turns(tokenizer, (ids, labels))
        assert len(trained_turns) == len(answers) or len(ids) > 4096  # a long chat is cut after a whole turn
        calls = [len(message.get("tool_calls") or []) + ("function_call" in message) for message in answers]
        assert [turn.count("<tool_call>") for turn in trained_turns] == calls[: len(trained_turns)]
        calls_seen += sum(calls[: len(trained_turns)])
    assert calls_seen > 0
