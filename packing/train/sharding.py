"""Spreading a model over the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from packing.model.packed import PackedModel


def layers_of(model: Any) -> list[nn.Module]:
    """The repeated blocks: each is gathered, checkpointed and compiled as one."""
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]))


def shard(packed: PackedModel, device: torch.device, dtype: torch.dtype, shard_group: int | None) -> None:
    ranks = dist.get_world_size()
    if shard_group in (None, ranks):
        mesh = init_device_mesh(device.type, (ranks,))
    else:
        mesh = init_device_mesh(device.type, (ranks // shard_group, shard_group), mesh_dim_names=("copy", "shard"))
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers_of(packed.model), packed]:  # the root keeps the embedding and the head, which may be tied
        fully_shard(module, mesh=mesh, mp_policy=policy)


@torch.no_grad()
def fill_shards(skeleton: nn.Module, whole: nn.Module | None, device: torch.device) -> None:
    """`whole` is the loaded model on the first rank, and None elsewhere."""
    skeleton.to_empty(device=device)
    loaded = dict([*whole.named_parameters(), *whole.named_buffers()]) if whole is not None else None
    own: Any
    for name, own in [*skeleton.named_parameters(), *skeleton.named_buffers()]:
        full = (
            loaded[name].to(device, own.dtype).contiguous()
            if loaded
            else torch.empty(own.shape, dtype=own.dtype, device=device)
        )
        dist.broadcast(full, 0)
        own.copy_(
            distribute_tensor(full, own.device_mesh, own.placements, src_data_rank=None)
            if hasattr(own, "placements")
            else full
        )


def sequence_group(size: int) -> Any:
    """This rank's group of neighbours, who share every batch. None without sequence parallelism."""
    return dist.new_subgroups(size)[0] if size > 1 else None
