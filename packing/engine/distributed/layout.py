"""The parallel layout: data-parallel replicas and shards, sequence parallelism and expert parallelism."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from packing.compat import torch as torch_compat
from packing.engine.distributed.expert_parallel import split_experts
from packing.engine.settings import EngineSettings
from packing.model.agreement import is_in_group
from packing.model.packed import PackedModel
from packing.model.structure import layers_of


@dataclass(frozen=True)
class ParallelLayout:
    """Three views of the same ranks. In each, the last dimension runs over neighbours, who have the fastest links.

        weights    replicas × shards
        experts    replicas × (shards / experts) × experts
        tokens     data × sequence

    DDP is all replicas. `ParallelLayout()` is one process, which needs no process group.
    """

    weights: DeviceMesh | None = None  # None under DDP
    experts: DeviceMesh | None = None  # None without expert parallelism
    sequence_group: Any = None  # the ranks that share every micro-batch with this one
    ranks: int = 1
    replicas: int = 1
    rank: int = 0

    @classmethod
    def of(cls, settings: EngineSettings, device: torch.device) -> "ParallelLayout":
        """Lay out the ranks of the default process group. This is a collective."""
        if not is_in_group():
            return cls()
        ranks = dist.get_world_size()
        shards = (settings.shard_group or ranks) if settings.sharded else 1
        replicas = ranks // shards
        replicate = {"replicate": replicas} if replicas > 1 else {}

        def make_mesh(**sizes: int) -> DeviceMesh:
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        weights = make_mesh(**replicate, shard=shards) if settings.sharded else None
        experts = None
        if (expert_ranks := settings.expert_parallel) > 1:
            experts = make_mesh(**replicate, shard=shards // expert_ranks, expert=expert_ranks)
        sequence_group = None
        if (sequence_ranks := settings.sequence_parallel) > 1:
            sequence_group = make_mesh(data=ranks // sequence_ranks, sequence=sequence_ranks).get_group("sequence")
        return cls(weights, experts, sequence_group, ranks=ranks, replicas=replicas, rank=dist.get_rank())

    @property
    def sequence_ranks(self) -> int:
        return self.sequence_group.size() if self.sequence_group else 1

    @property
    def data_ranks(self) -> int:
        """How many different parts a step is divided into."""
        return self.ranks // self.sequence_ranks

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence_ranks

    def groups(self) -> list[Any]:
        """List the process groups that the layout has made."""
        groups = []
        for mesh in (self.weights, self.experts):
            if mesh is not None:
                groups += mesh.get_all_groups()
        if self.sequence_group:
            groups.append(self.sequence_group)
        return groups

    def shard(self, packed: PackedModel, dtype: torch.dtype) -> None:
        """Apply FSDP2, a layer at a time. The root keeps the embedding and the output layer, which may be tied."""
        assert self.weights
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        place: Callable[[Tensor], Any] = functools.partial(_shard_without_padding, self.weights["shard"].size())
        if self.experts:
            split_experts(packed.model, self.experts)
            place = _placing_split_experts(place, self.experts[self.weights.mesh_dim_names or ()])
        for module in [*layers_of(packed.model), packed]:
            fully_shard(module, mesh=self.weights, mp_policy=policy, shard_placement_fn=place)


def _shard_without_padding(shards: int, weight: Tensor) -> Shard:
    """Choose the dimension to cut. Cut along the first, 8 stacked experts on 64 ranks would be padded to 64."""
    if weight.ndim > 2:
        for dim, size in enumerate(local(weight).shape):
            if size % shards == 0:
                return Shard(dim)
    return Shard(0)


def _placing_split_experts(place_others: Callable[[Tensor], Any], same_experts: DeviceMesh) -> Callable[[Tensor], Any]:
    """Shard experts over the ranks that hold the same ones. As FSDP units of their own, they would break the graph."""
    on_their_mesh = torch_compat.placer_on_mesh(same_experts)

    def place(weight: Tensor) -> Any:
        if isinstance(weight, DTensor):  # only the split experts are one already
            return on_their_mesh(_shard_without_padding(same_experts["shard"].size(), weight))
        return place_others(weight)

    return place


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor that may be sharded."""
    return torch_compat.local_shard(tensor) if isinstance(tensor, DTensor) else tensor


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and the buffers."""
    return dict([*model.named_parameters(), *model.named_buffers()])


@torch.no_grad()
def fill_shards(shards: dict[str, Tensor], whole: dict[str, Tensor] | None, sender: int = 0) -> None:
    """Copy whole tensors into every rank's shards. `whole` has them on the rank `sender`, and is None elsewhere."""
    for name, shard in shards.items():
        if whole is None:
            values = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
        else:
            values = whole[name].to(shard.device, shard.dtype).contiguous()
        dist.broadcast(values, sender)
        if isinstance(shard, DTensor):
            values = distribute_tensor(values, shard.device_mesh, shard.placements, src_data_rank=None)
        shard.copy_(values)
