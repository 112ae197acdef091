"""What a cluster has, and what its autoscaler may add."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import yaml

_AUTOSCALING = "--autoscaling-config="


@dataclass(frozen=True)
class NodeKind:
    cpus: float
    gpus: float
    count: float  # the most there can be


@dataclass(frozen=True)
class Capacity:
    kinds: list[NodeKind]
    known: bool  # false if there may be other nodes to come, of kinds that cannot be seen from here

    @property
    def cpus(self) -> float:
        return sum(kind.cpus * kind.count for kind in self.kinds if kind.cpus) if self.known else math.inf


def capacity() -> Capacity:
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"]]
    live = [NodeKind(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), 1) for node in nodes]
    head = next((node for node in nodes if "node:__internal_head__" in node["Resources"]), nodes[0])
    if head["NodeID"] == ray.get_runtime_context().get_node_id():
        settings = _autoscaler_settings()
    else:
        settings = ray.get(
            ray.remote(num_cpus=0, label_selector={"ray.io/node-id": head["NodeID"]})(_autoscaler_settings).remote()
        )
    if settings is None:
        return Capacity(live, known=True)
    groups = settings.get("available_node_types", {})
    if not groups or any("CPU" not in group.get("resources", {}) for group in groups.values()):
        return Capacity(live, known=False)
    most = settings.get("max_workers", math.inf)
    kinds = [
        NodeKind(
            group["resources"]["CPU"],
            group["resources"].get("GPU", 0),
            min(group.get("max_workers", most), most) + (name == settings.get("head_node_type")),
        )
        for name, group in groups.items()
    ]
    return Capacity(kinds, known=True)


def _autoscaler_settings() -> dict[str, Any] | None:
    """On the head node. Ray publishes its autoscaler's config nowhere, so this asks which file it was given.

    None if the cluster has no autoscaler; empty if it may have one that keeps its config elsewhere.
    """
    import ray

    logs = ray._private.worker._global_node.get_logs_dir_path()
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if f"--logs-dir={logs}" in words and (given := [each for each in words if each.startswith(_AUTOSCALING)]):
            with (
                suppress(OSError, yaml.YAMLError),
                open(os.path.expanduser(given[0].removeprefix(_AUTOSCALING))) as file,
            ):
                return yaml.safe_load(file)
            return {}
    return {} if {"KUBERAY_GEN_RAY_START_CMD", "RAY_CLUSTER_NAMESPACE"} & set(os.environ) else None


def launch_failures() -> str:
    """What the autoscaler says of nodes that it could not start, as a sentence, or nothing."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    with suppress(Exception):  # this only adds to a message
        failed = get_cluster_status(ray.get_runtime_context().gcs_address, 5).failed_launches
        if failed:
            return f" The autoscaler could not start {failed[-1].ray_node_type_name}: {failed[-1].details}."
    return ""
