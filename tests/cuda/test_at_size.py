"""Each recipe on the card that it names, at the true size of its model. See at_size.py."""

import json
import os
import subprocess
import sys

import pytest

from packing.planner.gpus import named_gpu, usable_memory
from tests.cuda.at_size import Measurement, hardware_of
from tests.support import ROOT

pytestmark = [pytest.mark.standin, pytest.mark.no_values]
RECIPES = ("full_8b", "long_context", "qlora", "lora", "pretrain", "chat", "dpo", "distill")
# These are sized for two CPU cores. test_train.py runs the demo and images, and other files the objectives.
NOT_FOR_A_GPU = ("demo", "vision", "reward", "kto", "grpo")


def test_no_recipe_is_left_out():
    configs = {file.stem for file in ROOT.glob("jobs/*.yaml") if "\nmodel:" in file.read_text()}
    assert configs == {*RECIPES, *NOT_FOR_A_GPU}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_takes_the_memory_that_was_planned_waits_once_a_step_and_never_recompiles(name):
    recipe = ROOT / "jobs" / f"{name}.yaml"
    card, ranks = hardware_of(recipe)
    env = os.environ | {"STANDIN_GPU": card}
    output = subprocess.check_output([sys.executable, "-m", "tests.cuda.at_size", recipe], cwd=ROOT, env=env)
    measured = Measurement(**json.loads(output))
    sizes = " | ".join(f"{size / 1e9:.1f}" for size in (measured.planned_peak, measured.peak, measured.reserved))
    print(f"| `{name}` | {ranks} {card} | {sizes} | {measured.graphs} |")  # its row in docs/benchmarks.md
    print(measured)
    assert measured.planned_peak <= usable_memory(named_gpu(card).memory, ranks)  # so `plan` says that it fits
    assert measured.peak == pytest.approx(measured.planned_peak, rel=0.05)
    assert measured.worst_peak < 1.05 * measured.planned_peak
    assert set(measured.waits) == {1}
    assert 1 <= measured.graphs <= 2 and measured.recompiles == []
