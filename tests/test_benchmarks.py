import json
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_the_gpu_benchmark_runs_on_a_bare_host_and_its_contenders_do_the_same_maths(tmp_path):
    code = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "fastokens", "trl", "datasets"]))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
    options = ["--toy", "--no-compile", "--runs=1", f"--out={tmp_path / 'out.json'}"]
    subprocess.run([sys.executable, "-c", code, *options], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out.json").read_text())
    assert {"packing", "padded", "transformers, sdpa"} <= results["chats"].keys()
    for kind in ("chats", "text"):
        losses = [figures["loss"]["median"] for figures in results[kind].values()]
        assert losses == pytest.approx([losses[0]] * len(losses), abs=1e-3)
