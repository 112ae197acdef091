"""How much host memory offloading may take."""

import pytest
import torch

from benchmarks.shapes import shape
from packing.core.errors import PackingError
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings
from packing.planner import host_memory
from packing.planner.gpus import GPUS
from packing.planner.host_memory import HostMemory, available_bytes
from packing.planner.timeline import Kernel, Span, Timeline
from packing.planner.timing import estimate_step
from packing.planner.tuning import tune
from tests.engine.steps import SFT

V2_FILES = {"job/memory.max": 5000, "job/memory.current": 3000, "job/memory.stat": "anon 7\ninactive_file 500\n"}
V1_FILES = {"memory/memory.limit_in_bytes": 4000, "memory/memory.usage_in_bytes": 1000}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/job/task", {**V2_FILES, "job/task/memory.max": "max", "job/task/memory.current": 1}, 2500),
        ("3:cpu:/other\n2:memory:/docker/abc", V1_FILES, 3000),
        ("0::/", {}, 10240),
    ],
    ids=["a parent's limit", "version 1, in a container", "no limit"],
)
def test_the_tightest_limit_counts(tmp_path, groups, files, expected):
    files = {**files, "self/cgroup": groups, "meminfo": "MemTotal: 99 kB\nMemAvailable:   10 kB\n"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert available_bytes(proc=tmp_path, mount=tmp_path) == expected


def test_a_nodes_ranks_share_its_memory():
    HostMemory(available=100 * 10**9, ranks=1).require(20 * 10**9)
    with pytest.raises(PackingError, match=r"needs 160.0 GB .*20.0 for each of a node's 8 workers.* 100.0 GB"):
        HostMemory(available=100 * 10**9, ranks=8).require(20 * 10**9)


def test_offloading_is_refused_before_any_weight_is_made(alone, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 64 * 10**9)
    asked = EngineSettings(400_000, offload=True)
    with pytest.raises(PackingError, match=r"train.offload=true needs 21\d.\d GB of host memory.* 64.0 GB"):
        tune(Blueprint(shape("Llama-3-8B")), asked, "bfloat16", torch.device("cpu"), print, None, SFT)


@pytest.mark.parametrize(("layer_s", "waiting_s"), [(0.25, 0.75), (2, 0)])
def test_a_copy_hides_behind_its_layer_as_far_as_it_can(layer_s, waiting_s):
    gpu = GPUS["H100"]
    copy = Kernel("offload", bytes=0.8 * gpu.host_link)  # a second
    work = Kernel("other_kernels", bytes=layer_s * 0.8 * gpu.bandwidth)
    timeline = Timeline(0, [[Span("forward", kernels=[copy, work])]], Span("optimizer"))
    assert estimate_step(timeline, gpu, 0.5).seconds["offload"] == pytest.approx(waiting_s, abs=1e-3)
