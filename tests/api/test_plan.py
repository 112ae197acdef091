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
from packing.reports.summaries import describe_plan
from packing.reports.terminal import show
from tests.formats.chats import TEMPLATES, TOKENS, exchange, jsonl
from tests.model.tiny import tiny_config
from tests.planner.broken_torch import MISSING, break_torch_for_the_planner
from tests.support import ROOT, config_of, sentences, spec_of, steps_of, write

# `auto` falls back on these, so a recipe fits if it does with them. Given, they spare the search and its compiling.
LIGHTEST_EAGER = ["train.compile=false", "train.activation_checkpointing=true", "train.forward_tokens=null"]


def plan_recipe(recipe, tokenizer, corpus, folder, overrides):
    """Run the `plan` command in a recipe's comment. The memory is that of full packs, so any data will do."""
    tree = yaml.safe_load(recipe.read_text())
    (hardware,) = re.findall(rf"^# .*packing plan jobs/{recipe.name} (.*)$", recipe.read_text(), re.MULTILINE)
    rope = {"rope_type": "default", "rope_theta": 1e6}
    shape(SHAPE_OF_HUB_MODEL[tree["model"]["name"]], rope_parameters=rope).save_pretrained(folder)
    if tree["train"].get("objective"):
        pairs = [{"prompt": text, "chosen": " a", "rejected": " the"} for text in sentences(99)]
        corpus = jsonl(folder / "pairs.jsonl", pairs)
    local = [f"model.name={folder}", f"model.tokenizer={tokenizer}", f"data.sources=[{corpus}]"]
    command = ["plan", str(recipe), *local, *overrides, *hardware.split(), "--json"]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_the_qlora_recipe_fits_the_hardware_that_its_comment_names(model, corpus, tmp_path, forked_planner):
    """tests/cuda/test_at_size.py plans every recipe, and then runs it on that hardware."""
    plan = plan_recipe(ROOT / "jobs/qlora.yaml", model, corpus, tmp_path, LIGHTEST_EAGER)
    assert plan["fits"]
    assert plan["counts"]["host_waits"] == 1


@pytest.mark.slow
def test_a_recipe_as_it_stands_is_compiled(model, corpus, tmp_path, forked_planner):
    plan = plan_recipe(ROOT / "jobs/dpo.yaml", model, corpus, tmp_path, overrides=[])
    assert plan["fits"]
    assert plan["settings"]["compile"] is True
    assert plan["counts"]["host_waits"] == 1


@pytest.mark.slow
def test_the_figures_of_an_8b_model_agree_with_arithmetic(model, tmp_path, forked_planner):
    """Each of 8 H100s gets one full pack of Llama 3 8B. No expected value comes from the plan."""
    shape("Llama-3-8B").save_pretrained(tmp_path)
    rows = write(tmp_path / "rows.parquet", input_ids=[[3 + row] * 8192 for row in range(8)])
    train = {"packs_per_step": 8, "epochs": 1000}
    config = config_of({"name": str(tmp_path), "tokenizer": str(model)}, rows, seq_len=8192, train=train)
    plan = packing.plan(config, *LIGHTEST_EAGER, "train.activation_checkpointing=false", gpu="H100", gpus=8)
    assert (plan["steps"], plan["step_tokens"]) == (1000, 65536)

    matmul_weights = 7.505e9  # all but the embedding
    matmul_s = 6 * matmul_weights * 8192 / 650e12
    attention_s = 14 * 32 * 4096 * 8192**2 / 2 / 494.5e12  # flash-attn 4, also where it is not installed
    assert plan["time_s"]["products"] == pytest.approx(matmul_s, rel=0.01)
    assert plan["time_s"]["attention"] == pytest.approx(attention_s, rel=0.01)

    # The other kernels and the waits add to those, but less than as much again.
    least_s = matmul_s + attention_s
    assert least_s < plan["step_s"] < 1.8 * least_s
    assert 8192 / (1.8 * least_s) < plan["tokens_per_s_per_gpu"] < 8192 / least_s
    assert least_s / 3.6 < plan["hours"] < 1.8 * least_s / 3.6
    flops_per_token = 6 * matmul_weights + 6 * 32 * 4096 * 8192  # as in PaLM's MFU, with causal attention
    assert plan["mfu"] == pytest.approx(plan["tokens_per_s_per_gpu"] * flops_per_token / 989e12, rel=0.01)
    weights_and_moments = 12 * 8.03e9 / 8
    mlp_activations = 32 * 8192 * 3 * 14336 * 2
    assert plan["peak_memory_bytes"] > weights_and_moments + mlp_activations
    assert "Bound by the host" not in " ".join(describe_plan(plan))


@pytest.mark.slow
def test_a_plan_is_of_the_users_own_packs_and_says_everywhere_that_it_is_modelled(
    model, tmp_path, capsys, forked_planner
):
    tiny_config("llama", vocab_size=320).save_pretrained(tmp_path / "<b>")  # no weights
    chats = jsonl(tmp_path / "a.jsonl", [{"messages": exchange(text, "a bird")} for text in sentences(400, longest=4)])
    names = {"name": str(tmp_path / "<b>"), "tokenizer": str(model), "add_tokens": TOKENS}
    train = {"packs_per_step": 3, "max_steps": 1000, "compile": False}
    config = config_of(names, chats, chat_template=str(TEMPLATES / "phi3.jinja"), train=train)
    plan = packing.plan(config, gpu="h100", gpus=2)

    assert plan["step_tokens"] in [step.info.tokens for step in steps_of(spec_of(config), 3)]
    assert (plan["steps"], plan["fewest_gpus"]) == (1000, 1)
    assert "GPUs are idle" in plan["warnings"][0]
    for key in ("tokens_per_s_per_gpu", "hours"):
        low, high = plan[f"{key}_range"]
        assert low < plan[key] < high

    show(plan.page, plan)
    assert "modelled" in capsys.readouterr().out
    assert "modelled" in plan["note"]
    assert "modelled" in plan._repr_html_()
    assert "<b>" not in plan._repr_html_()

    # So tiny a model's kernels are far shorter than their launches.
    pattern = r"Bound by the host: .* for (\d+)% of a step\. Try train\.compile=true, or more tokens in a pass"
    (percent,) = re.findall(pattern, plan._repr_html_())
    assert 50 < int(percent) < 100
    compiled = {**plan, "settings": plan["settings"] | {"compile": True}}
    assert "Try more tokens in a pass" in " ".join(describe_plan(compiled))


@pytest.mark.slow
def test_without_a_private_name_of_torch_the_error_says_which(model, corpus, tmp_path, monkeypatch):
    break_torch_for_the_planner(monkeypatch, tmp_path)
    with pytest.raises(
        PackingError, match=f"Could not estimate memory: The installed torch has no {MISSING}.* Upgrade"
    ):
        packing.plan(config_of(model, corpus))


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"gpu": "H10"}, [], "--gpu should be one of .* Did you mean 'H100'"),
        ({"gpus": 0}, [], "--gpus should be a number from 1"),
        ({"gpus": 3}, ["train.sequence_parallel=2"], "train.sequence_parallel=2 needs --gpus to divide by it"),
        ({"gpus": 2}, ["train.expert_parallel=2"], "needs stacked experts"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(model, corpus, forked_planner, options, overrides, message):
    with pytest.raises(PackingError, match=message):
        packing.plan(config_of(model, corpus), *overrides, **options)
