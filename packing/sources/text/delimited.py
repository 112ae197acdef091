"""CSV and TSV: finding a file's delimiter, quoting and header, and then cutting it into rows."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

from packing.sources import base
from packing.sources.records import bad_row_marker
from packing.sources.text.parsers import Malformed

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30  # how far down the header may be

IsHeader = Callable[[list[str]], bool]  # whether some row format fits these column names


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool  # double quotes enclose cells, and are not just text
    spaced: bool = False  # a space follows each delimiter
    header_row: int = 0  # the rows above it are titles
    quoting_is_guessed: bool = False  # neither the config nor the file shows that `quoted` is right

    def reader(self, text: TextIO) -> Any:
        csv.field_size_limit(base.MAX_ROW_BYTES)
        return csv.reader(
            text,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=True,
        )


class _Score(NamedTuple):
    """How well a dialect reads a file. Higher is better, and an earlier field outweighs all later ones."""

    has_known_header: bool
    column_count: int
    is_quoted_or_parses: bool
    minus_misfits: int  # a misfit is a row with more cells than the header, or a failure to parse


def find_dialect(head: str, usual_delimiter: str, is_header: IsHeader, quoted: bool | None) -> Dialect:
    """Try each delimiter and way of quoting on the file's first characters, and return the one that reads best.

    `quoted` is the source's setting. Of equals, the usual delimiter and then quoting come first.
    """
    candidates: list[tuple[_Score, Dialect]] = []
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        quoting_is_open = quoted is None and delimiter == "\t"  # tab-separated files often quote nothing
        if quoting_is_open:
            quotings = [True, False]
        elif quoted is None:
            quotings = [True]
        else:
            quotings = [quoted]
        for quoting in quotings:
            candidate = _try_dialect(head, delimiter, quoting, quoting_is_open, is_header)
            if candidate is not None:
                candidates.append(candidate)
    if not candidates:
        return Dialect(usual_delimiter, quoted=True)
    _, best = max(candidates, key=lambda candidate: candidate[0])
    return best


def parse_delimited(text: TextIO, dialect: Dialect) -> Iterator[str]:
    """Yield each row below the header as a JSON object. Empty rows, and columns with no name, are left out."""
    reader = dialect.reader(text)
    header: list[str] = []
    try:
        for row, cells in enumerate(reader):
            if row == dialect.header_row:
                header = _column_names(cells)
                continue
            if row < dialect.header_row or not any(cell.strip() for cell in cells):
                continue
            if dialect.quoting_is_guessed and _could_be_several_rows(cells, len(header)):
                raise Malformed(
                    f"the quotes that close on line {reader.line_num} may enclose one cell, or be text in several "
                    "rows. Set the source's `quoted` to true for the first, or to false for the second"
                )
            if _has_extra_cells(cells, header):
                detail = f"line {reader.line_num}; is a cell unquoted?"
                yield bad_row_marker("the row has more cells than the header", detail)
                continue
            # Files that were joined repeat their header. With only one column, such a row may well be data.
            if len(header) != 1 and cells == header:
                continue
            record = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            yield json.dumps(record, ensure_ascii=False)
    except csv.Error as error:
        raise Malformed(f"its quotes do not pair up by line {reader.line_num} ({error})") from None


def _try_dialect(
    head: str, delimiter: str, quoted: bool, quoting_is_open: bool, is_header: IsHeader
) -> tuple[_Score, Dialect] | None:
    """Find the header under one delimiter and way of quoting. Return None if that reads no cell at all."""
    rows: list[list[str]] = []
    is_broken = False
    try:
        for cells in Dialect(delimiter, quoted).reader(io.StringIO(head, newline="")):
            rows.append(cells)
    except csv.Error as error:
        is_broken = "end of data" not in str(error)  # the head may well stop inside a quoted cell

    filled_rows = [row for row, cells in enumerate(rows) if any(cells)]
    if not filled_rows:
        return None

    # The header is the first row that is as wide as most rows, and if possible one with names that a format knows.
    known_headers = [row for row in filled_rows[:_MAX_TITLE_ROWS] if is_header([cell.strip() for cell in rows[row]])]
    possible_headers = known_headers or filled_rows
    usual_width, _ = Counter(len(rows[row]) for row in filled_rows).most_common(1)[0]
    header_row = next((row for row in possible_headers if len(rows[row]) == usual_width), possible_headers[0])
    header = rows[header_row]

    shows_quoting = len(header) == 1 and '""' in head  # only a writer that quotes cells doubles a quote
    dialect = Dialect(
        delimiter=delimiter,
        quoted=quoted,
        spaced=len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]),
        header_row=header_row,
        quoting_is_guessed=quoting_is_open and quoted and not shows_quoting,
    )
    misfits = int(is_broken) + sum(_has_extra_cells(cells, header) for cells in rows[header_row:])
    score = _Score(
        has_known_header=bool(known_headers),
        column_count=len(header),
        is_quoted_or_parses=quoted or not is_broken,
        minus_misfits=-misfits,
    )
    return score, dialect


def _column_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise Malformed(f"two columns are named '{name}'")
    return names


def _has_extra_cells(cells: list[str], header: list[str]) -> bool:
    return any(cells[len(header) :])


def _could_be_several_rows(cells: list[str], width: int) -> bool:
    """Return whether a tab-separated row takes several lines, each with as many cells as the header."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines)
