"""Small collectives over a layout, in which the ranks that share a sequence count as one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packing.engine.distributed.layout import ParallelLayout
from packing.model.agreement import gather_from_ranks


def gather_from_data_ranks(value: Any, layout: ParallelLayout) -> list[Any]:
    """Return every data-parallel rank's value, in their order."""
    if layout.ranks == 1:
        return [value]
    return gather_from_ranks(value)[:: layout.sequence_ranks]


def sum_over_data_ranks(values: Tensor, layout: ParallelLayout, device: torch.device) -> Tensor:
    total = values.detach().to(device) / layout.sequence_ranks
    if layout.ranks > 1:
        dist.all_reduce(total)
    return total


def join_slices(values: Tensor, places: Tensor, count: int, layout: ParallelLayout) -> Tensor:
    """Gather the values [count, ...] of a sequence's slices. Only this rank's, at `places`, keep their gradient."""
    scattered = values.new_zeros(count, *values.shape[1:]).index_add(0, places, values)
    gathered = scattered.detach().clone()
    dist.all_reduce(gathered, group=layout.sequence_group)
    return gathered + (scattered - scattered.detach())
