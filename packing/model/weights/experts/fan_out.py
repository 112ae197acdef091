"""Copying each row to several places, sorted by a key, and summing what comes back.

A token goes to its experts in this way, and to the ranks that hold them. Each direction is the other's backward pass,
so both only gather: there are no atomic adds, and a result does not depend on the GPU's timing.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class FanOut(NamedTuple):
    """Where the copies of some rows go. Each row has the same number of slots, and a slot in use makes one copy."""

    keys: Tensor  # [copies], ascending
    slots: Tensor  # [copies]: each copy's slot, counted through all rows
    sources: Tensor  # [copies]: each copy's row
    places: Tensor  # [rows, slots of a row]: each slot's copy, or -1


def fan_out(keys: Tensor, key_count: int, copies: int) -> FanOut:
    """Sort the slots by their `keys` [rows, slots of a row]. A slot whose key is `key_count` is not in use.

    `copies` is the number of slots in use. Any beyond that number get the last key, and are left out of the sums.
    """
    sorted_keys, order = _sort(keys.flatten().int())
    ranks = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=keys.device))
    first = torch.arange(copies, device=keys.device)
    slots = order[first]
    return FanOut(
        keys=sorted_keys[first].clamp(max=key_count - 1),
        slots=slots,
        sources=slots // keys.shape[1],
        places=torch.where(keys < key_count, ranks.view(keys.shape), -1),
    )


@torch.library.custom_op("packing_experts::sort", mutates_args=())
def _sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort that inductor cannot see into. It would compile anew once there are more than 32,767 keys."""
    sorted_keys, order = keys.sort(stable=True)
    return sorted_keys, order


@_sort.register_fake
def _sorted_shapes(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys.new_empty(keys.shape), keys.new_empty(keys.shape, dtype=torch.int64)


def copy_rows(rows: Tensor, fan: FanOut) -> Tensor:
    """Turn [rows, width] into [copies, width]."""
    return _CopyRows.apply(rows, fan.sources, fan.places)


def sum_copies(copies: Tensor, fan: FanOut) -> Tensor:
    """Turn [copies, width] into [rows, width]. The sums are taken in float32."""
    return _SumCopies.apply(copies, fan.sources, fan.places)


# Neither function calls `save_for_backward`. Eager recomputation runs a layer as far as its last saved tensor, so it
# would repeat the experts' last matmul and the exchange after it, only to get these indices.
class _CopyRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _sum_at(gradient, ctx.places), None, None


class _SumCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.sources = sources
        return _sum_at(copies, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.index_select(0, ctx.sources), None, None


def _sum_at(copies: Tensor, places: Tensor) -> Tensor:
    in_use = places >= 0
    places = places.clamp(min=0)
    if not torch.compiler.is_compiling():
        return F.embedding_bag(places, copies.detach(), mode="sum", per_sample_weights=in_use.to(copies.dtype))
    total = copies.new_zeros((), dtype=torch.float32)
    for slot in range(places.shape[1]):  # this fuses into one kernel
        total = total + torch.where(in_use[:, slot, None], copies[places[:, slot]].float(), 0)
    # torch 2.11's compiler drops the gradient of an autograd function that ends in a cast which changes nothing.
    return total if total.dtype == copies.dtype else total.to(copies.dtype)
