"""From a file's bytes to text: compression and character encoding."""

import codecs
import io
import re
from typing import Any

import pyarrow as pa

from packing.storage import Location

_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2"}
_MARKS = {  # UTF-32's first: one of them begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
UTF8 = "utf-8-sig"
GUESSED = "cp1252"


def compression_of(head: bytes) -> str | None:
    return next((name for magic, name in _COMPRESSION.items() if head.startswith(magic)), None)


def open_bytes(location: Location, compression: str | None) -> Any:
    return pa.CompressedInputStream(location.open(), compression) if compression else location.open()


def encoding_of(head: bytes, may_guess: bool) -> str:
    """`may_guess`: whether a file with no UTF-8 in it is taken for what Windows saves."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    for name, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high.count(0) > 0.3 * len(high) > 0:
            return name
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    broken = len(re.findall("[\udc80-\udcff]", text))
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    # Western text has few accents. Many stray bytes mean another script, whose encoding must be named.
    return GUESSED if may_guess and 0 < broken == beyond_ascii < 0.2 * len(text) else UTF8


def open_text(location: Location, compression: str | None, encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Bytes that do not decode become lone surrogates, so that they spoil their own row alone."""
    stream = io.BufferedReader(open_bytes(location, compression), 1 << 20)
    return io.TextIOWrapper(stream, encoding, "surrogateescape", newline)
