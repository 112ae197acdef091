"""How many training workers there are, and what each takes."""

import math
from dataclasses import dataclass

from packing.config import Config
from packing.console import warn
from packing.errors import PackingError
from packing.stream import capacity
from packing.stream.capacity import NodeKind
from packing.stream.cluster import cluster_pool, embedded_pool, limits
from packing.stream.embedded import cores
from packing.stream.pipeline import Pool

_EMBEDDED_CPU_WORKERS = 8  # on a small machine they share cores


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
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    visible = Nvidia.get_current_process_visible_accelerator_ids()
    gpus = min(Nvidia.get_current_node_num_accelerators(), math.inf if visible is None else len(visible))
    if gpus:
        import torch

        gpus = min(gpus, torch.cuda.device_count())  # none, to a CPU build of torch
    gpu = gpus > 0 if config.train.use_gpu == "auto" else config.train.use_gpu
    gpus *= gpu
    least, most = _workers(config, gpu, gpus, gpus if gpu else max(_EMBEDDED_CPU_WORKERS, cores()), "this machine")
    cpus = config.train.cpus_per_worker or (1 if gpus else max(1, cores() // most))
    return Placement(least, most, gpu, cpus, embedded_pool(config.data.actors))


def cluster_placement(config: Config) -> Placement:
    cluster, train = capacity.capacity(), config.train
    cpus, has_gpus = train.cpus_per_worker or 1, any(kind.gpus and kind.count for kind in cluster.kinds)
    gpu = has_gpus if train.use_gpu == "auto" else train.use_gpu
    if not cluster.known and not has_gpus and (train.use_gpu == "auto" or (gpu and train.workers == "auto")):
        raise PackingError(
            "No GPU node is up, and this cluster does not say which nodes it may start. "
            "Set train.workers to a number, and train.use_gpu to true or false."
        )
    if not gpu and train.use_gpu == "auto":
        warn("The cluster has no GPU, and can start none, so this run trains on CPUs.")

    def held(kind: NodeKind) -> float:
        each = min(kind.cpus // cpus, kind.gpus if gpu else math.inf)
        return each * kind.count if each else 0

    room = sum(map(held, cluster.kinds))
    if gpu and room == math.inf and train.workers == "auto":
        raise PackingError("The cluster can grow without limit, so train.workers=auto has no value. Give a number.")
    least, most = _workers(config, gpu, room if gpu else 1, room if cluster.known else math.inf, "the cluster")
    spare = cluster.cpus - cluster_pool(config.data.actors, least * cpus, cluster.cpus).least
    most = most if spare == math.inf else min(most, int(spare // cpus))
    return Placement(least, most, gpu, cpus, cluster_pool(config.data.actors, most * cpus, cluster.cpus))


def _workers(config: Config, gpu: bool, auto: float, room: float, where: str) -> tuple[int, int]:
    least, most = limits(max(int(auto), 1) if config.train.workers == "auto" else config.train.workers)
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
        raise PackingError(f"train.workers={least} is more than {where} can ever hold: {room:g}, with {each} for each.")
    return least, int(min(most, room))
