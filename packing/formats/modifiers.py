"""Modifiers: columns and message keys to which other trainers give a meaning for the loss.

Each is honoured or refused. A value that cannot have that meaning, such as a topic in `label`, only shares its name.
"""

import math
import re
from typing import Any

from packing.sources.base import BadRow, Record

ROW_WEIGHTS = ("weight", "loss_weight", "sample_weight")
VERDICTS = ("label", "kto_tag")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "negative_messages", "non_preferred_output")
IMAGES = ("image", "images")
MEDIA = (*IMAGES, "video", "videos", "audio", "audios")
OF_CHATS = (*ROW_WEIGHTS, "loss_scale", *VERDICTS, *REJECTED, *MEDIA)

TURN_FLAGS = ("train", "training")  # these can also give a loss to a turn that is not the assistant's
TURN_WEIGHTS = (*TURN_FLAGS, "weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "masked")
TURN_REFUSED = ("train_detail", "training_detail", *MEDIA)

_IMAGES_NEED = (
    "images need a vision-language model and stream version 2, and if they are rare, the source's `image_root`; "
    "its `ignore_columns` can leave the column out"
)
_FLAGS = {"true": 1.0, "false": 0.0}
HEAVIEST = 1e6


def number_of(value: Any) -> float | None:
    """A table's cells are all text, so this reads "0.5" and "FALSE" too."""
    try:
        return float(_FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_filled(value: Any) -> bool:
    """Whether it holds a text, an image or a list of them, as against nothing or a flag."""
    if isinstance(value, list | dict):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | bytes) and value.strip() not in ("", "[]", b"")


def checked_weight(value: Any, name: str) -> float:
    number = number_of(value)
    if number is None or not 0 <= number <= HEAVIEST:
        raise BadRow(f"{name} is not a weight from 0 to {HEAVIEST:,.0f}", repr(value))
    return number


def only_shares_name(part: str, value: Any) -> bool:
    if part in ROW_WEIGHTS:  # "2 kg" is no weight of the loss, but "0,5" may be meant as one
        return (
            isinstance(value, str) and number_of(value) is None and not re.fullmatch(r"[\d\s.,%+\[\]-]+", value.strip())
        )
    if part in VERDICTS:
        return number_of(value) not in (0, 1)
    if part in REJECTED + MEDIA:
        return isinstance(value, int | float) or str(value).lower() in _FLAGS
    return False


def row_weight(row: Record, columns: dict[str, str]) -> float:
    """`row` is by part, and `columns` has the names that differ. A row that cannot be trained on is refused."""
    weight = 1.0
    for part, value in row.items():
        if only_shares_name(part, value):
            continue
        name = f"'{columns.get(part, part)}'"
        if part in VERDICTS and not number_of(value):
            raise refused(name, "marks the answer as a bad one, as for KTO")
        if part in REJECTED and is_filled(value):
            raise refused(name, "makes it a preference pair with no train.objective for pairs, such as dpo")
        if part in IMAGES and is_filled(value):
            raise BadRow(f"{name} holds more than text, which is unsupported", _IMAGES_NEED)
        if part in MEDIA and is_filled(value):
            raise refused(name, f"holds {part.removesuffix('s')}")
        if part in (*ROW_WEIGHTS, "loss_scale"):
            weight *= checked_weight(value, name)
    return weight


def refused(name: str, meaning: str) -> BadRow:
    return BadRow(f"{name} {meaning}, which is unsupported", "the source's `ignore_columns` can leave the column out")


def turn_weight(turn: Record) -> float | None:
    """None if the message has no such key."""
    for key in TURN_REFUSED:
        if is_filled(turn.get(key)) or (key not in MEDIA and turn.get(key)):
            raise BadRow(f"a message has '{key}', which is unsupported")
    given = {key: checked_weight(turn[key], f"a message's '{key}'") for key in TURN_WEIGHTS if key in turn}
    return math.prod(not each if key == "masked" else each for key, each in given.items()) if given else None
