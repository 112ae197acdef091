"""Finding a Ray cluster, what it can ever hold, and how many workers and tokenizer actors a job gets there."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import yaml

from packing.config.schema import Config
from packing.core.console import notice, warn
from packing.core.errors import PackingError, brief
from packing.runtime import compat
from packing.runtime.embedded import EmbeddedRay, cores
from packing.runtime.pipeline import Pool

_AUTO_ACTORS = 32
_AUTOSCALING = "--autoscaling-config="
_FORMING_S = 45  # since the last node joined
_EMBEDDED_CPU_WORKERS = 8  # on a small machine they share cores


def has_cluster() -> bool:
    address = os.environ.get("RAY_ADDRESS", "local")
    return ray.is_initialized() or address not in ("", "local") or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def ray_session() -> Iterator[Callable[[int], None]]:
    """Gives a function that joins the running cluster, or else starts an embedded one with that many CPUs."""

    def join(_: int) -> None:
        address = os.environ.get("RAY_ADDRESS") or "auto"
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise PackingError(f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {brief(error)}") from None

    if ray.is_initialized():
        yield lambda _: None
    elif has_cluster():
        try:
            yield join
        finally:
            ray.shutdown()
    else:
        with EmbeddedRay() as embedded:
            yield embedded.start


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def limits(size: Any) -> tuple[int, int]:
    """The least and the most of a size given as N or [min, max]."""
    return (size, size) if isinstance(size, int) else size


def embedded_pool(actors: Any) -> Pool:
    pool = Pool(1, cores()) if actors == "auto" else Pool(*limits(actors))
    most = max(8, 2 * cores())
    if pool.least > most:
        raise PackingError(f"data.actors={pool.least} is more than this machine can hold: {most}, on {cores()} cores.")
    return Pool(pool.least, min(pool.most, most))


def cluster_pool(actors: Any, taken_cpus: float = 0, total: float | None = None) -> Pool:
    """The pool that fits beside the CPUs which training takes."""
    total = capacity().cpus if total is None else total
    pool = Pool(1, _AUTO_ACTORS) if actors == "auto" else Pool(*limits(actors))
    free = total - taken_cpus
    if free < pool.least:
        training = f" Training takes {taken_cpus:g} (train.workers × train.cpus_per_worker), and" if taken_cpus else ""
        raise _TooSmall(
            f"The cluster can never have more than {total:g} CPUs.{training} "
            f"{'t' if taken_cpus else 'T'}okenizing needs {pool.least} (data.actors). Lower these, or add CPUs."
        )
    return Pool(pool.least, int(min(pool.most, free)))


@dataclass(frozen=True)
class NodeKind:
    cpus: float
    gpus: float
    count: float  # the most there can be


@dataclass(frozen=True)
class Capacity:
    kinds: list[NodeKind]
    known: bool  # false if there may be other nodes to come, of kinds that cannot be seen from here
    by_hand: bool = False  # it has no autoscaler, so these are the nodes that have joined so far

    @property
    def cpus(self) -> float:
        return sum(kind.cpus * kind.count for kind in self.kinds if kind.cpus) if self.known else math.inf


def capacity() -> Capacity:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    live = [NodeKind(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), 1) for node in nodes]
    head = next((node for node in nodes if "node:__internal_head__" in node["Resources"]), nodes[0])
    if head["NodeID"] == this_node():
        settings = _autoscaler_settings()
    else:
        settings = ray.get(
            ray.remote(num_cpus=0, label_selector={"ray.io/node-id": head["NodeID"]})(_autoscaler_settings).remote()
        )
    if settings is None:
        return Capacity(live, known=True, by_hand=True)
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
    logs = compat.session_folder() / "logs"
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


@dataclass(frozen=True)
class Placement:
    least: int
    most: int
    gpu: bool
    cpus: int  # for each worker
    pool: Pool

    def __str__(self) -> str:
        each = "a GPU and " * self.gpu + f"{self.cpus} CPU" + "s" * (self.cpus > 1)
        return f"{self.least} worker{'s' * (self.least > 1)}, each with {each}"

    @property
    def total_cpus(self) -> int:
        return self.most * self.cpus + self.pool.most


def embedded_placement(config: Config) -> Placement:
    """The embedded Ray is then given as many logical CPUs as this needs, so that nothing starves."""
    gpus = compat.local_gpus()
    if gpus:
        import torch

        gpus = min(gpus, torch.cuda.device_count())  # none, to a CPU build of torch
    gpu = gpus > 0 if config.train.use_gpu == "auto" else config.train.use_gpu
    gpus *= gpu
    least, most = _workers(config, gpu, gpus, gpus if gpu else max(_EMBEDDED_CPU_WORKERS, cores()), "this machine")
    cpus = config.train.cpus_per_worker or (1 if gpus else max(1, cores() // most))
    return Placement(least, most, gpu, cpus, embedded_pool(config.data.actors))


class _TooSmall(PackingError):
    """More nodes would do."""


def cluster_placement(config: Config) -> Placement:
    """A cluster that is started by hand, as under Slurm, may still be forming."""
    seen, until = None, 0.0
    while True:
        cluster = capacity()
        try:
            return _placement(config, cluster)
        except _TooSmall:
            if cluster.by_hand and cluster != seen:
                notice(
                    f"The cluster's {len(cluster.kinds)} nodes are too few. Waiting {_FORMING_S} s for another to join."
                )
                seen, until = cluster, time.monotonic() + _FORMING_S
            if time.monotonic() >= until:
                raise
            time.sleep(1)


def _placement(config: Config, cluster: Capacity) -> Placement:
    train = config.train
    cpus, has_gpus = train.cpus_per_worker or 1, any(kind.gpus and kind.count for kind in cluster.kinds)
    gpu = has_gpus if train.use_gpu == "auto" else train.use_gpu
    if not cluster.known and not has_gpus and (train.use_gpu == "auto" or (gpu and train.workers == "auto")):
        raise PackingError(
            "No GPU node is up, and this cluster does not say which nodes it may start. "
            "Set train.workers to a number, and train.use_gpu to true or false."
        )

    def held(kind: NodeKind) -> float:
        each = min(kind.cpus // cpus, kind.gpus if gpu else math.inf)
        return each * kind.count if each else 0

    room = sum(map(held, cluster.kinds))
    least, most = _workers(config, gpu, room if gpu else 1, room if cluster.known else math.inf, "the cluster")
    spare = cluster.cpus - cluster_pool(config.data.actors, least * cpus, cluster.cpus).least
    most = most if spare == math.inf else min(most, int(spare // cpus))
    if not gpu and train.use_gpu == "auto":
        warn("The cluster has no GPU, and can start none, so this run trains on CPUs.")
    return Placement(least, most, gpu, cpus, cluster_pool(config.data.actors, most * cpus, cluster.cpus))


def _workers(config: Config, gpu: bool, auto: float, room: float, where: str) -> tuple[int, int]:
    train = config.train
    multiple = math.lcm(train.sequence_parallel, train.expert_parallel, train.shard_group or 1)
    useful = math.ceil(train.most_packs * train.sequence_parallel / multiple) * multiple
    if train.workers == "auto" and auto > useful:
        notice(
            f"train.workers=auto takes {useful} of {auto:g} GPUs, since others would idle with train.packs_per_step="
            f"{train.most_packs}. Raise that, or give a number if the model needs their memory."
        )
    least, most = limits(
        max(int(min(auto, useful)), multiple if gpu else 1) if train.workers == "auto" else train.workers
    )
    for key, size in (
        ("sequence_parallel", config.train.sequence_parallel),
        ("expert_parallel", config.train.expert_parallel),
        ("shard_group", config.train.shard_group or 1),
    ):
        if size > 1 and (least != most or least % size):
            given = least if least == most else [least, most]
            raise PackingError(f"train.{key}={size} needs a fixed train.workers that divides by it, not {given}.")
    if least > room:
        each = "a GPU" if gpu else "train.cpus_per_worker CPUs"
        raise _TooSmall(f"train.workers={least} is more than {where} can ever hold: {room:g}, with {each} for each.")
    return least, int(min(most, room))
