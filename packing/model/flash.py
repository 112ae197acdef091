"""The flash attention kernels: flash-attn 2, 3 and 4, and the copy of version 2 that ships with torch.

Versions 2 and 3 are torch operators already, and compile as they are. The other two are given as a forward and a
backward function, which `attention_op` makes into one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packing.model.batch import Segments
from packing.model.kernels import Options

States = tuple[Tensor, Tensor, Tensor]  # query, key and value, or their gradients


def flash2(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    arguments = _arguments(segments, options) | {"window_size": _window(options), "dropout_p": options.dropout}
    return flash_attn_varlen_func(query, key, widened(value, query), **arguments)[..., : value.shape[-1]]


def flash3(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    arguments = _arguments(segments, options) | {"window_size": _window(options)}
    return flash_attn_varlen_func(query, key, widened(value, query), **arguments)[..., : value.shape[-1]]


def flash4_forward(states: States, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    from flash_attn.cute import flash_attn_varlen_func

    window = (_window_left(options), None)
    output, lse = flash_attn_varlen_func(*states, **_arguments(segments, options), window_size=window, return_lse=True)
    return output, lse


def flash4_backward(
    outer: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: Options
) -> States:
    from flash_attn.cute.interface import _flash_attn_bwd

    arguments = _arguments(segments, options) | {"window_size_left": _window_left(options)}
    return _flash_attn_bwd(*states, output, outer, lse, **arguments)


def torch_forward(states: States, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
    """The kernel beneath `varlen_attn`, which on torch 2.11 would have the keys and values repeated for each head."""
    positional, named = _torch_arguments(segments, options)
    output, lse, *_ = torch.ops.aten._flash_attention_forward(*states, *positional, False, **named)
    return output, lse


def torch_backward(
    outer: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: Options
) -> States:
    positional, named = _torch_arguments(segments, options)
    no_dropout = (lse.new_empty(2, dtype=torch.uint64), lse.new_empty(0))  # in place of its random state
    return torch.ops.aten._flash_attention_backward(outer, *states, output, lse, *positional, *no_dropout, **named)


def widened(value: Tensor, query: Tensor) -> Tensor:
    """Flash kernels want one head size; latent attention has narrower values."""
    missing = query.shape[-1] - value.shape[-1]
    return F.pad(value, (0, missing)) if missing else value


def _arguments(segments: Segments, options: Options) -> dict[str, Any]:
    """By name, since the versions order them differently."""
    return {
        "cu_seqlens_q": segments.cu_seqlens,
        "cu_seqlens_k": segments.cu_seqlens,
        "max_seqlen_q": segments.longest,
        "max_seqlen_k": segments.longest,
        "softmax_scale": options.scale,
        "causal": True,
        "softcap": float(options.softcap or 0),
    }


def _torch_arguments(segments: Segments, options: Options) -> tuple[tuple[Any, ...], dict[str, Any]]:
    bounds, longest, dropout, causal = segments.cu_seqlens, segments.longest, 0.0, True
    named = {"scale": options.scale, "window_size_left": _window(options)[0], "window_size_right": 0}
    return (bounds, bounds, longest, longest, dropout, causal), named


def _window_left(options: Options) -> int | None:
    """Flash kernels do not count the token itself."""
    return None if options.window is None else options.window - 1


def _window(options: Options) -> tuple[int, int]:
    left = _window_left(options)
    return (-1, -1) if left is None else (left, 0)
