"""Reading the original, writing the result, and the page that describes both."""

import json
import re
from pathlib import Path

import pytest
import yaml

from packing import PackingError, load_config
from packing.api.port import port_config
from packing.cli import app
from tests.porting.ports import AXOLOTL, LLAMA_FACTORY, ported, value_of
from tests.support import ROOT

PLAIN = "base_model: org/model\nlearning_rate: 0.0001\ndatasets:\n  - path: org/chats\n    type: chat_template\n"
PAGE = (ROOT / "docs/migrating.md").read_text()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("0.0001", "1e-4"),
        PLAIN.replace("0.0001", "'1.0e-4'"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n{PLAIN}adapter:\nwarmup_steps:\nspecial_tokens:\nfsdp: []\nwandb_project: ''\n",
        f"learning_rate: 5\n{PLAIN}",
        "common: &chats {type: chat_template}\n" + PLAIN.replace("type: chat_template", "<<: *chats"),
        json.dumps(AXOLOTL, indent="\t").encode("utf-8-sig"),
    ],
)
def test_a_file_gives_the_same_config_however_it_was_saved(content):
    assert ported(content).config == ported(PLAIN).config


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model_name_or_path: m\ndataset_name: d\n", "is neither an axolotl config"),
        (AXOLOTL | LLAMA_FACTORY, "could be either's"),
        ("model: {name: m}\ndata: {sources: [d]}\n", "a config of packing already"),
        ("", "should hold keys with their values"),
        ("base_model: [", "as YAML or JSON"),
        ("base_model: &loop [*loop]", "as YAML or JSON"),
        ("base_model: m  # café".encode("cp1252"), "not UTF-8"),
        (Path("missing.yaml"), "Cannot read missing.yaml: No such file"),
        ("base_model: m\n", "datasets is missing"),
        ("base_model: m\ndatasets: rows.json\n", "datasets should be a list"),
        (AXOLOTL | {"learning_rate": "0,001"}, "learning_rate should be a number from 0, not 0,001"),
        (AXOLOTL | {"adam_beta1": 2}, "train.betas"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused_and_nothing_is_written(content, message):
    with pytest.raises(PackingError, match=message):
        ported(content)
    assert not list(Path().rglob("new.*"))


@pytest.mark.parametrize("existing", ["new.yaml", "new.jinja"])
def test_no_file_is_overwritten_and_none_is_left_behind(existing):
    Path("original.yaml").write_text(yaml.safe_dump(LLAMA_FACTORY | {"template": "alpaca"}))
    Path(existing).write_text("mine")
    with pytest.raises(PackingError, match=f"Cannot write {existing}: it already exists"):
        port_config("original.yaml", "new.yaml")
    assert {file.name: file.read_text() for file in Path().glob("new.*")} == {existing: "mine"}


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028", "\x1b"])
def test_the_users_text_stays_text(line_break):
    text = f"a{line_break}run: {{dir: elsewhere}} # é"
    result = ported(LLAMA_FACTORY | {text: text, "default_system": text, "output_dir": "1e3"})
    assert result.config.data.system_prompt == text
    assert result.config.run.dir == "1e3"
    assert all(line.isprintable() for line in (result.file.read_text() + result.report).split("\n"))


def test_secrets_are_not_repeated():
    result = ported(
        LLAMA_FACTORY | {"hf_hub_token": "hf_private", "swanlab_api_key": "private", "x": [{"secret": "private"}]}
    )
    assert "hf_hub_token" in result.report
    assert "private" not in result.report + result.file.read_text()


def test_the_pages_example_is_what_the_command_prints_and_writes(capsys):
    original, written = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[:2]
    printed = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)[0]
    Path("qlora.yml").write_text(original)
    app(["init", "my.yaml", "--from", "qlora.yml", "--gpus", "2"], standalone_mode=False)
    assert capsys.readouterr().out.endswith(printed)
    assert load_config("my.yaml") == load_config(yaml.safe_load(written))


def test_the_pages_table_of_defaults_is_what_is_written():
    rows = re.findall(r"^\| `(\w+\.[\w.]+)` \| `(.*?)` \| `(.*?)` \| `(.*?)` \|", PAGE, re.MULTILINE)
    assert len(rows) >= 10
    lora = {"adapter": "lora"}
    ours = load_config({"model": {"name": "m", "lora": {}}, "data": {"sources": ["d"]}})
    configs = [ours, ported(AXOLOTL | lora).config, ported(LLAMA_FACTORY).config]
    for key, *cells in rows:
        assert [value_of(config, key) for config in configs] == [yaml.safe_load(cell) for cell in cells], key
