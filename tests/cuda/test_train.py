"""`packing train` on stand-in GPUs, from Ray Data to the export. A run takes minutes, so each tests several things.

A run is given only the keys that ask for its features. The precision, the attention back end, compilation and the
other `auto` settings are left to their defaults.
"""

import ast
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml
from huggingface_hub import snapshot_download

from tests.cuda.runs import FALLBACKS, assert_like_the_cpu, command, train_on_gpus
from tests.model.tiny import tiny_model
from tests.pictures import chats, write_chats
from tests.support import ROOT, config_of, sentences, write
from tests.training.ranks import weights_of

pytestmark = [pytest.mark.standin, pytest.mark.timeout(900)]
SIZES = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.05}
LORA_B = r"^model/.*lora_B"  # these start at zero
STEPS = {"packs_per_step": 4, "max_steps": 4, "lr": 3e-3, "warmup": 0}


@pytest.fixture
def saved(model, tmp_path):
    """A function that saves a model with a tokenizer, in bfloat16 as the hub's are, and returns the folder."""

    def save(weights):
        folder = shutil.copytree(model, tmp_path / "base")
        weights.bfloat16().save_pretrained(folder)
        return str(folder)

    return save


def assert_compiled_in_bfloat16(run):
    assert "computing in bfloat16" in run.output and "Attention: torch_varlen" in run.output
    graphs = run["compiled_graphs"]
    assert "Compiled graphs: " in run.output and graphs[0] > 0
    assert set(graphs) == {graphs[0]}, "a step had to compile again"


def adapter_weights(run_folder):
    """Join the adapters' B matrices, of a run's newest checkpoint, into one vector."""
    weights = weights_of(run_folder)
    return torch.cat([weights[name].flatten() for name in sorted(weights) if re.search(LORA_B, name)])


def strings_in_code(file):
    """List a Python file's strings and parts of f-strings, without its docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


def test_the_demo_trains_a_real_model_on_real_text(tmp_path):
    config = yaml.safe_load((ROOT / "jobs/demo.yaml").read_text())
    snapshot_download(config["model"]["name"], allow_patterns=["*.json", "*.txt", "model.safetensors"])
    text = tmp_path / config["data"]["sources"][0]
    subprocess.run([sys.executable, ROOT / "jobs/demo_data.py", text], check=True)
    config["data"]["sources"] = [str(text)]
    # Casting the weights to bfloat16 hides most of such small updates. After two of them that alone can move the loss
    # by 0.1, in plain transformers too, so a third step could not be held to float32.
    config["train"]["max_steps"] = 2
    run = train_on_gpus(config, tmp_path)
    assert_compiled_in_bfloat16(run)
    assert_like_the_cpu(run, config)


def test_dpo_with_sharing_qlora_8_bit_adamw_and_sequence_parallelism_on_two_gpus(saved, tmp_path):
    pairs = write(
        tmp_path / "pairs.parquet",
        prompt=sentences(200, longest=12),
        chosen=[" the cat" + " sat" * (row % 3) for row in range(200)],
        rejected=[" a dog" + " ran" * (row % 4) for row in range(200)],
    )
    model = {"name": saved(tiny_model("qwen3", **SIZES)), "quantize": "nf4", "lora": {"rank": 64}}
    train = STEPS | {"objective": "dpo", "optimizer": "adamw_8bit", "lr": 3e-4}
    config = config_of(model, pairs, seq_len=128, holdout=0.1, train=train)
    run = train_on_gpus(config, tmp_path, "train.sequence_parallel=2", "train.sharding=fsdp", gpus=2)
    assert_compiled_in_bfloat16(run)
    assert "Prefix sharing: on" in run.output and sum(run["computed_tokens"]) < 0.8 * sum(run["tokens"])
    assert_like_the_cpu(run, config)
    # The exports differ from the base mostly by its quantization, so the adapters are compared too.
    on_gpus = adapter_weights(run.folder)
    on_cpu = adapter_weights(tmp_path / "cpu")
    assert (on_gpus - on_cpu).norm() < 0.2 * on_cpu.norm()


def test_a_mixture_with_its_experts_split_over_two_gpus(saved, corpus, tmp_path):
    mixture = tiny_model("mixtral", **SIZES, router_aux_loss_coef=1e-3)
    config = config_of({"name": saved(mixture)}, corpus, train=STEPS)
    run = train_on_gpus(config, tmp_path, "train.expert_parallel=2", gpus=2)
    assert_compiled_in_bfloat16(run)
    assert_like_the_cpu(run, config)


def test_a_hybrid_with_images_and_lora_on_one_gpu_and_its_verification(vlm, tmp_path):
    model = {"name": str(vlm("Qwen3.5")), "lora": {"rank": 8}}
    rows = []
    for messages, pictures in chats(30):
        other_answer = {"role": "assistant", "content": [{"type": "text", "text": "a dog ran"}]}
        rows += [(messages, pictures), ([*messages[:-1], other_answer], pictures)]
    config = config_of(model, write_chats(tmp_path / "chats.parquet", rows), seq_len=256, train=STEPS)
    run = train_on_gpus(config, tmp_path, "train.activation_checkpointing=true")
    assert_compiled_in_bfloat16(run)
    assert "Qwen3_5GatedDeltaNet run on groups" in run.output and "also with images" in run.output
    assert "Prefix sharing: on; Qwen3_5GatedDeltaNet passes a prefix's state" in run.output
    assert sum(run["computed_tokens"]) < sum(run["tokens"])
    assert_like_the_cpu(run, config)

    output = command("verify", config, tmp_path, "--json")
    verified = json.loads(output[output.index("{\n") :])
    assert (verified["device"], verified["dtype"], verified["failures"]) == ("cuda", "bfloat16", [])
    assert verified["images"]["images"] > 0
    assert "gradient" in verified["shared_prefixes"]


def test_muon_on_two_gpus_resumes_on_a_small_one_that_runs_out_of_memory(saved, corpus, tmp_path):
    """Of so small a card, cuBLAS and the allocator take more than the planner leaves. The resumed run is profiled."""
    model = {"name": saved(tiny_model("llama", **SIZES | {"vocab_size": 16384}))}
    train = STEPS | {"optimizer": "muon", "schedule": "constant", "packs_per_step": 8, "compile": False}
    config = config_of(model, corpus, seq_len=256, train=train)
    first = train_on_gpus(config, tmp_path, "train.max_steps=2", "train.sharding=ddp", gpus=2)
    assert re.search(r"Measured over 1 step: [\d,]+ tokens/s a GPU \(planned: [\d,]+\)", first.output)

    run = train_on_gpus(config, tmp_path, "train.profile=1", mib=188)
    assert "Resuming after step 2" in run.output and "Out of GPU memory. The workers start again" in run.output
    sizes = list(map(int, re.findall(r"Settings: .*train.forward_tokens=(\d+)", run.output)))
    assert sizes[-1] < sizes[0]
    assert '"gradient reduction"' in (run.folder / "profile" / "steps-4-4.pt.trace.json").read_text()
    assert_like_the_cpu(run, config)


def test_the_words_that_give_away_a_fallback_are_those_that_the_package_uses():
    messages = "\n".join(text for file in ROOT.glob("packing/**/*.py") for text in strings_in_code(file))
    assert [words for words in FALLBACKS if words not in messages] == []
