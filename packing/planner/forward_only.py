"""Resolving the `auto` settings of a model that is only run. It saves nothing for backward, so arithmetic will do."""

from typing import Any

import torch
import torch.distributed as dist

from packing.engine.settings import AUTO, EngineSettings
from packing.model.isolation.probe import micro_batch_limit
from packing.planner.tuning import gpu_of_the_ranks

_PASS_TOKENS = 8192  # enough to keep a GPU busy
_PASS_BYTES = 5e9  # about what such a pass takes: one layer's activations, and one chunk of logits
_MOST_SHARE_FOR_WEIGHTS = 0.8


def tune_forward_only(skeleton: Any, asked: EngineSettings, dtype: torch.dtype, device: torch.device) -> EngineSettings:
    """Return settings with no `auto`. Every rank calls it. `skeleton` is the model on the meta device.

    The model is sharded only if its weights would crowd a GPU, or if the config asks for that.
    """
    settings = asked.updated(trains=False, activation_checkpointing=False, offload=False, compile=False, float8=False)
    detected = gpu_of_the_ranks(device)
    if not detected:
        return settings.untuned()

    _, usable_memory = detected
    weight_bytes = sum(
        weight.numel() * (dtype.itemsize if weight.is_floating_point() else weight.element_size())
        for weight in skeleton.parameters()
    )
    has_room = weight_bytes <= min(usable_memory - _PASS_BYTES, _MOST_SHARE_FOR_WEIGHTS * usable_memory)
    is_small = weight_bytes <= usable_memory / 4  # sharding it would free little
    if not has_room and not is_small and settings.sharding == AUTO and dist.get_world_size() > 1:
        settings = settings.updated(sharding="fsdp")
    pass_tokens = min(_PASS_TOKENS, micro_batch_limit(skeleton.config.get_text_config()))
    usual = settings.untuned()
    if settings.forward_tokens == AUTO and (has_room or usual.sharded):
        return usual.updated(forward_tokens=max(int(pass_tokens), usual.micro_batch_tokens))
    return usual
