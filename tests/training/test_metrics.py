"""What a run writes down about itself."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import packing
from tests.training.ranks import Run

pytestmark = pytest.mark.slow


def test_metrics_hold_utilisation_and_memory_and_the_config_is_saved(config, model, tmp_path):
    run = Run(config, tmp_path, "train.peak_flops=1e9")
    line = run.metrics[-1]
    rule_of_thumb_flops = 6 * AutoModelForCausalLM.from_pretrained(model).num_parameters() * line["tokens"]
    assert 0.5 < line["mfu"] * 1e9 * line["step_s"] / rule_of_thumb_flops < 1.5
    assert line["peak_memory_bytes"] > 1e8
    assert line["imbalance"] == pytest.approx(1)
    assert packing.load_config(tmp_path / "resolved.yaml") == run.job.config
    assert json.loads((tmp_path / "run.json").read_text())["versions"]["torch"].startswith(torch.__version__[:4])
