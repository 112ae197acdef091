"""What people type: every way to spell a value works, or is refused in plain words."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import yaml

from packing import load_config
from packing.config.intervals import name_interval_end
from packing.config.messages import config_keys
from packing.config.objective_options import option_keys
from packing.core.errors import PackingError
from packing.objectives import OBJECTIVES
from tests.formats.chats import chat_config, exchange, jsonl, say
from tests.support import config_of, documents_of, spec_of

BASE = {"model": {"name": "m"}, "data": {"sources": "a", "holdout": 0.1}}
JARGON = re.compile(
    r"valid |tuple|string|dictionary|instance|boolean|integer|literal|Input|item|function-|\.bool|\[key"
)
EVERY_KEYS = [key for key in config_keys() if key.endswith("_every")]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("model.lora=true", "model.lora={}"),
        ("model.lora.rank=4 model.lora=false", "model.lora=null"),
        ("model.lora=true model.lora.rank=4", "model.lora.rank=4"),
        ("model.lora=true model.quantize=true", "model.lora={} model.quantize=nf4"),
        ("model.lora.targets=all-linear", "model.lora={}"),
        ("model.lora.targets=[all]", "model.lora={}"),
        ("model.lora.targets=q_proj,v_proj", "model.lora.targets=[q_proj,v_proj]"),
        ("model.lora.modules_to_save=lm_head", "model.lora.modules_to_save=[lm_head]"),
        ("model.freeze=*norm,layers.[0,1]", "model.freeze=['*norm','layers.[0,1]']"),
        ("model.add_tokens=<a>,<b>", "model.add_tokens=[<a>,<b>]"),
        ("model.add_plain_tokens=a,b", "model.add_plain_tokens=['a,b']"),
        ("model.eos_token=[EOS]", "model.eos_token='[EOS]'"),
        ("data.sources=s3://a/b,s3://c", "data.sources=[s3://a/b,s3://c]"),
        ("data.sources=a,b.jsonl", "data.sources=['a,b.jsonl']"),
        ("data.sources.0.ignore_columns=a,b", "data.sources=[{path:\ta,ignore_columns:\t[a,b]}]"),
        ("data.keep_columns=a", "data.keep_columns=[a]"),
        ("data.system_prompt=Rule:\tbe\t#1", "data.system_prompt='Rule:\tbe\t#1'"),
        ("train.betas=0.9,0.95", "train.betas=[0.9,0.95]"),
        ("train.callbacks=a:b,c:d", "train.callbacks=['a:b','c:d']"),
        ("run.trackers=wandb", "run.trackers=[wandb]"),
        ("run.trackers=wandb,mlflow", "run.trackers=[wandb,mlflow]"),
        ("run.trackers=none", "run.trackers=[]"),
        ("run.trackers=false", "run.trackers=[]"),
        ("train.sequence_parallel=auto", "data.seed=0"),
    ],
)
def test_two_spellings_give_one_config(typed, meant):
    def saved(overrides):
        return load_config(BASE, [override.replace("\t", " ") for override in overrides.split(" ")]).saved()

    assert saved(typed) == saved(meant)


def test_no_wrong_value_of_any_key_is_refused_in_pydantics_words():
    keys = [re.sub(r"(sources|eval)\.", r"\1.0.", key) for key in config_keys() if "data.eval." not in key]
    messages = set()
    for key in keys + option_keys(OBJECTIVES):
        for value in ("x y", "''", "-1.5", "true", "null", "[]", "[[1], {}]", "[1, 2, 3]", "{1: [2]}"):
            try:
                load_config(BASE, [f"{key}={value}"])
            except PackingError as error:
                messages.add(str(error))
    assert len(messages) > 500
    assert sorted(message for message in messages if JARGON.search(message)) == []


@pytest.mark.parametrize("key", EVERY_KEYS)
@pytest.mark.parametrize(
    ("typed", "ends"),
    [
        ("5", ["step-00000005", "step-00000010"]),
        ("1e1 steps", ["step-00000010"]),
        ("epoch", ["epoch-0001", "epoch-0002"]),
        ("2 epochs", ["epoch-0002"]),
        ("0.5 epochs", ["epoch-0000.5", "epoch-0001", "epoch-0001.5", "epoch-0002"]),
        ("2/3 epoch", ["epoch-0000.6667", "epoch-0001.3333", "epoch-0002"]),
    ],
)
def test_every_interval_takes_steps_and_epochs(key, typed, ends):
    config = load_config(load_config(BASE, [f"{key}={typed}"]).saved())
    section, name = key.split(".")
    every = getattr(getattr(config, section), name)
    names = [
        name_interval_end(every, step=step, epochs_before=(step - 1) / 5, epochs_after=step / 5)
        for step in range(1, 11)
    ]
    assert list(filter(None, names)) == ends


@pytest.mark.parametrize("typed", ["0", "0.5", "0 epochs", "1/0 epochs", "2 days", "true"])
def test_an_interval_that_means_nothing_shows_the_spellings(typed):
    with pytest.raises(PackingError, match=r"train.eval_every: should be .* '0.5 epochs'"):
        load_config(BASE, [f"train.eval_every={typed}"])


def test_a_list_of_dicts_is_a_source_wherever_it_stands(model, tmp_path):
    rows = [
        {"messages": exchange("the cat", "a dog"), "path": "a.py"},
        {
            "messages": [say("user", [{"type": "text", "text": "red"}]), say("assistant", "sky")],
            "weight": np.float32(1),
        },
    ]
    tree = chat_config(model, jsonl(tmp_path / "a.jsonl", [rows[0], rows[1] | {"weight": 1}]))
    expected = documents_of(tree)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(tree | {"data": tree["data"] | {"sources": rows[:1]}}))
    assert documents_of(tmp_path / "c.yaml") == expected[:1]
    for sources in (rows, [rows], [{"path": rows}], {"path": tuple(rows)}):
        config = load_config(tree | {"data": tree["data"] | {"sources": sources}}, ["data.sources.0.name=mine"])
        assert [source.name for source in config.data.sources] == ["mine"]
        assert documents_of(config) == expected


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"text": "a"}, "b"], "data.sources.0, row 1: a row should be a dict"),
        (["a", [{"text": "a"}, {"text": object()}]], "data.sources.1, row 1: in 'text', a value of type object"),
        ([{"text": "a"}, {"text": None}], "rows.jsonl, row 1"),
        ([[]], "data.sources.0 is a list with no rows"),
        ([{"path": "a.jsonl", "text": "body"}], "data.sources.0.text"),
        ([{"pth": "a"}], "Did you mean 'path'?"),
        ([{"question": "a", "answer": "b"}], "Its columns are: question, answer"),
        ("tatsu-lab/alpaca", "write hf://datasets/tatsu-lab/alpaca"),
        ("https://huggingface.co/datasets/a/b", "write hf://datasets/a/b"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "Set train.objective=dpo"),
        ([{"prompt": "a ", "completion": "b", "rejected": "c"}], "Set train.objective=dpo"),
    ],
)
def test_a_source_that_cannot_be_used_says_what_to_do(model, sources, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        documents_of({"model": {"name": str(model)}, "data": {"sources": sources}})


def test_an_image_in_a_listed_row_keeps_its_pixels():
    image = PIL.Image.new("RGB", (3, 2), (9, 8, 7))
    config = load_config({"model": {"name": "m"}, "data": {"sources": [{"text": "a", "image": image}]}})
    stored = json.loads(Path(config.data.sources[0].path).read_text())["image"]
    assert PIL.Image.open(io.BytesIO(base64.b64decode(stored.partition(",")[2]))).tobytes() == image.tobytes()


def test_an_unknown_template_lists_the_names_and_asks_no_hub(model, corpus, monkeypatch):
    monkeypatch.setattr("packing.tokenization.downloads.call_with_retries", lambda *_, **__: pytest.fail("a request"))
    with pytest.raises(PackingError, match=r"^data.chat_template should be one of chatml, .* not 'qwen3_nothink'"):
        spec_of(config_of(model, corpus, chat_template="qwen3_nothink"))
