"""Runs of different lengths, stored as one flat array and offsets."""

import numpy as np

_FEW_RUNS = 128  # slicing this many takes about as long as setting up Arrow


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of each run `[start, start + length)`, one run after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def gather(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`values[ranges(starts, lengths)]` for runs that do not overlap, without an index per value."""
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if len(starts) <= _FEW_RUNS:
        runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return np.concatenate([values[:0], *(values[a:b] for a, b in runs)])
    import pyarrow as pa  # a bare GPU host need not have it

    # To Arrow the runs, and the stretches between them, are strings of bytes. It copies each in one move.
    order = np.argsort(starts)
    edges = np.stack([starts[order], (starts + lengths)[order]], axis=1, dtype=np.int64).ravel()
    distinct = np.append(True, edges[1:] > edges[:-1])
    places = np.empty(len(starts), np.int64)
    places[order] = distinct.cumsum()[::2] - 1
    edges = edges[distinct]
    data = [None, pa.py_buffer(edges * values.itemsize), pa.py_buffer(np.ascontiguousarray(values))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, data)
    taken = strings.take(pa.Array.from_buffers(pa.int64(), len(places), [None, pa.py_buffer(places)]))
    return np.frombuffer(taken.buffers()[2], values.dtype, lengths.sum())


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
