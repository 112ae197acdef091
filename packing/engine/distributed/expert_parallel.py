"""Expert parallelism: each rank keeps whole experts, and transformers' all-to-all brings them their tokens."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from packing.compat import transformers_layers
from packing.compat.lookup import MissingPrivateName
from packing.compat.torch import SHARD_PLACEMENT
from packing.core.errors import PackingError
from packing.model.weights.matmuls import can_group, experts_of
from packing.model.weights.subclassing import replace_forward


def can_split_experts() -> bool:
    """The oldest supported transformers lacks the all-to-all, and the oldest torch lacks a mesh for each weight."""
    try:
        transformers_layers.EXPERT_EXCHANGE.get()
        SHARD_PLACEMENT.get()
    except MissingPrivateName:
        return False
    return True


def splittable_experts(model: Any) -> int:
    """Return the number that `train.expert_parallel` must divide: 0 if no experts are stacked, or they have LoRA."""
    stacks = experts_of(model)
    have_adapters = any(getattr(module, "base_layer", None) in stacks for module in model.modules())
    have_grouped_matmuls = all(can_group(experts, torch.bfloat16) for experts in stacks)
    if have_adapters or not have_grouped_matmuls or not can_split_experts():
        return 0
    return math.gcd(*(experts.num_experts for experts in stacks))


def split_experts(model: Any, mesh: DeviceMesh) -> None:
    """Divide each layer's experts over the mesh's "expert" dimension, in place."""
    if not can_split_experts():
        raise PackingError(
            "train.expert_parallel needs newer libraries. It is tested on torch 2.13 and transformers 5.27."
        )
    ranks = mesh["expert"].size()
    count = splittable_experts(model)
    if not count:
        raise PackingError(
            f"train.expert_parallel={ranks} needs stacked experts with no LoRA on them (model.lora.targets), "
            f"and this {type(model).__name__} has none."
        )
    if count % ranks:
        raise PackingError(f"train.expert_parallel={ranks} does not divide the model's {count} experts.")

    sharder = transformers_layers.EXPERT_SHARDER.get()
    exchange = transformers_layers.EXPERT_EXCHANGE.get()
    for experts in experts_of(model):
        for name, _ in list(experts.named_parameters(recurse=False)):
            sharder(Shard(0)).shard_param(experts, name, mesh["expert"])
        experts.num_experts //= ranks
        experts.exchange = exchange(experts, mesh["expert"], mesh["tensor"])
        replace_forward(experts, _forward_with_exchange)


def _forward_with_exchange(
    local_forward: Any, experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Send each token to its experts' ranks, run this rank's experts, and send the results back.

    transformers' own version branches for a rank that is sent no token, which would break the compiled graph. Here one
    row of padding makes sure that the input is never empty.
    """
    received, state = transformers_layers.send_to_experts(experts.exchange, hidden, top_k_index, top_k_weights)
    outputs = local_forward(experts, *(F.pad(tensor, (0, 0, 0, 1)) for tensor in received))[:-1]
    return transformers_layers.return_from_experts(experts.exchange, outputs, state).to(hidden.dtype)
