"""Data in a hurry: samples, slices, fractions of an epoch, several rows from one, and templates by name."""

import gzip
import json

import pytest

import packing
from packing.core.errors import PackingError
from packing.tokenization.pretrained import TEMPLATE_TOKENS, load_pretrained
from tests.formats.chats import CALLING, TOOLS, exchange, jsonl, say, turns
from tests.support import config_of, documents_of, epoch_of, sentences, spec_of, steps_of, write
from tests.training.ranks import job_of

TEXTS = sentences(400, longest=8)


@pytest.fixture(params=["parquet", "jsonl", "jsonl.gz"])
def folder(request, tmp_path):
    for part in range(4):
        texts = TEXTS[100 * part :][:100]
        file = tmp_path / f"data/{part}.{request.param}"
        write(file, 30, text=texts)
        if request.param != "parquet":
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
            file.write_bytes(gzip.compress(lines) if file.suffix == ".gz" else lines)
    return str(tmp_path / "data")


def rows_of(packs):
    return sorted((100 * packs.origins["file"] + packs.origins["row"]).tolist())


def test_max_rows_is_a_seeded_sample_of_that_size_and_every_epoch_has_the_same(model, folder):
    spec = spec_of(config_of(model, {"path": folder, "max_rows": 37}, block_bytes=300))
    first, second = (rows_of(step.packs) for step in steps_of(spec, 999, 2))
    assert first == second and len(set(first)) == 37 and first[0] < 100 < 300 < first[-1]
    assert spec.epoch.rows == pytest.approx(37)
    assert spec.epoch.tokens == pytest.approx(next(steps_of(spec, 999)).info.tokens)
    assert rows_of(epoch_of(config_of(model, {"path": folder, "max_rows": 37}, seed=1))[0]) != first
    assert epoch_of(config_of(model, {"path": folder, "max_rows": 999}))[1].rows == 400


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        ("train[:130]", range(130)),
        ("[95:205]", range(95, 205)),
        ("train[-7:]", range(393, 400)),
        ("train[10%:-50%]", range(40, 200)),
    ],
)
def test_a_slice_takes_the_rows_that_datasets_would(model, folder, split, rows):
    assert rows_of(epoch_of(config_of(model, {"path": folder, "split": split}))[0]) == list(rows)
    sampled, _ = epoch_of(config_of(model, {"path": folder, "split": split, "max_rows": 5}))
    assert len(set(rows_of(sampled)) & set(rows)) == len(rows_of(sampled)) == 5


def test_slices_of_one_file_are_refused_only_if_they_meet(model, folder):
    def inspect(held):
        training = {"path": folder, "split": "train[:90%]"}
        return packing.inspect(config_of(model, training, eval=[{"path": folder, "split": held}]))

    assert not any("trained on" in warning for warning in inspect("train[90%:]")["warnings"])
    with pytest.raises(PackingError, match="would also be trained on"):
        inspect("train[89%:]")
    for split, message in (("train[500:]", "has no row in the split"), ("train[:1]+test", "at most one slice")):
        with pytest.raises(PackingError, match=message):
            spec_of(config_of(model, {"path": folder, "split": split}))


@pytest.mark.parametrize("epochs", [0.25, 1.5])
def test_a_fraction_of_an_epoch_is_one_of_its_tokens_also_after_a_resume(model, corpus, tmp_path, epochs):
    config = config_of(model, corpus, train={"epochs": epochs, "packs_per_step": 4}, run={"dir": str(tmp_path)})
    batches = packing.Batches(config)
    resumed = packing.Batches(config)
    steps = iter(batches)
    next(steps)
    resumed.load_state_dict(json.loads(json.dumps(batches.state_dict())))
    digests = [step.digest for step in steps]
    assert digests and digests == [step.digest for step in resumed]
    cursor = batches.state_dict()["cursor"]
    assert 0 <= cursor["source_tokens"]["corpus"] - epochs * epoch_of(config)[1].tokens < 4 * 64
    assert job_of(config).schedule.steps == pytest.approx(cursor["step"], abs=1)


@pytest.mark.parametrize("cached", [False, True])
def test_a_row_function_may_return_several_rows(model, tmp_path, cached):
    def each_turn(row):
        for word in row["words"]:
            yield {"prompt": "say", "completion": word, "weight": len(word or "")}

    source = {
        "path": jsonl(
            tmp_path / "a.jsonl", [{"words": words} for words in ([" cat", " bird"], [], [" dog", None], [" mat"])]
        ),
        "transform": each_turn,
    }
    config = config_of(
        model, source, bad_rows="skip", shuffle=False, cache_dir=str(tmp_path / "cache") if cached else None
    )
    flat = jsonl(
        tmp_path / "b.jsonl", [row for words in ([" cat", " bird"], [" mat"]) for row in each_turn({"words": words})]
    )
    for _ in range(2):
        packs, counts = epoch_of(config)
        assert packs.digest() == epoch_of(config_of(model, flat, shuffle=False))[0].digest()
        assert packs.origins["row"].tolist() == [0, 0, 3]
        assert (counts.rows, counts.filtered_rows, counts.skipped_rows) == (4, 1, 1)


@pytest.mark.parametrize("name", TEMPLATE_TOKENS)
def test_a_named_template_brings_its_tokens_and_wraps_strings_when_asked(model, tmp_path, name):
    def documents(row, **source):
        config = config_of(
            model,
            {"path": jsonl(tmp_path / "a.jsonl", [row]), **source},
            chat_template=name,
            seq_len=512,
            cache_dir=str(tmp_path / "cache"),
        )
        return documents_of(config), load_pretrained(packing.load_config(config)).tokenizer

    row = {"system": "be brief", "prompt": "the cat", "completion": "a dog"}
    (chat,), tokenizer = documents({"messages": [say("system", "be brief"), *exchange("the cat", "a dog")]})
    assert documents(row, as_chat=True)[0] == [chat] and len(tokenizer) == 320 + len(TEMPLATE_TOKENS[name])
    end_of_turn = (TEMPLATE_TOKENS[name] or ["</s>"])[-1]
    assert turns(tokenizer, chat) == ["a dog" + end_of_turn]
    assert "be brief" in tokenizer.decode(chat[0])
    if name == "chatml":
        (calling,), _ = documents({"messages": CALLING, "tools": TOOLS})
        assert '{"name": "find", "arguments": {"what": "cat"}}' in turns(tokenizer, calling)[0]


def test_inspect_shows_one_row_and_says_what_becomes_of_it(model, folder):
    config = config_of(model, {"path": folder, "split": "[:300]"})
    shown = packing.inspect(config, row="data:217")
    assert (shown["file"][0], shown["row"], shown["notes"]) == ("2", 17, []) and "<mark>" in shown._repr_html_()
    assert "".join(run["text"] for run in shown["segments"][0]["text"]) == TEXTS[217] + "</s>"
    notes = packing.inspect(config, "data.seq_len=2", "data.overlong=truncate", row="data:399")["notes"]
    assert "outside the source's slice" in notes[0] and "cut off" in notes[1]
    for row, message in (("data:400", "has no row 400"), ("dta:1", "Did you mean 'data'"), ("data:-1", "N from 0")):
        with pytest.raises(PackingError, match=message):
            packing.inspect(config, row=row)


def test_inspect_gives_the_batch_size_in_examples_and_warns_of_few_updates(model, corpus):
    few = packing.inspect(config_of(model, corpus, train={"packs_per_step": 8}))
    many = packing.inspect(config_of(model, corpus, train={"packs_per_step": 1}))
    assert few["examples_per_step"] == pytest.approx(300 * 8 / few["packs"]) and few["tokens_per_step"] <= 8 * 64
    assert f"only {few['steps_per_epoch']} steps" in few["warnings"][-1] and not many["warnings"]
