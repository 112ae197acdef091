"""Files of plain text that are one row each, such as Markdown pages. They are read in place."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from packing.core.errors import PackingError, brief
from packing.sources.base import DataFile, Rows, changed_file_error, digest_of
from packing.sources.text.decoding import open_text
from packing.sources.text.lines import line_schema
from packing.sources.text.parsers import parse_plain_text
from packing.storage.location import Location
from packing.storage.retries import is_storage_failure


@dataclass(frozen=True)
class WholeText(DataFile):
    """Its digest is that of its row."""

    compression: str | None
    encoding: str
    newline: str | None  # as `open` takes it

    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        row = _read_row(self.location, self.compression, self.encoding, self.newline)
        if digest_of(row) != self.digest:
            raise changed_file_error(self.location)
        batch = pa.record_batch([pa.array([row], pa.large_binary())], self.schema)
        yield Rows(batch, places=np.arange(1), numbers=np.arange(1))

    def stored_sizes(self) -> tuple[int, ...]:
        return tuple(self.size for _ in self.groups)


def open_whole_text(
    location: Location, name: str, size: int, *, compression: str | None, encoding: str, newline: str | None
) -> WholeText:
    row = _read_row(location, compression, encoding, newline)
    return WholeText(
        location=location,
        name=name,
        size=size,
        digest=digest_of(row),
        schema=line_schema(holds_json=True),
        groups=(1,) if row else (),
        holds_json=True,
        compression=compression,
        encoding=encoding,
        newline=newline,
    )


def _read_row(location: Location, compression: str | None, encoding: str, newline: str | None) -> bytes:
    """Return the file's row as JSON, or nothing if the file is blank."""
    try:
        with open_text(location, compression, encoding, newline) as text:
            row = next(parse_plain_text(text, unit="file"), "")
    except (UnicodeError, OSError, pa.ArrowException) as error:
        if is_storage_failure(error):
            raise
        raise PackingError(f"Cannot read {location}: {brief(error)}.") from None
    return row.encode("utf-8", "surrogatepass")  # bytes that did not decode stay invalid, so the row is bad
