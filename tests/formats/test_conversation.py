"""One conversation gives the same tokens, however it was saved; and what a template leaves out is counted."""

import functools
import json

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

import packing
from packing.core.errors import PackingError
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
from tests.support import config_of, documents_of, epoch_of, write

CHAT = exchange("a cat", "a dog", "sky", "blue")
CAT = {"name": "find", "arguments": {"what": "cat"}}
DOG = {"name": "find", "arguments": {"what": "dog"}}


def save_tokenizer_with_frame(model, folder, template="<s> $A"):
    tokenizer = AutoTokenizer.from_pretrained(model)
    specials = [("<s>", 1), ("</s>", 0)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    tokenizer.save_pretrained(folder / "tokenizer")
    return str(folder / "tokenizer")


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen2_5", "mistral", "phi3"])
@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>"])
def test_text_that_a_template_has_rendered_gets_the_templates_ids(model, reference, tmp_path, name, frame):
    options = {"chat_template": (TEMPLATES / f"{name}.jinja").read_text(), "tokenize": False}
    text = reference.apply_chat_template(CHAT, **options)
    prompt = reference.apply_chat_template(CHAT[:3], add_generation_prompt=True, **options)
    for row in ({"text": text}, {"prompt": prompt, "completion": text.removeprefix(prompt)}):
        config = chat_config(model, jsonl(tmp_path / "a.jsonl", [row]), name)
        config["model"]["tokenizer"] = save_tokenizer_with_frame(model, tmp_path, frame)
        (document,) = documents_of(config)
        assert document[0] == reference(text, add_special_tokens=False)["input_ids"]
    assert turns(reference, document) == [row["completion"]]


def test_other_text_gets_each_special_token_once(model, tokenizer, tmp_path):
    file = write(tmp_path / "a.parquet", text=["a", "<s>a", "a</s>", "<s>a</s>", "a</s>\n"])
    documents = documents_of(
        config_of({"name": str(model), "tokenizer": save_tokenizer_with_frame(model, tmp_path, "<s> $A </s>")}, file)
    )
    assert [tokenizer.decode(ids) for ids, _ in documents] == ["<s>a</s>"] * 4 + ["<s>a</s>\n"]


@pytest.mark.parametrize("column", ["messages", "conversations", "conversation"])
def test_every_shape_of_turn_is_read_in_every_column(model, tmp_path, column):
    texts = [message["content"] for message in CHAT]
    pairs = list(zip(texts[::2], texts[1::2], strict=True))
    shapes = [
        [say(message["role"], [{"type": "text", "value": message["content"]}]) for message in CHAT],
        [say(message["role"], [{"type": "text", "content": message["content"]}]) for message in CHAT],
        [{"from": ("human", "gpt")[i % 2], "value": [{"type": "text", "text": text}]} for i, text in enumerate(texts)],
        [{"role": message["role"], "value": message["content"]} for message in CHAT],
        *(
            [dict(zip(keys, pair, strict=True)) for pair in pairs]
            for keys in [("human", "assistant"), ("query", "response")]
        ),
    ]
    expected = chat_documents(model, tmp_path, [{"messages": CHAT}])
    assert chat_documents(model, tmp_path, [{column: shape} for shape in shapes]) == expected * len(shapes)
    for history in ([pairs[0]], CHAT[:2]):
        assert chat_documents(model, tmp_path, [{"history": history, "query": "sky", "response": "blue"}]) == expected


def test_a_newer_format_does_not_make_an_older_one_ambiguous(model, tmp_path):
    row = {"text": "a", "query": "b", "response": "c", "segments": []}
    assert chat_documents(model, tmp_path, [row]) == chat_documents(model, tmp_path, [{"text": "a"}])


def test_segments_are_taken_as_they_are(model, tokenizer, tmp_path):
    segments = [
        {"label": False, "text": "<s>the cat"},
        {"label": True, "text": " sat</s>"},
        {"label": False, "text": "a"},
    ]
    (document,) = chat_documents(model, tmp_path, [{"segments": segments}])
    assert (tokenizer.decode(document[0]), turns(tokenizer, document)) == ("<s>the cat sat</s>a", [" sat</s>"])


def test_calls_belong_to_the_turn_before_them_in_every_format(model, reference, tmp_path):
    ask = say("user", "where")
    results = [say("tool", "mat"), say("tool", "sky")]
    answer = say("assistant", "there")
    uses = [
        {"type": "tool_use", "id": f"id{i}", "name": "find", "input": function["arguments"]}
        for i, function in enumerate([CAT, DOG])
    ]
    returned = [
        {"type": "tool_result", "tool_use_id": "id0", "content": "mat"},
        {"type": "tool_result", "tool_use_id": "id1", "content": [{"type": "text", "text": "sky"}]},
    ]
    tagged = "Checking." + "".join(f"<tool_call>\n{json.dumps(function)}\n</tool_call>" for function in (CAT, DOG))
    middles = [
        [say("assistant", "Checking.", tool_calls=[call(**CAT), call(**DOG)]), *results],
        [say("assistant", "Checking."), say("tool_call", json.dumps(CAT)), say("tool_call", DOG), *results],
        [say("gpt", "Checking."), say("function_call", json.dumps([CAT, DOG])), *results],
        [say("function_call", tagged), *results],
        [say("assistant", [{"type": "text", "text": "Checking."}, *uses]), say("user", returned)],
    ]
    rows = [{"messages": [ask, *middle, answer], "tools": TOOLS} for middle in middles]
    rows[-1]["tools"] = [{"name": "find", "description": "Finds.", "input_schema": {"type": "object"}}]
    documents = chat_documents(model, tmp_path, rows)
    expected = reference.apply_chat_template(
        rows[0]["messages"], tools=TOOLS, chat_template=(TEMPLATES / "qwen2_5.jinja").read_text()
    )
    assert (
        documents == [documents[0]] * len(rows)
        and documents[0][0] == expected["input_ids"]
        and len(turns(reference, documents[0])) == 2
    )


@pytest.mark.parametrize("template", ["gptoss", "llama3_1"])
def test_a_row_with_more_calls_than_the_template_takes_is_a_bad_row(model, tmp_path, template):
    parallel = [CALLING[0], say("assistant", "", tool_calls=[call(**CAT), call("find", {"what": "find"})])]
    file = jsonl(tmp_path / "a.jsonl", [{"messages": parallel}, {"messages": CALLING}])
    with pytest.raises(PackingError, match=r"row 0: the chat template .*call"):
        epoch_of(chat_config(model, file, template))
    packs, counts = epoch_of(chat_config(model, file, template, bad_rows="skip"))
    assert (packs.origins["row"].tolist(), counts.skipped_rows) == ([1], 1)


def thinking(form):
    def answer(thought, text):
        if form == "tags":
            return say("assistant", f"<think>\n{thought}\n</think>\n\n{text}")
        if form == "parts":
            return say("assistant", [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}])
        return say("assistant", text, **{form: thought})

    return {"messages": [say("user", "a"), answer("hmm", "one"), say("user", "c"), answer("aha", "two")]}


@pytest.mark.parametrize(
    ("template", "last"),
    [
        ("qwen3", "<think>\naha\n</think>\n\ntwo<|im_end|>"),
        ("deepseek_r1_distill", "aha\n</think>\n\ntwo<｜end▁of▁sentence｜>"),  # its prompt opens the block
        ("deepseek_r1_distill_v2", "<think>\naha\n</think>\n\ntwo<｜end▁of▁sentence｜>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>aha<|end|><|start|>assistant<|channel|>final<|message|>two<|return|>",
        ),
        ("gemma4", "<|channel>thought\naha\n<channel|>two<turn|>"),
    ],
)
def test_a_reasoning_model_trains_on_every_turns_reasoning_or_the_rest_is_counted(
    model, reference, tmp_path, template, last
):
    rows = [thinking(form) for form in ("reasoning_content", "thinking", "tags", "parts")]
    trained_turns = [turns(reference, document) for document in chat_documents(model, tmp_path, rows, template)]
    assert trained_turns == [[last.replace("aha", "hmm").replace("two", "one")], [last]] * 4
    config = functools.partial(chat_config, model, tmp_path / "rows.jsonl", template)
    assert [turns(reference, document)[1] for document in documents_of(config(reasoning="last_turn"))] == [last] * 4
    assert epoch_of(config(reasoning="last_turn"))[1].omitted == {"reasoning": 4}
    assert not epoch_of(config())[1].omitted and not epoch_of(config(targets="last_turn"))[1].omitted


def test_a_template_without_reasoning_gets_it_in_tags_unless_the_key_says_otherwise(model, reference, tmp_path):
    rows = [thinking("reasoning"), {"messages": thinking("reasoning")["messages"][:2]}, thinking("tags")]
    file = jsonl(tmp_path / "a.jsonl", rows)
    cache = str(tmp_path / "cache")
    for mode, omitted, kept in [("auto", {}, 5), ("last_turn", {"reasoning": 1}, 4), ("drop", {"reasoning": 3}, 0)]:
        config = chat_config(model, file, "llama3_1", reasoning=mode, cache_dir=cache)
        documents = documents_of(config)
        assert sum("</think>" in turn for document in documents for turn in turns(reference, document)) == kept
        assert (documents[0] == documents[2]) == (mode != "last_turn")
        inspection = packing.inspect(config)
        assert inspection["sources"]["a"].get("omitted", {}) == omitted
        assert "data.reasoning" not in "".join(inspection["warnings"])


def test_reasoning_that_auto_cannot_keep_is_refused(model, tmp_path):
    with pytest.raises(PackingError, match=r"row 0: .*leave out the reasoning.*data\.reasoning=last_turn"):
        chat_documents(model, tmp_path, [thinking("reasoning")], "qwen3", targets="all")


def test_text_beside_a_call_that_the_template_has_no_place_for_is_refused_unless_accepted(model, tmp_path):
    checking = [CALLING[0], say("assistant", "Checking.", tool_calls=[call()]), *CALLING[2:]]
    file = jsonl(tmp_path / "a.jsonl", [{"messages": checking}])
    with pytest.raises(PackingError, match=r"row 0: .*the text beside a tool call.*data\.reasoning=last_turn"):
        epoch_of(chat_config(model, file, "llama3_1"))
    _, counts = epoch_of(chat_config(model, file, "llama3_1", reasoning="last_turn"))
    assert counts.omitted == {"the text beside a tool call": 1}


@pytest.mark.parametrize("unit", ["a", " "])
@pytest.mark.parametrize("before", [0, 7, 1500])
def test_a_word_over_the_limit_is_a_bad_row(model, tmp_path, monkeypatch, unit, before):
    monkeypatch.setattr("packing.tokenization.word_limit.MAX_WORD_CHARS", 1000)
    edge = "." if unit == " " else "\n"
    texts = ["a " * before + edge + unit * length + edge + "b" for length in (1000, 1001)]
    for rows in ([{"text": text} for text in texts], [{"messages": exchange("a", text)} for text in texts]):
        file = jsonl(tmp_path / "a.jsonl", rows)
        with pytest.raises(PackingError, match="row 1: the text has a word or a gap of over 1,000 characters"):
            epoch_of(chat_config(model, file))
        assert epoch_of(chat_config(model, file, bad_rows="skip"))[1].skipped_rows == 1
