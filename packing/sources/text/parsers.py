"""Cutting JSON and plain text into rows, for conversion. Each parser yields the JSON text of one row at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TextIO

from packing.sources import base

_READ_CHARS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_LONGEST_TOKEN = 16  # a JSON error this near the buffer's end may be a literal or an escape that the buffer cuts


class Malformed(Exception):
    """A fault after which the rest of the file cannot be read."""


def parse_json_lines(text: TextIO) -> Iterator[str]:
    return (line for line in _read_lines(text) if line.strip())


def parse_plain_text(text: TextIO, unit: str) -> Iterator[str]:
    """Yield a row with the column "text" for each `unit` that is not blank: "line", "paragraph" or "file"."""
    documents: Iterable[str]
    if unit == "file":
        documents = [text.read(base.MAX_ROW_BYTES + 1)]
    elif unit == "paragraph":
        runs_of_lines = groupby(_read_lines(text), key=lambda line: bool(line.strip()))
        documents = ("\n".join(lines) for _, lines in runs_of_lines)
    else:
        documents = _read_lines(text)
    for document in documents:
        if document.strip():
            yield json.dumps({"text": document}, ensure_ascii=False)


def parse_json_values(text: TextIO) -> Iterator[str]:
    """Yield the items of a JSON array, or values that follow each other over any number of lines.

    Only a buffer is held, never the whole array.
    """
    decoder = json.JSONDecoder(strict=False)
    buffer = ""
    position = 0  # in the buffer
    first_line = 1  # the file's line on which the buffer begins
    row = 0
    in_array = False
    file_ended = False
    while True:
        separators = _BETWEEN_VALUES.match(buffer, position)
        assert separators  # it may be empty
        position = separators.end()
        bracket = "]" if in_array else "["
        if buffer.startswith(bracket, position):
            in_array = not in_array
            position += 1
            continue

        try:
            _, value_end = decoder.raw_decode(buffer, position)
        except RecursionError:
            raise Malformed(f"row {row} is nested too deeply") from None
        except json.JSONDecodeError as error:
            unparsed = len(buffer) - position
            if file_ended and unparsed == 0:
                if in_array:
                    raise Malformed(f"it is cut off after {row} rows: its array is never closed") from None
                return
            may_go_on = error.pos > len(buffer) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
            if file_ended or not may_go_on:
                line = first_line + error.lineno - 1
                raise Malformed(f"row {row} is not valid JSON: {error.msg}, on line {line}") from None
            if unparsed > base.MAX_ROW_BYTES:
                raise Malformed(f"row {row} is over the limit of {base.MAX_ROW_BYTES:,} bytes") from None

            more = text.read(max(_READ_CHARS, unparsed))  # doubling, so that a long row is parsed only a few times
            file_ended = not more
            first_line += buffer.count("\n", 0, position)
            buffer = buffer[position:] + more
            position = 0
        else:
            yield buffer[position:value_end]
            position = value_end
            row += 1


def _read_lines(text: TextIO) -> Iterator[str]:
    """Yield every line without its end. One over the limit is cut just past it, so that it is refused as a row."""
    while line := text.readline(base.MAX_ROW_BYTES + 1):
        discarded = line
        while discarded and not discarded.endswith("\n"):
            discarded = text.readline(_READ_CHARS)
        yield line.removeprefix("\ufeff").rstrip("\r\n")
