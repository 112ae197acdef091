"""Ragged arrays: many runs of values in one flat array, with their lengths or offsets beside it."""

import math

import numpy as np

_FEW_RUNS = 128  # slicing this many takes about as long as setting up Arrow


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Give [runs + 1] offsets: where each run begins, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """List the indices of each run `[start, start + length)`, one run after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def runs_at(offsets: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Give the number of the run that holds each of these places. That is never an empty run."""
    return np.searchsorted(offsets, places, side="right") - 1


def run_starts(numbers: np.ndarray) -> np.ndarray:
    """Give a mask that is true where a run of equal numbers begins."""
    starts = np.ones(len(numbers), bool)
    starts[1:] = numbers[1:] != numbers[:-1]
    return starts


def gather(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Copy `values[ranges(starts, lengths)]`, without making an index for each value.

    The runs must not overlap. `values` may have trailing dimensions.
    """
    is_filled = lengths > 0
    starts = starts[is_filled]
    stops = starts + lengths[is_filled]
    if len(starts) > _FEW_RUNS:
        return _gather_with_arrow(values, starts, stops)
    runs = [values[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
    return np.concatenate([values[:0], *runs])


def _gather_with_arrow(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Show Arrow the runs, and the gaps between them, as strings of bytes. It copies each string in one move."""
    import pyarrow as pa  # a bare GPU host need not have it

    order = np.argsort(starts)
    edges = np.stack([starts[order], stops[order]], axis=1, dtype=np.int64).ravel()
    is_distinct = np.append(True, edges[1:] > edges[:-1])  # where two runs touch, there is no gap
    string_of_run = np.empty(len(starts), np.int64)
    string_of_run[order] = is_distinct.cumsum()[::2] - 1
    edges = edges[is_distinct]

    value_shape = values.shape[1:]
    byte_offsets = edges * (values.itemsize * math.prod(value_shape))
    buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(np.ascontiguousarray(values))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
    taken = strings.take(pa.Array.from_buffers(pa.int64(), len(starts), [None, pa.py_buffer(string_of_run)]))

    count = int((stops - starts).sum())
    flat = np.frombuffer(taken.buffers()[2], values.dtype, count * math.prod(value_shape))
    return flat.reshape(count, *value_shape)


def sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum each run, as int64. An empty run gives 0."""
    totals = np.zeros(len(offsets) - 1, np.int64)
    is_filled = offsets[1:] > offsets[:-1]
    if is_filled.any():
        totals[is_filled] = np.add.reduceat(values[: offsets[-1]], offsets[:-1][is_filled], dtype=np.int64)
    return totals


def count_equal(values: np.ndarray, wanted: int, offsets: np.ndarray) -> np.ndarray:
    """Count how often `wanted` occurs in each run."""
    return np.diff(np.searchsorted(np.flatnonzero(values == wanted), offsets))
