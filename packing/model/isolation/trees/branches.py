"""The shape of a pass's prefix tree, worked out on the host from the lengths alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from packing.model.batch import Segments

Value = TypeVar("Value")


@dataclass(frozen=True)
class Branch:
    """The tokens `start:stop` of a pass, which end in a leaf of the tree."""

    prefix: np.ndarray  # the places of the tokens that come before them in their document
    start: int
    stop: int

    @property
    def path(self) -> np.ndarray:
        """The places of all tokens from the root to the leaf."""
        return np.append(self.prefix, np.arange(self.start, self.stop))


def has_shared_tokens(segments: Segments) -> bool:
    """Whether any segment of the pass continues a prefix that lies in another."""
    return segments.keys is not None and segments.keys.lengths != segments.lengths


def branches_of(segments: Segments) -> list[Branch]:
    """Return the branches of a pass with shared prefixes. Each one's prefix begins the path of the one before it."""
    assert segments.keys is not None
    branches: list[Branch] = []
    previous_path = np.zeros(0, np.int64)
    start = 0
    for length, path_length in zip(segments.lengths, segments.keys.lengths, strict=True):
        prefix_length = path_length - length
        if branches and prefix_length == len(previous_path):  # the previous document is only the beginning of this one
            branches[-1] = replace(branches[-1], stop=start + length)
        else:
            branches.append(Branch(previous_path[:prefix_length], start, start + length))
        previous_path = branches[-1].path
        start += length
    return branches


def once_for_a_pass(segments: Segments, make: Callable[..., Value], *options: Any) -> Value:
    """Return `make(segments, *options)`, which is made by the first layer that asks and kept for the others."""
    key = (make, *options)
    if key not in segments.groups:
        segments.groups[key] = make(segments, *options)
    return segments.groups[key]


def fill_from_the_end(sizes: Sequence[int], budget: float) -> list[slice]:
    """Divide items into consecutive runs whose sizes add up to at most `budget`. The last is filled first."""
    runs = []
    stop = len(sizes)
    while stop:
        start = stop - 1
        total = sizes[start]
        while start and total + sizes[start - 1] <= budget:
            start -= 1
            total += sizes[start]
        runs.append(slice(start, stop))
        stop = start
    return runs[::-1]


def padded_grid(rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Stack rows of tokens to [rows, width], each padded with its last. Also return which places are not padding."""
    width = max(len(row) for row in rows)
    columns = np.arange(width)
    grid = np.array([row[np.minimum(columns, len(row) - 1)] for row in rows])
    return grid, np.array([columns < len(row) for row in rows])


def choose_copies(sources: Sequence[np.ndarray], is_real: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Choose which copy of each token gives its result: the last that is not padding.

    `sources` has, for each part of the work, the token at each of its places. Return the chosen places in each part,
    and each token's number among all chosen places, part after part.
    """
    tokens = np.concatenate(sources)
    backwards = np.flatnonzero(np.concatenate(is_real))[::-1]
    _tokens, first_found = np.unique(tokens[backwards], return_index=True)
    places = backwards[first_found]
    chosen = np.sort(places)
    bounds = np.cumsum([0, *map(len, sources)])
    by_part = np.split(chosen, np.searchsorted(chosen, bounds[1:-1]))
    return [part - start for part, start in zip(by_part, bounds, strict=False)], np.searchsorted(chosen, places)
