"""`DataFile`: what every kind of data file offers the stream.

A file is divided into groups, such as parquet's row groups. A group is the unit of shuffling, and is read front to
back. Its length is counted in places. A place is a row where the file says how many rows it has. Elsewhere it is a
byte or a token, so that nothing has to be counted before training starts.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa
import xxhash

from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.storage.retries import Retries

MAX_ROW_BYTES = 300_000_000
END_BYTES = 64 << 10  # how much of each end of a file `read_ends` reads


class Undecodable(PackingError):
    """The bytes that were read are not what the file's format allows."""


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one group."""

    batch: pa.RecordBatch
    places: np.ndarray  # [rows] where each row begins in its group
    numbers: np.ndarray  # [rows] each row's number in its file, or `number_from_offset` where that is not known


@dataclass(frozen=True)
class DataFile(ABC):
    """An opened file. It holds no handle and no rows, so it is cheap to send to another process."""

    location: Location
    name: str  # relative to the source's folder
    size: int  # in bytes
    digest: str  # with the name and size, this tells whether the file is the one a run began with
    schema: pa.Schema
    groups: tuple[int, ...]  # the length of each group, in places
    # Each row is a JSON object in one column. The actors parse them one by one, so no schema is forced on them.
    holds_json: bool = field(default=False, kw_only=True)

    places_are_rows: ClassVar[bool] = True

    @abstractmethod
    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        """Yield the group's rows, in batches of bounded size."""

    def read_with_retries(self, group: int, columns: list[str]) -> Iterator[Rows]:
        """Yield the same rows as `read`. After a failure, start the group again and skip the rows already yielded."""
        retries = Retries()
        rows_yielded = 0
        while True:
            rows_read = 0
            try:
                for rows in self.read(group, columns):
                    repeated = rows_yielded - rows_read
                    rows_read += len(rows.places)
                    if rows_read > rows_yielded:
                        rows_yielded = rows_read
                        retries = Retries()  # only failures with no progress between them add up
                        yield Rows(rows.batch.slice(repeated), rows.places[repeated:], rows.numbers[repeated:])
                return
            except (OSError, Undecodable) as error:
                if not retries.should_retry(error):
                    raise
                retries.pause(error)

    def where(self, number: int, exact: bool = False) -> str:
        """Name a row, given its entry in `Rows.numbers`, for a message. `exact` allows a scan of the file."""
        return f"{self.location}, row {number}"

    def row_number(self, number: int) -> int:
        """Return a row's true number, given its entry in `Rows.numbers`. That may take a scan of the file."""
        return number

    def check_unchanged(self) -> None:
        """Raise if the file has been replaced. For a file whose digest is that of `read_ends`, or is empty."""
        if self.location.size() != self.size:
            raise changed_file_error(self.location)
        if self.digest and digest_of(*read_ends(self.location, self.size)) != self.digest:
            raise changed_file_error(self.location)

    def stored_sizes(self) -> tuple[int, ...]:
        """Return a measure of each group's bytes that needs no reading. It depends on how the file is encoded."""
        return self.groups

    def byte_bounds(self, group: int, columns: set[str]) -> tuple[float, float] | None:
        """Return about the least and the most bytes that these columns take in a group, if the file says."""
        return None

    @property
    def stored_at(self) -> Location:
        """The file that `read` opens, which may be a converted copy."""
        return self.location


def changed_file_error(location: Location) -> PackingError:
    return PackingError(f"{location} has changed since the run began.")


def read_ends(location: Location, size: int) -> tuple[bytes, bytes]:
    """Return the first and the last bytes of a file. They do not overlap."""
    with location.open() as file:
        head = file.read_at(min(size, END_BYTES), 0)
        tail_size = min(size - len(head), END_BYTES)
        tail = file.read_at(tail_size, size - tail_size) if tail_size else b""
    return head, tail


def digest_of(*parts: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(parts))


def split_evenly(places: int, group_places: int) -> tuple[int, ...]:
    """Return the lengths of nearly equal groups, each of at least `group_places` unless there is only one."""
    count = max(1, places // group_places)
    return tuple(places * (group + 1) // count - places * group // count for group in range(count))


def number_from_offset(byte_offsets: np.ndarray) -> np.ndarray:
    """Number rows whose predecessors have not been counted. Such a number is negative, and tells the row's offset."""
    return -1 - byte_offsets


def offset_from_number(number: int) -> int:
    """Undo `number_from_offset` for one row."""
    return -1 - number
