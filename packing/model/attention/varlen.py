"""The one attention function that transformers calls in every layer, and the table of back ends beneath it."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from packing.core.columns import LOSS_WEIGHTS
from packing.core.errors import PackingError
from packing.model.attention.custom_op import attend
from packing.model.attention.kernels import AttentionKernel, AttentionOptions
from packing.model.attention.sequence_parallel import attend_across_ranks
from packing.model.batch import Segments

# The function's name in transformers, which treats a name that holds "flash", "sdpa" or "/" specially. No mask
# function is registered under this one, so transformers builds no mask.
VARLEN_ATTENTION = "packing_varlen"

KERNELS: dict[str, AttentionKernel] = {  # by back end, fastest first
    name: functools.partial(attend, name) for name in ("flash4", "flash3", "flash", "torch_varlen", "flex", "sdpa")
}

NO_BOUNDARIES = (
    "The layers were not given the segments' boundaries. Pass the whole batch to the model; "
    "to generate, call model.set_attn_implementation('sdpa') first."
)
_KNOWN_TENSORS = {
    "s_aux",  # the sinks
    # Models hand the others to every attention function, and none has a use for them on a pack.
    "position_ids",
    "cache_position",
    "token_type_ids",
    "mm_token_type_ids",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "logits_to_keep",
    LOSS_WEIGHTS.name,
}


class NotVarlen(PackingError):
    """An attention module asks for what no varlen kernel does."""

    module: nn.Module


@dataclass(eq=False)
class BoundaryCarrier:
    """Holds the boundaries during a pass of a model that does not hand them on as a keyword."""

    config: PreTrainedConfig  # the decoder's
    segments: Segments | None = None
    inside_regrouped: bool = False  # a regrouped module is running, and what is inside it needs no boundaries


@dataclass(frozen=True)
class LayerSetting:
    """How one attention module attends. It is set on the module as `packing_setting`."""

    backend: str
    window: int | None
    carrier: BoundaryCarrier | None = None  # None: the boundaries come as the keyword `segments`
    both_ways: bool = False  # an image's tokens see each other both ways


def unknown_tensors(keywords: dict[str, Any]) -> list[str]:
    """Return the keywords of attention whose tensors no kernel here can apply.

    An example is the keys that an indexer has chosen. If those were left out, sparse attention would turn dense.
    """
    return [name for name, value in keywords.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]


def varlen_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,  # [1, kv_heads, tokens, size]
    value: Tensor,  # [1, kv_heads, tokens, value size]
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks, [heads]
    segments: Segments | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Attend within each segment of a pack. Return [1, tokens, heads, value size], and no attention weights."""
    setting: Any = getattr(module, "packing_setting", None)
    if setting and setting.carrier:
        segments = setting.carrier.segments
    if segments is None:
        raise PackingError(NO_BOUNDARIES)
    _refuse_what_kernels_cannot_apply(module, attention_mask, keywords)

    # Rotary embeddings and norms leave float32 behind under autocast.
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    query = _tokens_first(query, dtype)
    key = _tokens_first(key, dtype)
    value = _tokens_first(value, dtype)

    kernel = KERNELS[setting.backend]
    if setting.both_ways and segments.blocks:
        kernel = functools.partial(attend_with_blocks, kernel)
    if segments.group:
        kernel = functools.partial(attend_across_ranks, kernel)
    options = AttentionOptions(scale=scaling, dropout=dropout, window=setting.window, softcap=softcap, sinks=s_aux)
    return kernel(query, key, value, segments, options)[None], None


AttentionInterface.register(VARLEN_ATTENTION, varlen_attention)


def _refuse_what_kernels_cannot_apply(module: nn.Module, mask: Tensor | None, keywords: dict[str, Any]) -> None:
    unknown = unknown_tensors(keywords)
    if mask is not None:
        unknown.append("a mask or bias of its own")
    if unknown:
        name = type(module).__name__
        error = NotVarlen(f"{name} gives its attention {unknown[0]}, which varlen kernels cannot apply.")
        error.module = module
        raise error


def _tokens_first(states: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, heads, tokens, size] → [tokens, heads, size]"""
    return states.squeeze(0).transpose(0, 1).to(dtype)


def attend_with_blocks(
    kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend causally, except that the tokens of an image also see the later tokens of that image.

    No flash kernel takes such a mask. So the images' tokens attend a second time with no causal rule, and that result
    replaces their causal one.
    """
    blocks: Any = segments.blocks
    image_queries = query.index_select(0, blocks.queries)
    image_outputs = kernel(image_queries, key, value, blocks.segments, replace(options, causal=False))
    causal_outputs = kernel(query, key, value, segments, options)
    return torch.cat([causal_outputs, image_outputs]).index_select(0, blocks.outputs)
