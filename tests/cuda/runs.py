"""Running the installed command on stand-in GPUs, and holding the run to the same one on a CPU."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import packing
from packing.checkpoint.metrics_log import read_metrics
from packing.model.weights.load import model_class
from packing.storage.location import Location
from tests.processes import Command
from tests.training.ranks import Run

INSTALLED = [str(Path(sys.executable).with_name("packing"))]
# What a run says when it leaves its fast path.
FALLBACKS = (
    "compilation failed",
    "graph break",
    "compile again",
    "runs eagerly",
    "Could not estimate memory",
    "could not compare",
)


def command(verb, config, folder, *arguments, gpus=1, **standin):
    """Run `packing VERB` with the hub offline, and return its output. A keyword such as `mib` sets STANDIN_MIB."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "STANDIN_COUNT": str(gpus)}
    env |= {f"STANDIN_{name.upper()}": str(value) for name, value in standin.items()}
    with Command(folder, verb, config, *arguments, env=env, program=INSTALLED) as running:
        status = running.wait()
    print(running.output)
    assert status == 0
    return running.output


@dataclass
class GpuRun:
    folder: Path
    output: str

    def __getitem__(self, key):
        """Return a metric's value at each step."""
        values = [line[key] for line in read_metrics(Location.of(str(self.folder)))]
        assert values, f"the run in {self.folder} logged no step"
        return values


def train_on_gpus(config, folder, *overrides, gpus=1, **standin):
    """Train, and check that the run kept to its fast path. No failure is retried, so none can hide."""
    settings = (f"run.dir={folder / 'gpu'}", "run.max_failures=0", *overrides)
    output = command("train", config, folder, *settings, gpus=gpus, **standin)
    assert f"Workers: {gpus} on cuda" in output
    assert [words for words in FALLBACKS if words in output] == []
    return GpuRun(folder / "gpu", output)


def assert_like_the_cpu(run, config, *overrides):
    """Check the batches, losses and trained model against one CPU worker in float32, eager and with no sharing."""
    plain = ("model.dtype=float32", "train.share_prefixes=false", *overrides)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        on_cpu = Run(config, run.folder.with_name("cpu"), *plain)
    assert run["batch_digest"] == on_cpu["batch_digest"]
    assert run["loss"] == pytest.approx(on_cpu["loss"], abs=3e-2)  # as `verify` allows in bfloat16
    assert run["grad_norm"] == pytest.approx(on_cpu["grad_norm"], rel=0.1)

    base = log_probs_of(config["model"]["name"])
    expected = log_probs_of(packing.export(on_cpu.folder, out=on_cpu.folder / "exported"))
    exported = log_probs_of(run.folder / "model")
    error = ((exported - expected).norm() / (expected - base).norm()).item()
    print(f"The export is {error:.1%} of the way from the CPU's back to the base.")
    assert error < 0.2


@torch.no_grad()
def log_probs_of(name):
    """Return the log-probabilities that plain transformers gives a saved model on some fixed ids."""
    named_class = model_class(AutoConfig.from_pretrained(name), named_class=True)
    model = named_class.from_pretrained(name, dtype=torch.float32)
    return model(input_ids=torch.arange(200, 264)[None]).logits.log_softmax(-1)
