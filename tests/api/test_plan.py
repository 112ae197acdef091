"""`packing plan`, as a user runs it."""

import json
import re

import pytest
import yaml
from typer.testing import CliRunner

import packing
from benchmarks.shapes import SHAPE_OF_HUB_MODEL, shape
from packing.cli import app
from packing.core.errors import PackingError
from packing.reports.terminal import show
from tests.formats.chats import TEMPLATES, TOKENS, exchange, jsonl
from tests.model.tiny import tiny_config
from tests.support import ROOT, config_of, sentences, spec_of, steps_of

_FOR_A_CPU = ("demo", "vision")
RECIPES = [e for e in sorted(ROOT.glob("jobs/*.yaml")) if "\nmodel:" in e.read_text() and e.stem not in _FOR_A_CPU]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
@pytest.mark.extended
def test_each_recipe_fits_the_hardware_that_its_comment_names(model, corpus, tmp_path, recipe):
    """The memory is that of full packs, so any data will do."""
    tree = yaml.safe_load(recipe.read_text())
    (hardware,) = re.findall(rf"^# .*packing plan jobs/{recipe.name} (.*)$", recipe.read_text(), re.MULTILINE)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    shape(SHAPE_OF_HUB_MODEL[tree["model"]["name"]], **rope).save_pretrained(tmp_path)
    local = [f"model.name={tmp_path}", f"model.tokenizer={model}", f"data.sources=[{corpus}]"]
    if tree["train"].get("objective"):
        rows = [{"prompt": text, "chosen": " a", "rejected": " the"} for text in sentences(99)]
        local.append(f"data.sources=[{jsonl(tmp_path / 'pairs.jsonl', rows)}]")
    done = CliRunner().invoke(app, ["plan", str(recipe), *local, *hardware.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["fits"] and found["peak_memory_bytes"] <= 0.8 * found["gpu_memory_bytes"]
    assert found["settings"]["compile"] is True and found["counts"]["host_waits"] == 1 and found["modelled"]


@pytest.mark.slow
def test_a_plan_is_of_the_users_own_packs_and_says_everywhere_that_it_is_modelled(model, tmp_path, capsys):
    tiny_config("llama", vocab_size=320).save_pretrained(tmp_path / "<b>")  # no weights
    chats = jsonl(tmp_path / "a.jsonl", [{"messages": exchange(text, "a bird")} for text in sentences(400, longest=4)])
    names = {"name": str(tmp_path / "<b>"), "tokenizer": str(model), "add_tokens": TOKENS}
    train = {"packs_per_step": 3, "max_steps": 1000, "compile": False}
    config = config_of(names, chats, chat_template=str(TEMPLATES / "phi3.jinja"), train=train)
    found = packing.plan(config, gpu="h100", gpus=2)
    assert found["step_tokens"] in [step.info.tokens for step in steps_of(spec_of(config), 3)]
    assert found["tokens_per_s_per_gpu"] == pytest.approx(found["step_tokens"] / sum(found["time_s"].values()) / 2)
    assert found["hours"] == pytest.approx(1000 * found["step_s"] / 3600) and found["fewest_gpus"] == 1
    slow, fast = found["tokens_per_s_per_gpu_range"]
    assert slow < found["tokens_per_s_per_gpu"] < fast and "GPUs are idle" in found["warnings"][0]
    show(found.page, found)
    page = found._repr_html_()
    assert all("modelled" in each for each in (capsys.readouterr().out, page, json.dumps(found))) and "<b>" not in page


@pytest.mark.parametrize(
    ("options", "override", "message"),
    [
        ({"gpu": "H10"}, "data.seed=0", "--gpu should be one of .* Did you mean 'H100'"),
        ({"gpus": 0}, "data.seed=0", "--gpus should be a number from 1"),
        ({"gpus": 3}, "train.sequence_parallel=2", "train.sequence_parallel=2 needs --gpus to divide by it"),
        ({"gpus": 2}, "train.expert_parallel=2", "needs stacked experts"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(model, corpus, options, override, message):
    with pytest.raises(PackingError, match=message):
        packing.plan(config_of(model, corpus), override, **options)
