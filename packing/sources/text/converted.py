"""Files that cannot be read in parts, such as JSON arrays and CSV. Each is converted once to parquet.

The copy has one column, with each row as a JSON object. It is a cache, and is made again if it is missing or damaged.
Only its owner may read it, and it is deleted once the file has changed.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.sources.base import DataFile, Rows, digest_of
from packing.sources.parquet import ParquetFile, open_parquet
from packing.sources.records import JSON_COLUMN
from packing.sources.text.parsers import Malformed
from packing.storage.location import Location, writing_to

_FORMAT_VERSION = 1  # part of a copy's name
_GROUP_BYTES = 8 << 20
_SCHEMA = pa.schema({JSON_COLUMN: pa.large_binary()})
_DIGEST_KEY = "rows_digest"  # in the copy's footer


@dataclass(frozen=True)
class ConvertedFile(DataFile):
    """It has the original's location, name and size, and a digest of the converted rows."""

    copy: ParquetFile

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        return self.copy.read(group, columns)

    def stored_sizes(self) -> tuple[int, ...]:
        return self.copy.stored_sizes()

    @property
    def stored_at(self) -> Location:
        return self.copy.location


def open_converted(
    location: Location, name: str, size: int, *, read_rows: Callable[[], Iterator[str]], recipe: str, folder: Location
) -> ConvertedFile:
    """Open the file's copy in `folder`, and make it first if need be.

    `read_rows` yields each row as JSON. `recipe` stands for everything besides the file that decides those rows.
    """
    copies = folder / digest_of(str(location).encode())
    version = digest_of(json.dumps([_FORMAT_VERSION, size, location.info().mtime_ns]).encode())
    target = copies / f"{version}-{digest_of(recipe.encode())}.parquet"

    def open_copy() -> ConvertedFile:
        copy = open_parquet(target, name, target.info().size)
        return ConvertedFile(
            location=location,
            name=name,
            size=size,
            digest=copy.metadata.metadata[_DIGEST_KEY.encode()].decode(),
            schema=_SCHEMA,
            groups=copy.groups,
            holds_json=True,
            copy=copy,
        )

    if target.exists():
        with suppress(PackingError, PermissionError):  # a damaged copy, or another user's, is made again
            return open_copy()
    notice(f"{location} cannot be read in parts, so it is being converted to parquet: {target}")
    with writing_to(folder):
        _write_copy(target, _group_rows(location, read_rows))
        for copy_name in copies.children():
            if not copy_name.startswith((version, ".")):  # a hidden one is still being written
                (copies / copy_name).delete()
    return open_copy()


def _write_copy(target: Location, groups: Iterator[list[bytes]]) -> None:
    digest = xxhash.xxh3_128()
    with (
        target.create(private=True) as sink,
        pq.ParquetWriter(
            sink, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False, write_page_checksum=True
        ) as writer,
    ):
        for rows in groups:
            digest.update(b"\n".join(rows))
            writer.write_table(pa.table([rows], schema=_SCHEMA), row_group_size=len(rows))
        writer.add_key_value_metadata({_DIGEST_KEY: digest.hexdigest()})


def _group_rows(location: Location, read_rows: Callable[[], Iterator[str]]) -> Iterator[list[bytes]]:
    """Encode the rows, and gather them into row groups."""
    rows: list[bytes] = []
    group_bytes = 0
    try:
        for text in read_rows():
            row = text.encode("utf-8", "surrogatepass")  # bytes that did not decode stay invalid, so their row is bad
            rows.append(row)
            group_bytes += len(row)
            if group_bytes >= _GROUP_BYTES:
                yield rows
                rows = []
                group_bytes = 0
    except (Malformed, UnicodeError, OSError, pa.ArrowException) as error:
        raise PackingError(f"Cannot read {location}: {brief(error)}.") from None
    if rows:
        yield rows
