"""Sending any Python value through Ray Data, as an Arrow table of one row.

Ray Data can neither merge nor split such a table's content, so a block stays a block. The row has two cells: `data`,
with the value's pickle followed by the memory of its arrays, and `sizes`, with the length of each of those parts.
"""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError
from packing.core.ragged import offsets_of

_ALIGNMENT = 16  # bytes. Each part starts at a multiple, so that arrays can be read in place.


def serialize(value: object) -> pa.Table:
    """Put a value into a table of one row.

    A `PackingError` travels as a value too. So it arrives in stream order, has no traceback, and is not retried.
    """
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    parts = [memoryview(pickled), *(array.raw() for array in arrays)]
    sizes = np.array([len(part) for part in parts])
    offsets = _aligned_offsets(sizes)

    data = pa.allocate_buffer(offsets[-1])
    view = memoryview(data).cast("B")
    for start, part in zip(offsets[:-1].tolist(), parts, strict=True):
        view[start : start + len(part)] = part
    return pa.table({"data": _make_cell(data), "sizes": _make_cell(pa.py_buffer(sizes))})


def deserialize(table: pa.Table) -> Iterator[Any]:
    """Yield the value in each row, or raise it if it is a `PackingError`. Its arrays share the table's memory."""
    for row in range(table.num_rows):
        data = _read_cell(table["data"], row)
        sizes = np.frombuffer(_read_cell(table["sizes"], row), np.int64)
        starts = _aligned_offsets(sizes)[:-1]
        pickled, *arrays = (
            data.slice(start, size) for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)
        )
        value = pickle.loads(pickled, buffers=arrays)
        if isinstance(value, PackingError):
            raise value
        yield value


def _aligned_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return `[parts + 1]` offsets: where each part starts, and then the total size."""
    padding = -sizes % _ALIGNMENT
    return offsets_of(sizes + padding)


def _make_cell(data: pa.Buffer) -> pa.Array:
    """Make a binary array whose one value is `data`, without a copy."""
    offsets = pa.py_buffer(np.array([0, data.size]))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data])


def _read_cell(column: pa.ChunkedArray, row: int) -> pa.Buffer:
    """Return the bytes of `column[row]`, without the copy that indexing would make."""
    cell = column.slice(row, 1).chunk(0)
    _validity, offsets, values = cell.buffers()
    start, stop = np.frombuffer(offsets, np.int64, count=2, offset=8 * cell.offset).tolist()
    return values.slice(start, stop - start)
