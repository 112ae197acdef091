"""Settings that may change during a run, such as the batch size or a source's weight.

Such a setting is either one value, or a tuple of stages. A stage is a pair of a token count and the value that holds
from there on. The stages are in order, and the first begins at 0 tokens.
"""

from typing import Any

BatchSize = int | tuple[tuple[int, int], ...]  # packs per step


def stages_of(setting: Any) -> tuple[tuple[int, Any], ...]:
    """Return a setting's stages. A single value is one stage."""
    if isinstance(setting, tuple):
        return setting
    return ((0, setting),)


def value_at(setting: Any, tokens: float) -> Any:
    """Return the value that a setting has once `tokens` tokens have been trained on."""
    return next(value for start, value in reversed(stages_of(setting)) if start <= tokens)
