"""What all attention kernels have in common. They are in sdpa.py, flex.py and the files named for flash.

A kernel takes a query [tokens, heads, size] and a key and value [keys, kv_heads, size], and returns
[tokens, heads, value size]. Each segment attends only to itself. With shared prefixes a segment has more keys than
queries, and its queries are the last of its keys' tokens: flash kernels align their causal mask in that way.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from packing.model.batch import Segments

States = tuple[Tensor, Tensor, Tensor]  # the query, key and value, or their gradients


@dataclass(frozen=True)
class AttentionOptions:
    scale: float | None = None  # of the scores; None: 1 / √(head size)
    dropout: float = 0.0
    window: int | None = None  # a sliding window, as transformers counts it: the token itself included
    softcap: float | None = None
    causal: bool = True  # false: a query sees later keys too, however far, and earlier ones within the window
    sinks: Tensor | None = None  # [heads], the score of a key that takes probability and has no value


AttentionKernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]


def key_boundaries(segments: Segments) -> Segments:
    """Return the boundaries of the segments' keys. Without shared prefixes, they are those of the queries."""
    return segments.keys or segments


def merge_by_lse(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge the results of the same queries on two sets of keys into their result on both, in float32.

    A result is the output [tokens, heads, size], and the log-sum-exp of each query's scores [heads, tokens].
    """
    first_output, first_lse = first
    second_output, second_lse = second
    lse = torch.logaddexp(first_lse, second_lse)
    output = first_output * torch.exp(first_lse - lse).T[..., None]
    output.addcmul_(second_output, torch.exp(second_lse - lse).T[..., None])
    return output.to(first_output.dtype), lse
