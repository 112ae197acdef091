"""The allocator's settings and its limit, on torch's real allocator. Each case needs a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.standin, pytest.mark.no_values]
SCRIPT = """
import json, torch
from packing.engine import allocator

gpu = torch.device("cuda", 0)
allocator.use_expandable_segments(gpu)

def fits(size):
    try:
        torch.empty(int(size), dtype=torch.uint8, device=gpu)
    except torch.OutOfMemoryError:
        return False
    return True

def most_that_fits():
    return next(size for size in range(17_000_000_000, 0, -50_000_000) if fits(size))

outcome = {"expandable": allocator.has_expandable_segments(gpu)}
with allocator.with_memory_to_spare(gpu):
    outcome["in_trial"] = most_that_fits()
outcome["in_a_step"] = most_that_fits()
outcome["left_free"] = torch.cuda.mem_get_info()[0]
outcome["max_split_size"] = torch.cuda.memory_stats()["max_split_size"]
print(json.dumps(outcome))
"""


def allocate(**variables):
    env = os.environ | {"STANDIN_GPU": "T4"} | variables
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, env=env))


def test_steps_have_more_memory_than_the_trial_and_leave_some_to_the_libraries():
    outcome = allocate(PYTORCH_ALLOC_CONF="max_split_size_mb:512")
    assert outcome["expandable"]
    assert outcome["max_split_size"] == 512 << 20  # the user's other settings stay
    assert 14.8e9 < outcome["in_trial"] < outcome["in_a_step"]
    assert outcome["left_free"] >= 0.5e9


@pytest.mark.parametrize(
    "variables", [{"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, {"STANDIN_NO_VIRTUAL_MEMORY": "1"}]
)
def test_segments_stay_fixed_if_the_user_says_so_or_the_driver_cannot_grow_them(variables):
    outcome = allocate(**variables)
    assert not outcome["expandable"]
    assert outcome["in_a_step"] > 14.8e9
