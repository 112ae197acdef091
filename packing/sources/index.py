"""A source's files as compact records: in memory, where each worker holds them, and in the index that a run keeps."""

import json
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from packing.sources.arrow import ArrowFile
from packing.sources.base import DataFile, digest_of
from packing.sources.compressed import CompressedLines
from packing.sources.lines import LineFile
from packing.sources.listing import Listing
from packing.sources.parquet import ParquetFile
from packing.sources.token_files import FlatFile, MegatronFile
from packing.storage.location import Location

_KINDS: dict[str, Any] = {
    "parquet": ParquetFile,
    "arrow": ArrowFile,
    "lines": LineFile,
    "compressed": CompressedLines,
    "megatron": MegatronFile,
    "flat": FlatFile,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_FIELDS = {
    name: [e.name for e in fields(kind) if e.name not in ("location", "schema")] for name, kind in _KINDS.items()
}
Columns = tuple[str, ...] | None  # a file's, or the keys of its first rows. None: it has no row.


@dataclass(frozen=True)
class Files(Sequence[DataFile]):
    """An object for each of 100,000 files would take 100 MB in every process, and seconds to send."""

    folder: Location
    schemas: tuple[pa.Schema, ...]
    compressed: bytes  # a line of JSON for each
    length: int
    converted: dict[int, DataFile]  # these stay as they are
    eos: int | None = None  # the tokenizer's

    @classmethod
    def of(cls, folder: Location, files: Sequence[DataFile]) -> "Files":
        schemas: dict[pa.Schema, int] = {}

        def record(file: DataFile) -> str:
            if not (kind := _NAMES.get(type(file))):
                return ""
            values = [getattr(file, name) for name in _FIELDS[kind]]
            return json.dumps([kind, schemas.setdefault(file.schema, len(schemas)), *values], separators=(",", ":"))

        compressed = zlib.compress("\n".join(map(record, files)).encode(), 1)
        converted = {number: each for number, each in enumerate(files) if type(each) not in _NAMES}
        return cls(folder, tuple(schemas), compressed, len(files), converted)

    @cached_property
    def _records(self) -> list[bytes]:
        return zlib.decompress(self.compressed).split(b"\n") if self.length else []

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if not (record := self._records[index]):
            return self.converted[index % self.length]
        kind, schema, *values = json.loads(record)
        own = {name: tuple(e) if type(e) is list else e for name, e in zip(_FIELDS[kind], values, strict=True)}
        file = _KINDS[kind](location=self.folder / str(own["name"]), schema=self.schemas[schema], **own)
        return replace(file, eos=self.eos) if isinstance(file, FlatFile) and file.eos is None else file


class Index:
    """So that a resume opens only the files whose size or time has changed.

    It can always be made again, so one that is missing, damaged or cannot be written is no error.
    """

    def __init__(self, folder: Location | None, listing: Listing, options: list[Any]) -> None:
        """`options`: all else that decides how a file is opened."""
        key = json.dumps([str(listing.folder), next(iter(listing.files), ""), options, _FIELDS])
        self.file, self.listing = folder and folder / f"{digest_of(key.encode())}.json.zlib", listing

    def load(self) -> dict[str, tuple[DataFile, Columns]]:
        if not self.file:
            return {}
        try:
            saved = json.loads(zlib.decompress(self.file.read()))
        except (OSError, zlib.error):
            return {}
        schemas = tuple(pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(each))) for each in saved["schemas"])
        files = Files(self.listing.folder, schemas, bytes.fromhex(saved["records"]), len(saved["stamps"]), {})
        return {
            file.name: (file, columns and tuple(columns))
            for file, stamp, columns in zip(files, saved["stamps"], saved["columns"], strict=True)
            if file.name in self.listing.files and stamp == self._stamp(file.name)
        }

    def save(self, opened: Iterable[tuple[DataFile, Columns]]) -> None:
        if not self.file or not (kept := [each for each in opened if type(each[0]) in _NAMES]):
            return
        files = Files.of(self.listing.folder, [file for file, _ in kept])
        saved = {
            "schemas": [each.serialize().to_pybytes().hex() for each in files.schemas],
            "records": files.compressed.hex(),
            "stamps": [self._stamp(file.name) for file, _ in kept],
            "columns": [columns for _, columns in kept],
        }
        with suppress(OSError):
            self.file.write(zlib.compress(json.dumps(saved).encode(), 1))

    def _stamp(self, name: str) -> list[int | None]:
        return [self.listing.files[name].size, self.listing.files[name].mtime_ns]
