"""Dividing a micro-batch's attention into kernel calls, so that its memory does not depend on the documents.

Two things would otherwise grow far past what a pack of long documents takes. A flash kernel's backward pads every
segment by 128 rows, in float32. And with shared prefixes, a key may be gathered for several branches.
Most micro-batches are within both limits, and take one call, and one or two more if their tree has stems.
The limits are in tree_layout.py. flash-attn 2 and 3 are divided in this way only with shared prefixes.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from packing.model.attention.tree_layout import MOST_SEGMENTS, CallLayout, lay_out_tree
from packing.model.batch import Segments, on_device

_CACHED_LAYOUTS = 4  # a micro-batch has one for each kind of layer, and as many again for its images


@dataclass(frozen=True)
class KernelCall:
    """Attention for some consecutive segments."""

    tokens: slice  # their queries, among those of the micro-batch
    segments: Segments  # their boundaries, which count from 0

    def select_tokens(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Return these segments' part of a tensor of the micro-batch. Usually that is all of it, and needs no view."""
        count = self.tokens.stop - self.tokens.start
        return tensor if count == tensor.shape[dim] else tensor.narrow(dim, self.tokens.start, count)

    def select_keys(self, states: Tensor) -> Tensor:
        """Return the keys or values that these segments see, from the micro-batch's [tokens, kv_heads, size]."""
        places = self.segments.key_places
        return self.select_tokens(states) if places is None else states.index_select(0, places)


@dataclass(frozen=True)
class StemCall:
    """Attention of some branches' queries to their stems, with no mask. See stems.py."""

    queries: Tensor  # int64 [queries]: which token each is
    segments: Segments  # one for each stem, with the places of its keys

    def select_keys(self, states: Tensor) -> Tensor:
        """Return the stems' keys or values, from the micro-batch's [tokens, kv_heads, size]."""
        assert self.segments.key_places is not None
        return states.index_select(0, self.segments.key_places)


# A tensor is hashed by its identity. All layers of a pass are given the same boundaries, which never change.
@functools.lru_cache(_CACHED_LAYOUTS)
def calls_within_segments(cu_seqlens: Tensor, host_cu_seqlens: Tensor) -> list[KernelCall]:
    """Return the calls for segments that each attend to their own tokens.

    Only the host's copy of the boundaries is read, so that no layer waits for the GPU.
    """
    calls = []
    for first in range(0, len(host_cu_seqlens) - 1, MOST_SEGMENTS):
        bounds = cu_seqlens[first : first + MOST_SEGMENTS + 1]
        host_bounds = host_cu_seqlens[first : first + MOST_SEGMENTS + 1]
        tokens = slice(int(host_bounds[0]), int(host_bounds[-1]))
        if first:
            bounds = bounds - tokens.start
            host_bounds = host_bounds - tokens.start
        longest = max(int(host_bounds.diff().max()), 2)  # flash kernels have a special case for 1
        calls.append(KernelCall(tokens, Segments(bounds, host_bounds, longest)))
    return calls


@functools.lru_cache(_CACHED_LAYOUTS)
def calls_with_gathered_keys(
    host_cu_seqlens: Tensor,
    host_cu_seqlens_k: Tensor,
    key_places: Tensor,
    tokens: int,
    window: int | None,
    query_cost: float | None,
) -> tuple[list[KernelCall], list[StemCall]]:
    """Return the calls for segments whose keys are the tokens that `key_places` lists, as with shared prefixes.

    `lay_out_tree` describes the last three arguments.
    """
    query_bounds = tuple(host_cu_seqlens.tolist())
    key_bounds = tuple(host_cu_seqlens_k.tolist())
    tails, stems = _layout_on_device(query_bounds, key_bounds, tokens, window, query_cost, key_places.device)
    calls = [KernelCall(tail.query_span, tail.segments_with(key_places)) for tail in tails]
    stem_calls = [StemCall(queries, stem.segments_with(key_places)) for stem, queries in stems]
    return calls, stem_calls


@dataclass(frozen=True)
class _DeviceLayout:
    """A `CallLayout` as tensors. It follows from the lengths alone, so all layers use the same."""

    query_span: slice  # from the first query to the last
    queries: Segments
    keys: Segments
    key_indices: Tensor  # int32 [keys], into the micro-batch's `key_places`

    @classmethod
    def of(cls, layout: CallLayout, device: torch.device) -> "_DeviceLayout":
        return cls(
            query_span=slice(int(layout.query_starts[0]), int(layout.query_starts[-1] + layout.query_lengths[-1])),
            queries=Segments.of(layout.query_lengths, device),
            keys=Segments.of(layout.key_lengths, device),
            key_indices=on_device(device, layout.key_indices(), np.int32),
        )

    def segments_with(self, key_places: Tensor) -> Segments:
        queries = self.queries
        places = key_places.index_select(0, self.key_indices)
        return Segments(queries.cu_seqlens, queries.host_cu_seqlens, queries.longest, key_places=places, keys=self.keys)


@functools.lru_cache(_CACHED_LAYOUTS)
def _layout_on_device(
    query_bounds: tuple[int, ...],
    key_bounds: tuple[int, ...],
    tokens: int,
    window: int | None,
    query_cost: float | None,
    device: torch.device,
) -> tuple[list[_DeviceLayout], list[tuple[_DeviceLayout, Tensor]]]:
    """Return the calls of the tails, and those of the stems with the places of their queries."""
    layout = lay_out_tree(np.diff(query_bounds), np.diff(key_bounds), tokens, window, query_cost)
    tails = [_DeviceLayout.of(call, device) for call in layout.tails]
    stems = [
        (_DeviceLayout.of(call, device), on_device(device, call.query_indices(), np.int64)) for call in layout.stems
    ]
    return tails, stems
