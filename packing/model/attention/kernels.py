"""The attention kernels: plain torch, which is the reference and the last resort; FlexAttention; and flash attention.

Every kernel takes a query [tokens, heads, size] and a key and value [tokens, kv_heads, size], and returns
[tokens, heads, value size]. With shared prefixes a segment has more keys than queries, and its queries are the last of
them: flash kernels align their causal mask in that way.

flash-attn 2 and 3 are torch operators already, and compile as they are. flash-attn 4, in flash4.py, and
torch's copy of version 2 are given as a forward and a backward function, which `attention` makes into one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx.experimental._config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from packing.model.packed import Segments

_QUERY_BLOCK = 1024
States = tuple[Tensor, Tensor, Tensor]  # query, key and value, or their gradients
_BLOCK = 128


@dataclass(frozen=True)
class Options:
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None  # as transformers counts it: the token itself included
    softcap: float | None = None
    causal: bool = True  # false: a query sees later keys too, however far, and earlier ones within the window
    sinks: Tensor | None = None  # [heads]


def sdpa(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    key, value = _repeated(key, query), _repeated(value, query)
    # `split`, unlike slicing, has a backward that does not allocate the whole pack for each segment.
    sizes = [segments.lengths, *[(segments.keys or segments).lengths] * 2]
    parts = (e.transpose(0, 1)[None].split(list(own), dim=2) for e, own in zip((query, key, value), sizes, strict=True))
    return torch.cat([_one_segment(q, k, v, options)[0].transpose(0, 1) for q, k, v in zip(*parts, strict=True)])


def _one_segment(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """All of [1, heads, length, size]."""
    length, prefix = query.shape[2], key.shape[2] - query.shape[2]
    window = min(options.window or key.shape[2], key.shape[2])
    if not options.causal:
        return _band(query, key, value, window, options)
    if window == key.shape[2] and prefix < length and options.softcap is None and options.sinks is None:
        padded = F.pad(query, (0, 0, prefix, 0)) if prefix else query  # a few idle queries cost less than a mask
        output = F.scaled_dot_product_attention(padded, key, value, None, options.dropout, True, scale=options.scale)
        return output[:, :, prefix:] if prefix else output
    # Scores are made for a block of queries at a time, and made again in backward, to bound memory.
    attend = _band if length <= _QUERY_BLOCK else functools.partial(checkpoint, _band, use_reentrant=False)
    blocks = []
    for start in range(0, length, _QUERY_BLOCK):
        stop = start + _QUERY_BLOCK
        seen = slice(max(0, prefix + start - window + 1), prefix + stop)
        blocks.append(attend(query[:, :, start:stop], key[:, :, seen], value[:, :, seen], window, options))
    return torch.cat(blocks, dim=2)


def _band(query: Tensor, key: Tensor, value: Tensor, window: int, options: Options) -> Tensor:
    """The queries are the last of the keys' tokens."""
    places = torch.arange(key.shape[2], device=key.device)
    distance = places[-query.shape[2] :, None] - places
    visible = (distance >= 0) & (distance < window) if options.causal else distance < window
    if options.softcap is None and options.sinks is None:
        return F.scaled_dot_product_attention(query, key, value, visible, options.dropout, scale=options.scale)
    scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (query @ key.transpose(2, 3)).float() * scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:  # a sink takes probability and has no value
        total = torch.logaddexp(total, options.sinks.float().view(1, -1, 1, 1))
    return F.dropout((scores - total).exp(), options.dropout).to(value.dtype) @ value


def _repeated(states: Tensor, query: Tensor) -> Tensor:
    times = query.shape[1] // states.shape[1]
    return states if times == 1 else states.repeat_interleave(times, dim=1)


def flash2(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    arguments = flash_arguments(segments, options) | {"window_size": _window(options), "dropout_p": options.dropout}
    return flash_attn_varlen_func(query, key, widened(value, query), **arguments)[..., : value.shape[-1]]


def flash3(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    arguments = flash_arguments(segments, options) | {"window_size": _window(options)}
    return flash_attn_varlen_func(query, key, widened(value, query), **arguments)[..., : value.shape[-1]]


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


def flash_arguments(segments: Segments, options: Options) -> dict[str, Any]:
    """By name, since the versions order them differently."""
    return {
        "cu_seqlens_q": segments.cu_seqlens,
        "cu_seqlens_k": (segments.keys or segments).cu_seqlens,
        "max_seqlen_q": segments.longest,
        "max_seqlen_k": (segments.keys or segments).longest,
        "softmax_scale": options.scale,
        "causal": options.causal,
        "softcap": float(options.softcap or 0),
    }


def _torch_arguments(segments: Segments, options: Options) -> tuple[tuple[Any, ...], dict[str, Any]]:
    keys, dropout, causal = segments.keys or segments, 0.0, options.causal
    named = {"scale": options.scale, "window_size_left": _window(options)[0], "window_size_right": 0 if causal else -1}
    return (segments.cu_seqlens, keys.cu_seqlens, segments.longest, keys.longest, dropout, causal), named


def window_left(options: Options) -> int | None:
    """Flash kernels do not count the token itself."""
    return None if options.window is None else options.window - 1


def _window(options: Options) -> tuple[int, int]:
    left = window_left(options)
    return (-1, -1) if left is None else (left, 0 if options.causal else -1)


# As symbols, the scale and the cap would not compile. And every kind of attention in the process adds two graphs to
# one function, which at torch's limit of eight would raise.
@torch._dynamo.config.patch(specialize_float=True, recompile_limit=128)
# With shared prefixes there are more keys than queries, though the first call may have as many of each.
@torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
def flex(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    """For what the flash kernels lack: float32, older GPUs, large heads, soft-capping."""
    tokens, cap = len(query), options.softcap
    # With one block, torch would compile again, and would pick its kernel for decoding.
    padded = max(tokens + -tokens % _BLOCK, 2 * _BLOCK)
    keys = padded + (len(key) - tokens) + (tokens - len(key)) % _BLOCK
    states = (
        F.pad(each, (0, 0, 0, 0, 0, size - len(each))).transpose(0, 1)[None]
        for each, size in ((query, padded), (key, keys), (value, keys))
    )
    output, extras = _compiled()(
        *states,
        score_mod=None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap,
        block_mask=block_mask(segments, padded, keys, options.window, options.causal),
        scale=options.scale,
        enable_gqa=True,
        kernel_options=_smaller_tiles(query),
        return_aux=AuxRequest(lse=options.sinks is not None),
    )
    if options.sinks is not None:  # a sink takes probability and has no value
        output = output * torch.sigmoid(extras.lse - options.sinks[:, None])[..., None].to(output.dtype)
    return output[0, :, :tokens].transpose(0, 1)


def _smaller_tiles(query: Tensor) -> dict[str, int] | None:
    """For wide heads on a card with little shared memory, where the kernel with torch's own tiles does not build."""
    if not query.is_cuda or torch.version.hip:
        return None
    card: Any = torch.cuda.get_device_properties(query.device)  # torch's stubs lack the next attribute
    rows_that_fit = card.shared_memory_per_block_optin // (query.shape[-1] * query.itemsize)
    if rows_that_fit >= 256:
        return None
    tile = 32 if rows_that_fit >= 192 else 16
    tiles = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")  # forward's two, and backward's
    return {**dict.fromkeys(tiles, tile), "num_stages": 1}


def block_mask(segments: Segments, queries: int, keys: int, window: int | None, causal: bool = True) -> BlockMask:
    """Made from the first and last key that each query sees, not token by token. The padding is one more segment."""
    bounds, key_bounds = segments.cu_seqlens, (segments.keys or segments).cu_seqlens
    places = torch.arange(queries, dtype=torch.int32, device=bounds.device)
    following = torch.searchsorted(bounds, places, right=True)
    first_key = key_bounds[following - 1]
    last_key = places + (key_bounds - bounds)[following.clamp_max(len(bounds) - 1)]
    if window is not None:
        first_key = torch.maximum(first_key, last_key - window + 1)
    if not causal:
        last_key = torch.maximum(last_key, key_bounds[following.clamp_max(len(bounds) - 1)] - 1)
    starts = torch.arange(0, keys, _BLOCK, dtype=torch.int32, device=bounds.device)
    # Neither ever falls, so a block's first and last queries bound the others.
    first, last = slice(None, None, _BLOCK), slice(_BLOCK - 1, None, _BLOCK)
    touched = (starts + _BLOCK > first_key[first, None]) & (starts <= last_key[last, None])
    whole = (starts >= first_key[last, None]) & (starts + _BLOCK - 1 <= last_key[first, None])

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= last_key[query]) & (key >= first_key[query])

    mask = BlockMask.from_kv_blocks(*_listed(touched & ~whole), *_listed(whole), _BLOCK, visible)
    for table in (value for value in vars(mask).values() if isinstance(value, Tensor)):
        torch._dynamo.maybe_mark_dynamic(table, list(range(2, table.ndim)))  # or a second length would compile again
    return mask


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are set, and which."""
    flags = blocks[None, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled() -> Callable[..., Any]:
    """Uncompiled, it would make every score of the pack at once."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
