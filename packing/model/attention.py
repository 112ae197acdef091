"""The one attention function that transformers calls."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from packing.errors import PackingError
from packing.model.backends import KERNELS
from packing.model.batch import Segments
from packing.model.kernels import Options
from packing.model.ulysses import across_ranks

# transformers treats a name that holds "flash", "sdpa" or "/" specially. No mask function is registered
# under this one, so transformers builds no mask.
NAME = "packing_varlen"


@dataclass(frozen=True)
class LayerSetting:
    """Set on each attention module as `packing_setting`."""

    backend: str
    window: int | None


def varlen_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,  # [1, kv_heads, tokens, size]
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    segments: Segments | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if segments is None:
        raise PackingError(
            "The attention layers were not given the segments' boundaries. Pass the whole batch to the model; "
            "to generate, call model.set_attn_implementation('sdpa') first."
        )
    if attention_mask is not None:
        raise PackingError(
            "The model adds a mask or bias of its own to attention, which packed attention cannot apply."
        )
    setting: Any = module.packing_setting
    device = query.device.type
    # Rotary embeddings and norms leave float32 behind under autocast.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
    options = Options(scaling, dropout, setting.window, softcap, s_aux)
    kernel = KERNELS[setting.backend]
    attend = functools.partial(across_ranks, kernel) if segments.group else kernel
    return attend(query, key, value, segments, options)[None], None


AttentionInterface.register(NAME, varlen_attention)
