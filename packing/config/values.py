"""The kinds of value that the config's keys take, each with an error that says what it should be."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

# By the beginning of the type of one of pydantic's errors. Its own words are a Python programmer's.
_MESSAGE_BY_TYPE = {
    "string_too_short": "should not be empty",
    "string_": "should be text",
    "too_short": "should not be empty",
    "int_": "should be a whole number",
    "float_": "should be a number",
    "bool_": "should be true or false",
    "date_": "should be a date, such as 2024-07-26",
    "list_": "should be a list",
    "tuple_": "should be a list",
    "dict_": "should hold keys with values, as in {key: value}",
    "model_": "should hold keys with values, as in {key: value}",
    "invalid_key": "a key should be a name",
}
_COMMA_BETWEEN_ENTRIES = re.compile(r",(?![^\[{]*[\]}])")  # and not inside the brackets of a pattern
_BRACKETED_TOKEN = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class Section(BaseModel):
    """A node of the config tree. Each field has a docstring for users, from which docs/config.md is generated."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


def plain_message(fault: Any) -> str:
    """Return the text of one of pydantic's errors, so that it can follow a key: "should be ..."."""
    for beginning, message in _MESSAGE_BY_TYPE.items():
        if fault["type"].startswith(beginning):
            return message
    return fault["msg"].removeprefix("Value error, ").removeprefix("Input ")


def absolute_path(path: str) -> str:
    """Make a local path absolute, since workers have another working directory. A URI stays as it is."""
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _read_exponent(value: Any) -> Any:
    """Accept 1e12 as an integer. YAML reads it as text."""
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return _refuse_bool(value)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def split_at_commas(text: str) -> list[str]:
    """Read "a, b" as two entries."""
    return [entry.strip() for entry in _COMMA_BETWEEN_ENTRIES.split(text) if entry.strip()]


def _split_tokens(text: str) -> list[str]:
    """Read "<a>,<b>" as two tokens. Any other text is one, since a token may hold a comma or a space."""
    entries = split_at_commas(text)
    return entries if entries and all(map(_BRACKETED_TOKEN.fullmatch, entries)) else [text]


def as_entries(value: Any, split: Callable[[str], list[str]] = split_at_commas) -> Any:
    """Read the value of a key that takes a list. One entry needs no brackets, and null or false is no entry."""
    if value is None or value is False:
        return []
    if isinstance(value, str):
        return split(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value if isinstance(value, list | tuple) else [value]


def _pool_size(value: Any) -> Any:
    def is_count(count: Any) -> bool:
        return type(count) is int and count >= 1

    if value == "auto" or is_count(value):
        return value
    if isinstance(value, list | tuple) and len(value) == 2 and all(map(is_count, value)) and value[0] <= value[1]:
        return tuple(value)
    raise ValueError("should be auto, a number from 1, or [min, max]")


Integer = Annotated[int, BeforeValidator(_read_exponent)]
Whole = Annotated[Integer, Field(ge=0)]
Count = Annotated[Integer, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_refuse_bool), Field(allow_inf_nan=False)]
Amount = Annotated[Number, Field(ge=0)]
Positive = Annotated[Amount, Field(gt=0)]
Fraction = Annotated[Amount, Field(le=1)]
BelowOne = Annotated[Amount, Field(lt=1)]
Text = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Names = Annotated[tuple[Text, ...], BeforeValidator(as_entries)]
Tokens = Annotated[tuple[Text, ...], BeforeValidator(lambda value: as_entries(value, _split_tokens))]
Mapped = BeforeValidator(lambda value: {} if value is None else value)  # for a key that takes a mapping
AbsolutePath = Annotated[Text, AfterValidator(absolute_path)]
PoolSize = Annotated[Any, PlainValidator(_pool_size, json_schema_input_type=Literal["auto"] | Count | tuple[int, int])]


def value_or_schedule(single_type: Any, scheduled_type: Any) -> PlainValidator:
    """Accept one value, or a list of [tokens, value] that changes it as the run goes."""
    single = TypeAdapter(single_type)
    schedule_type: Any = tuple[tuple[Whole, scheduled_type], ...]
    schedule = TypeAdapter(schedule_type)

    def validate(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            try:
                return single.validate_python(value)
            except ValidationError as error:
                raise ValueError(plain_message(error.errors()[0])) from None
        try:
            stages = schedule.validate_python(value)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["type"] in ("missing", "too_long", "tuple_type"):
                raise ValueError("should be one value, or a list of [tokens, value]") from None
            raise ValueError(f"should be a list of [tokens, value]: {plain_message(fault)}") from None
        starts = [tokens for tokens, _ in stages]
        if starts[:1] != [0] or any(earlier >= later for earlier, later in pairwise(starts)):
            raise ValueError("should be a list of [tokens, value] whose token counts start at 0 and rise")
        return stages

    return PlainValidator(validate, json_schema_input_type=single_type | schedule_type)


def value_or_word(value_type: Any, description: str, *words: str) -> PlainValidator:
    """Accept a value or one of some words. A union type would give an error for each of its members."""
    adapter = TypeAdapter(value_type)

    def validate(value: Any) -> Any:
        if value in words:
            return value
        try:
            return adapter.validate_python(value)
        except ValidationError:
            raise ValueError(f"should be {description} or {' or '.join(words)}") from None

    return PlainValidator(validate, json_schema_input_type=Literal[words] | value_type)


AutoOrBool = Annotated[Any, value_or_word(bool, "true, false", "auto")]
