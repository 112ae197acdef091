"""The parallel layout: data-parallel replicas and shards, sequence parallelism and expert parallelism."""

import functools
import math
import pkgutil
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from packing.core.errors import PackingError
from packing.engine.settings import StepSettings
from packing.model.packed import PackedModel
from packing.model.structure import layers_of
from packing.model.weights.matmuls import can_group, experts_of, replace_forward


@dataclass(frozen=True)
class ParallelLayout:
    """Three views of the same ranks. In each, the last dimension runs over neighbours, who have the fastest links.

        weights    replicas × shards
        experts    replicas × (shards / experts) × experts
        tokens     data × sequence

    DDP is all replicas. Making a layout is a collective.
    """

    weights: DeviceMesh | None  # None under DDP
    experts: DeviceMesh | None
    sequence_group: Any  # the ranks that share every micro-batch with this one, or None
    ranks: int
    replicas: int

    @classmethod
    def of(cls, settings: StepSettings, device: torch.device) -> "ParallelLayout":
        ranks, split, sequence = dist.get_world_size(), settings.expert_parallel, settings.sequence_parallel
        shards = (settings.shard_group or ranks) if settings.sharded else 1
        replicas = ranks // shards

        def mesh(**sizes: int) -> DeviceMesh:
            sizes = {name: size for name, size in sizes.items() if name != "replicate" or size > 1}
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        return cls(
            mesh(replicate=replicas, shard=shards) if settings.sharded else None,
            # transformers' all-to-all also asks for a tensor-parallel dimension.
            mesh(replicate=replicas, shard=shards // split, expert=split, tensor=1) if split > 1 else None,
            mesh(data=ranks // sequence, sequence=sequence).get_group("sequence") if sequence > 1 else None,
            ranks,
            replicas,
        )

    @property
    def sequence_ranks(self) -> int:
        return self.sequence_group.size() if self.sequence_group else 1

    @property
    def data_ranks(self) -> int:
        """How many different parts a step has."""
        return self.ranks // self.sequence_ranks

    @property
    def data_rank(self) -> int:
        return dist.get_rank() // self.sequence_ranks

    def groups(self) -> list[Any]:
        meshes = [each for each in (self.weights, self.experts) if each is not None]
        return [group for mesh in meshes for group in mesh.get_all_groups()] + [self.sequence_group] * bool(
            self.sequence_group
        )

    def shard(self, packed: PackedModel, dtype: torch.dtype) -> None:
        """FSDP2, a layer at a time. The root keeps the embedding and the head, which may be tied."""
        assert self.weights
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

        placement: Any = functools.partial(_unpadded, self.weights["shard"].size())
        if self.experts:
            _split_experts(packed.model, self.experts)
            placement = _beside_split_experts(placement, self.experts[self.weights.mesh_dim_names or ()])
        for module in [*layers_of(packed.model), packed]:
            fully_shard(module, mesh=self.weights, mp_policy=policy, shard_placement_fn=placement)


def _unpadded(shards: int, weight: Tensor) -> Shard:
    """Cut along the first dimension, 8 stacked experts on 64 ranks would be padded to 64."""
    sizes = local(weight).shape if weight.ndim > 2 else ()
    return Shard(next((dim for dim, size in enumerate(sizes) if size % shards == 0), 0))


def _beside_split_experts(placement: Any, same_experts: DeviceMesh) -> Any:
    """Experts are sharded over the ranks that hold the same ones. As units of their own, they would break the graph."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

    mesh_info: Any = _get_mesh_info(same_experts)

    def place(weight: Tensor) -> Any:
        if not isinstance(weight, DTensor):
            return placement(weight)
        return ShardPlacementResult(_unpadded(same_experts["shard"].size(), weight), mesh_info)

    return place


def can_split_experts() -> bool:
    """The oldest transformers that is supported lacks the all-to-all, and the oldest torch a mesh for each weight."""
    try:
        pkgutil.resolve_name("transformers.distributed.expert_parallel:AllToAllEP")
        pkgutil.resolve_name("torch.distributed.fsdp._fully_shard._fsdp_common:ShardPlacementResult")
    except (ImportError, AttributeError):
        return False
    return True


def splittable_experts(model: Any) -> int:
    """The number that `train.expert_parallel` must divide. 0 if there are no stacked experts, or if they have LoRA."""
    experts = experts_of(model)
    adapted = any(getattr(each, "base_layer", None) in experts for each in model.modules())
    grouped = all(can_group(each, torch.bfloat16) for each in experts)
    return math.gcd(*(each.num_experts for each in experts)) if grouped and not adapted and can_split_experts() else 0


def _split_experts(model: Any, mesh: DeviceMesh) -> None:
    """Each rank keeps whole experts, and transformers' all-to-all brings them their tokens."""
    if not can_split_experts():
        raise PackingError(
            "train.expert_parallel needs newer libraries. It is tested on torch 2.13 and transformers 5.27."
        )
    from transformers.distributed.expert_parallel import AllToAllEP, MoEParamShard

    ranks, count = mesh["expert"].size(), splittable_experts(model)
    if not count:
        raise PackingError(
            f"train.expert_parallel={ranks} needs stacked experts with no LoRA on them (model.lora.targets), "
            f"and this {type(model).__name__} has none."
        )
    if count % ranks:
        raise PackingError(f"train.expert_parallel={ranks} does not divide the model's {count} experts.")
    for experts in experts_of(model):
        for name, _ in list(experts.named_parameters(recurse=False)):
            MoEParamShard(Shard(0)).shard_param(experts, name, mesh["expert"])
        experts.num_experts //= ranks
        experts.exchange = AllToAllEP(experts, mesh["expert"], mesh["tensor"])
        replace_forward(experts, _exchanging)


def _exchanging(own_experts: Any, experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`AllToAllEP.__call__`, less its branch for a rank that is sent no token, which would break the graph."""
    *received, state = experts.exchange._dispatch_tokens(hidden, top_k_index, top_k_weights)
    output = own_experts(experts, *(F.pad(each, (0, 0, 0, 1)) for each in received))[:-1]  # so never empty
    return experts.exchange._combine_tokens(output, state).to(hidden.dtype)


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


@torch.no_grad()
def fill_shards(shards: dict[str, Tensor], whole: dict[str, Tensor] | None, sender: int = 0) -> None:
    """`whole` has the tensors on the rank `sender`, and is None elsewhere."""
    for name, shard in shards.items():
        if whole is None:
            full = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
        else:
            full = whole[name].to(shard.device, shard.dtype).contiguous()
        dist.broadcast(full, sender)
        shard.copy_(
            distribute_tensor(full, shard.device_mesh, shard.placements, src_data_rank=None)
            if isinstance(shard, DTensor)
            else full
        )
