"""A source's `transform` that is written in the config: for each new column, a text with `{column}` fields."""

import re
import string
from collections.abc import Mapping
from typing import Any

# By the new column's name. Of several templates, a row gets the first that it can fill.
RowTemplates = Mapping[str, str | list[str]]

# What may follow a field's colon: `{text:.500}` is the first 500 characters, and `{score:.2f}` has two decimals.
_PRECISION = re.compile(r"\.\d{1,9}|\.\df")


def fields_of(template: str) -> list[str]:
    """List the columns that a template names. Raise `ValueError` if it is no template."""
    fields = []
    for _, field, format_spec, conversion in string.Formatter().parse(template):
        if field is None:
            continue
        if not field:
            raise ValueError("{} names no column")
        if conversion or (format_spec and not _PRECISION.fullmatch(format_spec)):  # such as JSON in a prompt
            raise ValueError(f"the braces around {field} hold more than a column's name")
        fields.append(field)
    return fields


def fill_templates(templates: RowTemplates, row: dict[str, Any]) -> dict[str, str]:
    """Make the row that the templates describe. It has no other columns."""
    return {column: _fill(_choose(choices, row), row) for column, choices in templates.items()}


def _choose(choices: str | list[str], row: dict[str, Any]) -> str:
    """Return the first template whose columns are filled in this row, not counting those that the last has too."""
    if isinstance(choices, str):
        return choices
    # An empty instruction is no reason to go on to a template that has the instruction too, and drops the input.
    common_fields = set(fields_of(choices[-1]))
    for template in choices[:-1]:
        own_fields = set(fields_of(template)) - common_fields
        if not any(_is_null(row.get(field)) or row[field] == "" for field in own_fields):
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
        if format_spec and format_spec.endswith("f"):
            pieces.append(format(value, format_spec))
        else:
            pieces.append(format(str(value), format_spec or ""))
    return "".join(pieces)


def _is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN
