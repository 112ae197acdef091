"""The token cache: one memory-mapped Arrow file for each chunk, named by a hash of the chunk's rows.

Chunks do not depend on the seed, `seq_len` or the packer, so any run on the same rows finds them. There is no index to
damage or to lock, and two runs that write one entry write the same bytes.

An entry is an Arrow batch of one row, whose cells are the bytes of the arrays, followed by a checksum. The batch's
metadata has the declarations of the columns, and whatever else is not an array.
"""

import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from packing.core.columns import ANY_WIDTH, Column, Fill
from packing.core.documents import Documents
from packing.core.image_spans import Image
from packing.core.problems import Problem
from packing.core.segments import SegmentTable
from packing.core.tokens import Packs
from packing.storage.location import Location, writing_to

CACHE_FORMAT_VERSION = 2  # raise it when an entry's form changes, or the tokens that a row gets
_CHECKSUM_BYTES = 16


@dataclass(frozen=True)
class _Entry:
    """What one file holds."""

    table: SegmentTable
    cells: dict[str, memoryview]  # the bytes of further arrays
    notes: dict[str, Any]  # JSON values


@dataclass(frozen=True)
class TokenCache:
    folder: Location

    @classmethod
    def at(cls, cache_dir: str) -> "TokenCache":
        return cls(Location.of(cache_dir) / f"tokens-v{CACHE_FORMAT_VERSION}")

    def entry(self, recipe: str, batch: pa.RecordBatch) -> Location:
        """Name the file for these rows. `recipe` stands for everything else that decides their documents."""
        state = xxhash.xxh3_128(f"{recipe} {batch.schema.to_string()}".encode())
        state.update(batch.serialize())
        key = state.hexdigest()
        return self.folder / f"{key[:2]}/{key[2:]}.arrow"

    def store(self, file: Location, documents: Documents) -> None:
        notes = {
            "problems": [[row, problem.reason, problem.detail] for row, problem in documents.problems.items()],
            "omitted": list(documents.omitted.items()),
        }
        self._write(file, _Entry(documents, {"rows": _bytes_of(documents.rows, "<i8")}, notes))

    def load(self, file: Location) -> Documents | None:
        """Read what `store` wrote. Give None if the file is missing or damaged."""
        entry = _read(file)
        if entry is None:
            return None
        return Documents(
            ids=entry.table.ids,
            lengths=entry.table.lengths,
            examples=entry.table.examples,
            columns=entry.table.columns,
            rows=np.frombuffer(entry.cells["rows"], "<i8"),
            problems={row: Problem(reason, detail) for row, reason, detail in entry.notes["problems"]},
            omitted={row: tuple(what) for row, what in entry.notes["omitted"]},
        )

    def store_packs(self, file: Location, packs: Packs) -> None:
        """Store packs whose images are still their files' bytes. The file's name must begin with 16 hex digits."""
        images = packs.images.values()
        cells = {
            "bounds": _bytes_of(packs.bounds, "<i8"),
            "image_files": memoryview(b"".join(image.file for image in images)),
        }
        notes = {"images": [[image.key, image.text, image.tokens, image.values, len(image.file)] for image in images]}
        self._write(file, _Entry(packs, cells, notes))

    def load_packs(self, file: Location) -> Packs | None:
        """Read what `store_packs` wrote. Give None if the file is missing or damaged."""
        entry = _read(file)
        if entry is None:
            return None
        image_files = io.BytesIO(entry.cells["image_files"])
        images = {
            key: Image(key, text, tokens, values, image_files.read(size))
            for key, text, tokens, values, size in entry.notes["images"]
        }
        return Packs.from_table(entry.table, np.frombuffer(entry.cells["bounds"], "<i8")).with_images(images)

    def _write(self, file: Location, entry: _Entry) -> None:
        table = entry.table
        cells = {
            "ids": _bytes_of(table.ids, "<i4"),
            "lengths": _bytes_of(table.lengths, "<i8"),
            "examples": _bytes_of(table.examples, "<i8"),
            **{f"column {column.name}": _bytes_of(values, column.dtype) for column, values in table.columns.items()},
            **entry.cells,
        }
        metadata = {
            "columns": json.dumps([describe_column(column) for column in table.columns]),
            "shapes": json.dumps({column.name: values.shape for column, values in table.columns.items()}),
            "notes": json.dumps(entry.notes),
        }
        arrays = {name: pa.array([cell], pa.large_binary()) for name, cell in cells.items()}
        batch = pa.record_batch(arrays, metadata=metadata)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write(batch)
        data = sink.getvalue()
        with writing_to(self.folder), file.create(private=True) as handle:
            handle.write(data)
            handle.write(_checksum(file, data))


def _read(file: Location) -> _Entry | None:
    try:
        data = pa.memory_map(file.path).read_buffer() if file.is_local else pa.py_buffer(file.read())
        # The checksum comes first, because Arrow trusts the offsets in a file.
        if len(data) < _CHECKSUM_BYTES:
            return None
        if data[-_CHECKSUM_BYTES:].to_pybytes() != _checksum(file, data[:-_CHECKSUM_BYTES]):
            return None
        batch = pa.ipc.open_stream(data).read_next_batch()
    except (OSError, pa.ArrowException):
        return None

    cells = {name: memoryview(batch[name][0].as_buffer()) for name in batch.schema.names}
    columns = {}
    for description in json.loads(batch.schema.metadata[b"columns"]):
        column = _column_from(description)
        values = np.frombuffer(cells[f"column {column.name}"], column.dtype)
        if column.shape == ANY_WIDTH:
            columns[column] = values.reshape(json.loads(batch.schema.metadata[b"shapes"])[column.name])
        else:
            columns[column] = values.reshape(-1, *column.shape)
    table = SegmentTable(
        ids=np.frombuffer(cells["ids"], "<i4"),
        lengths=np.frombuffer(cells["lengths"], "<i8"),
        examples=np.frombuffer(cells["examples"], "<i8"),
        columns=columns,
    )
    return _Entry(table, cells, json.loads(batch.schema.metadata[b"notes"]))


def _bytes_of(values: np.ndarray, dtype: np.typing.DTypeLike) -> memoryview:
    return memoryview(np.asarray(values, dtype).tobytes())


def _checksum(file: Location, data: pa.Buffer) -> bytes:
    """Hash a file's content. The seed makes the check fail under another entry's name or another format version."""
    return xxhash.xxh3_128_digest(data, seed=int(file.name[:16], 16) ^ CACHE_FORMAT_VERSION)


def describe_column(column: Column) -> dict[str, Any]:
    """Give a column's declaration as JSON values."""
    return {
        "name": column.name,
        "level": column.level,
        "dtype": np.lib.format.dtype_to_descr(np.dtype(column.dtype)),
        "shape": column.shape,
        "fill": column.fill.value if isinstance(column.fill, Fill) else column.fill,
    }


def _column_from(description: dict[str, Any]) -> Column:
    fill = description["fill"]
    return Column(
        name=description["name"],
        level=description["level"],
        dtype=np.lib.format.descr_to_dtype(description["dtype"]),
        shape=tuple(description["shape"]),
        fill=Fill(fill) if isinstance(fill, str) else fill,
    )
