"""flash-attn 4, which builds each kernel the first time that it is needed.

A build takes about ten seconds, during which every other rank waits. So all builds are brought forward to before
step 1, and are kept on disk for the next run.
"""

import functools
import itertools
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from packing.compat.torch_attention import fake_tensors, flash4_backward_kernel
from packing.model.attention.flash import flash_arguments, window_left
from packing.model.attention.kernels import AttentionOptions, States
from packing.model.attention.tree_layout import MOST_SEGMENTS
from packing.model.batch import Segments
from packing.model.devices import BLACKWELL

# flash-attn reads this as it is imported. The cache is in the temporary folder, or FLASH_ATTENTION_CUTE_DSL_CACHE_DIR.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")

# `max_seqlen` is only a bound. Told one that fits in a single tile, flash-attn would build kernels for that case.
_LEAST_MAX_SEQLEN = 512
# Blackwell has a few more kernels, each faster for some shapes. Calls with these shapes bring out all of them.
_SEGMENT_COUNTS = (1, 4, 32, MOST_SEGMENTS)
_SEGMENT_LENGTHS = (2, 64, 512, 2048, 8192)


def flash4_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    query, key, _value = states
    if query.is_cuda and torch.cuda.get_device_capability(query.device)[0] >= BLACKWELL:
        # The sinks are left out: they are applied outside the kernel, and each layer's would miss the cache.
        kernel_options = AttentionOptions(
            scale=options.scale, window=options.window, softcap=options.softcap, causal=options.causal
        )
        _build_for_all_shapes(query.shape[1:], key.shape[1:], query.dtype, query.device, kernel_options)
    return _run_forward(states, segments, options)


def flash4_backward(
    grad_output: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: AttentionOptions
) -> States:
    backward = flash4_backward_kernel()
    arguments = _flash4_arguments(segments, options)
    return backward(*states, output, grad_output, lse, **arguments, window_size_left=window_left(options))


def _run_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    from flash_attn.cute import flash_attn_varlen_func

    arguments = _flash4_arguments(segments, options)
    window_size = (window_left(options), None)
    output, lse = flash_attn_varlen_func(*states, **arguments, window_size=window_size, return_lse=True)
    return output, lse


def _flash4_arguments(segments: Segments, options: AttentionOptions) -> dict[str, Any]:
    arguments = flash_arguments(segments, options)
    for name in ("max_seqlen_q", "max_seqlen_k"):
        arguments[name] = max(arguments[name], _LEAST_MAX_SEQLEN)
    return arguments


@functools.cache
def _build_for_all_shapes(
    query_heads: torch.Size, key_heads: torch.Size, dtype: torch.dtype, device: torch.device, options: AttentionOptions
) -> None:
    """Build every kernel that this kind of attention may need. `query_heads` and `key_heads` are [heads, size]."""
    # On fake tensors, flash-attn builds its kernels and launches none. torch warns that those tensors have no memory.
    with fake_tensors(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for count, length in itertools.product(_SEGMENT_COUNTS, _SEGMENT_LENGTHS):
            query = torch.empty(count * length, *query_heads, dtype=dtype, device=device)
            key = torch.empty(count * length, *key_heads, dtype=dtype, device=device)
            states = (query, key, key)
            bounds = torch.empty(count + 1, dtype=torch.int32, device=device)
            segments = Segments(bounds, bounds, longest=length)
            output, lse = _run_forward(states, segments, options)
            flash4_backward(output, states, output, lse, segments, options)
