"""Choosing the reader for a file, by its name and its first bytes."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from typing import TextIO

import pyarrow as pa

from packing.config.data import SourceConfig
from packing.core.console import notice
from packing.core.errors import Ambiguous, PackingError, brief
from packing.sources import parquet
from packing.sources.arrow import open_arrow
from packing.sources.base import END_BYTES, DataFile, digest_of, read_ends
from packing.sources.text.compressed import open_compressed
from packing.sources.text.converted import open_converted
from packing.sources.text.decoding import (
    UTF8,
    compression_of,
    open_decompressed,
    open_text,
    refuse_other_encoding,
    unicode_encoding_of,
    why_not_utf8,
)
from packing.sources.text.delimited import IsHeader, find_dialect, parse_delimited
from packing.sources.text.lines import open_lines
from packing.sources.text.parsers import parse_json_lines, parse_json_values, parse_plain_text
from packing.sources.text.whole import open_whole_text
from packing.sources.token_files import open_tokens
from packing.storage.location import Location
from packing.storage.retries import is_storage_failure
from packing.storage.scratch import scratch_folder

_KIND_BY_ENDING = {
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "jsonl": "json",
    "ndjson": "json",
    "json": "json",
    "tsv": "tsv",
    "tab": "tsv",
    "csv": "csv",
    "txt": "text",
    "text": "text",
    "md": "text",
    "bin": "tokens",
    "npy": "tokens",
}
_COMPRESSED_ENDING = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")


def kind_of(name: str) -> str | None:
    """Return the kind of data that a file's name stands for, or None if it stands for none."""
    name = name.lower()
    plain_name = _COMPRESSED_ENDING.sub("", name)
    stem, _, ending = plain_name.rpartition(".")
    if not stem:
        return None
    kind = _KIND_BY_ENDING.get(ending)
    if kind == "tokens" and plain_name != name:
        return None  # token files need random access, which compression rules out
    return kind


@dataclass(frozen=True)
class _Parser:
    """How a text file is cut into rows when it is converted."""

    parse: Callable[[TextIO], Iterator[str]]
    newline: str | None  # as `open` takes it
    recipe: str  # stands for this parser and its options in the name of the copy


@dataclass(frozen=True)
class Opener:
    """Opens the files of one source."""

    source: SourceConfig
    cache_dir: str | None  # where converted copies are kept. Without it they last as long as this process.
    is_header: IsHeader
    in_place: bool = True  # whether files of lines may be read where they are, and not converted
    compressed_in_place: bool = True  # the same for compressed ones, which also need `in_place`
    assumed_encoding: str | None = None  # see `Conventions` for these two
    markdown_unit: str = "file"

    def __call__(self, location: Location, name: str, size: int) -> DataFile:
        kind = kind_of(name)
        if kind in (None, "tokens"):  # some tools give parquet no ending, or ".bin"
            head, _ = read_ends(location, size)
            if head.startswith(parquet.MAGIC):
                kind = "parquet"

        if kind is None:
            endings = ", ".join(f".{ending}" for ending in _KIND_BY_ENDING)
            raise PackingError(f"The kind of {location} cannot be told from its name. The known endings are {endings}.")
        if kind == "parquet":
            return parquet.open_parquet(location, name, size)
        if kind == "arrow":
            return open_arrow(location, name, size)
        if kind == "tokens":
            return open_tokens(location, name, size, self.source.token_dtype, self.source.eos_token_id)
        return self._open_text_file(location, name, size, kind)

    def _open_text_file(self, location: Location, name: str, size: int, kind: str) -> DataFile:
        """Read UTF-8 with a row on each line in place, and convert anything else."""
        head, tail = read_ends(location, size)
        digest = digest_of(head, tail)
        compression = compression_of(head)
        if compression:
            head = _decompressed_head(location, compression)
        encoding = self._choose_encoding(location, head, kind)
        # An incremental decoder, because the head may end inside a character.
        head_text = codecs.getincrementaldecoder(encoding)("replace").decode(head).removeprefix("\ufeff")

        unit = self._text_unit(name)
        has_row_per_line = kind == "text" and unit == "line"
        if kind == "json":
            has_row_per_line = _is_json_lines(head_text, name)
        if has_row_per_line and self.in_place and encoding == UTF8 and not _ends_lines_with_cr(head_text):
            holds_json = kind == "json"
            if not compression:
                return open_lines(location, name, size, digest, holds_json)
            if self.compressed_in_place:
                return open_compressed(location, name, size, digest, holds_json, compression)

        parser = self._choose_parser(kind, head_text, has_row_per_line, unit)
        if kind == "text" and unit == "file":
            return open_whole_text(
                location, name, size, compression=compression, encoding=encoding, newline=parser.newline
            )

        def read_rows() -> Iterator[str]:
            with open_text(location, compression, encoding, parser.newline) as text:
                yield from parser.parse(text)

        recipe = f"{digest} {encoding} {parser.recipe}"
        folder = scratch_folder(self.cache_dir) / "converted"
        return open_converted(location, name, size, read_rows=read_rows, recipe=recipe, folder=folder)

    def _text_unit(self, name: str) -> str:
        """Return what a row of a plain text file is."""
        if self.source.text_unit != "auto":
            return self.source.text_unit
        is_markdown = _COMPRESSED_ENDING.sub("", name.lower()).endswith(".md")
        return self.markdown_unit if is_markdown else "line"

    def _choose_encoding(self, location: Location, head: bytes, kind: str) -> str:
        if self.source.encoding:
            if not self.assumed_encoding:
                refuse_other_encoding(location, head, self.source.encoding)
            return self.source.encoding
        encoding = unicode_encoding_of(head)
        if encoding != UTF8 or kind == "json":  # JSON is always Unicode, so a row that is not is a bad row
            return encoding
        reason = why_not_utf8(head)
        if reason is None:
            return UTF8
        if self.assumed_encoding:
            notice(
                f"{location} is not UTF-8. Reading it as {self.assumed_encoding}, as this stream has from its start."
            )
            return self.assumed_encoding
        raise Ambiguous(
            f"{location} is not UTF-8: {reason}. Set the source's `encoding`, such as to cp1252 (Western Europe), "
            "cp1250 (Central Europe), cp1251 (Cyrillic), cp1254 (Turkish), gb18030, cp932 (Japanese) or utf-16-le."
        )

    def _choose_parser(self, kind: str, head_text: str, has_row_per_line: bool, unit: str) -> _Parser:
        # `newline=None` turns every line end into "\n". Otherwise a carriage return inside a cell or a text is data.
        only_cr = _ends_lines_with_cr(head_text)
        only_crlf = head_text.count("\n") == head_text.count("\r\n")  # as Windows saves a whole file

        if kind == "json":
            newline = None if only_cr else "\n"
            if has_row_per_line:
                return _Parser(parse_json_lines, newline, recipe="json lines")
            return _Parser(parse_json_values, newline, recipe="json values")

        if kind == "text":
            newline = None if only_cr or only_crlf else "\n"
            return _Parser(partial(parse_plain_text, unit=unit), newline, recipe=unit)

        usual_delimiter = "\t" if kind == "tsv" else ","
        dialect = find_dialect(head_text, usual_delimiter, self.is_header, self.source.quoted)
        newline = None if only_cr or only_crlf else ""
        return _Parser(partial(parse_delimited, dialect=dialect), newline, recipe=json.dumps(astuple(dialect)))


def _decompressed_head(location: Location, compression: str) -> bytes:
    try:
        with open_decompressed(location, compression) as stream:
            return stream.read(END_BYTES)
    except (pa.ArrowException, OSError) as error:
        if is_storage_failure(error):
            raise
        raise PackingError(f"{location} is damaged or cut off: {brief(error)}") from None


def _ends_lines_with_cr(text: str) -> bool:
    """Return whether the lines end in a bare carriage return, as old Mac programs write them."""
    return "\r" in text and "\n" not in text


def _is_json_lines(head_text: str, name: str) -> bool:
    """Return whether a file has one JSON value a line, and not one array or objects that take several lines each."""
    lines = re.split("[\r\n]+", head_text.strip())
    first_line = lines[0].strip()
    if first_line.startswith("[") or first_line == "{" or first_line.endswith(","):
        return False
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        # It may be a bad row, or one that is longer than the head.
        return "jsonl" in name.lower() or "ndjson" in name.lower() or len(lines) == 1
    return True
