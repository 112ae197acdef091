"""Choosing which keys of a prefix tree are attended to once, for several branches. Plain arithmetic on lengths.

A stem is the start of a prefix that some consecutive branches have in common, such as a prompt before its answers.
All their queries attend to it as one segment, with no mask. Each branch then attends to its tail, which is the rest of
its keys, and the two results are merged by their log-sum-exp.

Either way the FLOPs are the same. A stem saves copying its keys for each branch, and costs copying and merging the
queries. So a long prompt becomes a stem, and a fork of a few tokens stays in the tails.
"""

from dataclasses import dataclass

import numpy as np

from packing.core.ragged import offsets_of, ranges

MOST_STEM_QUERIES = 0.5  # of the tokens, in one stem and in one call. It bounds the memory of their copies.
_MOST_BRANCHES = 256  # of one stem. It bounds the search.
_LEAST_SAVING = 0.5  # in keys for each token. Less does not pay for the launches of a second call.


@dataclass(frozen=True)
class Stems:
    """The stems of a tree, in the order of its branches. Each array is [stems]."""

    first_branches: np.ndarray
    branch_counts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, stems: list[tuple[int, int, int]]) -> "Stems":
        """Each stem is given as its first branch, its number of branches and its length."""
        return cls(*np.array(stems, np.int64).reshape(-1, 3).T)

    def length_by_branch(self, branches: int) -> np.ndarray:
        """Return [branches]: the length of each branch's stem, or 0 where it has none."""
        lengths = np.zeros(branches, np.int64)
        lengths[ranges(self.first_branches, self.branch_counts)] = np.repeat(self.lengths, self.branch_counts)
        return lengths


def choose_stems(lengths: np.ndarray, prefixes: np.ndarray, query_cost: float) -> Stems:
    """Divide the branches into the runs whose stems save the most.

    lengths, prefixes: [branches], the tokens of each branch and those before it. In a tree's order, a branch's prefix
        lies on the path of the branch before it. So a run of branches has its shortest prefix in common.
    query_cost: what it costs to copy and merge a query, where to copy a key and its value costs 1.
    """
    offsets = offsets_of(lengths)
    tokens = int(offsets[-1])
    if np.maximum(prefixes - query_cost * lengths, 0).sum() < _LEAST_SAVING * tokens:
        return Stems.of([])

    # For each branch, the earliest at which a run that ends with it may begin.
    branches = np.arange(len(lengths))
    earliest = np.searchsorted(offsets, offsets[1:] - MOST_STEM_QUERIES * tokens)
    earliest = np.maximum(earliest, branches + 1 - _MOST_BRANCHES)
    earliest = np.maximum(earliest, np.maximum.accumulate(np.where(prefixes == 0, branches + 1, 0)))

    best_savings = np.zeros(len(lengths) + 1)  # entry i: among the branches before i
    stem_ending_at: dict[int, tuple[int, int, int]] = {}
    for last, first in enumerate(earliest.tolist()):
        best_savings[last + 1] = best_savings[last]
        if first >= last:
            continue
        starts = branches[first : last + 1][::-1]
        common = np.minimum.accumulate(prefixes[starts])
        savings = best_savings[starts] + (last - starts) * common - query_cost * (offsets[last + 1] - offsets[starts])
        best = int(savings.argmax())
        if savings[best] > best_savings[last]:
            best_savings[last + 1] = savings[best]
            stem_ending_at[last] = (last - best, best + 1, int(common[best]))
    if best_savings[-1] < _LEAST_SAVING * tokens:
        return Stems.of([])

    stems = []
    last = len(lengths) - 1
    while last >= 0:
        if last in stem_ending_at:
            stems.append(stem_ending_at[last])
            last = stem_ending_at[last][0]
        last -= 1
    return Stems.of(stems[::-1])
