"""A source's `transform` that is written in the config: for each new column, a text with `{column}` fields."""

import string
from collections.abc import Mapping
from typing import Any

# By the new column's name. Of several templates, a row gets the first that it can fill.
RowTemplates = Mapping[str, str | list[str]]


def fields_of(template: str) -> list[str]:
    """List the columns that a template names. Raise `ValueError` if it is no template."""
    fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    if "" in fields:
        raise ValueError("{} names no column")
    return fields


def fill_templates(templates: RowTemplates, row: dict[str, Any]) -> dict[str, str]:
    """Make the row that the templates describe. It has no other columns."""
    return {column: _fill(_choose(choices, row), row) for column, choices in templates.items()}


def _choose(choices: str | list[str], row: dict[str, Any]) -> str:
    """Return the first template whose columns all hold something in this row, or else the last."""
    if isinstance(choices, str):
        return choices
    for template in choices:
        if not any(_is_null(row.get(field)) or row[field] == "" for field in fields_of(template)):
            return template
    return choices[-1]


def _fill(template: str, row: dict[str, Any]) -> str:
    # Not `str.format`, which would read a dot or a bracket in a column's name as Python.
    pieces = []
    for literal, field, format_spec, _ in string.Formatter().parse(template):
        pieces.append(literal)
        if field is None:
            continue
        value = row.get(field)
        if _is_null(value):
            raise ValueError(f"'{field}' is null or missing")
        if not isinstance(value, str | int | float):
            raise ValueError(f"'{field}' is not text")
        pieces.append(format(value, format_spec or ""))
    return "".join(pieces)


def _is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN
