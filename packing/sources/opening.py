"""Choosing the reader for a file, by its name and its first bytes."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import charset_normalizer
import pyarrow as pa

from packing.config.schema import SourceConfig
from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.sources.arrow import open_arrow
from packing.sources.base import END_BYTES, DataFile, digest_of, read_ends
from packing.sources.compressed import open_compressed
from packing.sources.converted import delimited_rows, find_dialect, json_lines, json_values, open_converted, plain_text
from packing.sources.lines import open_lines
from packing.sources.parquet import open_parquet
from packing.sources.token_files import open_tokens
from packing.storage.location import Location

_KINDS = {
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "json"),
    **dict.fromkeys(["tsv", "tab"], "tsv"),
    "csv": "csv",
    **dict.fromkeys(["txt", "text", "md"], "text"),
    **dict.fromkeys(["bin", "npy"], "tokens"),
}
_COMPRESSION = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a frame that is skipped
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",  # a level, and then a block or the end
}
UTF8 = "utf-8-sig"
GUESSED = "cp1252"


def kind_of(name: str) -> str | None:
    stem, dot, ending = re.sub(r"\.(gz|gzip|zst|zstd|bz2)$", "", name.lower()).rpartition(".")
    kind = _KINDS.get(ending) if stem and dot else None
    return None if kind == "tokens" and not name.lower().endswith(ending) else kind


@dataclass(frozen=True)
class Opener:
    source: SourceConfig
    scratch: Location  # where converted copies go
    is_header: Callable[[list[str]], bool]
    in_place: bool = True  # whether files of lines may be read where they are
    compressed_in_place: bool = True  # and compressed ones too

    def __call__(self, location: Location, name: str, size: int) -> DataFile:
        kind = kind_of(name)
        if kind in (None, "tokens") and read_ends(location, size)[0].startswith(b"PAR1"):
            kind = "parquet"
        if kind is None:
            endings = ", ".join(f".{ending}" for ending in _KINDS)
            raise PackingError(f"The kind of {location} cannot be told from its name. The known endings are {endings}.")
        if kind == "tokens":
            return open_tokens(location, name, size, self.source)
        if kind in ("parquet", "arrow"):
            return (open_parquet if kind == "parquet" else open_arrow)(location, name, size)
        return self._open_text(location, name, size, kind)

    def _open_text(self, location: Location, name: str, size: int, kind: str) -> DataFile:
        head, tail = read_ends(location, size)
        digest, compression = digest_of(head, tail), compression_of(head)
        if compression:
            try:
                with open_bytes(location, compression) as stream:
                    head, tail = stream.read(END_BYTES), b""
            except (pa.ArrowException, OSError) as error:
                raise PackingError(f"{location} is damaged or cut off: {brief(error)}") from None
        encoding = self.source.encoding or encoding_of(location, head, may_guess=kind != "json")
        if encoding == GUESSED and not self.source.encoding:
            notice(
                f"{location} is not UTF-8. Reading it as Windows-1252; set the source's `encoding` if that is wrong."
            )
        start = codecs.getincrementaldecoder(encoding)("replace").decode(head).removeprefix("\ufeff")
        only_cr = "\r" in start and "\n" not in start
        newline: str | None = None if only_cr else "\n"
        by_line = _is_json_lines(start, name) if kind == "json" else kind == "text" and self.source.text_unit == "line"
        if by_line and self.in_place and encoding == UTF8 and not only_cr:
            if not compression:
                return open_lines(location, name, size, digest, kind == "json")
            if self.compressed_in_place:
                return open_compressed(location, name, size, digest, kind == "json", compression)

        # Line ends inside a cell or a text are data, unless the whole file has been given Windows's.
        windows = start.count("\n") == start.count("\r\n")
        parse: Callable[[TextIO], Iterator[str]]
        if kind == "json":
            how, parse = str(by_line), json_lines if by_line else json_values
        elif kind == "text":
            how, newline = self.source.text_unit, None if windows else newline
            parse = lambda text: plain_text(text, self.source.text_unit)  # noqa: E731
        else:
            dialect = find_dialect(start, "\t" if kind == "tsv" else ",", self.is_header, self.source.quoted)
            how, newline = dialect.key, None if windows else ""
            parse = lambda text: delimited_rows(text, dialect)  # noqa: E731

        def rows() -> Iterator[str]:
            with open_text(location, compression, encoding, newline) as text:
                yield from parse(text)

        return open_converted(location, name, size, rows, f"{digest} {encoding} {how}", self.scratch)


def _is_json_lines(start: str, name: str) -> bool:
    """As against one array, or objects that are spread over several lines."""
    lines = [line.strip() for line in re.split("[\r\n]+", start.strip())]
    if lines[0].startswith("["):
        return False
    if lines[0] == "{" or lines[0].endswith(","):
        return False
    try:
        json.loads(lines[0])
    except (ValueError, RecursionError):
        return "jsonl" in name.lower() or "ndjson" in name.lower() or len(lines) == 1
    return True


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _COMPRESSION.items() if re.match(magic, head)), None)


def open_bytes(location: Location, compression: str | None) -> Any:
    return pa.CompressedInputStream(location.open(), compression) if compression else location.open()


def encoding_of(location: Location, head: bytes, may_guess: bool) -> str:
    """`may_guess`: whether a file with no UTF-8 in it may be taken for what Windows saves.

    Given every encoding, the library misreads Windows-1252, and UTF-8 that has one bad byte or a cut-off character.
    """
    text, used = codecs.utf_8_decode(head, "ignore")
    wide = head.count(0) > 0.15 * len(head)
    western = may_guess and text.isascii() and used == len(head)
    likely = ["utf_16_le", "utf_16_be"] if wide else ["utf_8", *[GUESSED] * western]
    match = charset_normalizer.from_bytes(
        head, steps=64, threshold=0.5, cp_isolation=[*likely, "utf_16", "utf_32"], preemptive_behaviour=False
    ).best()
    if wide and not match:
        raise PackingError(f"{location} has many zero bytes, but is not UTF-16. Set the source's `encoding`.")
    return match.encoding.replace("_", "-") if match and match.encoding != "utf_8" else UTF8


def open_text(location: Location, compression: str | None, encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Bytes that do not decode become lone surrogates, so that they spoil their own row alone."""
    stream = io.BufferedReader(open_bytes(location, compression), 1 << 20)
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
