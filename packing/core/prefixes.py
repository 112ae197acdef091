"""The common prefixes of some segments. Sorted by their ids, each segment shares the most with its neighbour."""

from dataclasses import dataclass

import numpy as np

from packing.core.tokens import offsets_of, ranges

WORTH_SHARING = 0.05  # of a sample's tokens


@dataclass(frozen=True)
class PrefixTree:
    """Each distinct token once. A branch is the rest of a segment, after what the one before it has too."""

    tokens: np.ndarray  # for each token of the tree, a token of the pack
    places: np.ndarray  # for each token of the pack, its place in the tree
    lengths: np.ndarray  # of the branches
    key_lengths: np.ndarray  # of each branch with its prefix
    keys: np.ndarray  # the places of those tokens, branch after branch

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "PrefixTree":
        starts = offsets_of(lengths)[:-1]
        order = sorted_order(ids, starts, lengths)
        starts, lengths = starts[order], lengths[order]
        shared = shared_with_previous(ids, starts, lengths)
        tokens, places = ranges(starts + shared, lengths - shared), np.empty(len(ids), np.int64)
        places[tokens] = np.arange(len(tokens))
        for before, start, count in zip(starts.tolist(), starts[1:].tolist(), shared[1:].tolist(), strict=False):
            places[start : start + count] = places[before : before + count]
        new = shared < lengths
        return cls(tokens, places, (lengths - shared)[new], lengths[new], places[ranges(starts[new], lengths[new])])


def sorted_order(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """By their bytes, which keeps common prefixes together as well as any order of the ids would."""
    texts = [ids[a:b].tobytes() for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
    return np.array(sorted(range(len(texts)), key=texts.__getitem__), np.int64)


def shared_with_previous(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many first tokens each run has in common with the one before it. It reads little more than those."""
    shared, most = np.zeros(len(starts), np.int64), np.minimum(lengths, np.roll(lengths, 1))
    runs, stride = np.flatnonzero(most[1:]) + 1, 8
    while len(runs):
        sizes = np.minimum(most[runs] - shared[runs], stride)
        own, others = (ids[ranges(starts[each] + shared[runs], sizes)] for each in (runs, runs - 1))
        differing, edges = np.append(np.flatnonzero(own != others), len(own)), offsets_of(sizes)[:-1]
        equal = np.minimum(differing[np.searchsorted(differing, edges)] - edges, sizes)
        shared[runs] += equal
        runs, stride = runs[(equal == sizes) & (shared[runs] < most[runs])], 4 * stride
    return shared


def distinct_tokens(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> int:
    """The size of these runs' tree."""
    order = sorted_order(ids, starts, lengths)
    return int(lengths.sum() - shared_with_previous(ids, starts[order], lengths[order]).sum())
