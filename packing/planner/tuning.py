"""Resolving a run's `auto` settings. The first rank asks the planner, and tells the others."""

import collections
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from packing.engine.allocator import available_memory, has_expandable_segments
from packing.engine.layers.offload import OffloadSize
from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings, describe_choices
from packing.model.agreement import gather_from_ranks, own_rank, rank_count
from packing.objectives.base import Objective
from packing.planner.gpus import CAUTIOUS_MEMORY, TENSOR_SHARE, Gpu, gpu_like, usable_memory
from packing.planner.host_memory import HostMemory
from packing.planner.process import TraceError, planner
from packing.planner.search import Choice

_SHARE_AFTER_OOM = 0.85  # of the planned memory, for the next attempt


@dataclass(frozen=True)
class Tuning:
    settings: EngineSettings
    lower_limit: float | None = None  # the bytes to plan for after an OOM; None if no settings would take less
    planned: Choice | None = None  # None on a CPU, and if the planner has failed


class _RankGpu(NamedTuple):
    usable_memory: float
    name: str
    capability: tuple[int, int]
    memory: int
    host: str


def tune(
    blueprint: Blueprint,
    asked: EngineSettings,
    dtype: str,
    device: torch.device,
    log: Callable[[str], Any],
    limit: float | None,
    objective: Objective,
    teacher: Blueprint | None = None,
) -> Tuning:
    """Resolve each `auto`, and log the result. Every rank calls it. `limit` is an earlier attempt's `lower_limit`."""
    host = HostMemory.of_the_ranks()
    asked = asked.updated(host_memory=host.bytes_per_rank)
    if asked.offload:  # refuse before the planner has taken its time
        host.require(_host_bytes(blueprint, asked.lightest(rank_count()), dtype))
    tuning = Tuning(asked.untuned())
    detected = gpu_of_the_ranks(device)
    if detected:
        gpu, usable = detected
        if own_rank() == 0:
            limit = min(usable, limit or usable)
            tuning = _ask_planner(
                blueprint, asked, dtype=dtype, gpu=gpu, limit=limit, log=log, objective=objective, teacher=teacher
            )
        tuning = gather_from_ranks(tuning)[0]
    log(f"Settings: {describe_choices(tuning.settings.choices())}")
    if tuning.settings.offload:
        host_bytes = _host_bytes(blueprint, tuning.settings, dtype)
        host.require(host_bytes)
        log(f"Offloading: each worker keeps the layers' inputs in {host_bytes / 1e9:.3g} GB of host memory.")
    return tuning


def _host_bytes(blueprint: Blueprint, settings: EngineSettings, dtype: str) -> int:
    return OffloadSize.of(blueprint.skeleton(), settings, getattr(torch, dtype)).total_bytes


def gpu_of_the_ranks(device: torch.device) -> tuple[Gpu, float] | None:
    """Return the ranks' GPU with the least memory, and how many bytes tensors may take there. None on a CPU."""
    if device.type != "cuda":
        return None
    total = torch.cuda.mem_get_info(device)[1]
    available = available_memory(device)  # another process may hold some of the GPU
    usable = min(usable_memory(total, rank_count()), TENSOR_SHARE * available)
    if not has_expandable_segments(device):
        usable = min(usable, CAUTIOUS_MEMORY * total, 0.9 * available)
    this_rank = _RankGpu(
        usable_memory=usable,
        name=torch.cuda.get_device_name(device),
        capability=torch.cuda.get_device_capability(device),
        memory=total,
        host=socket.gethostname(),
    )
    all_ranks = gather_from_ranks(this_rank)
    smallest = min(all_ranks)
    node_sizes = set(collections.Counter(rank.host for rank in all_ranks).values())
    per_node = node_sizes.pop() if len(node_sizes) == 1 else len(all_ranks)  # uneven nodes cannot be shard groups
    return gpu_like(smallest.name, smallest.capability, smallest.memory, per_node), smallest.usable_memory


def _ask_planner(
    blueprint: Blueprint,
    asked: EngineSettings,
    *,
    dtype: str,
    gpu: Gpu,
    limit: float,
    log: Callable[[str], Any],
    objective: Objective,
    teacher: Blueprint | None = None,
) -> Tuning:
    """Return the planner's choice or, if the planner fails, the settings that need the least memory."""
    ranks = rank_count()
    log("Planning the settings that fit in GPU memory...")
    try:
        with planner() as call:
            choice = call(
                "packing.planner.search:choose", blueprint, asked, gpu, dtype, ranks, limit, objective, teacher
            )
    except TraceError as error:
        settings = asked.lightest(ranks)
        log(f"Warning: {error.explain()} Using {_describe_memory_savers(settings)}.")
        return Tuning(settings)

    for notice in choice.notices:
        log(notice)
    memory = f"{choice.peak_memory / 1e9:.3g} GB of the {gpu.memory / 1e9:.3g} that each {gpu.name} has"
    log(f"Memory: tensors take up to {memory} (modelled).")
    if choice.peak_memory > usable_memory(gpu.memory, ranks):
        log("Warning: that leaves little or no headroom. `packing plan` gives the fewest GPUs that would do.")
    if not choice.has_lighter:
        return Tuning(choice.settings, planned=choice)
    return Tuning(choice.settings, lower_limit=_SHARE_AFTER_OOM * min(choice.peak_memory, limit), planned=choice)


def _describe_memory_savers(settings: EngineSettings) -> str:
    amount = {True: "full", "selective": "selective", False: "no"}[settings.activation_checkpointing]
    checkpointing = f"{amount} activation checkpointing"
    return f"FSDP and {checkpointing}" if settings.sharded else checkpointing
