"""Files that cannot be split are converted once to parquet, and read from there."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packing.console import notice
from packing.data.readers.base import JSON, DataFile, Rows, digest_of
from packing.data.readers.parquet import ParquetFile, open_parquet
from packing.data.readers.text_formats import Malformed
from packing.errors import PackingError, brief
from packing.storage import Location, writing_to

_VERSION = 1
_GROUP_BYTES = 8 << 20
_SCHEMA = pa.schema({JSON: pa.large_binary()})


@dataclass(frozen=True)
class ConvertedFile(DataFile):
    copy: ParquetFile

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        return self.copy.read(group, columns)

    def stored_sizes(self) -> tuple[int, ...]:
        return self.copy.stored_sizes()

    @property
    def stored_at(self) -> Location:
        return self.copy.location


def open_converted(
    location: Location, name: str, size: int, rows: Callable[[], Iterator[str]], how: str, folder: Location
) -> ConvertedFile:
    """`how` stands for every option that decides what `rows` yields."""
    stamp = [_VERSION, str(location), size, location.info().mtime_ns, how]
    target = folder / f"{digest_of(json.dumps(stamp).encode())}.parquet"

    def opened() -> ConvertedFile:
        copy = open_parquet(target, name, target.info().size)
        digest = copy.metadata.metadata[b"rows_digest"].decode()
        return ConvertedFile(location, name, size, digest, _SCHEMA, copy.groups, copy, holds_json=True)

    if target.exists():
        with suppress(PackingError):  # a damaged copy is made again
            return opened()
    notice(f"{location} cannot be read in parts, so it is being converted to parquet, once: {target}")
    state = xxhash.xxh3_128()
    with (
        writing_to(folder),
        target.create() as sink,
        pq.ParquetWriter(
            sink, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False, write_page_checksum=True
        ) as writer,
    ):
        for group in _groups(location, rows):
            state.update(b"\n".join(group))
            writer.write_table(pa.table([group], schema=_SCHEMA), row_group_size=len(group))
        writer.add_key_value_metadata({"rows_digest": state.hexdigest()})
    return opened()


def _groups(location: Location, rows: Callable[[], Iterator[str]]) -> Iterator[list[bytes]]:
    group: list[bytes] = []
    held = 0
    try:
        for row in rows():
            group.append(row.encode("utf-8", "surrogatepass"))
            held += len(group[-1])
            if held >= _GROUP_BYTES:
                yield group
                group, held = [], 0
    except (Malformed, UnicodeError, OSError, pa.ArrowException) as error:
        raise PackingError(f"Cannot read {location}: {brief(error)}.") from None
    if group:
        yield group
