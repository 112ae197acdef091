"""Files of token ids, read in place: Megatron's `.bin` with its `.idx`, and flat arrays whose documents end in EOS.

A group is a stretch of the tokens, and holds the documents that begin in it.
"""

import io
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from packing.config.schema import SourceConfig
from packing.core.errors import PackingError, brief
from packing.core.tokens import offsets_of
from packing.sources import base
from packing.sources.base import DataFile, Rows, digest_of, read_ends
from packing.storage.location import Location

_GROUP_TOKENS = 8 << 20
_READ_TOKENS = 1 << 17
_READ_DOCUMENTS = 4096
_SEARCHED_TOKENS = 16 << 20
_SCHEMA = pa.schema({"input_ids": pa.large_list(pa.int64())})
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype's code, and the sequences and document edges
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class _TokenFile(DataFile):
    places_are_rows: ClassVar[bool] = False
    type_code: str  # NumPy's
    offset: int  # of the first token, in bytes

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type_code)

    def _tokens(self, file: pa.NativeFile, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(file.read_at((stop - start) * size, self.offset + start * size), self.dtype)


def _rows(ids: np.ndarray, starts: np.ndarray, stop: int, group_start: int, numbers: np.ndarray) -> Rows:
    """`ids` begin at `starts[0]`."""
    lists = pa.LargeListArray.from_arrays(np.append(starts, stop) - starts[0], ids.astype(np.int64))
    return Rows(pa.record_batch([lists], _SCHEMA), starts - group_start, numbers)


@dataclass(frozen=True)
class MegatronFile(_TokenFile):
    """A row is a document, which may have several sequences."""

    sequences: int
    documents: int

    @property
    def index(self) -> Location:
        return _index_of(self.location)

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_ends()
        start = sum(self.groups[:group])
        with self.index.open() as index, self.location.open() as file:
            first, last = (
                bisect_left(range(self.documents), token, key=lambda row: self._edges(index, row, row)[0])
                for token in (start, start + self.groups[group])
            )
            for row in range(first, last, _READ_DOCUMENTS):
                edges = self._edges(index, row, min(row + _READ_DOCUMENTS, last))
                filled = np.flatnonzero(np.diff(edges))
                for part in np.split(filled, np.flatnonzero(np.diff(edges[filled] // _READ_TOKENS)) + 1):
                    if len(part):
                        stop = int(edges[part[-1] + 1])
                        yield _rows(self._tokens(file, int(edges[part[0]]), stop), edges[part], stop, start, row + part)

    def check_ends(self) -> None:
        if self.location.size() != self.size or _megatron_digest(self.location, self.size, self.index) != self.digest:
            raise PackingError(f"{self.location} has changed since the run began.")

    def _edges(self, index: pa.NativeFile, first: int, last: int) -> np.ndarray:
        """The token at which each of the documents `first` to `last` begins."""

        def table(offset: int, kind: str, start: int, stop: int) -> np.ndarray:
            size = np.dtype(kind).itemsize
            return np.frombuffer(index.read_at((stop - start) * size, _HEADER.size + offset + start * size), kind)

        count, size = self.sequences, self.dtype.itemsize
        sequences = table(12 * count, "<i8", first, last + 1)
        a, b = int(sequences[0]), int(sequences[-1])
        if a >= 0 and b <= count and (np.diff(sequences) >= 0).all():
            starts = np.append(table(4 * count, "<i8", a, min(b + 1, count)), np.full(int(b == count), self.size))
            lengths = table(0, "<i4", a, b).astype(np.int64)
            inside = starts[0] >= 0 and starts[-1] <= self.size and (lengths >= 0).all()
            if inside and np.array_equal(starts - starts[0], offsets_of(lengths) * size):
                return starts[sequences - a] // size
        raise PackingError(f"{self.index} is damaged at document {first:,}, or {self.location} is cut off.")


@dataclass(frozen=True)
class FlatFile(_TokenFile):
    """A row's number is -1 less its byte offset."""

    eos: int | None  # None until the tokenizer is known

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_ends()
        start, total = sum(self.groups[:group]), sum(self.groups)
        stop, begun = start + self.groups[group], list[np.ndarray]()
        first = 0 if not group else None  # of the document that has not ended yet, once that is this group's
        with self.location.open() as file:
            for at in range(max(start - 1, 0), total, _READ_TOKENS):
                if (at if first is None else first) >= stop:
                    return
                ids = self._tokens(file, at, min(at + _READ_TOKENS, total))
                ends = np.flatnonzero(ids == self.eos) + at + 1
                if at + len(ids) == total:
                    ends = np.union1d(ends, [total])
                if first is None and len(ends):
                    first, ids, ends = int(ends[0]), ids[ends[0] - at :], ends[1:]
                if first is None:
                    continue
                begun.append(ids)
                if 4 * _READ_TOKENS * (len(begun) - 2) > base.MAX_ROW_BYTES:
                    raise PackingError(f"{self.where(-1 - self._byte(first))} does not end: {self._no_eos()}")
                edges = np.append(first, ends)
                if count := int(np.searchsorted(edges[:-1], stop)):
                    ids, starts, end = np.concatenate(begun), edges[:count], int(edges[count])
                    yield _rows(ids[: end - first], starts, end, start, -1 - self._byte(starts))
                    begun, first = [ids[end - first :]], end

    def check_eos(self) -> None:
        """Without that token, all its documents would be taken for one."""
        with self.location.open() as handle:
            total = min(sum(self.groups), _SEARCHED_TOKENS)
            parts = (self._tokens(handle, at, min(at + _READ_TOKENS, total)) for at in range(0, total, _READ_TOKENS))
            if not any((each == self.eos).any() for each in parts):
                raise PackingError(f"The first {total:,} tokens of {self.location} end no document: {self._no_eos()}")

    def where(self, number: int, exact: bool = False) -> str:
        return f"{self.location}, the row at byte {-1 - number}"

    def _byte(self, token: Any) -> Any:
        return self.offset + token * self.dtype.itemsize

    def _no_eos(self) -> str:
        return f"none has the id {self.eos}. Set the source's `eos_token_id` to the id that its documents end in."


def open_tokens(location: Location, name: str, size: int, source: SourceConfig) -> DataFile:
    index = _index_of(location)
    if location.name.endswith(".bin") and index.exists():
        return _open_megatron(location, name, size, index)
    head, tail = read_ends(location, size)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, offset = _npy_header(location, head, size)
    elif source.token_dtype:
        dtype, offset = np.dtype(source.token_dtype).newbyteorder("<"), 0
    else:
        raise PackingError(
            f"{location} has neither a NumPy header nor an .idx file. If it holds bare token ids, set the source's "
            "`token_dtype`, such as to uint16."
        )
    if (size - offset) % dtype.itemsize:
        raise PackingError(f"{location} is cut off, or does not hold {dtype.name}.")
    groups = _groups((size - offset) // dtype.itemsize)
    digest = digest_of(head, tail)
    return FlatFile(location, name, size, digest, _SCHEMA, groups, dtype.str, offset, source.eos_token_id)


def _index_of(location: Location) -> Location:
    return location.parent / (location.name.removesuffix(".bin") + ".idx")


def _npy_header(location: Location, head: bytes, size: int) -> tuple[np.dtype, int]:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    except ValueError as error:
        raise PackingError(f"{location} is damaged: {brief(error)}") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise PackingError(f"{location} holds {dtype.name} of the shape {shape}, and not one flat array of token ids.")
    if stream.tell() + shape[0] * dtype.itemsize != size:
        raise PackingError(f"{location} is cut off: its header promises {shape[0]:,} tokens.")
    return dtype, stream.tell()


def _open_megatron(location: Location, name: str, size: int, index: Location) -> MegatronFile:
    with index.open() as file:
        magic, version, code, sequences, edges = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_DTYPES:
            raise PackingError(f"{index} is not version 1 of Megatron's index of integer tokens.")
        if not edges or index.size() < _HEADER.size + 12 * sequences + 8 * edges:
            raise PackingError(f"{index} is cut off.")
        dtype, digest = np.dtype(_MEGATRON_DTYPES[code]), _megatron_digest(location, size, index)
        common = (location, name, size, digest, _SCHEMA, _groups(size // dtype.itemsize), dtype.str, 0)
        opened = MegatronFile(*common, sequences, edges - 1)
        if edges > 1 and opened._edges(file, edges - 2, edges - 1)[-1] * dtype.itemsize != size:
            raise PackingError(f"{index} does not cover all the tokens of {location}.")
    return opened


def _megatron_digest(location: Location, size: int, index: Location) -> str:
    return digest_of(*read_ends(location, size), *read_ends(index, index.size()))


def _groups(tokens: int) -> tuple[int, ...]:
    count = max(1, tokens // _GROUP_TOKENS)
    return tuple(tokens * (i + 1) // count - tokens * i // count for i in range(count))
