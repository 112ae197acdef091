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
from torch._subclasses.fake_tensor import FakeTensorMode

from packing.model.attention.kernel_calls import MOST_SEGMENTS
from packing.model.attention.kernels import Options, States, flash_arguments, window_left
from packing.model.packed import Segments

# flash-attn reads this as it is imported. The cache is in the temporary folder, or FLASH_ATTENTION_CUTE_DSL_CACHE_DIR.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")

# The longest length is only a bound. Told one that fits in a single tile, flash-attn would build kernels for that.
_LEAST_BOUND = 512
# Blackwell has a few more kernels, each faster for some shapes. Calls with these shapes bring out all of them.
_SEGMENT_COUNTS = (1, 4, 32, MOST_SEGMENTS)
_SEGMENT_LENGTHS = (2, 64, 512, 2048, 8192)


def flash4_forward(states: States, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    query, key, _ = states
    if query.is_cuda and torch.cuda.get_device_capability(query.device)[0] >= 10:
        kind = Options(options.scale, window=options.window, softcap=options.softcap, causal=options.causal)
        _build_for_all_shapes(query.shape[1:], key.shape[1:], query.dtype, query.device, kind)
    return _forward(states, segments, options)


def flash4_backward(
    outer: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: Options
) -> States:
    from flash_attn.cute.interface import _flash_attn_bwd

    arguments = _arguments(segments, options)
    return _flash_attn_bwd(*states, output, outer, lse, **arguments, window_size_left=window_left(options))


def _forward(states: States, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
    from flash_attn.cute import flash_attn_varlen_func

    window = (window_left(options), None)
    output, lse = flash_attn_varlen_func(*states, **_arguments(segments, options), window_size=window, return_lse=True)
    return output, lse


def _arguments(segments: Segments, options: Options) -> dict[str, Any]:
    arguments = flash_arguments(segments, options)
    return arguments | {bound: max(arguments[bound], _LEAST_BOUND) for bound in ("max_seqlen_q", "max_seqlen_k")}


@functools.cache
def _build_for_all_shapes(
    query_heads: torch.Size, key_heads: torch.Size, dtype: torch.dtype, device: torch.device, options: Options
) -> None:
    """On fake tensors, flash-attn builds its kernels and launches none. The two shapes are [heads, size]."""
    with FakeTensorMode(), torch.no_grad(), warnings.catch_warnings(action="ignore"):  # that they have no memory
        for count, length in itertools.product(_SEGMENT_COUNTS, _SEGMENT_LENGTHS):
            query = torch.empty(count * length, *query_heads, dtype=dtype, device=device)
            key = torch.empty(count * length, *key_heads, dtype=dtype, device=device)
            bounds = torch.empty(count + 1, dtype=torch.int32, device=device)
            segments = Segments(bounds, bounds, longest=length)
            output, lse = _forward((query, key, key), segments, options)
            flash4_backward(output, (query, key, key), output, lse, segments, options)
