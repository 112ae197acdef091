"""Files of token ids, read in place: Megatron's `.bin` with its `.idx`, and flat arrays whose documents end in EOS.

A place is a token. A group is a stretch of the tokens, and holds the documents that begin in it.
"""

import io
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError, brief
from packing.core.ragged import offsets_of
from packing.sources import base
from packing.sources.base import (
    DataFile,
    Rows,
    changed_file_error,
    digest_of,
    number_from_offset,
    offset_from_number,
    read_ends,
    split_evenly,
)
from packing.storage.location import Location

_GROUP_TOKENS = 8 << 20
_READ_TOKENS = 1 << 17
_READ_DOCUMENTS = 4096
_EOS_SEARCH_TOKENS = 16 << 20
_SCHEMA = pa.schema({"input_ids": pa.large_list(pa.int64())})

# Megatron's index is this header (magic, version, dtype code, sequences, documents + 1), and then three tables:
#   int32 [sequences]      the length of each sequence, in tokens
#   int64 [sequences]      the offset of each sequence in the .bin, in bytes
#   int64 [documents + 1]  the first sequence of each document
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32 = np.dtype("<i4")
_INT64 = np.dtype("<i8")


@dataclass(frozen=True)
class _TokenFile(DataFile):
    places_are_rows: ClassVar[bool] = False
    type_code: str  # NumPy's name for the dtype of a token
    offset: int  # of the first token, in bytes

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.type_code)

    def _read_tokens(self, file: pa.NativeFile, start: int, stop: int) -> np.ndarray:
        return _read_array(file, self.offset, self.dtype, start, stop)


@dataclass(frozen=True)
class MegatronFile(_TokenFile):
    """A row is a document, which may have several of Megatron's sequences. Empty documents are left out."""

    sequences: int
    documents: int

    @property
    def index(self) -> Location:
        return _index_of(self.location)

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_unchanged()
        group_start = sum(self.groups[:group])
        with self.index.open() as index, self.location.open() as file:
            first_document = self._first_document_from(index, group_start)
            end_document = self._first_document_from(index, group_start + self.groups[group])
            for first in range(first_document, end_document, _READ_DOCUMENTS):
                edges = self._read_edges(index, first, min(first + _READ_DOCUMENTS, end_document))
                non_empty = np.flatnonzero(np.diff(edges))
                if len(non_empty) == 0:
                    continue
                # Documents that begin in the same stretch of `_READ_TOKENS` are read together.
                stretches = edges[non_empty] // _READ_TOKENS
                for documents in np.split(non_empty, np.flatnonzero(np.diff(stretches)) + 1):
                    starts = edges[documents]
                    stop = int(edges[documents[-1] + 1])
                    ids = self._read_tokens(file, int(starts[0]), stop)
                    yield Rows(_batch_of(ids, starts, stop), places=starts - group_start, numbers=first + documents)

    def check_unchanged(self) -> None:
        if self.location.size() != self.size or _megatron_digest(self.location, self.size) != self.digest:
            raise changed_file_error(self.location)

    def check_index_covers_tokens(self, index: pa.NativeFile) -> None:
        if self.documents == 0:
            return
        end_token = self._read_edges(index, self.documents - 1, self.documents)[-1]
        if end_token * self.dtype.itemsize != self.size:
            raise PackingError(f"{self.index} does not cover all the tokens of {self.location}.")

    def _first_document_from(self, index: pa.NativeFile, token: int) -> int:
        """Find the first document that begins at or after `token`, by a binary search that reads little of `index`."""

        def start_of(document: int) -> int:
            return self._read_edges(index, document, document)[0]

        return bisect_left(range(self.documents), token, key=start_of)

    def _read_edges(self, index: pa.NativeFile, first: int, last: int) -> np.ndarray:
        """Return [last - first + 1]: the token at which each of the documents `first` to `last` begins.

        The document after the file's last one begins at the file's end. What is read of the index is also checked.
        """
        damaged = PackingError(f"{self.index} is damaged at document {first:,}, or {self.location} is cut off.")
        lengths_table = _INDEX_HEADER.size
        offsets_table = lengths_table + _INT32.itemsize * self.sequences
        documents_table = offsets_table + _INT64.itemsize * self.sequences

        first_sequences = _read_array(index, documents_table, _INT64, first, last + 1)
        start = int(first_sequences[0])
        stop = int(first_sequences[-1])
        if start < 0 or stop > self.sequences or (np.diff(first_sequences) < 0).any():
            raise damaged

        lengths = _read_array(index, lengths_table, _INT32, start, stop).astype(np.int64)
        byte_offsets = _read_array(index, offsets_table, _INT64, start, min(stop + 1, self.sequences))
        if stop == self.sequences:
            byte_offsets = np.append(byte_offsets, self.size)
        if byte_offsets[0] < 0 or byte_offsets[-1] > self.size or (lengths < 0).any():
            raise damaged
        if not np.array_equal(byte_offsets - byte_offsets[0], offsets_of(lengths) * self.dtype.itemsize):
            raise damaged
        return byte_offsets[first_sequences - start] // self.dtype.itemsize


@dataclass(frozen=True)
class FlatFile(_TokenFile):
    """A row is a document, which ends with EOS or with the file. Rows go by their byte offsets, not their numbers."""

    eos: int | None  # None until the tokenizer is known

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        self.check_unchanged()
        group_start = sum(self.groups[:group])
        group_stop = group_start + self.groups[group]
        file_tokens = sum(self.groups)
        # Where the document that has not ended yet begins. None while that is still the previous group's document.
        open_start = 0 if group == 0 else None
        open_ids: list[np.ndarray] = []  # the tokens from there on

        with self.location.open() as file:
            # Begin one token early: if that one is EOS, a document begins with the group's first token.
            for position in range(max(group_start - 1, 0), file_tokens, _READ_TOKENS):
                earliest_start = position if open_start is None else open_start
                if earliest_start >= group_stop:
                    return
                ids = self._read_tokens(file, position, min(position + _READ_TOKENS, file_tokens))
                ends = position + np.flatnonzero(ids == self.eos) + 1
                if position + len(ids) == file_tokens:
                    ends = np.union1d(ends, [file_tokens])

                if open_start is None:
                    if len(ends) == 0:
                        continue
                    open_start = int(ends[0])
                    ids = ids[open_start - position :]
                    ends = ends[1:]
                open_ids.append(ids)
                self._refuse_endless_document(open_start, reads=len(open_ids))

                edges = np.append(open_start, ends)  # [ended documents + 1]
                count = int(np.searchsorted(edges[:-1], group_stop))  # of those that begin in this group
                if count == 0:
                    continue
                starts = edges[:count]
                stop = int(edges[count])
                ids = np.concatenate(open_ids)
                numbers = number_from_offset(self.offset + starts * self.dtype.itemsize)
                batch = _batch_of(ids[: stop - open_start], starts, stop)
                yield Rows(batch, places=starts - group_start, numbers=numbers)
                open_ids = [ids[stop - open_start :]]
                open_start = stop

    def check_eos(self) -> None:
        """Raise if the file's first tokens have no EOS. All its documents would be taken for one."""
        searched = min(sum(self.groups), _EOS_SEARCH_TOKENS)
        with self.location.open() as file:
            for position in range(0, searched, _READ_TOKENS):
                ids = self._read_tokens(file, position, min(position + _READ_TOKENS, searched))
                if (ids == self.eos).any():
                    return
        raise PackingError(f"The first {searched:,} tokens of {self.location} end no document: {self._eos_advice()}")

    def where(self, number: int, exact: bool = False) -> str:
        return f"{self.location}, the row at byte {offset_from_number(number)}"

    def _refuse_endless_document(self, start: int, reads: int) -> None:
        """Raise once a document that spans `reads` reads is surely over the limit, with 4 bytes for a token."""
        whole_reads = reads - 2  # the first and the last may hold only a little of it
        if 4 * _READ_TOKENS * whole_reads > base.MAX_ROW_BYTES:
            byte = self.offset + start * self.dtype.itemsize
            raise PackingError(f"{self.location}, the row at byte {byte} does not end: {self._eos_advice()}")

    def _eos_advice(self) -> str:
        return f"none has the id {self.eos}. Set the source's `eos_token_id` to the id that its documents end in."


def open_tokens(location: Location, name: str, size: int, token_dtype: str | None, eos: int | None) -> DataFile:
    """Open a Megatron pair, a NumPy array, or bare ids. `token_dtype` and `eos` are the source's settings."""
    if location.name.endswith(".bin") and _index_of(location).exists():
        return _open_megatron(location, name, size)

    head, tail = read_ends(location, size)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, offset = _parse_npy_header(location, head, size)
    elif token_dtype:
        dtype = np.dtype(token_dtype).newbyteorder("<")
        offset = 0
    else:
        raise PackingError(
            f"{location} has neither a NumPy header nor an .idx file. If it holds bare token ids, set the source's "
            "`token_dtype`, such as to uint16."
        )
    tokens, leftover_bytes = divmod(size - offset, dtype.itemsize)
    if leftover_bytes:
        raise PackingError(f"{location} is cut off, or does not hold {dtype.name}.")
    return FlatFile(
        location=location,
        name=name,
        size=size,
        digest=digest_of(head, tail),
        schema=_SCHEMA,
        groups=split_evenly(tokens, _GROUP_TOKENS),
        type_code=dtype.str,
        offset=offset,
        eos=eos,
    )


def _open_megatron(location: Location, name: str, size: int) -> MegatronFile:
    index = _index_of(location)
    with index.open() as index_file:
        header = index_file.read(_INDEX_HEADER.size).ljust(_INDEX_HEADER.size)
        magic, version, dtype_code, sequences, document_edges = _INDEX_HEADER.unpack(header)
        if magic != _INDEX_MAGIC or version != 1 or dtype_code not in _DTYPE_BY_CODE:
            raise PackingError(f"{index} is not version 1 of Megatron's index of integer tokens.")
        table_bytes = (_INT32.itemsize + _INT64.itemsize) * sequences + _INT64.itemsize * document_edges
        if document_edges == 0 or index.size() < _INDEX_HEADER.size + table_bytes:
            raise PackingError(f"{index} is cut off.")

        dtype = np.dtype(_DTYPE_BY_CODE[dtype_code])
        file = MegatronFile(
            location=location,
            name=name,
            size=size,
            digest=_megatron_digest(location, size),
            schema=_SCHEMA,
            groups=split_evenly(size // dtype.itemsize, _GROUP_TOKENS),
            type_code=dtype.str,
            offset=0,
            sequences=sequences,
            documents=document_edges - 1,
        )
        file.check_index_covers_tokens(index_file)
    return file


def _index_of(location: Location) -> Location:
    return location.parent / (location.name.removesuffix(".bin") + ".idx")


def _megatron_digest(location: Location, size: int) -> str:
    index = _index_of(location)
    return digest_of(*read_ends(location, size), *read_ends(index, index.size()))


def _parse_npy_header(location: Location, head: bytes, size: int) -> tuple[np.dtype, int]:
    """Return the dtype of a `.npy` file, and the offset of its first token."""
    stream = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    except ValueError as error:
        raise PackingError(f"{location} is damaged: {brief(error)}") from None
    if len(shape) != 1 or dtype.kind not in "iu":
        raise PackingError(f"{location} holds {dtype.name} of the shape {shape}, and not one flat array of token ids.")
    offset = stream.tell()
    if offset + shape[0] * dtype.itemsize != size:
        raise PackingError(f"{location} is cut off: its header promises {shape[0]:,} tokens.")
    return dtype, offset


def _read_array(file: pa.NativeFile, offset: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    """Read the items `start:stop` of an array that begins `offset` bytes into the file."""
    data = file.read_at((stop - start) * dtype.itemsize, offset + start * dtype.itemsize)
    return np.frombuffer(data, dtype)


def _batch_of(ids: np.ndarray, starts: np.ndarray, stop: int) -> pa.RecordBatch:
    """Make a row of each document. `ids` are the file's tokens `starts[0]:stop`, and `starts` is [documents]."""
    offsets = np.append(starts, stop) - starts[0]
    return pa.record_batch([pa.LargeListArray.from_arrays(offsets, ids.astype(np.int64))], _SCHEMA)
