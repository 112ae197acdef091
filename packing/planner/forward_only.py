"""Resolving the `auto` settings of a model that is only run. It saves nothing for backward, so arithmetic will do."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from packing.engine.settings import AUTO, EngineSettings
from packing.model.isolation.probe import micro_batch_limit
from packing.model.structure import frozen_bytes
from packing.planner.tuning import gpu_of_the_ranks

_PASS_TOKENS = 8192  # enough to keep a GPU busy
_CHUNK_BYTES = 3.5e9  # one chunk of logits and its copies. A larger vocabulary only makes the chunk shorter.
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
    weight_bytes = frozen_bytes(skeleton, dtype)
    most_tokens = max(_PASS_TOKENS, settings.untuned().most_rank_tokens)
    pass_bytes = _CHUNK_BYTES + most_tokens * _layer_width(skeleton) * dtype.itemsize
    has_room = weight_bytes <= min(usable_memory - pass_bytes, _MOST_SHARE_FOR_WEIGHTS * usable_memory)
    is_small = weight_bytes <= usable_memory / 4  # sharding it would free little
    if not has_room and not is_small and settings.sharding == AUTO and dist.get_world_size() > 1:
        settings = settings.updated(sharding="fsdp")
    pass_tokens = min(_PASS_TOKENS, micro_batch_limit(skeleton.config.get_text_config()))
    usual = settings.untuned()
    if settings.forward_tokens == AUTO and (has_room or usual.sharded):
        return usual.updated(forward_tokens=max(int(pass_tokens), usual.micro_batch_tokens))
    return usual


def _layer_width(skeleton: Any) -> int:
    """Estimate how many values a layer holds at once for a token: three of its widest, and some hidden states."""
    width = skeleton.get_input_embeddings().weight.shape[1]
    output_layer = skeleton.get_output_embeddings()
    matmuls = (module for module in skeleton.modules() if isinstance(module, nn.Linear) and module is not output_layer)
    widest = max((matmul.out_features for matmul in matmuls), default=4 * width)
    return int(3 * widest + 8 * width)
