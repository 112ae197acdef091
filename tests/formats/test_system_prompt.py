"""data.system_prompt, and model.eos_token: what the rows become, and what the export's tokenizer makes of a chat."""

import json

import pytest
from transformers import AutoTokenizer

from packing.core.errors import PackingError
from packing.stream.fingerprint import differences, fingerprint
from tests.formats.chats import chat_config, exchange, jsonl, say
from tests.support import config_of, documents_of, spec_of
from tests.training.ranks import job_of

PROMPT = 'Be "brief" {{ é %}\n\\n'
CHAT = exchange("the cat", "a dog")


def texts_of(tree, tokenizer):
    return [tokenizer.decode(ids) for ids, _ in documents_of(tree)]


def exported_tokenizer(job, folder):
    folder.mkdir()
    for name, data in job.model.tokenizer_files.items():
        (folder / name).write_bytes(data)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("row", "system"),
    [
        ({"messages": CHAT}, PROMPT),
        ({"messages": [say("system", ""), *CHAT]}, PROMPT),
        ({"messages": [say("system", "own"), *CHAT]}, "own"),
        ({"messages": CHAT, "system": "own"}, "own"),
        ({"instruction": "the cat", "output": "a dog"}, PROMPT),
        ({"prompt": "the cat", "completion": "a dog"}, PROMPT),
    ],
)
def test_a_row_gets_the_system_prompt_unless_it_has_its_own(model, tmp_path, row, system):
    given = chat_config(model, jsonl(tmp_path / "a.jsonl", [row]), system_prompt=PROMPT)
    spelt_out = chat_config(model, jsonl(tmp_path / "b.jsonl", [{"messages": [say("system", system), *CHAT]}]))
    assert documents_of(given) == documents_of(spelt_out)


def test_both_sides_of_a_pair_get_it(model, tmp_path):
    row = {"chosen": CHAT, "rejected": exchange("the cat", "a bird")}
    trees = [
        chat_config(model, jsonl(tmp_path / "a.jsonl", [row]), system_prompt=PROMPT),
        chat_config(model, jsonl(tmp_path / "b.jsonl", [row | {"system": PROMPT}])),
    ]
    given, spelt_out = (documents_of(tree | {"train": {"objective": "dpo"}}) for tree in trees)
    assert given == spelt_out


def test_a_source_overrides_it_and_the_cache_and_the_fingerprint_follow(model, tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])

    def tree(own, **data):
        return chat_config(model, {"path": file, "system_prompt": own}, cache_dir=str(tmp_path / "cache"), **data)

    plain = tree(None)
    assert documents_of(tree("", system_prompt="red")) == documents_of(plain)
    assert documents_of(tree("blue", system_prompt="red")) == documents_of(tree(None, system_prompt="blue"))
    assert documents_of(tree("blue")) != documents_of(tree("red")) != documents_of(plain)

    stored = fingerprint(spec_of(plain))
    assert "data.system_prompt" not in stored.keys
    assert differences(stored, spec_of(tree("blue"))) == ["data.system_prompt differs"]


@pytest.mark.parametrize(
    ("row", "source", "message"),
    [
        ({"prompt": "the ", "completion": "cat"}, {"as_chat": False}, "data.system_prompt has no place"),
        ({"text": "the cat"}, {"system_prompt": "red"}, "`system_prompt` is for chats"),
    ],
)
def test_it_is_never_left_out_in_silence(model, tmp_path, row, source, message):
    with pytest.raises(PackingError, match=message):
        documents_of(chat_config(model, {"path": jsonl(tmp_path / "a.jsonl", [row]), **source}, system_prompt="red"))


@pytest.mark.parametrize("template", ["qwen2_5", "llama3", "gemma3"])
def test_the_exported_template_serves_a_chat_as_it_was_trained(model, tmp_path, template):
    chats = [CHAT, [say("system", "own"), *CHAT]]
    file = jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    tree = chat_config(model, file, template, system_prompt=PROMPT)
    tokenizer = exported_tokenizer(job_of(tree, f"run.dir={tmp_path / 'run'}"), tmp_path / "export")
    assert [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats] == texts_of(tree, tokenizer)


def test_another_eos_ends_texts_and_turns_and_is_exported(model, tmp_path):
    sources = [jsonl(tmp_path / "a.jsonl", [{"text": "the cat"}]), jsonl(tmp_path / "b.jsonl", [{"messages": CHAT}])]
    settings = {"name": str(model), "add_tokens": ["<|stop|>"]}
    data = {"chat_template": "alpaca", "cache_dir": str(tmp_path / "cache")}
    usual = config_of(settings, *sources, **data)
    documents_of(usual)  # fills the cache
    tree = config_of(settings | {"eos_token": "<|stop|>"}, *sources, **data)
    job = job_of(tree, f"run.dir={tmp_path / 'run'}")
    tokenizer = exported_tokenizer(job, tmp_path / "export")

    assert tokenizer.eos_token == json.loads(job.model.tokenizer_files["tokenizer_config.json"])["eos_token"]
    assert job.spec.stop_tokens == (tokenizer.eos_token_id,) == (320,)
    for _, labels in documents_of(tree):
        assert [label for label in labels if label != -100][-1] == 320
    assert "model.eos_token" in differences(fingerprint(spec_of(usual)), job.spec)[0]


def test_an_eos_that_the_tokenizer_lacks_is_refused(model, corpus):
    with pytest.raises(PackingError, match=r"model.eos_token: .* Did you mean '</s>'\? .* model.add_tokens"):
        spec_of(config_of({"name": str(model), "eos_token": "</s"}, corpus))
