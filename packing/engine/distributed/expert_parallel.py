"""Expert parallelism: each rank keeps whole experts, and an all-to-all brings them their tokens."""

import math
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from packing.compat import torch_collectives
from packing.compat.lookup import MissingPrivateName
from packing.compat.torch import SHARD_PLACEMENT
from packing.core.errors import PackingError
from packing.engine.distributed.expert_exchange import forward_with_exchange
from packing.model.weights.experts.forward import experts_of, stack_widths
from packing.model.weights.experts.nf4 import QuantizedStack
from packing.model.weights.subclassing import replace_forward

_BUSIEST_RANK = 3  # the rows of a layer's busiest rank, in even shares


def can_split_experts() -> bool:
    """The oldest supported torch lacks a mesh for each weight."""
    try:
        SHARD_PLACEMENT.get()
    except MissingPrivateName:
        return False
    return True


def splittable_experts(model: Any) -> int:
    """Return the number that `train.expert_parallel` must divide: 0 if no experts are stacked, or they have LoRA."""
    stacks = experts_of(model)
    have_adapters = any(getattr(module, "base_layer", None) in stacks for module in model.modules())
    have_other_weights = any(  # such as a norm's, which need not have a part for each expert
        list(child.parameters())
        for experts in stacks
        for child in experts.children()
        if not isinstance(child, QuantizedStack)
    )
    if have_adapters or have_other_weights or not can_split_experts():
        return 0
    return math.gcd(*(experts.num_experts for experts in stacks))


def room_for_uneven_routing(model: Any, tokens: int, dtype: torch.dtype) -> int:
    """Return the bytes to keep free for a layer whose router favours this rank, beyond those of even routing.

    In backward, each pair of a token and an expert has its input, its activations and their gradients at once.
    """
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    values_of_a_pair = max(3 * sum(stack_widths(experts)) for experts in experts_of(model))
    return (_BUSIEST_RANK - 1) * tokens * top_k * values_of_a_pair * dtype.itemsize


def split_experts(model: Any, mesh: DeviceMesh) -> None:
    """Divide each layer's experts over the mesh's "expert" dimension, in place."""
    if not can_split_experts():
        raise PackingError("train.expert_parallel needs a newer torch. It is tested on 2.13.")
    ranks = mesh["expert"].size()
    count = splittable_experts(model)
    if not count:
        raise PackingError(
            f"train.expert_parallel={ranks} needs stacked experts with no LoRA on them (model.lora.targets) and no "
            f"norm of their own, and this {type(model).__name__} has none."
        )
    if count % ranks:
        raise PackingError(f"train.expert_parallel={ranks} does not divide the model's {count} experts.")

    torch_collectives.require_names()
    for experts in experts_of(model):
        for module in experts.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                split = distribute_tensor(weight, mesh["expert"], [Shard(0)], src_data_rank=None)
                module.register_parameter(name, nn.Parameter(split, weight.requires_grad))
        experts.num_experts //= ranks
        experts.exchange_ranks = ranks
        experts.exchange_group = mesh["expert"].get_group().group_name
        replace_forward(experts, forward_with_exchange)
