"""Which of a call's columns an objective function gets. Nobody has listed them, so it gets all that hold numbers."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from packing.core.columns import RESERVED_COLUMN_NAMES
from packing.core.errors import PackingError
from packing.core.tokens import IGNORE
from packing.formats.base import FileFormat
from packing.sources.in_memory import AlikeRows, name_row


def number_columns(rows: AlikeRows, columns: Iterable[str], file_format: FileFormat) -> list[str]:
    """Name those columns that hold a number, or in token rows a number for each token or each target."""
    unreserved = (column for column in columns if column not in RESERVED_COLUMN_NAMES)
    return [column for column in unreserved if _holds_numbers(rows, column, file_format)]


def _holds_numbers(rows: AlikeRows, column: str, file_format: FileFormat) -> bool:
    first = rows.first_cell(column)
    if not isinstance(first, list | tuple):
        return isinstance(first, Real)
    if not file_format.kind.tokenized or not all(isinstance(item, Real) for item in first):
        return False
    labels_column = file_format.columns.get("labels", file_format.columns["input_ids"])
    if len(first) == _length(rows.first_cell(labels_column)):
        return True
    # Answers are short, so in one row any other list may have as many values as there are targets.
    pairs = zip(rows.cells(column), rows.cells(labels_column), strict=True)
    return all(_length(cell) == _count_targets(labels) for cell, labels in pairs)


def _length(cell: Any) -> int | None:
    return len(cell) if isinstance(cell, list | tuple) else None


def _count_targets(labels: Any) -> int | None:
    if not isinstance(labels, list | tuple):  # reading the row will refuse it
        return None
    predicted = labels[1:]
    return len(predicted) - predicted.count(IGNORE)


def refuse_lacking_columns(parts: Sequence[AlikeRows], formats: Sequence[FileFormat]) -> None:
    """Refuse a row that lacks a column which the function gets of other rows. It would get 0 in its place."""
    all_kept = dict.fromkeys(column for file_format in formats for column in file_format.kept)
    for part, file_format in zip(parts, formats, strict=True):
        for column in all_kept:
            if column not in file_format.kept:
                raise PackingError(
                    f"{name_row(part.numbers[0])} has no numbers in '{column}', unlike other rows. Give it some, or "
                    "list the column in the call's `ignore_columns` if the objective does not read it."
                )
