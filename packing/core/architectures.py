"""Telling from a transformers config what its model puts out."""

from typing import Any


def names_classifier(config: Any) -> bool:
    """Whether the config names a class that gives scores for a whole text, as a reward model does, and no logits."""
    return any(name.endswith("ForSequenceClassification") for name in getattr(config, "architectures", None) or ())
