import json
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_the_gpu_benchmark_runs_on_a_bare_host_and_its_contenders_do_the_same_maths(tmp_path):
    code = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "fastokens", "trl", "datasets"]))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
    options = ["chats", "--toy", f"--out={tmp_path / 'out.json'}"]
    subprocess.run([sys.executable, "-c", code, *options], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out.json").read_text())
    rows = results["chats"]
    assert rows.keys() == {"auto", "eager", "padded", "transformers, sdpa"}
    assert rows["auto"]["planned_gb"] > 0
    losses = {label: row["loss"] for label, row in rows.items()}
    assert losses == pytest.approx(dict.fromkeys(rows, losses["padded"]), abs=1e-3)
