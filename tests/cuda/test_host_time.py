"""The planner's count of launches, against the stand-in's. See host_time.py."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.standin, pytest.mark.no_values]


def test_the_planner_counts_the_launches_of_a_sharded_step():
    arguments = ["SmolLM2-135M", "--layers=4", "--ranks=8", "sharding=fsdp", "compile=false", "packs_per_step=64"]
    output = subprocess.check_output([sys.executable, "-m", "tests.cuda.host_time", *arguments], cwd=ROOT)
    figures = json.loads(output)
    assert figures["modelled_launches"] == pytest.approx(figures["launches"], rel=0.05)
