"""Settings that may change as a run goes: one value, or pairs of a token count and the value from there on."""

from typing import Any

BatchSize = int | tuple[tuple[int, int], ...]


def stages_of(setting: Any) -> tuple[tuple[int, Any], ...]:
    return setting if isinstance(setting, tuple) else ((0, setting),)


def value_at(setting: Any, tokens: float) -> Any:
    return next(value for start, value in reversed(stages_of(setting)) if start <= tokens)
