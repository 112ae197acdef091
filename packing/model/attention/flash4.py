"""flash-attn 4, which builds each kernel the first time that it is needed.

A build takes about ten seconds, during which every other rank waits. So all builds are brought forward to before
step 1, and are kept on disk for the next run.
"""

import itertools
import os
import warnings
from dataclasses import dataclass, replace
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
# Ranks may share it: flash-attn locks each entry, and renames it into place.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")

# `max_seqlen` is only a bound. Told one that fits in a single tile, flash-attn would build kernels for that case.
_LEAST_MAX_SEQLEN = 512
# Blackwell has a few more kernels, each faster for some shapes. Calls with these shapes bring out all of them.
_SEGMENT_COUNTS = (1, 4, 32, MOST_SEGMENTS)
_SEGMENT_LENGTHS = (2, 64, 512, 2048, 8192)


@dataclass(frozen=True)
class _Kind:
    """What tells the kernels of one layer from those of another."""

    query_heads: torch.Size  # [heads, size], as is the next
    key_heads: torch.Size
    dtype: torch.dtype
    device: torch.device
    window: int | None
    softcap: float | None
    causal: bool


_kinds_met: set[_Kind] = set()  # in this process


def flash4_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    query, key, _value = states
    kind = _Kind(
        query.shape[1:], key.shape[1:], query.dtype, query.device, options.window, options.softcap, options.causal
    )
    if kind not in _kinds_met and query.is_cuda:
        if _has_kernels_by_shape(kind.device):
            _build_kernels(kind)
        _kinds_met.add(kind)
    return _run_forward(states, segments, options)


def build_non_causal_kernels(stems: bool, image_blocks: bool) -> None:
    """Build the kernels that only some micro-batches need, for every kind of layer that has run so far."""
    wanted = set()
    for kind in _kinds_met:
        if stems:
            wanted.add(replace(kind, causal=False, window=None))
        if image_blocks:
            wanted.add(replace(kind, causal=False))
    for kind in wanted - _kinds_met:
        _build_kernels(kind)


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


def _has_kernels_by_shape(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= BLACKWELL


def _build_kernels(kind: _Kind) -> None:
    """Build every kernel, forward and backward, that this kind of attention may need."""
    shapes = [(1, _LEAST_MAX_SEQLEN)]
    if _has_kernels_by_shape(kind.device):
        shapes = list(itertools.product(_SEGMENT_COUNTS, _SEGMENT_LENGTHS))
    options = AttentionOptions(window=kind.window, softcap=kind.softcap, causal=kind.causal)
    # On fake tensors, flash-attn builds its kernels and launches none. torch warns that those tensors have no memory.
    with fake_tensors(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for count, length in shapes:
            query = torch.empty(count * length, *kind.query_heads, dtype=kind.dtype, device=kind.device)
            key = torch.empty(count * length, *kind.key_heads, dtype=kind.dtype, device=kind.device)
            states = (query, key, key)
            bounds = torch.empty(count + 1, dtype=torch.int32, device=kind.device)
            segments = Segments(bounds, bounds, longest=length)
            output, lse = _run_forward(states, segments, options)
            flash4_backward(output, states, output, lse, segments, options)
    _kinds_met.add(kind)
