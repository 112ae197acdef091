"""How many training workers there are, and what each takes."""

import math
from dataclasses import dataclass

from packing.config import Config
from packing.errors import PackingError
from packing.stream.cluster import NodeKind, cluster_pool, embedded_pool, limits, node_kinds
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
    least, most = _workers(config, int(gpus), gpus or max(_EMBEDDED_CPU_WORKERS, cores()), "this machine")
    cpus = config.train.cpus_per_worker or (1 if gpus else max(1, cores() // most))
    return Placement(least, most, gpus > 0, cpus, embedded_pool(config.data.actors))


def cluster_placement(config: Config) -> Placement:
    kinds, cpus = node_kinds(), config.train.cpus_per_worker or 1
    gpu = any(kind.gpus and kind.count for kind in kinds)

    def held(kind: NodeKind) -> float:
        each = min(kind.cpus // cpus, kind.gpus if gpu else math.inf)
        return each * kind.count if each else 0

    room = sum(map(held, kinds))
    if gpu and room == math.inf and config.train.workers == "auto":
        raise PackingError("The cluster can grow without limit, so train.workers=auto has no value. Give a number.")
    least, most = _workers(config, int(room) if gpu and room < math.inf else 0, room, "the cluster")
    pool = cluster_pool(config.data.actors, least * cpus)
    spare = sum(kind.cpus * kind.count for kind in kinds if kind.cpus) - pool.least
    most = most if spare == math.inf else min(most, int(spare // cpus))
    return Placement(least, most, gpu, cpus, cluster_pool(config.data.actors, most * cpus))


def _workers(config: Config, gpus: int, room: float, where: str) -> tuple[int, int]:
    least, most = limits(gpus or 1 if config.train.workers == "auto" else config.train.workers)
    for key, size in (
        ("sequence_parallel", config.train.sequence_parallel),
        ("shard_group", config.train.shard_group or 1),
    ):
        if size > 1 and (least != most or least % size):
            given = least if least == most else [least, most]
            raise PackingError(f"train.{key}={size} needs a fixed train.workers that divides by it, not {given}.")
    if least > room:
        each = "a GPU" if gpus else "train.cpus_per_worker CPUs"
        raise PackingError(f"train.workers={least} is more than {where} can ever hold: {room:g}, with {each} for each.")
    return least, int(min(most, room))
