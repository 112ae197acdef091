"""What all attention kernels have in common. The kernels are in sdpa.py, flex.py, flash.py and flash4.py.

A kernel takes a query [tokens, heads, size] and a key and value [keys, kv_heads, size], and returns
[tokens, heads, value size]. Each segment attends only to itself. With shared prefixes a segment has more keys than
queries, and its queries are the last of its keys' tokens: flash kernels align their causal mask in that way.
"""

from collections.abc import Callable
from dataclasses import dataclass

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
