"""How much of a short fine-tune of SmolLM2 is left when a second run quantizes its export to NF4."""

import torch
from transformers import AutoModelForCausalLM

import packing
from benchmarks import corpora
from benchmarks.common import MODEL, packing_command, run_command, take_turns
from packing.api.load_config import load_config
from packing.model.weights.quantized import quantizable_layers, round_to_nf4
from packing.training.job.lora import choose_adapter

FIRST_STAGES = {
    "qlora": ({"lora": {}, "quantize": "nf4"}, 2e-4),
    "lora": ({"lora": {}}, 2e-4),
    "full": ({}, 2e-5),
}


def train(kind, scratch):
    """Train for ten steps on GSM8K, unless that has been done, and return the run's folder."""
    settings, learning_rate = FIRST_STAGES[kind]
    folder = scratch / f"first-{kind}"
    config = {
        "model": {"name": MODEL, "dtype": "float32", **settings},
        "data": {"sources": [corpora.gsm8k(scratch, 200)], "seq_len": 320, "overlong": "drop"},
        "train": {"packs_per_step": 1, "max_steps": 10, "lr": learning_rate, "warmup": 0},
        "run": {"dir": folder},
    }
    if not (folder / "model/config.json").exists():
        run_command(packing_command("train", config, scratch))
    return folder


def weights_of(name, passes=0):
    """Every tenth linear layer's weights in one float64 vector, rounded by this many passes of NF4."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto").requires_grad_(False)
    weights = []
    for layer_name, layer_format in list(quantizable_layers(model, passes).items())[::10]:
        layer = model.get_submodule(layer_name)
        weights.append(round_to_nf4(layer, layer.weight, layer_format) if passes else layer.weight)
    return torch.cat([weight.flatten().double() for weight in weights])


def passes_chosen_for(name):
    config = load_config({"model": {"name": str(name), "lora": {}, "quantize": "nf4"}, "data": {"sources": ["none"]}})
    return choose_adapter(config).nf4_passes


def measure(export, start, rounded_base):
    """`start` is the weights that the update was added to, and `rounded_base` is what NF4 makes of the base's."""
    update = weights_of(export) - start
    (export / "packing.json").unlink(missing_ok=True)  # so that the choice is made from the weights alone
    chosen = passes_chosen_for(export)
    figures = {"update_size": (update.norm() / start.norm()).item(), "passes_chosen": chosen}
    for passes in sorted({1, chosen}):
        change = weights_of(export, passes) - rounded_base
        figures[f"kept_by_{passes}_passes"] = (change @ update / update.square().sum()).item()
    return figures


def quantized_again(runs, scratch):
    base = weights_of(MODEL)
    rounded = weights_of(MODEL, passes=1)
    qlora = train("qlora", scratch)
    into_original = scratch / "into-original"
    packing.export(qlora, out=into_original, into_original=True)
    contenders = {
        "QLoRA": lambda: measure(qlora / "model", rounded, rounded),
        "QLoRA, into the original": lambda: measure(into_original, base, rounded),
        "LoRA": lambda: measure(train("lora", scratch) / "model", base, rounded),
        "full": lambda: measure(train("full", scratch) / "model", base, rounded),
    }
    return take_turns(contenders, runs=1)  # nothing here is timed
