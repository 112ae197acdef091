"""Choosing where the workers of `packing.Engine` run. Ray is imported only if they run on it."""

import torch

from packing.config.train import RunConfig, TrainConfig
from packing.runtime.presence import has_cluster
from packing.training.own_loop.workers import InProcess, Workers


def runs_in_process(train: TrainConfig) -> bool:
    """Tell whether there is one worker, and this process has the device for it."""
    if max(train.sequence_parallel, train.expert_parallel, train.shard_group or 1) > 1:
        return False
    if train.use_gpu is False:
        return train.workers in ("auto", 1, (1, 1))
    gpus = torch.cuda.device_count()
    if train.workers == "auto":
        return gpus <= 1 and not (has_cluster() and _cluster_has_gpus())
    return train.workers in (1, (1, 1)) and not (train.use_gpu is True and not gpus and has_cluster())


def _cluster_has_gpus() -> bool:
    from packing.runtime.own_loop.ray_workers import count_cluster_gpus

    return count_cluster_gpus() > torch.cuda.device_count()


def launch_workers(train: TrainConfig, run: RunConfig, in_process: bool) -> Workers:
    """Make the workers. They have no model yet."""
    if in_process:
        return InProcess(use_gpu=torch.cuda.is_available() if train.use_gpu == "auto" else train.use_gpu)
    from packing.runtime.own_loop.ray_workers import RayWorkers

    return RayWorkers(train, run)
