"""The recipes in jobs/, with a tiny model in place of theirs."""

import json
import re
import runpy
import subprocess
import sys

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, GenerationConfig

import packing
from tests.formats.chats import TEMPLATES, TOKENS
from tests.support import ROOT
from tests.training.ranks import Run

pytestmark = pytest.mark.slow

VISION = ROOT / "jobs/vision.yaml"
VISION_DATA = ROOT / "jobs/vision_data.py"


@pytest.mark.parametrize("recipe", ["pretrain", "chat", "full_8b", "lora", "long_context", "dpo", "reward", "kto"])
def test_each_recipe_runs_with_a_tiny_model(model, corpus, chat_file, tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    tree = yaml.safe_load((ROOT / f"jobs/{recipe}.yaml").read_text())
    packing.load_config(tree)  # it is valid as it stands

    def with_our_data(source):
        path = chat_file if source == "data/chats" else str(corpus)
        return source | {"path": path} if isinstance(source, dict) else path

    tree["model"] |= {"name": str(model), "add_tokens": TOKENS}
    tree["data"] |= {"chat_template": str(TEMPLATES / "phi3.jinja"), "seq_len": 64}
    tree["data"]["sources"] = [with_our_data(source) for source in tree["data"]["sources"]]
    tree["train"] |= {"packs_per_step": 4, "max_steps": 3}
    if recipe in ("dpo", "reward", "kto"):
        subprocess.run([sys.executable, ROOT / "jobs/dpo_data.py", "pairs.jsonl"], check=True)
        tree["data"] |= {"sources": ["pairs.jsonl"], "seq_len": 1024}
    if "holdout" in tree["data"]:
        tree["data"]["holdout"] = 0.1
    if "sequence_parallel" in tree["train"]:
        tree["train"]["sequence_parallel"] = 2

    run = Run(tree, tmp_path / "run", ranks=2)
    assert run["step"] == [1, 2, 3]
    assert run["skipped_steps"] == [0, 0, 0]


@pytest.fixture
def shapes(tmp_path, monkeypatch):
    """The folder of the vision recipe's data, where the recipe looks for it."""
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, VISION_DATA, "runs/demo-data/shapes"], check=True)
    return tmp_path / "runs/demo-data/shapes"


def test_the_vision_recipe_fits_the_gpu_that_it_names(shapes, forked_planner):
    assert packing.plan(VISION, gpu="L40S", gpus=1)["fits"]


def save_narrow_copy(name, folder):
    """Save a checkpoint's own processor, tokenizer and template, with a few narrow random layers for its weights."""
    config = AutoConfig.from_pretrained(name)
    narrow = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config.vision_config.update(narrow)
    config.text_config.update(narrow | {"num_key_value_heads": 1, "head_dim": 32})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoProcessor.from_pretrained(name).save_pretrained(folder)
    GenerationConfig.from_pretrained(name).save_pretrained(folder)


def test_the_vision_recipe_teaches_smolvlm_to_tell_pictures_apart_and_its_export_answers(shapes, tmp_path):
    save_narrow_copy(yaml.safe_load(VISION.read_text())["model"]["name"], tmp_path / "base")
    rows = [json.loads(line) for line in (shapes / "rows.jsonl").read_text().splitlines()]
    rows = [row for row in rows if len(row["images"]) == 1][:2]
    (shapes / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    memorise = ("data.holdout=0", f"data.eval=[{shapes}]", "train.max_steps=60", "train.lr=1e-2")
    run = Run(VISION, tmp_path / "run", f"model.name={tmp_path / 'base'}", "model.dtype=float32", *memorise)
    assert run["eval_loss"][-1] < run["initial_eval_loss"][0] / 10

    exported = packing.export(run.folder, out=tmp_path / "out")
    processor = AutoProcessor.from_pretrained(exported)
    model = AutoModelForImageTextToText.from_pretrained(exported)

    def answer_to(picture):
        question = [{"type": "image", "path": str(shapes / picture)}, {"type": "text", "text": "What do you see?"}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": question}], **options)
        output = model.generate(**inputs, max_new_tokens=30)
        return processor.decode(output[0, inputs["input_ids"].shape[1] :]).strip()

    expected = [f"{row['messages'][1]['content']}<end_of_utterance>" for row in rows]
    assert expected[0] != expected[1]  # and the questions are the same, so only the pictures tell them apart
    assert [answer_to(row["images"][0]) for row in rows] == expected


def test_the_grpo_loop_runs_and_holds_out_pairs_that_it_never_trains_on(chat_model, tmp_path, capsys):
    script = runpy.run_path(str(ROOT / "jobs/grpo.py"))
    questions = [problem["messages"][-1]["content"] for problem in script["make_problems"]()]
    pairs = [frozenset(re.findall(r"\d+", question)) for question in questions]
    assert len(set(pairs)) == len(pairs)
    assert frozenset(re.findall(r"\d+", script["OPENING"][1]["content"])) not in pairs[: script["HELD_OUT_PROMPTS"]]

    script["main"](steps=2, out=str(tmp_path), overrides=[f"model.name={chat_model}"])
    printed = capsys.readouterr().out
    assert (printed.count("held-out reward"), printed.count("computed")) == (2, 2)
    assert (tmp_path / "model.safetensors").exists()
