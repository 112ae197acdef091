"""From a file's bytes to its text: its compression and its encoding."""

import codecs
import io
import json
import re

import pyarrow as pa

from packing.core.errors import Ambiguous
from packing.sources.base import END_BYTES
from packing.storage.location import Location

UTF8 = "utf-8-sig"  # with or without a byte order mark

_COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a frame that is skipped
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",  # a level, and then a block or the end
}
_MAX_ZERO_SHARE = 0.03  # UTF-16 has a zero byte in every space, and other text has none but strays
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED_NON_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")
_BUFFER_BYTES = 1 << 20


def compression_of(head: bytes) -> str | None:
    """Name the compression that a file's first bytes show, whatever its name says."""
    for name, magic in _COMPRESSION_MAGIC.items():
        if re.match(magic, head):
            return name
    return None


def unicode_encoding_of(head: bytes) -> str:
    """Return UTF-16 or UTF-32 if a file's first bytes show it, by a byte order mark or by zeros, and else UTF-8."""
    encoding = json.detect_encoding(head)
    return UTF8 if encoding == "utf-8" else encoding


def why_not_utf8(head: bytes) -> str | None:
    """Say what shows that a file's first bytes are in another encoding. A few bad bytes spoil only their own rows."""
    if head.count(0) > 1 + _MAX_ZERO_SHARE * len(head):
        return "it has many zero bytes, as UTF-16 does"
    text = _as_utf8(head)
    bad_bytes = _UNDECODED.findall(text)
    if not bad_bytes or len(bad_bytes) <= len(_DECODED_NON_ASCII.findall(text)):
        return None
    line = text.count("\n", 0, text.index(bad_bytes[0])) + 1
    return f"line {line} has the byte {bad_bytes[0].encode('utf-8', 'surrogateescape')[0]:#x}"


def refuse_other_encoding(location: Location, head: bytes, encoding: str) -> None:
    """Raise if a file is plainly Unicode, though its source's `encoding` is a code page."""
    if codecs.lookup(encoding).name.startswith("utf"):
        return
    text = _as_utf8(head)
    is_utf8 = not text.isascii() and not _UNDECODED.search(text)
    if is_utf8 or unicode_encoding_of(head) != UTF8:
        raise Ambiguous(
            f"{location} is {'UTF-8' if is_utf8 else 'UTF-16 or UTF-32'}, but its source's `encoding` is {encoding}. "
            "List it as a source of its own, without that key."
        )


def _as_utf8(head: bytes) -> str:
    """Decode a file's first bytes, with a lone surrogate for each bad one."""
    is_whole_file = len(head) < END_BYTES  # otherwise it may end inside a character
    text, _ = codecs.utf_8_decode(head, "surrogateescape", is_whole_file)
    return text


def open_decompressed(location: Location, compression: str | None) -> pa.NativeFile:
    if compression is None:
        return location.open()
    return pa.CompressedInputStream(location.open(), compression)


def open_text(location: Location, compression: str | None, encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Open a file as text. Bytes that do not decode become lone surrogates, so that they spoil only their own row."""
    if codecs.lookup(encoding).name == "utf-8":
        encoding = UTF8
    stream = io.BufferedReader(open_decompressed(location, compression), _BUFFER_BYTES)
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline)
