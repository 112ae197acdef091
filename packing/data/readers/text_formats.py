"""Streaming the rows of text files that cannot be split. Each yields the text of JSON objects."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import TextIO

from packing.data.readers import base

_READ_CHARS = 1 << 20
_BETWEEN = re.compile(r"[\s,\ufeff]*")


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
