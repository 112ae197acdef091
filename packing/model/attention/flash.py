"""Flash attention: flash-attn 2 and 3, and the copy of version 2 that ships with torch.

Each is given as a forward and a backward function, which custom_op.py makes into one operator. So is flash-attn 4, in
flash4.py. flash-attn 2 and 3 are also torch operators already, and run as they are where no keys are gathered.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from packing.compat.torch_attention import AtenFlash, FlashAttnBackward
from packing.model.attention.kernels import AttentionOptions, States, key_boundaries
from packing.model.batch import Segments

_NO_LIMIT = -1  # as a side of a window
_HEAD_SIZE_MULTIPLE = 8


def flash2(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    output = flash_attn_varlen_func(
        query,
        key,
        widen_value(value, query),
        **flash_arguments(segments, options),
        window_size=_window_size(options),
        dropout_p=options.dropout,
    )
    return output[..., : value.shape[-1]]


def flash3(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    output = flash_attn_varlen_func(
        query,
        key,
        widen_value(value, query),
        **flash_arguments(segments, options),
        window_size=_window_size(options),
    )
    return output[..., : value.shape[-1]]


def flash2_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]. It has no dropout."""
    from flash_attn import flash_attn_varlen_func

    output, lse, _probabilities = flash_attn_varlen_func(
        *states, **flash_arguments(segments, options), window_size=_window_size(options), return_attn_probs=True
    )
    return output, lse


def flash2_backward(
    grad_output: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: AttentionOptions
) -> States:
    size = output.shape[-1]
    backward = _flash_attn_backward(segments, options, size).version2
    missing = -size % _HEAD_SIZE_MULTIPLE
    if not missing:
        return backward(grad_output, states, output, lse)
    # The public forward pads such heads by itself.
    grad_output, query, key, value, output = (F.pad(tensor, (0, missing)) for tensor in (grad_output, *states, output))
    grad_query, grad_key, grad_value = backward(grad_output, (query, key, value), output, lse)
    return grad_query[..., :size], grad_key[..., :size], grad_value[..., :size]


def flash3_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    from flash_attn_interface import flash_attn_varlen_func

    output, lse = flash_attn_varlen_func(
        *states, **flash_arguments(segments, options), window_size=_window_size(options), return_attn_probs=True
    )
    return output, lse


def flash3_backward(
    grad_output: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: AttentionOptions
) -> States:
    return _flash_attn_backward(segments, options, output.shape[-1]).version3(grad_output, states, output, lse)


def _flash_attn_backward(segments: Segments, options: AttentionOptions, head_size: int) -> FlashAttnBackward:
    arguments = flash_arguments(segments, options)
    if options.scale is None:
        arguments["softmax_scale"] = head_size**-0.5
    return FlashAttnBackward(**arguments, window_size=_window_size(options))


def torch_varlen_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    return _aten_flash(segments, options).forward(*states)


def torch_varlen_backward(
    grad_output: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: AttentionOptions
) -> States:
    return _aten_flash(segments, options).backward(grad_output, *states, output, lse)


def _aten_flash(segments: Segments, options: AttentionOptions) -> AtenFlash:
    keys = key_boundaries(segments)
    left = window_left(options)
    return AtenFlash(
        cu_seqlens_q=segments.cu_seqlens,
        cu_seqlens_k=keys.cu_seqlens,
        max_seqlen_q=segments.longest,
        max_seqlen_k=keys.longest,
        causal=options.causal,
        scale=options.scale,
        window_size_left=_NO_LIMIT if left is None else left,
        window_size_right=0 if options.causal else _NO_LIMIT,
    )


def widen_value(value: Tensor, query: Tensor) -> Tensor:
    """Pad the value to the query's head size. Flash kernels want one size, and latent attention has narrower values."""
    missing = query.shape[-1] - value.shape[-1]
    return F.pad(value, (0, missing)) if missing else value


def flash_arguments(segments: Segments, options: AttentionOptions) -> dict[str, Any]:
    """Return the keyword arguments that all versions of flash-attn take. Each version orders them differently."""
    keys = key_boundaries(segments)
    return {
        "cu_seqlens_q": segments.cu_seqlens,
        "cu_seqlens_k": keys.cu_seqlens,
        "max_seqlen_q": segments.longest,
        "max_seqlen_k": keys.longest,
        "softmax_scale": options.scale,
        "causal": options.causal,
        "softcap": float(options.softcap or 0),
    }


def window_left(options: AttentionOptions) -> int | None:
    """Return how many earlier keys a query sees, or None for all. Flash kernels do not count the token itself."""
    return None if options.window is None else options.window - 1


def _window_size(options: AttentionOptions) -> tuple[int, int]:
    """Return how many earlier and later keys a query sees, as flash-attn 2 and 3 take it."""
    left = window_left(options)
    if left is None:
        return _NO_LIMIT, _NO_LIMIT
    right = 0 if options.causal else _NO_LIMIT
    return left, right
