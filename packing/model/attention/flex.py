"""FlexAttention over the whole pack, for what the flash kernels lack: float32, older GPUs, wide heads, soft-capping."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from packing.compat.torch_attention import compiler_settings_for_flex, maybe_mark_dynamic
from packing.model.attention.kernels import AttentionOptions, key_boundaries
from packing.model.batch import Segments

_BLOCK = 128  # the queries, and the keys, in one block of the mask
_FORWARD_TILES = ("BLOCK_M", "BLOCK_N")
_BACKWARD_TILES = ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")


@compiler_settings_for_flex()
def flex(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    tokens = len(query)
    # With one block, torch would compile again, and would pick its kernel for decoding.
    padded_queries = max(_round_up_to_block(tokens), 2 * _BLOCK)
    padded_keys = padded_queries + _round_up_to_block(len(key) - tokens)
    output, auxiliary = _compiled_flex_attention()(
        _as_padded_batch(query, padded_queries),
        _as_padded_batch(key, padded_keys),
        _as_padded_batch(value, padded_keys),
        score_mod=None if options.softcap is None else _soft_capping(options.softcap),
        block_mask=make_block_mask(segments, padded_queries, padded_keys, options.window, options.causal),
        scale=options.scale,
        enable_gqa=True,
        kernel_options=_smaller_tiles(query),
        return_aux=AuxRequest(lse=options.sinks is not None),
    )
    if options.sinks is not None:  # a sink takes probability and has no value
        left_for_keys = torch.sigmoid(auxiliary.lse - options.sinks[:, None])  # [1, heads, queries]
        output = output * left_for_keys[..., None].to(output.dtype)
    return output[0, :, :tokens].transpose(0, 1)


@functools.cache
def _compiled_flex_attention() -> Callable[..., Any]:
    # Uncompiled, it would make every score of the pack at once.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _round_up_to_block(count: int) -> int:
    return count + -count % _BLOCK


def _as_padded_batch(states: Tensor, length: int) -> Tensor:
    """[tokens, heads, size] → [1, heads, length, size]"""
    return F.pad(states, (0, 0, 0, 0, 0, length - len(states))).transpose(0, 1)[None]


def _soft_capping(cap: float) -> Callable[..., Tensor]:
    def cap_score(score: Tensor, *_indices: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return cap_score


def _smaller_tiles(query: Tensor) -> dict[str, int] | None:
    """Return kernel options for wide heads on a card with little shared memory, or None where torch's own will do.

    On such a card, the kernel with torch's own tiles does not build.
    """
    if not query.is_cuda or torch.version.hip:
        return None
    card: Any = torch.cuda.get_device_properties(query.device)  # torch's stubs lack the next attribute
    rows_that_fit = card.shared_memory_per_block_optin // (query.shape[-1] * query.itemsize)
    if rows_that_fit >= 256:
        return None
    tile = 32 if rows_that_fit >= 192 else 16
    kernel_options = dict.fromkeys(_FORWARD_TILES + _BACKWARD_TILES, tile)
    kernel_options["num_stages"] = 1
    return kernel_options


def make_block_mask(segments: Segments, queries: int, keys: int, window: int | None, causal: bool = True) -> BlockMask:
    """Make the mask from the first and last key that each query sees, and never token by token.

    `queries` and `keys` are the padded counts, which divide by the block size. The padding is one more segment.
    """
    first_key, last_key = _visible_keys(segments, queries, window, causal)

    # Neither bound ever falls from one query to the next, so a block's first and last queries bound the others.
    first_query = slice(None, None, _BLOCK)
    last_query = slice(_BLOCK - 1, None, _BLOCK)
    key_starts = torch.arange(0, keys, _BLOCK, dtype=torch.int32, device=first_key.device)
    # Both are [query blocks, key blocks]: whether some query sees some key, and whether every query sees every key.
    touched = (key_starts + _BLOCK > first_key[first_query, None]) & (key_starts <= last_key[last_query, None])
    full = (key_starts >= first_key[last_query, None]) & (key_starts + _BLOCK - 1 <= last_key[first_query, None])

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= last_key[query]) & (key >= first_key[query])

    partial_counts, partial_indices = _list_key_blocks(touched & ~full)
    full_counts, full_indices = _list_key_blocks(full)
    mask = BlockMask.from_kv_blocks(partial_counts, partial_indices, full_counts, full_indices, _BLOCK, is_visible)
    for table in vars(mask).values():
        if isinstance(table, Tensor):
            maybe_mark_dynamic(table, list(range(2, table.ndim)))  # or a second length would compile again
    return mask


def _visible_keys(segments: Segments, queries: int, window: int | None, causal: bool) -> tuple[Tensor, Tensor]:
    """Return the first and the last key that each query sees, both int32 [queries]."""
    query_bounds = segments.cu_seqlens
    key_bounds = key_boundaries(segments).cu_seqlens
    places = torch.arange(queries, dtype=torch.int32, device=query_bounds.device)
    next_bound = torch.searchsorted(query_bounds, places, right=True)
    end_bound = next_bound.clamp_max(len(query_bounds) - 1)  # the padding lies past the last bound
    first_key = key_bounds[next_bound - 1]
    last_key = places + (key_bounds - query_bounds)[end_bound]  # the query's own token
    if window is not None:
        first_key = torch.maximum(first_key, last_key - window + 1)
    if not causal:
        last_key = torch.maximum(last_key, key_bounds[end_bound] - 1)
    return first_key, last_key


def _list_key_blocks(is_set: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, return how many blocks of keys are set, and their indices followed by the others'."""
    flags = is_set[None, None].int()
    counts = flags.sum(-1, dtype=torch.int32)
    indices = flags.argsort(dim=-1, descending=True, stable=True).int()
    return counts, indices
