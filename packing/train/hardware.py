"""Memory and speed, against what the device has."""

from __future__ import annotations

import resource
import sys
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:  # a bare GPU host runs this module, and has no pydantic
    from packing.config import Config


# Dense bfloat16 operations a second, from the makers' data sheets. The first name that matches wins.
_PEAK_FLOPS = {
    "B200": 2250e12,
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}
OUT_OF_MEMORY = (
    "Out of GPU memory. Any of these takes less: train.activation_checkpointing=true; train.sharding=fsdp with more "
    "train.workers; a lower train.forward_tokens or data.seq_len; a higher train.sequence_parallel; model.lora.rank=16."
)


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((flops for part, flops in _PEAK_FLOPS.items() if part in name), None)


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_memory(config: Config, model: Any, device: torch.device, dtype: torch.dtype) -> str:
    train, shape = config.train, model.config.get_text_config()
    shards = (train.shard_group or dist.get_world_size()) if train.sharding == "fsdp" else 1
    # A weight that trains has a gradient and two moments beside it, all float32.
    state = sum(each.numel() * (16 if each.requires_grad else dtype.itemsize) for each in model.parameters()) / shards
    if dtype != torch.float32 and shards == 1:  # autocast's copies, which backward needs
        state += sum(2 * each.numel() for each in model.parameters() if each.requires_grad)
    tokens = max(train.forward_tokens or 0, config.data.seq_len) / train.sequence_parallel
    width, layers = shape.hidden_size, shape.num_hidden_layers
    layer = 12 * width + 4 * (getattr(shape, "intermediate_size", None) or 4 * width)  # values kept for each token
    kept = layers * 2 * width + layer if train.activation_checkpointing else layers * layer
    head = 4 * shape.vocab_size * width + 10 * min(
        shape.vocab_size * tokens, 1 << (28 if device.type == "cuda" else 24)
    )
    activations = tokens * kept * dtype.itemsize + head
    text = (
        f"Memory for each worker: about {(state + activations) / 1e9:.3g} GB (an estimate: {state / 1e9:.3g} for "
        f"weights, gradients and optimizer, {activations / 1e9:.3g} for activations)"
    )
    return text + (
        f", of {torch.cuda.get_device_properties(device).total_memory / 1e9:.0f}" if device.type == "cuda" else ""
    )
