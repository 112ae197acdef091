"""Causal attention within segments, in plain torch: the reference for the other kernels, and the last resort.

Every kernel takes a query [tokens, heads, size] and a key and value [tokens, kv_heads, size], and returns
[tokens, heads, value size].
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from packing.model.batch import Segments

_QUERY_BLOCK = 1024


@dataclass(frozen=True)
class Options:
    scale: float | None = None
    dropout: float = 0.0
    window: int | None = None  # as transformers counts it: the token itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]


def sdpa(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    key, value = _repeated(key, query), _repeated(value, query)
    # `split`, unlike slicing, has a backward that does not allocate the whole pack for each segment.
    parts = (each.transpose(0, 1)[None].split(list(segments.lengths), dim=2) for each in (query, key, value))
    return torch.cat([_one_segment(q, k, v, options)[0].transpose(0, 1) for q, k, v in zip(*parts, strict=True)])


def _one_segment(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """All of [1, heads, length, size]."""
    length = query.shape[2]
    window = min(options.window or length, length)
    if window == length and options.softcap is None and options.sinks is None:
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=options.dropout, is_causal=True, scale=options.scale
        )
    # Scores are made for a block of queries at a time, and made again in backward, to bound memory.
    attend = _band if length <= _QUERY_BLOCK else functools.partial(checkpoint, _band, use_reentrant=False)
    blocks = []
    for start in range(0, length, _QUERY_BLOCK):
        stop = start + _QUERY_BLOCK
        seen = slice(max(0, start - window + 1), stop)
        blocks.append(attend(query[:, :, start:stop], key[:, :, seen], value[:, :, seen], window, options))
    return torch.cat(blocks, dim=2)


def _band(query: Tensor, key: Tensor, value: Tensor, window: int, options: Options) -> Tensor:
    """The queries are the last of the keys' tokens."""
    places = torch.arange(key.shape[2], device=key.device)
    distance = places[-query.shape[2] :, None] - places
    visible = (distance >= 0) & (distance < window)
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
