"""`ray job submit` on clusters of real Ray processes."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config

from packing.checkpoint.run_folder import read_metrics
from packing.storage.location import Location
from tests.runtime.nodes import JOIN, Cluster, kill_tree
from tests.support import ROOT, config_of, spec_of, steps_of

TOKEN = "hf_" + "secret" * 5


def assert_unbroken(config, folder):
    lines = list(read_metrics(Location.of(folder)))
    steps = steps_of(spec_of(config), config["train"]["packs_per_step"], None)
    assert [(line["step"], line["batch_digest"]) for line in lines] == [
        (s.info.number, s.info.digest) for _, s in zip(lines, steps, strict=False)
    ]
    return len(lines)


@pytest.mark.multi_node
@pytest.mark.timeout(900)
def test_a_job_spans_nodes_outlives_one_and_resumes_after_a_stop(model, corpus, tmp_path):
    train = {"workers": 2, "cpus_per_worker": 2, "packs_per_step": 3, "max_steps": 10**6}
    config = config_of(
        model, corpus, actors=1, train=train, run={"dir": str(tmp_path / "run"), "checkpoint_every": 10**6}
    )
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = ("python", "jobs/train.py", tmp_path / "config.yaml")

    def steps():
        return len(list(read_metrics(Location.of(tmp_path / "run"))))

    def trainers(node):
        return [each for each in node.children(recursive=True) if each.name().startswith("ray::RayTrain")]

    with Cluster() as cluster:
        cluster.start_head(HF_TOKEN=TOKEN)
        cluster.submit("first", *command)
        cluster.until(lambda: "for another to join" in cluster.log("first"), "first")
        nodes = [cluster.start_node(3) for _ in range(2)]
        cluster.until(lambda: steps() > 3, "first")
        assert [len(trainers(node)) for node in nodes] == [1, 1]
        (upload,) = cluster.folder.glob("ray/session_latest/runtime_resources/working_dir_files/*/packing/stream")
        assert not {".venv", "tests", ".git", "runs"} & {each.name for each in upload.parents[1].iterdir()}

        # Nothing else would save so early.
        raylet = next(each for each in nodes[1].children() if each.name() == "raylet")
        node_id = next(word for word in raylet.cmdline() if word.startswith("--node_id=")).partition("=")[2]
        cluster.python(f"client.drain_node({node_id!r}, 2, 'spot', int(time.time() + 600) * 1000)[0]")
        cluster.until(lambda: list(tmp_path.glob("run/checkpoints/*/checkpoint.json")), "first")
        kill_tree(nodes[1])
        cluster.start_node(3)
        cluster.until(lambda: "Resuming after step" in cluster.log("first"), "first")
        goal = steps() + 3
        cluster.until(lambda: steps() > goal, "first")
        cluster.job("stop", "first")
        assert "The same command resumes" in cluster.log("first")

        goal = steps() + 3
        cluster.submit("second", *command, f"train.max_steps={goal}")
        cluster.until(lambda: "The model is in" in cluster.log("second"), "second")
        cluster.until(lambda: "succeeded" in cluster.job("status", "second"))
        assert f"Resuming after step {goal - 3:,}" in cluster.log("second")
        tiny = [f"model.name={model}", f"data.sources=[{corpus}]", "data.seq_len=64", "train.max_steps=2"]
        spread = ["train.workers=2", "train.cpus_per_worker=2", "train.peak_flops=1e15", f"run.dir={tmp_path / 'lora'}"]
        cluster.submit("lora", "python", "jobs/train.py", "jobs/lora.yaml", *tiny, *spread)
        cluster.until(lambda: "The model is in" in cluster.log("lora"), "lora")
        assert "all-reduce over the 2 nodes" in cluster.log("lora") and "train.shard_group" in cluster.log("lora")
        assert (tmp_path / "lora/adapter/adapter_model.safetensors").exists()
        cluster.submit("third", *command, "run.dir=runs/relative")
        cluster.until(lambda: "failed" in cluster.job("status", "third"))
        assert "Error: run.dir is a relative path" in cluster.log("third")
        files = [*cluster.folder.glob("ray/session_latest/logs/**/*"), *tmp_path.glob("run/**/*")]
        assert not [file for file in files if file.is_file() and TOKEN.encode() in file.read_bytes()]
    assert assert_unbroken(config, tmp_path / "run") == goal


# The nodes only claim to have GPUs, so their workers must use the CPU and talk over gloo. They also share one disk, on
# which a new node would unpack the upload again and so delete the folder that the driver is running in.
NO_CUDA = """
import importlib.abc, importlib.util

def unpack_once(*args, **options):
    packaging = sys.modules["ray._private.runtime_env.packaging"]
    return packaging.download_and_unpack_package(*args, **options | {"overwrite": False})

STAND_INS = {
    "ray._private.runtime_env.working_dir": {"download_and_unpack_package": unpack_once},
    "packing.runtime.train_job": {"GPU_BACKEND": "gloo"},
    "packing.runtime.worker": {"_device": lambda _: sys.modules["torch"].device("cpu")},
}

class Patch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name in STAND_INS:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), vars(module).update(STAND_INS[name]))
            return spec

sys.meta_path.insert(0, Patch())
"""


@pytest.mark.multi_node
@pytest.mark.timeout(900)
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
    assert assert_unbroken(config, tmp_path / "run") == 4
