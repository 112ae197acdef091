"""Deciding how many training workers and tokenizer actors a job gets, on a cluster or on this machine."""

import math
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from packing.core.console import notice, warn
from packing.core.errors import PackingError
from packing.runtime import compat
from packing.runtime.cluster import Capacity, NodeKind, find_capacity
from packing.runtime.embedded import count_cores

if TYPE_CHECKING:
    from packing.config.schema import Config
    from packing.config.train import TrainConfig

Size = Literal["auto"] | int | tuple[int, int]  # a number of processes, or the least and the most

_MAX_AUTO_ACTORS = 32
_JOIN_WAIT_S = 45  # for one more node, after the last that joined
_SMALL_MACHINE_PROCESSES = 8  # this many CPU workers, or actors, are allowed on any machine. They then share cores.


@dataclass(frozen=True)
class Demand:
    """What a training job asks for. Each field but `most_packs` is the config key of the same name."""

    workers: Size = "auto"
    use_gpu: Literal["auto"] | bool = "auto"
    cpus_per_worker: int | None = None
    sequence_parallel: int = 1
    expert_parallel: int = 1
    shard_group: int = 1
    most_packs: int = 1  # in any step
    actors: Size = "auto"

    @classmethod
    def from_config(cls, config: "Config") -> Self:
        return replace(cls.of_training(config.train), actors=config.data.actors)

    @classmethod
    def of_training(cls, train: "TrainConfig") -> Self:
        return cls(
            workers=train.workers,
            use_gpu=train.use_gpu,
            cpus_per_worker=train.cpus_per_worker,
            sequence_parallel=train.sequence_parallel,
            expert_parallel=train.expert_parallel,
            shard_group=train.shard_group or 1,
            most_packs=train.most_packs,
        )

    @property
    def group_sizes(self) -> dict[str, int]:
        """The sizes of the groups that the workers must divide into, by their config keys."""
        return {
            "train.sequence_parallel": self.sequence_parallel,
            "train.expert_parallel": self.expert_parallel,
            "train.shard_group": self.shard_group,
        }


@dataclass(frozen=True)
class Pool:
    """How many tokenizer actors there may be."""

    least: int
    most: int
    restart: bool = True  # whether Ray restarts one that dies. It then logs a harmless error for each pool.


@dataclass(frozen=True)
class Placement:
    """What a training job gets. The run is elastic if `min_workers` is below `max_workers`."""

    min_workers: int
    max_workers: int
    use_gpu: bool
    cpus_per_worker: int
    pool: Pool

    @property
    def total_cpus(self) -> int:
        return self.max_workers * self.cpus_per_worker + self.pool.most

    def describe_workers(self) -> str:
        """Say what the run needs in order to start, such as "2 workers, each with a GPU and 1 CPU"."""
        workers = "1 worker" if self.min_workers == 1 else f"{self.min_workers} workers"
        cpus = "1 CPU" if self.cpus_per_worker == 1 else f"{self.cpus_per_worker} CPUs"
        if self.use_gpu:
            return f"{workers}, each with a GPU and {cpus}"
        return f"{workers}, each with {cpus}"


class _TooFewNodes(PackingError):
    """The job does not fit, but would if there were more nodes."""


def pool_on_this_machine(actors: Size) -> Pool:
    """Size the tokenizer pool of an embedded Ray. `actors` is `data.actors`."""
    cores = count_cores()
    least, most = (1, cores) if actors == "auto" else _as_range(actors)
    room = max(_SMALL_MACHINE_PROCESSES, 2 * cores)
    if least > room:
        raise PackingError(f"data.actors={least} is more than this machine can hold: {room}, on {cores} cores.")
    return Pool(least, min(most, room))


def pool_on_cluster(actors: Size) -> Pool:
    """Size a tokenizer pool that may use all of the connected cluster. `actors` is `data.actors`."""
    return _fit_pool(actors, find_capacity().cpus, training_cpus=0)


def place_on_this_machine(demand: Demand) -> Placement:
    """Place a job for an embedded Ray. That is then started with `total_cpus` logical CPUs, so that nothing starves."""
    gpus = compat.count_local_gpus()
    if gpus:
        import torch

        gpus = min(gpus, torch.cuda.device_count())  # a CPU build of torch sees none
    use_gpu = gpus > 0 if demand.use_gpu == "auto" else demand.use_gpu

    if use_gpu:
        min_workers, max_workers = _count_workers(demand, use_gpu, room=gpus, auto_workers=gpus, where="this machine")
        default_cpus = 1
    else:
        room = max(_SMALL_MACHINE_PROCESSES, count_cores())
        min_workers, max_workers = _count_workers(demand, use_gpu, room=room, auto_workers=1, where="this machine")
        default_cpus = max(1, count_cores() // max_workers)
    return Placement(
        min_workers=min_workers,
        max_workers=max_workers,
        use_gpu=use_gpu,
        cpus_per_worker=demand.cpus_per_worker or default_cpus,
        pool=pool_on_this_machine(demand.actors),
    )


def place_on_cluster(demand: Demand) -> Placement:
    """Place a job on the connected cluster.

    A cluster that is started by hand, as under Slurm, may still be forming. If such a one is too small, this waits for
    as long as nodes keep joining.
    """
    last_capacity = None
    give_up_at = 0.0
    while True:
        capacity = find_capacity()
        try:
            return _fit_job(demand, capacity)
        except _TooFewNodes:
            if capacity.by_hand and capacity != last_capacity:
                nodes = len(capacity.kinds)
                notice(f"The cluster's {nodes} nodes are too few. Waiting {_JOIN_WAIT_S} s for another to join.")
                last_capacity = capacity
                give_up_at = time.monotonic() + _JOIN_WAIT_S
            if time.monotonic() >= give_up_at:
                raise
            time.sleep(1)


def _fit_job(demand: Demand, capacity: Capacity) -> Placement:
    cpus_per_worker = demand.cpus_per_worker or 1
    use_gpu = capacity.has_gpus if demand.use_gpu == "auto" else demand.use_gpu
    depends_on_gpu_count = demand.use_gpu == "auto" or (use_gpu and demand.workers == "auto")
    if depends_on_gpu_count and not capacity.known and not capacity.has_gpus:
        raise PackingError(
            "No GPU node is up, and this cluster does not say which nodes it may start. "
            "Set train.workers to a number, and train.use_gpu to true or false."
        )

    visible_room = sum(_count_room(kind, cpus_per_worker, use_gpu) for kind in capacity.kinds)
    min_workers, max_workers = _count_workers(
        demand,
        use_gpu,
        room=visible_room if capacity.known else math.inf,
        auto_workers=visible_room if use_gpu else 1,
        where="the cluster",
    )

    # An elastic run may not grow into the CPUs that the smallest tokenizer pool needs.
    pool_beside_fewest = _fit_pool(demand.actors, capacity.cpus, training_cpus=min_workers * cpus_per_worker)
    cpus_for_workers = capacity.cpus - pool_beside_fewest.least
    if cpus_for_workers < math.inf:
        max_workers = min(max_workers, int(cpus_for_workers // cpus_per_worker))

    if not use_gpu and demand.use_gpu == "auto":
        warn("The cluster has no GPU, and can start none, so this run trains on CPUs.")
    pool = _fit_pool(demand.actors, capacity.cpus, training_cpus=max_workers * cpus_per_worker)
    return Placement(min_workers, max_workers, use_gpu, cpus_per_worker, pool)


def _count_room(kind: NodeKind, cpus_per_worker: int, use_gpu: bool) -> float:
    """Count the workers that all nodes of one kind can hold."""
    per_node = kind.cpus // cpus_per_worker
    if use_gpu:
        per_node = min(per_node, kind.gpus)
    return per_node * kind.count if per_node else 0  # 0 × infinity would be NaN


def _count_workers(demand: Demand, use_gpu: bool, room: float, auto_workers: float, where: str) -> tuple[int, int]:
    """Return the least and the most workers, or raise if they can never fit or do not divide into their groups.

    `room` is how many can fit, and `auto_workers` is the most that `train.workers=auto` may take.
    """
    if demand.workers == "auto":
        least = most = _choose_auto_workers(demand, use_gpu, auto_workers)
    else:
        least, most = _as_range(demand.workers)

    for key, size in demand.group_sizes.items():
        if size > 1 and (least != most or least % size):
            given = least if least == most else [least, most]
            raise PackingError(f"{key}={size} needs a fixed train.workers that divides by it, not {given}.")
    if least > room:
        need = "a GPU" if use_gpu else "train.cpus_per_worker CPUs"
        raise _TooFewNodes(f"train.workers={least} is more than {where} can ever hold: {room:g}, with {need} for each.")
    return least, int(min(most, room))


def _choose_auto_workers(demand: Demand, use_gpu: bool, available: float) -> int:
    """Take all the available workers, but for those that a step would have no pack for."""
    multiple = math.lcm(*demand.group_sizes.values())
    useful = math.ceil(demand.most_packs * demand.sequence_parallel / multiple) * multiple
    if available > useful:
        notice(
            f"train.workers=auto takes {useful} of {available:g} GPUs, since others would idle with "
            f"train.packs_per_step={demand.most_packs}. Raise that, or give a number if the model needs their memory."
        )
    fewest = multiple if use_gpu else 1
    return max(int(min(available, useful)), fewest)


def _fit_pool(actors: Size, total_cpus: float, training_cpus: float) -> Pool:
    """Size the tokenizer pool so that it fits beside the CPUs which training takes."""
    least, most = (1, _MAX_AUTO_ACTORS) if actors == "auto" else _as_range(actors)
    free_cpus = total_cpus - training_cpus
    if free_cpus < least:
        needs = f"Tokenizing needs {least} (data.actors)."
        if training_cpus:
            needs = (
                f"Training takes {training_cpus:g} (train.workers × train.cpus_per_worker), "
                f"and tokenizing needs {least} (data.actors)."
            )
        raise _TooFewNodes(
            f"The cluster can never have more than {total_cpus:g} CPUs. {needs} Lower these, or add CPUs."
        )
    return Pool(least, int(min(most, free_cpus)))


def _as_range(size: int | tuple[int, int]) -> tuple[int, int]:
    """Return the least and the most of a size that is given as N or as [min, max]."""
    return (size, size) if isinstance(size, int) else size
