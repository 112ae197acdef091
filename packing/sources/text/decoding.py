"""From a file's bytes to its text: its compression and its encoding."""

import codecs
import io
import re

import charset_normalizer
import pyarrow as pa

from packing.core.errors import PackingError
from packing.storage.location import Location

UTF8 = "utf-8-sig"  # with or without a byte order mark
WINDOWS_1252 = "cp1252"

_COMPRESSION_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a frame that is skipped
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",  # a level, and then a block or the end
}
_UTF16_ZERO_SHARE = 0.15  # with more zero bytes than this, a file is not in an 8-bit encoding
_BUFFER_BYTES = 1 << 20


def compression_of(head: bytes) -> str | None:
    """Name the compression that a file's first bytes show, whatever its name says."""
    for name, magic in _COMPRESSION_MAGIC.items():
        if re.match(magic, head):
            return name
    return None


def encoding_of(location: Location, head: bytes, may_guess: bool) -> str:
    """Detect the encoding of a file's first bytes. `may_guess` lets one with no UTF-8 in it be Windows-1252.

    charset_normalizer gets only the likely candidates. Given every encoding, it misreads Windows-1252, and UTF-8 that
    has one bad byte or ends inside a character.
    """
    is_wide = head.count(0) > _UTF16_ZERO_SHARE * len(head)
    if is_wide:
        candidates = ["utf_16_le", "utf_16_be"]
    else:
        candidates = ["utf_8"]
        valid_text, bytes_decoded = codecs.utf_8_decode(head, "ignore")
        shows_utf8 = not valid_text.isascii() or bytes_decoded < len(head)
        if may_guess and not shows_utf8:
            candidates.append(WINDOWS_1252)
    candidates += ["utf_16", "utf_32"]  # these two are known by their byte order marks

    match = charset_normalizer.from_bytes(
        head, steps=64, threshold=0.5, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    if match is None and is_wide:
        raise PackingError(f"{location} has many zero bytes, but is not UTF-16. Set the source's `encoding`.")
    if match is None or match.encoding == "utf_8":
        return UTF8
    return match.encoding.replace("_", "-")


def open_decompressed(location: Location, compression: str | None) -> pa.NativeFile:
    if compression is None:
        return location.open()
    return pa.CompressedInputStream(location.open(), compression)


def open_text(location: Location, compression: str | None, encoding: str, newline: str | None) -> io.TextIOWrapper:
    """Open a file as text. Bytes that do not decode become lone surrogates, so that they spoil only their own row."""
    stream = io.BufferedReader(open_decompressed(location, compression), _BUFFER_BYTES)
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline)
