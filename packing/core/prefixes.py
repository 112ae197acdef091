"""The common prefixes of segments.

Once segments are sorted by their ids, no earlier segment shares more with a segment than the one just before it.
"""

from dataclasses import dataclass

import numpy as np

from packing.core.ragged import offsets_of, ranges

WORTH_SHARING = 0.05  # the part of a sample's tokens that sharing has to save
# A pack or a micro-batch holds at most this many times the tokens that it may compute. However much they share, its
# tokens take host memory, and each of its targets has a value on the device.
MOST_TOKENS_PER_COMPUTED = 8

_FIRST_STRIDE = 8  # how many tokens of two segments are compared at first
_STRIDE_GROWTH = 4


@dataclass(frozen=True)
class PrefixTree:
    """The segments of a pack, with each common prefix held once.

    A branch is what is left of a segment after the prefix that it shares with the one before it, in sorted order.
    The tree's tokens are the branches, end to end.
    """

    tokens: np.ndarray  # [tree tokens]: the place in the pack that each is taken from
    places: np.ndarray  # [pack tokens]: the place of each in the tree
    lengths: np.ndarray  # [branches]
    key_lengths: np.ndarray  # [branches]: the length of each with its prefix, which is what it attends to
    keys: np.ndarray  # [sum of key_lengths]: the places of those tokens in the tree, branch after branch

    @classmethod
    def of(cls, ids: np.ndarray, lengths: np.ndarray) -> "PrefixTree":
        """Build the tree of segments that lie end to end in `ids`."""
        starts = offsets_of(lengths)[:-1]
        order = sorted_order(ids, starts, lengths)
        starts = starts[order]
        lengths = lengths[order]
        shared = shared_with_previous(ids, starts, lengths)
        branch_lengths = lengths - shared

        tokens = ranges(starts + shared, branch_lengths)
        places = np.empty(len(ids), np.int64)
        places[tokens] = np.arange(len(tokens))
        # In order, because the previous segment's prefix may itself be shared.
        neighbours = zip(starts[:-1].tolist(), starts[1:].tolist(), shared[1:].tolist(), strict=True)
        for previous_start, start, count in neighbours:
            places[start : start + count] = places[previous_start : previous_start + count]

        has_branch = branch_lengths > 0  # a copy of the previous segment has none
        return cls(
            tokens=tokens,
            places=places,
            lengths=branch_lengths[has_branch],
            key_lengths=lengths[has_branch],
            keys=places[ranges(starts[has_branch], lengths[has_branch])],
        )


def sorted_order(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Sort segments by their bytes, which keeps common prefixes together as well as any order of the ids would."""
    stops = starts + lengths
    keys = [ids[start:stop].tobytes() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)


def shared_with_previous(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Count the first tokens that each segment has in common with the one before it.

    It compares ever longer stretches of the segments that still match, and so reads little more than those tokens.
    """
    shared = np.zeros(len(starts), np.int64)
    most = np.minimum(lengths, np.roll(lengths, 1))
    matching = np.flatnonzero(most[1:]) + 1
    stride = _FIRST_STRIDE
    while len(matching):
        sizes = np.minimum(most[matching] - shared[matching], stride)
        stretches = ids[ranges(starts[matching] + shared[matching], sizes)]
        previous_stretches = ids[ranges(starts[matching - 1] + shared[matching], sizes)]
        differences = np.append(np.flatnonzero(stretches != previous_stretches), len(stretches))
        stretch_starts = offsets_of(sizes)[:-1]
        next_difference = differences[np.searchsorted(differences, stretch_starts)]
        equal = np.minimum(next_difference - stretch_starts, sizes)

        shared[matching] += equal
        matching = matching[(equal == sizes) & (shared[matching] < most[matching])]
        stride *= _STRIDE_GROWTH
    return shared


def room_for(tokens: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Give how much of a pack or a micro-batch so many `tokens` take, of which the `shared` ones are not computed."""
    return np.maximum(tokens - shared, -(-tokens // MOST_TOKENS_PER_COMPUTED))


def distinct_tokens(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> int:
    """Count the tokens that the prefix tree of these segments would have."""
    order = sorted_order(ids, starts, lengths)
    return int(lengths.sum() - shared_with_previous(ids, starts[order], lengths[order]).sum())
