"""Sequence parallelism, Ulysses style: a rank holds a slice of the tokens, and for attention a slice of the heads."""

import math
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from packing.compat.torch_attention import all_to_all
from packing.model.attention.kernels import AttentionKernel, AttentionOptions
from packing.model.batch import Segments


def attend_across_ranks(
    kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Run `kernel` on all tokens of the group for this rank's heads, and return all heads for this rank's tokens.

    `query` and the result are [this rank's tokens, heads, size]. `segments` covers the tokens of the whole group.
    """
    group = segments.group
    ranks = group.size()
    heads = query.shape[1]
    kv_heads = key.shape[1]

    # If the query heads do not divide by the ranks, idle ones are added, and every head gets a key of its own.
    # Otherwise the key-value heads are repeated just until they divide too.
    idle_heads = -heads % ranks
    kv_repeats = heads // kv_heads if idle_heads else ranks // math.gcd(ranks, kv_heads)
    if kv_repeats > 1:
        key = key.repeat_interleave(kv_repeats, dim=1)
        value = value.repeat_interleave(kv_repeats, dim=1)

    query = _scatter_heads(query, idle_heads, group)
    key = _scatter_heads(key, idle_heads, group)
    value = _scatter_heads(value, idle_heads, group)
    if options.sinks is not None:
        sinks = F.pad(options.sinks, (0, idle_heads))
        options = replace(options, sinks=sinks.chunk(ranks)[group.rank()])
    output = kernel(query, key, value, segments, options)
    return _gather_heads(output, group)[:, :heads]


def _scatter_heads(states: Tensor, idle_heads: int, group: ProcessGroup) -> Tensor:
    """[tokens / ranks, heads, size] → [tokens, (heads + idle heads) / ranks, size]"""
    if idle_heads:
        states = F.pad(states, (0, 0, 0, idle_heads))
    for_each_rank = states.unflatten(1, (group.size(), -1)).transpose(0, 1)
    return all_to_all(for_each_rank, group).flatten(0, 1)


def _gather_heads(states: Tensor, group: ProcessGroup) -> Tensor:
    """[tokens, heads / ranks, size] → [tokens / ranks, heads, size]"""
    for_each_rank = states.unflatten(0, (group.size(), -1))
    return all_to_all(for_each_rank, group).transpose(0, 1).flatten(1, 2)
