"""What each `auto` becomes in a run. The first rank asks the planner, and tells the others."""

import collections
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from packing.engine.loading.blueprint import Blueprint
from packing.engine.settings import EngineSettings
from packing.engine.settings import describe_choices
from packing.objectives.base import Objective
from packing.planner.gpus import USABLE_MEMORY, Gpu, gpu_like
from packing.planner.process import TraceError, planner

_STEP_DOWN = 0.85  # of the planned memory, after running out of it
_OF_FREE_MEMORY = 0.9  # where another process holds some


@dataclass(frozen=True)
class Tuning:
    settings: EngineSettings
    lower_limit: float | None = None  # to plan for after running out of memory; None if nothing would take less


def tune(
    blueprint: Blueprint,
    asked: EngineSettings,
    dtype: str,
    device: torch.device,
    log: Callable[[str], Any],
    limit: float | None,
    objective: Objective,
) -> Tuning:
    """Every rank calls it. `limit` is an earlier attempt's `lower_limit`."""
    detected = gpu_of_the_ranks(device)
    answer: list[Any] = [Tuning(asked.untuned())]
    if detected:
        gpu, usable = detected
        if dist.get_rank() == 0:
            answer = [_planned(blueprint, asked, dtype, gpu, min(usable, limit or usable), log, objective)]
        dist.broadcast_object_list(answer)
    log(f"Settings: {describe_choices(answer[0].settings.choices())}")
    return answer[0]


def gpu_of_the_ranks(device: torch.device) -> tuple[Gpu, float] | None:
    """The one with the least memory, and how much of that tensors may take. None on a CPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    usable = min(USABLE_MEMORY * total, _OF_FREE_MEMORY * free)
    device_info = (usable, torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), total)
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (device_info, socket.gethostname()))
    usable, name, capability, total = min(each for each, _ in ranks)
    on_each_node = set(collections.Counter(host for _, host in ranks).values())
    per_node = on_each_node.pop() if len(on_each_node) == 1 else len(ranks)  # uneven nodes cannot be shard groups
    return gpu_like(name, capability, total, per_node), usable


def _planned(
    blueprint: Blueprint,
    asked: EngineSettings,
    dtype: str,
    gpu: Gpu,
    limit: float,
    log: Callable[[str], Any],
    objective: Objective,
) -> Tuning:
    ranks = dist.get_world_size()
    try:
        with planner() as call:
            choice = call("packing.planner.search:choose", blueprint, asked, gpu, dtype, ranks, limit, objective)
    except TraceError as error:
        log(f"Warning: each `auto` takes the value that needs the least memory. {error}")
        return Tuning(asked.lightest(ranks))
    for text in choice.notices:
        log(text)
    memory = f"{choice.peak_memory / 1e9:.3g} GB of the {gpu.memory / 1e9:.3g} that each {gpu.name} has"
    log(f"Memory: tensors take up to {memory} (modelled).")
    if choice.peak_memory > USABLE_MEMORY * gpu.memory:
        log("Warning: that leaves little or no headroom. `packing plan` gives the fewest GPUs that would do.")
    return Tuning(choice.settings, _STEP_DOWN * min(choice.peak_memory, limit) if choice.has_lighter else None)
