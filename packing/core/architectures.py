"""Telling from a transformers config what its model puts out, and what sizes it has."""

from contextlib import suppress
from typing import Any, TypeVar

_Setting = TypeVar("_Setting", int, list[str])


def text_setting(config: Any, *names: str, default: _Setting) -> _Setting:
    """Return the first of these settings that the decoder's config has, with the type of `default`."""
    for name in names:
        with suppress(Exception):  # a setting that differs by layer raises
            value = getattr(config.get_text_config(), name, None)
            if isinstance(value, type(default)) and value:
                return value
    return default


def names_classifier(config: Any) -> bool:
    """Whether the config names a class that gives scores for a whole text, as a reward model does, and no logits."""
    return any(name.endswith("ForSequenceClassification") for name in getattr(config, "architectures", None) or ())
