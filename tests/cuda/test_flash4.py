"""The real flash-attn 4, as far as it goes without running a kernel. See flash4_builds.py."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.standin, pytest.mark.no_values]


def builds(card, architecture, *options, **settings):
    env = os.environ | {"STANDIN_GPU": card, "CUTE_DSL_ARCH": architecture} | settings
    command = [sys.executable, "-W", "ignore", "-m", "tests.cuda.flash4_builds", *options]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=env))


def test_hopper_builds_its_kernels_at_the_first_call_and_the_next_run_finds_them_on_disk(tmp_path):
    first_run = builds("H100", "sm_90a", FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=str(tmp_path))
    assert first_run["first"] > 0 and first_run["later"] == []
    assert builds("H100", "sm_90a", FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=str(tmp_path)) == {"first": 0, "later": []}


@pytest.mark.parametrize(("card", "architecture"), [("H100", "sm_90a"), ("B200", "sm_100a")])
def test_no_shape_of_any_model_needs_a_kernel_that_the_first_call_has_not_built(card, architecture):
    counted = builds(card, architecture, "--count-only", FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0")
    assert counted["first"] > 0 and counted["later"] == []
