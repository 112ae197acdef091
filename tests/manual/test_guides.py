"""Each guide, followed from top to bottom with a tiny model and a few steps."""

import json
import math
import re
import runpy
import sys

import pytest
from ray.scripts.scripts import cli as ray_cli
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.manual import like_vllm
from tests.manual.guides import GUIDES_MODEL, follow, train_on_a_forked_rank
from tests.support import sentences, write

pytestmark = pytest.mark.slow

FEW_STEPS = ["train.max_steps=3", "model.dtype=float32"]
# Given these, `plan` has nothing to search for and nothing to compile.
QUICK_PLAN = ["train.compile=false", "train.activation_checkpointing=false", "train.forward_tokens=null"]


def metrics_of(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def test_the_guide_to_chats_gives_a_model_and_an_adapter(chat_model, empty_folder, forked_planner, monkeypatch):
    train_on_a_forked_rank(monkeypatch)
    outputs = follow("chats.md", replace={GUIDES_MODEL: chat_model}, overrides=FEW_STEPS + QUICK_PLAN)

    assert re.search(r"⟦ ?Aye, that be \d+!</s>⟧", outputs["packing inspect chat.yaml"])
    assert "Fits" in outputs["packing plan chat.yaml --gpu L4"]
    assert "eval_loss" in metrics_of(empty_folder / "runs/chat")[-1]
    assert (empty_folder / "report.html").exists()
    assert (empty_folder / "runs/chat-lora/adapter/adapter_model.safetensors").exists()
    AutoModelForCausalLM.from_pretrained("runs/chat-lora/model")


def test_the_guide_to_preferences_trains_with_each_objective(chat_model, empty_folder, monkeypatch):
    train_on_a_forked_rank(monkeypatch)
    outputs = follow("preferences.md", replace={GUIDES_MODEL: chat_model}, overrides=FEW_STEPS)

    printed = {name: float(value) for name, value in re.findall(r"^(.+): (\S+)$", outputs["python"], re.MULTILINE)}
    assert printed["first loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert printed["eval_reward_accuracy"] > 0.5
    assert printed["eval_reward_margin"] > 0
    for objective in ("dpo", "orpo", "kto"):
        AutoModelForCausalLM.from_pretrained(f"runs/{objective}/model")
    assert AutoModelForSequenceClassification.from_pretrained("runs/reward/model").num_labels == 1


def test_the_guide_to_rl_trains_with_its_own_sampler_and_with_another(chat_model, empty_folder, monkeypatch, capsys):
    """The tiny model is never right, so the reward is one that differs between its answers."""
    monkeypatch.syspath_prepend(empty_folder)
    for name in ("vllm", "vllm.lora", "vllm.lora.request"):
        monkeypatch.setitem(sys.modules, name, like_vllm)
    small = {"range(20)": "range(3)", "training, 8": "training, 2", '"lr": 1e-4': '"lr": 1e-2, "epsilon": 1e-3'}
    small |= {'text == problem["answer"]': "len(text)", '"model": {': '"model": {"dtype": "float32", '}
    outputs = follow("rl.md", replace={GUIDES_MODEL: chat_model, **small})
    runpy.run_path("loop_with_vllm.py", run_name="__main__")
    del sys.modules["task"]

    assert re.search(r"step 2: reward [1-9].*\nheld-out reward: [1-9]", outputs["python loop.py"])
    trained = AutoModelForCausalLM.from_pretrained("model").lm_head.weight
    assert not trained.equal(AutoModelForCausalLM.from_pretrained(chat_model).lm_head.weight)
    # At so narrow a bound, any step's sampler would be clipped if it had the adapter of the step before.
    assert re.findall(r"clipped (\S+)", capsys.readouterr().out) == ["0.000"] * 3
    assert all(tensor.any() for tensor in load_file("adapter/adapter_model.safetensors").values())


def test_the_guide_to_pretraining_checks_a_cluster_and_trains_on_it(cluster, model, empty_folder, forked_planner):
    """The tests' Ray stands for the reader's. So the commands that would start one are only parsed, by Ray itself."""

    def parse_ray_command(name, *arguments):
        ray_cli.commands[name].make_context(name, list(arguments))

    for seed, source in enumerate(["web", "code"]):
        write(empty_folder / f"data/{source}/0.parquet", text=sentences(300, seed=seed))
    small = ["train.workers=2", "train.packs_per_step=4", "data.seq_len=64", "data.holdout=0.1", "data.actors=1"]
    outputs = follow(
        "pretraining.md",
        replace={GUIDES_MODEL: model},
        overrides=FEW_STEPS + QUICK_PLAN + small,
        programs={"ray": parse_ray_command, "export": lambda variable: None},
    )

    assert "2 × H100" in outputs["packing plan pretrain.yaml --gpu H100"]
    assert "all-reduce" in outputs["packing verify pretrain.yaml --cluster"].lower()
    assert "0.parquet" in outputs["packing trace runs/pretrain 2"]
    assert metrics_of(empty_folder / "runs/pretrain")[-1]["source_tokens"].keys() == {"web", "code"}
    AutoModelForCausalLM.from_pretrained("runs/pretrain/model")
