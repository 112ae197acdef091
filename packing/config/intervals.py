"""How often something happens in a run: the value of every key that ends in `_every`."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from packing.config.values import Count

_INTERVAL = re.compile(r"(?P<count>\d+/0*[1-9]\d*|\d*\.?\d+(?:e[+-]?\d\d?)?)?\s*(?:(?P<unit>step|epoch)s?)?")
_EXPECTED = "should be a whole number of steps, or such as '1 epoch' or '0.5 epochs'"
_SHOWN_DECIMALS = 4


@dataclass(frozen=True)
class Epochs:
    """An interval in epochs. One in steps is a plain number."""

    count: Fraction

    def __str__(self) -> str:
        decimal = f"{float(self.count):g}"
        return f"{decimal if Fraction(decimal) == self.count else self.count} epochs"

    def passed_between(self, before: float, after: float) -> Fraction | None:
        """Return the last multiple of the interval that lies after `before` epochs and up to `after`, if any does."""
        multiple = Fraction(after) // self.count * self.count
        return multiple if multiple > Fraction(before) else None


def name_interval_end(
    every: int | Epochs | None, *, step: int, epochs_before: float, epochs_after: float
) -> str | None:
    """If an interval ends with this step, return a folder name for that point. Otherwise return None."""
    if every is None:
        return None
    if isinstance(every, int):
        return f"step-{step:08}" if step % every == 0 else None
    epochs = every.passed_between(epochs_before, epochs_after)
    if epochs is None:
        return None
    whole, _, decimals = f"{float(epochs):.{_SHOWN_DECIMALS}f}".partition(".")
    return f"epoch-{int(whole):04}.{decimals}".rstrip("0").rstrip(".")


def _parse(value: Any) -> int | Epochs:
    if isinstance(value, Epochs):
        return value
    match = _INTERVAL.fullmatch(str(value).strip().lower())
    if not match or not match[0]:
        raise ValueError(_EXPECTED)
    count = Fraction(match["count"] or 1)
    if count and match["unit"] == "epoch":
        return Epochs(count)
    if not count or count.denominator != 1:
        raise ValueError(_EXPECTED)
    return int(count)


def _parse_optional(value: Any) -> int | Epochs | None:
    return None if value is None or value is False else _parse(value)


def _as_stored(every: int | Epochs | None) -> int | str | None:
    return str(every) if isinstance(every, Epochs) else every


Interval = Annotated[Any, PlainValidator(_parse, json_schema_input_type=Count | str), PlainSerializer(_as_stored)]
OptionalInterval = Annotated[
    Any, PlainValidator(_parse_optional, json_schema_input_type=Count | str | None), PlainSerializer(_as_stored)
]
