"""Dividing a micro-batch's attention into kernel calls, so that its memory does not depend on the documents.

Two things would otherwise grow far past what a pack of long documents takes. A flash kernel's backward pads every
segment by 128 rows, in float32. And with shared prefixes, a prefix's keys are gathered once for each of its branches.
Most micro-batches are within both limits, and take one call.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from packing.model.batch import Segments

MOST_SEGMENTS = 256  # in one call. For more, flash-attn 4 would also build other kernels, in the middle of a run.
MOST_KEYS_PER_TOKEN = 2  # gathered for one call, for each token of the micro-batch


@dataclass(frozen=True)
class KernelCall:
    """Attention for some consecutive segments."""

    tokens: slice  # their queries, among those of the micro-batch
    segments: Segments  # their boundaries, which count from 0

    def select_keys(self, states: Tensor) -> Tensor:
        """Return the keys or values that these segments see, from the micro-batch's [tokens, kv_heads, size]."""
        places = self.segments.key_places
        return states[self.tokens] if places is None else states.index_select(0, places)


@dataclass(frozen=True)
class CumulativeLengths:
    """Where each segment begins, int32 [segments + 1]. The host's copy is read, so that no layer waits for the GPU."""

    on_device: Tensor
    on_host: Tensor

    def token_slice(self, first: int, stop: int) -> slice:
        """Return the tokens of the segments from `first` up to `stop`."""
        return slice(int(self.on_host[first]), int(self.on_host[stop]))

    def take_segments(
        self, first: int, stop: int, key_places: Tensor | None = None, keys: Segments | None = None
    ) -> Segments:
        """Return the boundaries of the segments from `first` up to `stop`, counted from 0."""
        on_device = self.on_device[first : stop + 1]
        on_host = self.on_host[first : stop + 1]
        if first:
            start = int(on_host[0])
            on_device = on_device - start
            on_host = on_host - start
        longest = max(int(on_host.diff().max()), 2)  # flash kernels have a special case for 1
        return Segments(on_device, on_host, longest, key_places=key_places, keys=keys)


def calls_within_segments(queries: CumulativeLengths) -> list[KernelCall]:
    """Return the calls for segments that each attend to their own tokens."""
    segment_count = len(queries.on_host) - 1
    calls = []
    for first in range(0, segment_count, MOST_SEGMENTS):
        stop = min(first + MOST_SEGMENTS, segment_count)
        calls.append(KernelCall(queries.token_slice(first, stop), queries.take_segments(first, stop)))
    return calls


def calls_with_gathered_keys(
    queries: CumulativeLengths, keys: CumulativeLengths, key_places: Tensor, tokens: int
) -> list[KernelCall]:
    """Return the calls for segments whose keys are the tokens that `key_places` lists, as with shared prefixes."""
    key_offsets = np.array(keys.on_host.tolist())
    segment_count = len(key_offsets) - 1
    calls = []
    first = 0
    while first < segment_count:
        key_limit = key_offsets[first] + MOST_KEYS_PER_TOKEN * tokens
        # At least one segment fits, since none has more keys than the micro-batch has tokens.
        stop_for_keys = int(np.searchsorted(key_offsets, key_limit, side="right")) - 1
        stop = min(stop_for_keys, first + MOST_SEGMENTS)
        segments = queries.take_segments(
            first, stop, key_places=key_places[keys.token_slice(first, stop)], keys=keys.take_segments(first, stop)
        )
        calls.append(KernelCall(queries.token_slice(first, stop), segments))
        first = stop
    return calls
