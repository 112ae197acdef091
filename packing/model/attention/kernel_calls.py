"""Dividing a micro-batch's attention into kernel calls, so that its memory does not depend on the documents.

Two things would otherwise grow far past what a pack of long documents takes. A flash kernel's backward pads every
segment by 128 rows, in float32. And with shared prefixes, a prefix's keys are gathered once for each of its branches.
Most micro-batches are within both limits, and take one call.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from packing.model.packed import Segments

MOST_SEGMENTS = 256  # in one call. For more, flash-attn 4 would also build other kernels, in the middle of a run.
MOST_KEYS_PER_TOKEN = 2  # gathered for one call, for each token of the micro-batch


@dataclass(frozen=True)
class KernelCall:
    """Attention for some consecutive segments."""

    tokens: slice  # their queries, among those of the micro-batch
    segments: Segments  # their boundaries, which count from 0

    def keys_of(self, states: Tensor) -> Tensor:
        """The keys or values that these segments see, from those of the micro-batch, [tokens, kv_heads, size]."""
        places = self.segments.key_places
        return states[self.tokens] if places is None else states.index_select(0, places)


@dataclass(frozen=True)
class Boundaries:
    """Cumulative lengths, int32 [segments + 1]. The copy on the host is read, so that no layer waits for the GPU."""

    on_device: Tensor
    on_host: Tensor

    def span(self, first: int, stop: int) -> slice:
        return slice(int(self.on_host[first]), int(self.on_host[stop]))

    def segments(
        self, first: int, stop: int, key_places: Tensor | None = None, keys: Segments | None = None
    ) -> Segments:
        on_device = self.on_device[first : stop + 1]
        on_host = self.on_host[first : stop + 1]
        if first:
            start = int(on_host[0])
            on_device = on_device - start
            on_host = on_host - start
        longest = max(int(on_host.diff().max()), 2)
        return Segments(on_device, on_host, longest, key_places=key_places, keys=keys)


def calls_within_segments(queries: Boundaries) -> list[KernelCall]:
    """The calls for segments that each attend to their own tokens."""
    count = len(queries.on_host) - 1
    ranges = [(first, min(first + MOST_SEGMENTS, count)) for first in range(0, count, MOST_SEGMENTS)]
    return [KernelCall(queries.span(first, stop), queries.segments(first, stop)) for first, stop in ranges]


def calls_with_gathered_keys(
    queries: Boundaries, keys: Boundaries, key_places: Tensor, tokens: int
) -> list[KernelCall]:
    """The calls for segments whose keys are the tokens that `key_places` lists, as with shared prefixes."""
    key_offsets = np.array(keys.on_host.tolist())
    calls: list[KernelCall] = []
    first = 0
    while first < len(key_offsets) - 1:
        last_key = key_offsets[first] + MOST_KEYS_PER_TOKEN * tokens
        fitting = int(np.searchsorted(key_offsets, last_key, side="right")) - 1
        stop = min(fitting, first + MOST_SEGMENTS)  # past `first`, since no segment has more keys than there are tokens
        segments = queries.segments(first, stop, key_places[keys.span(first, stop)], keys.segments(first, stop))
        calls.append(KernelCall(queries.span(first, stop), segments))
        first = stop
    return calls
