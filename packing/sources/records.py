"""Turning Arrow rows into Python dicts. A row that cannot be turned into one becomes a `Problem`."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import pyarrow as pa

from packing.core.problems import Problem
from packing.core.user_code import RowFunction

Record = dict[str, Any]

JSON_COLUMN = "json"  # the one column of a file whose rows are JSON objects
_SEPARATOR = "\0"  # no JSON begins with it, so in that column it marks what `bad_row_marker` made
_MAX_DEPTH = 100
_TOO_DEEP = f"is nested over {_MAX_DEPTH} levels deep"
_JSON_DECODER = json.JSONDecoder(strict=False)  # people leave tabs in strings

StoredRow = TypeVar("StoredRow")


class BadRow(Exception):
    """One row cannot be used. `data.bad_rows` decides whether it is skipped or stops the run."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.problem = Problem(reason, detail[:200])


def bad_row_marker(reason: str, detail: str) -> str:
    """Return the text that stands in `JSON_COLUMN` for a row which could not be converted."""
    return f"{_SEPARATOR}{reason}{_SEPARATOR}{detail}"


def records_by_row(
    batch: pa.RecordBatch, holds_json: bool, function: RowFunction | None
) -> list[list[Record | Problem]]:
    """Return each row's records: exactly one, or as many as the row function makes of it."""
    records = _stored_records(batch, holds_json)
    if function is None:
        return [[record] for record in records]
    # A row function sees every column of a table, also those that are null in its row.
    null_columns = {} if holds_json else dict.fromkeys(batch.schema.names)
    return [[record] if isinstance(record, Problem) else function(null_columns | record) for record in records]


def parse_json(text: str, what: str) -> Any:
    """Parse JSON, or raise a `BadRow` whose reason begins with `what`."""
    try:
        value = _JSON_DECODER.decode(text)
    except RecursionError:
        raise BadRow(f"{what} {_TOO_DEEP}") from None
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON", str(error)) from None

    # Each check first has a cheap test of the text, which nearly all rows pass.
    if text.count("[") + text.count("{") > _MAX_DEPTH and _is_too_deep(value):
        raise BadRow(f"{what} {_TOO_DEEP}")
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BadRow(f"{what} has half of a surrogate pair") from None
    return value


def _stored_records(batch: pa.RecordBatch, holds_json: bool) -> list[Record | Problem]:
    if holds_json:
        return [_record_or_problem(_record_from_json, line) for line in batch[JSON_COLUMN].to_pylist()]
    if _is_valid_utf8(batch):
        return [_without_nulls(row) for row in batch.to_pylist()]
    # One bad string would fail the conversion of the whole batch, so go row by row.
    return [_record_or_problem(_record_from_one_row, batch.slice(row, 1)) for row in range(len(batch))]


def _is_valid_utf8(batch: pa.RecordBatch) -> bool:
    try:
        batch.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _record_or_problem(convert: Callable[[StoredRow], Record], row: StoredRow) -> Record | Problem:
    try:
        return convert(row)
    except BadRow as bad_row:
        return bad_row.problem
    except UnicodeError:
        return Problem("the row is not UTF-8", "if the file has another encoding, set the source's `encoding`")


def _record_from_one_row(batch: pa.RecordBatch) -> Record:
    return _without_nulls(batch.to_pylist()[0])


def _record_from_json(line: bytes | None) -> Record:
    text = (line or b"").decode()
    if text.startswith(_SEPARATOR):
        reason_and_detail = text.split(_SEPARATOR)[1:3]
        raise BadRow(*reason_and_detail)
    record = parse_json(text, "the row")
    if not isinstance(record, dict):
        raise BadRow("the row is not a JSON object")
    return record


def _is_too_deep(value: Any) -> bool:
    """Walk down a level at a time, since recursion is what a deep value would break."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(_MAX_DEPTH):
        inner_containers = []
        for container in containers:
            children = container.values() if isinstance(container, dict) else container
            inner_containers += [child for child in children if isinstance(child, dict | list)]
        if not inner_containers:
            return False
        containers = inner_containers
    return True


def _without_nulls(value: Any) -> Any:
    """Drop null fields, and decode bytes. Arrow gives a struct every field that any row has, with null for the rest."""
    value_type = type(value)
    if value_type is dict:
        return {
            key: field if type(field) is str else _without_nulls(field)  # most fields are strings: save the call
            for key, field in value.items()
            if field is not None
        }
    if value_type is list:
        if value and type(value[0]) in (int, float):  # Arrow's lists have one type, and token ids are many
            return value
        is_arrow_map = bool(value) and type(value[0]) is tuple
        if is_arrow_map:
            return _without_nulls(dict(value))
        return [_without_nulls(item) for item in value]
    if value_type is bytes:
        with suppress(UnicodeDecodeError):  # a row function may want bytes that are not text
            return value.decode()
    return value
