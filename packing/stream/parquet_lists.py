"""Writes a parquet file whose columns are all lists, none empty and none with a null.

pyarrow's writer works out the nesting of every single value, which for packs takes longer than tokenizing them.
Here it follows from the lists' offsets. Field numbers and constants are those of the format's parquet.thrift.
"""

import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packing.data.readers.parquet import MAGIC

_PAGE_VALUES = 1 << 18  # a page ends with the first list that reaches this
_LEVEL = -20  # of zstd: it finds the long runs, and hurries over the rest
_INT32, _INT64, _BYTE_ARRAY = 1, 2, 6
_PLAIN, _RLE, _BYTE_STREAM_SPLIT = 0, 3, 9
_DATA_PAGE, _ZSTD, _OPTIONAL, _REPEATED, _UTF8, _LIST = 0, 6, 1, 2, 0, 3
_PRESENT = b"\x03"  # the definition level of a value that is there
_KINDS = {
    pa.int32(): (_INT32, _BYTE_STREAM_SPLIT),
    pa.int64(): (_INT64, _BYTE_STREAM_SPLIT),
    pa.string(): (_BYTE_ARRAY, _PLAIN),
}


def write_lists(table: pa.Table, sink: BinaryIO) -> None:
    """As one row group, with a checksum on each page. The lists hold int32, int64 or strings."""
    codec, at, total = pa.Codec("zstd", _LEVEL), sink.write(MAGIC), 0
    schema: list[dict[int, Any]] = [{4: "schema", 5: table.num_columns}]
    chunks = []
    for name, lists in zip(table.column_names, table.combine_chunks().to_batches()[0].columns, strict=True):
        kind, encoding = _KINDS[lists.type.value_type]
        start, values, size = at, 0, 0
        for count, page in _pages(lists):
            stored = codec.compress(page)
            details = {1: count, 2: encoding, 3: _RLE, 4: _RLE}
            checksum = int(np.uint32(zlib.crc32(stored)).view(np.int32))
            header = _thrift({1: _DATA_PAGE, 2: len(page), 3: len(stored), 4: checksum, 5: details})
            at += sink.write(header) + sink.write(stored)
            values, size = values + count, size + len(header) + len(page)
        total += size
        described = {1: kind, 2: [_RLE, encoding], 3: [name, "list", "element"], 4: _ZSTD}
        placed = {5: _Long(values), 6: _Long(size), 7: _Long(at - start), 9: _Long(start)}
        chunks.append({2: _Long(0), 3: described | placed})
        schema += [
            {3: _OPTIONAL, 4: name, 5: 1, 6: _LIST},
            {3: _REPEATED, 4: "list", 5: 1},
            {1: kind, 3: _OPTIONAL, 4: "element"} | ({6: _UTF8} if kind == _BYTE_ARRAY else {}),
        ]
    group = {1: chunks, 2: _Long(total), 3: _Long(len(table))}
    footer = _thrift({1: 2, 2: schema, 3: _Long(len(table)), 4: [group], 6: "packing"})
    sink.write(footer + len(footer).to_bytes(4, "little") + MAGIC)


def _pages(lists: pa.ListArray) -> Iterator[tuple[int, np.ndarray]]:
    """Each page's number of values, and its bytes: repetition levels, definition levels, values."""
    offsets = lists.offsets.to_numpy()
    if lists.null_count or lists.values.null_count or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError("No list may be empty or hold a null.")
    cuts = np.unique(np.searchsorted(offsets, [*range(offsets[0], offsets[-1], _PAGE_VALUES), offsets[-1]]))
    for first, stop in pairwise(cuts.tolist()):
        values = lists[first:stop].flatten()
        continues = np.ones(len(values), bool)
        continues[offsets[first:stop] - offsets[first]] = False
        bits = np.packbits(continues, bitorder="little").tobytes()
        head = _sized(_varint(len(bits) << 1 | 1) + bits) + _sized(_varint(len(values) << 1) + _PRESENT)
        if values.type == pa.string():
            sizes = pc.binary_length(values).view(pa.binary(4)).cast(pa.binary())
            plain = pc.binary_join_element_wise(sizes, values.cast(pa.binary()), b"")
            yield len(values), np.frombuffer(head + plain.buffers()[2].to_pybytes(), np.uint8)
            continue
        numbers = values.to_numpy()
        page = np.empty(len(head) + numbers.nbytes, np.uint8)
        page[: len(head)] = np.frombuffer(head, np.uint8)
        # Half of each id's bytes are zero. Set apart, they compress at almost no cost.
        for place, plane in enumerate(page[len(head) :].reshape(numbers.itemsize, -1)):
            np.right_shift(numbers, 8 * place, out=plane, casting="unsafe")
        yield len(values), page


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data


class _Long(int):
    """Thrift's i64, where a plain int is its i32."""


_THRIFT_TYPES = {int: 5, _Long: 6, str: 8, list: 9, dict: 12}


def _thrift(value: Any) -> bytes:
    """Thrift's compact protocol. A dict is a struct, by rising field number."""
    if isinstance(value, int):
        return _varint(value << 1 ^ value >> 63)
    if isinstance(value, str):
        return _varint(len(value.encode())) + value.encode()
    if isinstance(value, list):
        kind = _THRIFT_TYPES[type(value[0])]
        head = bytes([len(value) << 4 | kind]) if len(value) < 15 else bytes([0xF0 | kind]) + _varint(len(value))
        return head + b"".join(map(_thrift, value))
    fields = [
        bytes([number - before << 4 | _THRIFT_TYPES[type(value[number])]]) + _thrift(value[number])
        for before, number in pairwise([0, *value])
    ]
    return b"".join(fields) + b"\0"


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
