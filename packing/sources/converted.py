"""Files that cannot be split, such as JSON arrays and CSV: each is converted once to parquet."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.sources import base
from packing.sources.base import JSON, DataFile, Rows, digest_of
from packing.sources.parquet import ParquetFile, open_parquet
from packing.storage.location import Location, writing_to

_VERSION = 1
_GROUP_BYTES = 8 << 20
_SCHEMA = pa.schema({JSON: pa.large_binary()})
_READ_CHARS = 1 << 20
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_TITLE_ROWS = 30  # how far down the header may be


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


class Malformed(Exception):
    """A fault after which the rest of the file cannot be read."""


def lines(text: TextIO) -> Iterator[str]:
    """Every line without its end. One over the limit is cut just past it, so that it is refused as a row."""
    while line := text.readline(base.MAX_ROW_BYTES + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(_READ_CHARS)
        yield line.removeprefix("\ufeff").rstrip("\r\n")


def json_lines(text: TextIO) -> Iterator[str]:
    return (line for line in lines(text) if line.strip())


def plain_text(text: TextIO, unit: str) -> Iterator[str]:
    if unit == "file":
        documents: Iterator[str] = iter([text.read(base.MAX_ROW_BYTES + 1)])
    elif unit == "paragraph":
        documents = ("\n".join(run) for _, run in groupby(lines(text), lambda line: bool(line.strip())))
    else:
        documents = lines(text)
    return (json.dumps({"text": each}, ensure_ascii=False) for each in documents if each.strip())


def json_values(text: TextIO) -> Iterator[str]:
    """The items of one array, or values that follow each other over any number of lines."""
    decode = json.JSONDecoder(strict=False).raw_decode
    buffer, at, row, line = "", 0, 0, 1
    in_array = ended = False
    while True:
        at = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        try:
            _, stop = decode(buffer, at)
        except RecursionError:
            raise Malformed(f"row {row} is nested too deeply") from None
        except json.JSONDecodeError as error:
            if ended and at == len(buffer):
                if in_array:
                    raise Malformed(f"it is cut off after {row} rows: its array is never closed") from None
                return
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if ended or not cut_short:
                raise Malformed(
                    f"row {row} is not valid JSON: {error.msg}, on line {line + error.lineno - 1}"
                ) from None
            if len(buffer) - at > base.MAX_ROW_BYTES:
                raise Malformed(f"row {row} is over the limit of {base.MAX_ROW_BYTES:,} bytes") from None
            more = text.read(max(_READ_CHARS, len(buffer) - at))
            line += buffer.count("\n", 0, at)
            buffer, at, ended = buffer[at:] + more, 0, not more
            continue
        yield buffer[at:stop]
        at, row = stop, row + 1


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    spaced: bool  # a space follows each delimiter
    header_row: int
    doubtful: bool = False  # nothing shows that its quotes enclose cells, and are not just text

    @property
    def key(self) -> str:
        """Part of the name of a converted copy."""
        delimiter = self.delimiter.replace("\t", "\\t")
        rest = (
            f"quoted={self.quoted}, spaced={self.spaced}, header_row={self.header_row}" + ", doubtful" * self.doubtful
        )
        return f"Dialect(delimiter='{delimiter}', {rest})"

    def reader(self, text: TextIO) -> Any:
        csv.field_size_limit(base.MAX_ROW_BYTES)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(text, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.spaced, strict=True)


def find_dialect(head: str, usual: str, is_header: Callable[[list[str]], bool], quotes: bool | None) -> Dialect:
    """The reading of `head` that finds a header, with the most columns and the fewest rows that do not fit it."""
    scored = []
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        unknown = quotes is None and delimiter == "\t"  # tab-separated files often quote nothing
        for quoted in (True, False) if unknown else (quotes is not False,):
            records, broken = _records(head, Dialect(delimiter, quoted, False, 0))
            filled = [row for row, record in enumerate(records) if any(record)]
            if not filled:
                continue
            named = [row for row in filled[:_TITLE_ROWS] if is_header([cell.strip() for cell in records[row]])]
            common = Counter(len(records[row]) for row in filled).most_common(1)[0][0]
            row = next((row for row in named or filled if len(records[row]) == common), (named or filled)[0])
            header = records[row]
            spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
            misfits = broken + sum(any(record[len(header) :]) for record in records[row:])
            doubtful = unknown and quoted and not (len(header) == 1 and '""' in head)
            dialect = Dialect(delimiter, quoted, spaced, row, doubtful)
            scored.append(((bool(named), len(header), quoted or not broken, -misfits), dialect))
    return max(scored, key=lambda each: each[0])[1] if scored else Dialect(usual, True, False, 0)


def _records(head: str, dialect: Dialect) -> tuple[list[list[str]], bool]:
    records: list[list[str]] = []
    try:
        records.extend(dialect.reader(io.StringIO(head, newline="")))
    except csv.Error as error:
        return records, "end of data" not in str(error)  # the head may stop inside a cell
    return records, False


def _could_be_rows(record: list[str], width: int) -> bool:
    """Whether it takes several lines, each with as many cells as the header."""
    filled = [line for line in "\t".join(record).split("\n") if line.strip()]
    return len(filled) > 1 and all(line.count("\t") == width - 1 for line in filled)


def delimited_rows(text: TextIO, dialect: Dialect) -> Iterator[str]:
    reader = dialect.reader(text)
    header: list[str] = []
    try:
        for row, record in enumerate(reader):
            if row == dialect.header_row:
                header = [cell.strip() for cell in record]
                if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                    raise Malformed(f"two columns are named '{twice[0]}'")
            elif row < dialect.header_row or not any(cell.strip() for cell in record):
                continue
            elif dialect.doubtful and _could_be_rows(record, len(header)):
                raise Malformed(
                    f"the quotes that close on line {reader.line_num} may enclose one cell, or be text in several "
                    "rows. Set the source's `quoted` to true for the first, or to false"
                )
            elif any(record[len(header) :]):
                yield base.bad_row(
                    "the row has more cells than the header", f"line {reader.line_num}; is a cell unquoted?"
                )
            elif len(header) == 1 or record != header:  # files that were joined repeat their header
                yield json.dumps(
                    {name: cell for name, cell in zip(header, record, strict=False) if name}, ensure_ascii=False
                )
    except csv.Error as error:
        raise Malformed(f"its quotes do not pair up by line {reader.line_num} ({error})") from None
