import re

import pytest

from packing import load_config
from packing.config.foreign_keys import FOREIGN_KEYS
from packing.config.messages import config_keys
from packing.config.objective_options import option_keys
from packing.core.errors import PackingError
from packing.objectives import OBJECTIVES
from tests.support import ROOT

BASE = {"model": {"name": "m"}, "data": {"sources": ["a", {"path": "b"}]}}


def test_overrides_reach_into_sections_and_lists():
    config = load_config(
        BASE, ["train.lr=1e-4", "data.sources.0.columns.text=body", "data.actors=[1,3]", "run.dir=2026-01-02"]
    )
    assert (config.train.lr, config.data.actors, config.run.dir) == (1e-4, (1, 3), "2026-01-02")
    assert (config.data.sources[0].path, config.data.sources[0].columns) == ("a", {"text": "body"})
    assert BASE["data"]["sources"][0] == "a"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.seq_length=4", "Unknown key 'data.seq_length'. Did you mean 'seq_len'?"),
        ("train.seq_len=4", "Did you mean 'data.seq_len'?"),
        ("data.sources.1.wieght=1", "Did you mean 'weight'?"),
        ("data.packing=best", "data.packing: should be 'auto', 'fair'"),
        ("data.seq_len=true", "data.seq_len: should be a number"),
        ("train.lr=.inf", "train.lr: should be a finite number"),
        ("train.workers=[3,1]", "train.workers: should be auto"),
        ("data.sources.0.weight=2", "b has no weight"),
        ("data.sources.2.path=c", "a list of 2"),
        ("data.sources=[]", "data.sources"),
        ("model=null", "model.name is required"),
        ("seq_len", "key=value"),
    ],
)
def test_a_bad_key_or_value_is_named(override, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        load_config(BASE, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: [", "Cannot read"), ("- 1", "mapping"), ("data: {}\ndata: {}", "repeated on line 2")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(PackingError, match=f"c.yaml.*{message}|{message}.*c.yaml"):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("train.gradient_accumulation_steps", "train.packs_per_step"),
        ("cutoff_len", "data.seq_len"),
        ("model.lora.r", "model.lora.rank"),
    ],
)
def test_another_trainers_key_gets_ours_as_a_hint(key, ours):
    with pytest.raises(PackingError, match=f"Unknown key '{key}'. It is another trainer's. Here, use {ours}"):
        load_config({"model": {"name": "m"}, "data": {"sources": ["d"]}}, [f"{key}=4"])


def test_the_docs_have_each_such_key_and_what_they_name_exists():
    page = (ROOT / "docs/migrating.md").read_text()
    for theirs, ours in FOREIGN_KEYS.items():
        assert f"| {', '.join(f'`{key}`' for key in theirs.split())} | {ours} |" in page
        assert set(re.findall(r"`(\w+\.[\w.]+)`", ours)) <= {*config_keys(), *option_keys(OBJECTIVES)}


@pytest.mark.parametrize("value", ["1", "2", "auto"])
def test_the_key_for_the_streams_version_says_what_to_do(value):
    with pytest.raises(PackingError, match=r"'data.stream_version' no longer exists. Delete it .* upgraded"):
        load_config(BASE, [f"data.stream_version={value}"])


def test_an_objective_brings_its_options_with_their_defaults_and_its_row_format():
    config = load_config(BASE, ["train.objective=simpo", "train.beta=2e0"])
    assert config.train.objective_options == {"beta": 2.0, "label_smoothing": 0, "sft_weight": 0, "simpo_gamma": 0.5}
    assert config.train.beta == config.saved()["train"]["beta"] == 2.0
    assert [source.format for source in config.data.sources] == ["preference"] * 2
    assert load_config(config) == config
    assert load_config(config, ["train.sft_weight=1"]).train.objective_options["beta"] == 2.0


def test_another_objectives_option_may_stand_at_its_default():
    config = load_config(BASE, ["train.beta=0.1", "train.simpo_gamma=0.5"])
    assert config.train.objective_options == {"loss_weighting": "token", "z_loss": 0}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.beta=0.2"], "train.beta is for train.objective=dpo or ipo or orpo or simpo or kto or grpo, not sft"),
        (["train.objective=dpo", "train.z_loss=1e-4"], "train.z_loss is for train.objective=sft, not dpo"),
        (["train.objective=dpo", "train.beta=0"], "train.beta: should be greater than 0 (got 0)"),
        (["train.objective=dpo", "train.beta=true"], "train.beta: should be a number"),
        (["train.objective=dpo", "train.beta=.nan"], "train.beta: should be"),
        (["train.objective=dpo", "train.label_smoothing=0.5"], "train.label_smoothing: should be less than 0.5"),
        (["train.loss_weighting=row"], "train.loss_weighting: should be 'token' or 'document'"),
        (["train.z_los=1"], "Unknown key 'train.z_los'. Did you mean 'z_loss'?"),
        (["data.beta=1"], "Did you mean 'train.beta'?"),
        (["train.objective=DPO"], "Did you mean 'dpo'?"),
        (["train.objective=rm"], "Did you mean 'reward'?"),
        (["train.objective=no_such_module:loss"], "no_such_module"),
        (["train.objective=ppo"], "train.objective should be one of sft"),
        (["train.objective=dpo", "data.targets=all"], "data.targets=all cannot be combined with train.objective=dpo"),
        (
            ["train.objective=dpo", "data.sources.1.format=text"],
            "train.objective=dpo cannot train on b, of format text",
        ),
        (["data.sources.1.format=preference"], "train.objective=sft cannot train on b, of format preference"),
    ],
)
def test_what_does_not_fit_the_objective_is_named(overrides, message):
    with pytest.raises(PackingError, match=re.escape(message)):
        load_config(BASE, overrides)
