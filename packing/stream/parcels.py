"""How a value crosses Ray Data: pickled into a table of one row, so that Ray can neither merge nor split it.

A user's error travels as a value too. It arrives in stream order, with no traceback, and is not retried.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from packing.data.ragged import offsets_of
from packing.errors import PackingError

_ALIGNMENT = 16


def wrap(value: Any) -> pa.Table:
    """Arrays are copied once, to lie beside the pickle, and are read in place at the other end."""
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(value, 5, buffer_callback=arrays.append)), *(each.raw() for each in arrays)]
    sizes = np.array([len(part) for part in parts])
    starts = _starts(sizes)
    data = pa.allocate_buffer(starts[-1])
    view = memoryview(data).cast("B")
    for start, part in zip(starts.tolist(), parts, strict=False):
        view[start : start + len(part)] = part
    return pa.table({"data": _cell(data), "sizes": _cell(pa.py_buffer(sizes))})


def unwrap(table: pa.Table) -> Iterator[Any]:
    for row in range(table.num_rows):
        data, sizes = _content(table["data"], row), np.frombuffer(_content(table["sizes"], row), np.int64)
        parts = [data.slice(*place) for place in zip(_starts(sizes).tolist(), sizes.tolist(), strict=False)]
        value = pickle.loads(parts[0], buffers=parts[1:])
        if isinstance(value, PackingError):
            raise value
        yield value


def _starts(sizes: np.ndarray) -> np.ndarray:
    return offsets_of(sizes + -sizes % _ALIGNMENT)


def _cell(data: pa.Buffer) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, data.size])), data])


def _content(cells: pa.ChunkedArray, row: int) -> pa.Buffer:
    """`cells[row]` would be a copy."""
    cell = cells.slice(row, 1).chunk(0)
    start, stop = np.frombuffer(cell.buffers()[1], np.int64, 2, 8 * cell.offset).tolist()
    return cell.buffers()[2].slice(start, stop - start)
