"""A data file as the plan sees it: groups of rows, each read front to back; and those rows as Python dicts."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import xxhash

from packing.core.errors import PackingError
from packing.core.tokens import Problem
from packing.core.user_code import RowFunction
from packing.storage.location import Location
from packing.storage.retries import Retries

MAX_ROW_BYTES = 300_000_000
JSON = "json"  # the one column of a file whose rows are JSON objects
BAD_ROW = b"\0"  # in that column, this byte and a reason stand for a row that could not be read
END_BYTES = 64 << 10
MAX_DEPTH = 100
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep"
Record = dict[str, Any]
_decode = json.JSONDecoder(strict=False).decode  # people leave tabs in strings


class Undecodable(PackingError):
    """What was read is not what the format allows."""


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one group."""

    batch: pa.RecordBatch
    places: np.ndarray  # of each row in its group, in the units of `DataFile.groups`
    numbers: np.ndarray  # of each row in its file


@dataclass(frozen=True)
class DataFile(ABC):
    location: Location
    name: str  # relative to the source
    size: int
    digest: str  # with the name and size, this tells whether the file is the one a run began with
    schema: pa.Schema
    groups: tuple[int, ...]  # the length of each group: in rows, unless the file has to be read to count those
    # Rows of JSON are parsed in the actors, one by one, so no schema is forced on them.
    holds_json: bool = field(default=False, kw_only=True)

    places_are_rows: ClassVar[bool] = True

    @abstractmethod
    def read(self, group: int, columns: list[str]) -> Iterator[Rows]:
        """The group's rows, in batches of bounded size."""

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
        """A row's name in a message. `exact` allows a scan of the file to find it."""
        return f"{self.location}, row {number}"

    def row_number(self, number: int) -> int:
        """The true number of a row, which may take a scan of the file."""
        return number

    def check_ends(self) -> None:
        """For a file whose digest is of its first and last bytes, or is empty."""
        if self.location.size() != self.size or (
            self.digest and digest_of(*read_ends(self.location, self.size)) != self.digest
        ):
            raise PackingError(f"{self.location} has changed since the run began.")

    def stored_sizes(self) -> tuple[int, ...]:
        """A measure of each group's bytes that needs no reading. It depends on the encoding."""
        return self.groups

    def byte_bounds(self, group: int, columns: set[str]) -> tuple[float, float] | None:
        """About the least and the most bytes that these columns' values take, where the file says."""
        return None

    @property
    def stored_at(self) -> Location:
        """What the read tasks open."""
        return self.location


def read_ends(location: Location, size: int) -> tuple[bytes, bytes]:
    """The first and the last bytes of a file. They do not overlap."""
    with location.open() as file:
        head = file.read_at(min(size, END_BYTES), 0)
        rest = min(size - len(head), END_BYTES)
        return head, file.read_at(rest, size - rest) if rest else b""


def digest_of(*parts: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(parts))


def bad_row(reason: str, detail: str) -> str:
    return BAD_ROW.decode().join(["", reason, detail])


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return is_text(kind.storage_type)
    plain = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
    return kind in plain or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def integers(values: pa.Array, null: int = 0) -> np.ndarray:
    """An Arrow array of numbers or flags as int64."""
    values = values.cast(pa.int64(), safe=False)
    if values.null_count:
        values = values.fill_null(null)
    return np.from_dlpack(values) if len(values) else np.zeros(0, np.int64)


class BadRow(Exception):
    def __init__(self, reason: str, detail: str = "") -> None:
        self.problem = Problem(reason, detail[:200])


def records_of(batch: pa.RecordBatch, holds_json: bool, function: RowFunction | None) -> list[Record | Problem]:
    """The rows as dicts, after the row function, which may make several of one."""
    return [record for each in records_by_row(batch, holds_json, function) for record in each]


def records_by_row(
    batch: pa.RecordBatch, holds_json: bool, function: RowFunction | None
) -> list[list[Record | Problem]]:
    records = _as_stored(batch, holds_json)
    if function is None:
        return [[each] for each in records]
    nulls = {} if holds_json else dict.fromkeys(batch.schema.names)
    return [[each] if isinstance(each, Problem) else function(nulls | each) for each in records]


def _as_stored(batch: pa.RecordBatch, holds_json: bool) -> list[Record | Problem]:
    if holds_json:
        return [_attempt(_from_json, raw) for raw in batch[JSON].to_pylist()]
    if _is_utf8(batch):
        return [_attempt(_pruned, row) for row in batch.to_pylist()]
    return [_attempt(lambda one: _pruned(one.to_pylist()[0]), batch.slice(row, 1)) for row in range(len(batch))]


def _is_utf8(batch: pa.RecordBatch) -> bool:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _attempt(convert: Any, raw: Any) -> Record | Problem:
    try:
        return convert(raw)
    except BadRow as bad:
        return bad.problem
    except UnicodeError:
        return Problem("the row is not UTF-8", "if the file has another encoding, set the source's `encoding`")


def _from_json(raw: bytes | None) -> Record:
    if raw and raw.startswith(BAD_ROW):
        raise BadRow(*raw[1:].decode().split("\0")[:2])
    record = parse_json((raw or b"").decode(), "the row")
    if not isinstance(record, dict):
        raise BadRow("the row is not a JSON object")
    return record


def parse_json(text: str, what: str) -> Any:
    try:
        value = _decode(text)
    except RecursionError:
        raise BadRow(f"{what} {_TOO_DEEP}") from None
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON", str(error)) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise BadRow(f"{what} {_TOO_DEEP}")
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BadRow(f"{what} has half of a surrogate pair") from None
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def _pruned(value: Any) -> Any:
    """Leave out nulls: Arrow gives a struct every field that any row has, so they are not the row's own."""
    kind = type(value)
    if kind is dict:
        return {key: each if type(each) is str else _pruned(each) for key, each in value.items() if each is not None}
    if kind is list:
        if value and type(value[0]) is tuple:  # an Arrow map
            return _pruned(dict(value))
        return [_pruned(each) for each in value]
    if kind is bytes:
        with suppress(UnicodeDecodeError):  # a row function may want bytes that are no text
            return value.decode()
    return value
