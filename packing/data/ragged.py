"""Runs of different lengths, stored as one flat array and offsets."""

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of each run `[start, start + length)`, one run after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def gather(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`values[ranges(starts, lengths)]`, without an index per value where runs are long."""
    if lengths.sum() <= 64 * len(lengths):
        return values[ranges(starts, lengths)]
    view = np.ascontiguousarray(values).data  # slicing this is twice as fast as slicing an array
    runs = [view[a:b] for a, b in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]
    return np.frombuffer(bytearray().join(runs), values.dtype)


def sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The sum of each run; 0 for an empty one."""
    totals = np.zeros(len(offsets) - 1, np.int64)
    filled = offsets[1:] > offsets[:-1]
    if filled.any():
        totals[filled] = np.add.reduceat(values[: offsets[-1]], offsets[:-1][filled], dtype=np.int64)
    return totals


def count_equal(values: np.ndarray, wanted: int, offsets: np.ndarray) -> np.ndarray:
    """How often `wanted` occurs in each run."""
    return np.diff(np.searchsorted(np.flatnonzero(values == wanted), offsets))
