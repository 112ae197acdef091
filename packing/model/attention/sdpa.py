"""Attention in plain torch, one segment at a time. It is the reference for the other kernels, and the last resort."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from packing.model.attention.kernels import AttentionOptions, key_boundaries
from packing.model.batch import Segments

_QUERY_BLOCK = 1024  # the most queries whose scores exist at once


def sdpa(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    heads = query.shape[1]
    key_lengths = key_boundaries(segments).lengths
    queries = _split_into_segments(query, segments.lengths)
    keys = _split_into_segments(_repeat_heads(key, heads), key_lengths)
    values = _split_into_segments(_repeat_heads(value, heads), key_lengths)
    outputs = []
    for segment_query, segment_key, segment_value in zip(queries, keys, values, strict=True):
        output = _attend_in_segment(segment_query, segment_key, segment_value, options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    """[keys, kv_heads, size] → [keys, heads, size]"""
    repeats = heads // states.shape[1]
    return states if repeats == 1 else states.repeat_interleave(repeats, dim=1)


def _split_into_segments(states: Tensor, lengths: tuple[int, ...]) -> tuple[Tensor, ...]:
    """[tokens, heads, size] → for each segment, [1, heads, length, size]"""
    # `split`, unlike slicing, has a backward that does not allocate the whole pack for each segment.
    return states.transpose(0, 1)[None].split(list(lengths), dim=2)


def _attend_in_segment(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Attend within one segment. Each tensor is [1, heads, length, size]."""
    query_length = query.shape[2]
    key_length = key.shape[2]
    prefix = key_length - query_length
    window = min(options.window or key_length, key_length)
    if not options.causal:
        return _attend_with_mask(query, key, value, window, options)

    is_plain_causal = window == key_length and options.softcap is None and options.sinks is None
    if is_plain_causal and prefix < query_length:
        # SDPA's causal rule needs as many queries as keys. A few idle queries cost less than a mask.
        padded = F.pad(query, (0, 0, prefix, 0)) if prefix else query
        output = F.scaled_dot_product_attention(
            padded, key, value, dropout_p=options.dropout, is_causal=True, scale=options.scale
        )
        return output[:, :, prefix:] if prefix else output

    # To bound memory, scores are made for a block of queries at a time, and made again in backward.
    outputs = []
    for start in range(0, query_length, _QUERY_BLOCK):
        stop = start + _QUERY_BLOCK
        seen = slice(max(0, prefix + start - window + 1), prefix + stop)
        states = (query[:, :, start:stop], key[:, :, seen], value[:, :, seen])
        if query_length <= _QUERY_BLOCK:
            outputs.append(_attend_with_mask(*states, window, options))
        else:
            outputs.append(checkpoint(_attend_with_mask, *states, window, options, use_reentrant=False))
    return torch.cat(outputs, dim=2)


def _attend_with_mask(query: Tensor, key: Tensor, value: Tensor, window: int, options: AttentionOptions) -> Tensor:
    """Attend with a mask of [queries, keys]. The queries are the last of the keys' tokens."""
    key_places = torch.arange(key.shape[2], device=key.device)
    distance = key_places[-query.shape[2] :, None] - key_places
    visible = distance < window
    if options.causal:
        visible = visible & (distance >= 0)
    if options.softcap is None and options.sinks is None:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask=visible, dropout_p=options.dropout, scale=options.scale
        )

    scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
    scores = (query @ key.transpose(2, 3)).float() * scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:  # a sink takes probability and has no value
        lse = torch.logaddexp(lse, options.sinks.float().view(1, -1, 1, 1))
    probabilities = F.dropout((scores - lse).exp(), options.dropout)
    return probabilities.to(value.dtype) @ value
