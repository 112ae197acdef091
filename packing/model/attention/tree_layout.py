"""Which queries and keys each kernel call takes, where keys are gathered. `plan` costs the same layout that runs.

A branch is one segment of queries, whose keys are gathered from its prefix and itself. Varlen kernels align their
causal mask to the end of the keys, so no mask over the pack is needed.
"""

from dataclasses import dataclass

import numpy as np

from packing.core.ragged import offsets_of, ranges
from packing.model.attention.stems import MOST_STEM_QUERIES, Stems, choose_stems

MOST_SEGMENTS = 256  # in one call. For more, flash-attn 4 would also build other kernels, in the middle of a run.
MOST_KEYS_PER_TOKEN = 2  # gathered for one call, for each token of the micro-batch
_MOST_STEM_KEYS_PER_TOKEN = 1  # less, since a call of stems copies its queries too


@dataclass(frozen=True)
class CallLayout:
    """The segments of one call. Each array is [segments]."""

    query_starts: np.ndarray  # among the tokens
    query_lengths: np.ndarray
    key_starts: np.ndarray  # in `Segments.key_places`
    key_lengths: np.ndarray

    def query_indices(self) -> np.ndarray:
        return ranges(self.query_starts, self.query_lengths)

    def key_indices(self) -> np.ndarray:
        return ranges(self.key_starts, self.key_lengths)

    def divide(self, most_queries: float, most_keys: float) -> list["CallLayout"]:
        """Divide the segments into calls that keep to these limits. A segment that is over one goes alone."""
        query_offsets = offsets_of(self.query_lengths)
        key_offsets = offsets_of(self.key_lengths)
        calls = []
        first = 0
        while first < len(self.query_lengths):
            stop_for_queries = np.searchsorted(query_offsets, query_offsets[first] + most_queries, side="right") - 1
            stop_for_keys = np.searchsorted(key_offsets, key_offsets[first] + most_keys, side="right") - 1
            stop = max(min(int(stop_for_queries), int(stop_for_keys), first + MOST_SEGMENTS), first + 1)
            part = slice(first, stop)
            calls.append(
                CallLayout(
                    self.query_starts[part], self.query_lengths[part], self.key_starts[part], self.key_lengths[part]
                )
            )
            first = stop
        return calls


@dataclass(frozen=True)
class TreeLayout:
    tails: list[CallLayout]  # together they have each query once, in order
    stems: list[CallLayout]  # they have some of the queries again, which see all keys of their segment


def lay_out_tree(
    lengths: np.ndarray, key_lengths: np.ndarray, tokens: int, window: int | None, query_cost: float | None
) -> TreeLayout:
    """Lay out the calls for segments whose queries are the last of their keys.

    tokens: those of the micro-batch.
    window: a sliding window. Keys that are before it for a whole segment are not gathered.
    query_cost: as in `choose_stems`. None: no stems, since the segments are no tree or the kernel cannot merge.
    """
    prefixes = key_lengths - lengths
    stems = Stems.of([])
    if window is not None and window < key_lengths.max():  # each query would see another part of a stem
        skipped = np.maximum(prefixes - (window - 1), 0)
    else:
        if query_cost is not None:
            stems = choose_stems(lengths, prefixes, query_cost)
        skipped = stems.length_by_branch(len(lengths))

    query_offsets = offsets_of(lengths)
    key_starts = offsets_of(key_lengths)[:-1]
    all_tails = CallLayout(query_offsets[:-1], lengths, key_starts + skipped, key_lengths - skipped)
    stem_query_starts = query_offsets[stems.first_branches]
    all_stems = CallLayout(
        query_starts=stem_query_starts,
        query_lengths=query_offsets[stems.first_branches + stems.branch_counts] - stem_query_starts,
        key_starts=key_starts[stems.first_branches],
        key_lengths=stems.lengths,
    )
    return TreeLayout(
        tails=all_tails.divide(most_queries=np.inf, most_keys=MOST_KEYS_PER_TOKEN * tokens),
        stems=all_stems.divide(most_queries=MOST_STEM_QUERIES * tokens, most_keys=_MOST_STEM_KEYS_PER_TOKEN * tokens),
    )
