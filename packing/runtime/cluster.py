"""Finding the Ray cluster to run on, and the most that it can ever hold."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import yaml

from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.runtime import compat
from packing.runtime.embedded import EmbeddedRay
from packing.runtime.presence import has_cluster

_AUTOSCALER_CONFIG_OPTION = "--autoscaling-config="
_KUBERAY_VARIABLES = ("KUBERAY_GEN_RAY_START_CMD", "RAY_CLUSTER_NAMESPACE")


@contextmanager
def ray_session() -> Iterator[Callable[[int], None]]:
    """Yield a function that connects to Ray, and undo what it did at the end of the `with` block.

    The function joins the cluster if there is one. Otherwise it starts an embedded Ray, with as many logical CPUs as
    its argument says. It is separate, so that a command can do its checks before it pays for that.
    """
    if ray.is_initialized():
        yield lambda _cpus: None
    elif has_cluster():
        try:
            yield lambda _cpus: _join_cluster()
        finally:
            ray.shutdown()
    else:
        with EmbeddedRay() as embedded:
            yield embedded.start


def _join_cluster() -> None:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    notice("Connecting to the Ray cluster...")
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise PackingError(f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {brief(error)}") from None


def this_node() -> str:
    """Return Ray's id of the node that this process runs on."""
    return ray.get_runtime_context().get_node_id()


def select_node(node_id: str) -> dict[str, str]:
    """Make the `label_selector` that has a task or an actor run on this node."""
    return {"ray.io/node-id": node_id}


@dataclass(frozen=True)
class NodeKind:
    """Nodes that are alike: a group of the autoscaler's, or one node that is up."""

    cpus: float  # of each node
    gpus: float
    count: float  # the most nodes that there can be. It may be infinite.


@dataclass(frozen=True)
class Capacity:
    """The nodes that a cluster can have, including those that its autoscaler has not started yet."""

    kinds: list[NodeKind]
    known: bool  # false if there may be other nodes to come, of kinds that cannot be seen from here
    by_hand: bool = False  # it has no autoscaler, so these are the nodes that have joined so far

    @property
    def cpus(self) -> float:
        if not self.known:
            return math.inf
        return sum(kind.cpus * kind.count for kind in self.kinds if kind.cpus)  # 0 × infinity would be NaN

    @property
    def has_gpus(self) -> bool:
        return any(kind.gpus and kind.count for kind in self.kinds)


def find_capacity() -> Capacity:
    """Find out what the connected cluster can hold, from its autoscaler's config, or else from its live nodes."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    live_kinds = [NodeKind(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), 1) for node in nodes]

    head = next((node for node in nodes if "node:__internal_head__" in node["Resources"]), nodes[0])
    if head["NodeID"] == this_node():
        autoscaler = _read_autoscaler_config()
    else:
        read_on_head = ray.remote(num_cpus=0, label_selector=select_node(head["NodeID"]))(_read_autoscaler_config)
        autoscaler = ray.get(read_on_head.remote())
    if autoscaler is None:
        return Capacity(live_kinds, known=True, by_hand=True)

    groups = autoscaler.get("available_node_types", {})
    if not groups or any("CPU" not in group.get("resources", {}) for group in groups.values()):
        return Capacity(live_kinds, known=False)
    cluster_limit = autoscaler.get("max_workers", math.inf)
    kinds = []
    for name, group in groups.items():
        count = min(group.get("max_workers", cluster_limit), cluster_limit)
        if name == autoscaler.get("head_node_type"):
            count += 1  # `max_workers` does not count the head
        kinds.append(NodeKind(group["resources"]["CPU"], group["resources"].get("GPU", 0), count))
    return Capacity(kinds, known=True)


def _read_autoscaler_config() -> dict[str, Any] | None:
    """Read the autoscaler's config. It must run on the head node.

    Ray publishes that config nowhere, so this finds the autoscaler's process and reads the file that it was given.
    Returns None if the cluster has no autoscaler, and {} if it may have one whose config cannot be read from here.
    """
    logs_option = f"--logs-dir={compat.session_folder() / 'logs'}"  # tells this Ray's processes from another's
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        config_options = [argument for argument in arguments if argument.startswith(_AUTOSCALER_CONFIG_OPTION)]
        if logs_option in arguments and config_options:
            path = os.path.expanduser(config_options[0].removeprefix(_AUTOSCALER_CONFIG_OPTION))
            try:
                with open(path) as file:
                    return yaml.safe_load(file)
            except (OSError, yaml.YAMLError):
                return {}
    if any(name in os.environ for name in _KUBERAY_VARIABLES):
        return {}
    return None
