"""`ray job submit` on clusters of real Ray processes."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config

from packing.api.load_config import load_config
from packing.checkpoint.metrics_log import read_metrics
from packing.storage.location import Location
from tests.processes import alive
from tests.runtime.nodes import JOIN, Cluster, kill_tree
from tests.support import ROOT, config_of, spec_of, steps_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TOKEN = "hf_" + "secret" * 5


def assert_unbroken(config, folder, steps):
    """The run has trained on just the first `steps` of its stream, each once."""
    stream = islice(steps_of(spec_of(config), config.train.packs_per_step, None), steps)
    trained = [(line["step"], line["batch_digest"]) for line in read_metrics(Location.of(folder))]
    assert trained == [(step.info.number, step.info.digest) for step in stream] and len(trained) == steps


def test_a_recipe_spans_nodes_outlives_one_and_resumes_after_a_stop(model, corpus, tmp_path):
    run_dir = tmp_path / "run"
    overrides = [
        *(f"model.name={model}", f"data.sources=[{corpus}]", "data.seq_len=64", "data.actors=1"),
        *("train.workers=2", "train.cpus_per_worker=2", "train.packs_per_step=3", "train.max_steps=1000000"),
        *("train.sharding=fsdp", "train.peak_flops=1e15"),  # so that the network is too slow
        *(f"run.dir={run_dir}", "run.checkpoint_every=1000000"),
    ]
    command = ("python", "jobs/train.py", "jobs/lora.yaml", *overrides)

    def count_steps():
        metrics = run_dir / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def count_workers(node):
        return len(alive(node.children(recursive=True), "ray::RayTrainWorker"))

    with Cluster() as cluster:
        cluster.start_head(HF_TOKEN=TOKEN)
        cluster.submit("first", *command)
        cluster.until(lambda: "for another to join" in cluster.log("first"), "first")
        nodes = [cluster.start_node(cpus=3) for _ in range(2)]
        cluster.until(lambda: count_steps() > 3, "first")
        assert [count_workers(node) for node in nodes] == [1, 1]
        (upload,) = cluster.folder.glob("ray/session_latest/runtime_resources/working_dir_files/*/packing/stream")
        assert not {".venv", "tests", ".git", "runs"} & {entry.name for entry in upload.parents[1].iterdir()}

        cluster.drain(nodes[1])
        cluster.until(lambda: list(run_dir.glob("checkpoints/*/checkpoint.json")), "first")  # nothing else saves
        kill_tree(nodes[1])
        cluster.start_node(cpus=3)
        cluster.until(lambda: "Resuming after step" in cluster.log("first"), "first")
        steps_at_resume = count_steps()
        cluster.until(lambda: count_steps() > steps_at_resume + 3, "first")
        cluster.ray_job("stop", "first")
        assert "The same command resumes" in cluster.log("first")
        assert "all-reduce over the 2 nodes" in cluster.log("first") and "train.shard_group" in cluster.log("first")

        steps_at_stop = count_steps()
        cluster.submit("second", *command, f"train.max_steps={steps_at_stop + 3}")
        cluster.until(lambda: "The model is in" in cluster.log("second"), "second")
        assert cluster.final_status("second") == "SUCCEEDED"
        assert f"Resuming after step {steps_at_stop:,}" in cluster.log("second")
        assert (run_dir / "adapter/adapter_model.safetensors").exists()

        cluster.submit("third", *command, "run.dir=runs/relative")
        assert cluster.final_status("third") == "FAILED"
        assert "Error: run.dir is a relative path" in cluster.log("third")

        logs = [file for file in (cluster.folder / "ray/session_latest/logs").rglob("*") if file.is_file()]
        outputs = [file for file in run_dir.rglob("*") if file.is_file()]
        assert len(logs) > 20 and run_dir / "resolved.yaml" in outputs
        assert [file for file in logs + outputs if TOKEN.encode() in file.read_bytes()] == []
    assert_unbroken(load_config(ROOT / "jobs/lora.yaml", overrides), run_dir, steps_at_stop + 3)


# The nodes only claim to have GPUs, so their workers must use the CPU and talk over gloo. They also share one disk, on
# which a new node would unpack the upload again and so delete the folder that the driver is running in.
NO_CUDA = """
import importlib.abc, importlib.util

def unpack_once(*args, **options):
    packaging = sys.modules["ray._private.runtime_env.packaging"]
    return packaging.download_and_unpack_package(*args, **options | {"overwrite": False})

STAND_INS = {
    "ray._private.runtime_env.working_dir": {"download_and_unpack_package": unpack_once},
    "packing.runtime.ray_train.process_group": {"GPU_BACKEND": "gloo"},
    "packing.runtime.ray_train.worker": {"set_up_gpu": lambda _: sys.modules["torch"].device("cpu")},
}

class Patch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name in STAND_INS:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                assert STAND_INS[name].keys() <= vars(module).keys()
                vars(module).update(STAND_INS[name])

            spec.loader.exec_module = execute_and_patch
            return spec

sys.meta_path.insert(0, Patch())
"""


def test_the_autoscaler_goes_from_zero_to_what_the_job_needs_and_back(model, corpus, tmp_path):
    config = config_of(model, corpus, train={"packs_per_step": 3, "max_steps": 4}, run={"dir": str(tmp_path / "run")})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    history = tmp_path / "history.jsonl"
    with Cluster() as cluster:
        settings = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        settings["provider"] = {
            "type": "external",
            "module": "local_provider.LocalProvider",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "command": [*JOIN, f"--address={cluster.address}"],
            "history": str(history),
        }
        # The same groups, at a size that fits here. A GPU node's one CPU goes to its worker.
        settings["available_node_types"]["gpu"] |= {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 1}
        settings["available_node_types"]["cpu"] |= {"resources": {"CPU": 2}, "max_workers": 1}
        settings |= {"idle_timeout_minutes": 0.25, "file_mounts": {}}
        settings |= {key: [] for key in ("head_setup_commands", "worker_setup_commands", "initialization_commands")}
        settings |= {"cluster_synced_files": [], "file_mounts_sync_continuously": False}
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(prepare_config(settings)))  # with the launcher's defaults
        shutil.copy(Path(__file__).with_name("local_provider.py"), cluster.folder)
        with (cluster.folder / "sitecustomize.py").open("a") as file:
            file.write(NO_CUDA)
        head = {"RAY_CLOUD_INSTANCE_ID": "head", "RAY_NODE_TYPE_NAME": "head", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        cluster.env["RAY_enable_autoscaler_v2"] = "1"
        cluster.start_head(f"--autoscaling-config={tmp_path / 'cluster.yaml'}", **head)
        assert not history.exists()
        cluster.submit("job", "python", "jobs/train.py", tmp_path / "config.yaml")
        cluster.until(lambda: "The model is in" in cluster.log("job"), "job")
        assert "Waiting for 1 worker, each with a GPU" in cluster.log("job")
        cluster.until(lambda: history.read_text().endswith('["head"]\n'))
    assert ["cpu", "gpu", "head"] in map(json.loads, history.read_text().splitlines())
    assert_unbroken(load_config(config), tmp_path / "run", 4)
