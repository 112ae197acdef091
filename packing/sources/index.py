"""A source's opened files as compact records: in memory, where each worker holds them, and in a run's index."""

import json
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from packing.sources.arrow import ArrowFile
from packing.sources.base import DataFile, digest_of
from packing.sources.listing import Listing
from packing.sources.parquet import ParquetFile
from packing.sources.text.compressed import CompressedLines
from packing.sources.text.lines import LineFile
from packing.sources.text.whole import WholeText
from packing.sources.token_files import FlatFile, MegatronFile
from packing.storage.location import Location

Columns = tuple[str, ...] | None  # a file's columns, or the keys of its first rows. None: the file has no row.

_CLASS_BY_KIND: dict[str, type[DataFile]] = {
    "parquet": ParquetFile,
    "arrow": ArrowFile,
    "lines": LineFile,
    "compressed": CompressedLines,
    "whole": WholeText,
    "megatron": MegatronFile,
    "flat": FlatFile,
}
_KIND_BY_CLASS = {file_class: kind for kind, file_class in _CLASS_BY_KIND.items()}
# What a record holds. A file's location follows from its name, and many files share a schema.
_FIELDS_BY_KIND = {
    kind: [field.name for field in fields(file_class) if field.name not in ("location", "schema")]
    for kind, file_class in _CLASS_BY_KIND.items()
}


@dataclass(frozen=True)
class Files(Sequence[DataFile]):
    """A list of files that makes each `DataFile` when it is asked for.

    An object for each of 100,000 files would take 100 MB in every process, and seconds to send.
    """

    folder: Location
    schemas: tuple[pa.Schema, ...]
    compressed: bytes  # a line of JSON for each file: [kind, index in `schemas`, *fields]
    length: int
    converted: dict[int, DataFile]  # by index. These stay objects, and have an empty line.
    eos: int | None = None  # the tokenizer's, for flat token files whose source names none

    @classmethod
    def of(cls, folder: Location, files: Sequence[DataFile]) -> Self:
        schema_indices: dict[pa.Schema, int] = {}
        converted = {}
        lines = []
        for index, file in enumerate(files):
            kind = _KIND_BY_CLASS.get(type(file))
            if kind is None:
                converted[index] = file
                lines.append("")
                continue
            schema_index = schema_indices.setdefault(file.schema, len(schema_indices))
            values = [getattr(file, name) for name in _FIELDS_BY_KIND[kind]]
            lines.append(json.dumps([kind, schema_index, *values], separators=(",", ":")))
        compressed = zlib.compress("\n".join(lines).encode(), level=1)
        return cls(folder, tuple(schema_indices), compressed, len(files), converted)

    @cached_property
    def _lines(self) -> list[bytes]:
        if self.length == 0:
            return []
        return zlib.decompress(self.compressed).split(b"\n")

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields alone, without the decompressed lines."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> DataFile:  # type: ignore[override]  # no slices
        line = self._lines[index]
        if not line:
            return self.converted[index % self.length]  # the index may be negative

        kind, schema_index, *values = json.loads(line)
        stored: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in zip(_FIELDS_BY_KIND[kind], values, strict=True)
        }
        file = _CLASS_BY_KIND[kind](location=self.folder / stored["name"], schema=self.schemas[schema_index], **stored)
        if isinstance(file, FlatFile) and file.eos is None:
            return replace(file, eos=self.eos)
        return file


class Index:
    """What a run has learnt of one source's files, so that a resume opens only those whose size or time has changed.

    It is a cache. One that is missing, is damaged or cannot be written is no error.
    """

    def __init__(self, folder: Location | None, listing: Listing, options: list[Any]) -> None:
        """Without a `folder`, nothing is kept. `options` is everything else that decides how a file is opened."""
        first_name = next(iter(listing.files), "")
        # With the field names in the key, an index whose records have another form is simply not found.
        key = json.dumps([str(listing.folder), first_name, options, _FIELDS_BY_KIND])
        self._file = folder / f"{digest_of(key.encode())}.json.zlib" if folder else None
        self._listing = listing

    def load(self) -> dict[str, tuple[DataFile, Columns]]:
        """Return, by name, the indexed files that are still listed and have not changed."""
        if self._file is None:
            return {}
        try:
            saved = json.loads(zlib.decompress(self._file.read()))
        except (OSError, zlib.error):
            return {}
        files = Files(
            folder=self._listing.folder,
            schemas=tuple(pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(schema))) for schema in saved["schemas"]),
            compressed=bytes.fromhex(saved["records"]),
            length=len(saved["stamps"]),
            converted={},
        )
        unchanged: dict[str, tuple[DataFile, Columns]] = {}
        for file, stamp, columns in zip(files, saved["stamps"], saved["columns"], strict=True):
            if file.name in self._listing.files and stamp == self._stamp(file.name):
                unchanged[file.name] = (file, None if columns is None else tuple(columns))
        return unchanged

    def save(self, opened: Iterable[tuple[DataFile, Columns]]) -> None:
        """Replace the index. Converted files are left out, since their copies may be gone by the next run."""
        indexed = [(file, columns) for file, columns in opened if type(file) in _KIND_BY_CLASS]
        if self._file is None or not indexed:
            return
        files = Files.of(self._listing.folder, [file for file, _ in indexed])
        saved = {
            "schemas": [schema.serialize().to_pybytes().hex() for schema in files.schemas],
            "records": files.compressed.hex(),
            "stamps": [self._stamp(file.name) for file, _ in indexed],
            "columns": [columns for _, columns in indexed],
        }
        with suppress(OSError), self._file.create(private=True) as file:
            file.write(zlib.compress(json.dumps(saved).encode(), level=1))

    def _stamp(self, name: str) -> list[int | None]:
        info = self._listing.files[name]
        return [info.size, info.mtime_ns]
