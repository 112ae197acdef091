"""Modifiers: columns and message keys to which other trainers give a meaning for the loss.

Each one is either honoured or refused. A value that cannot have that meaning, such as a topic in `label`, only shares
the modifier's name, and is ignored.
"""

import math
import re

from packing.sources.records import BadRow, Record

# Columns
ROW_WEIGHTS = ("weight", "loss_weight", "sample_weight")
VERDICTS = ("label", "kto_tag")  # whether the answer is a good one, as for KTO
REJECTED_ANSWERS = ("rejected", "rejected_response", "rejected_messages", "negative_messages", "non_preferred_output")
REJECTED_IMAGES = "rejected_images"  # a pair's rejected side has these in place of the others
IMAGES = ("image", "images", REJECTED_IMAGES)
MEDIA = (*IMAGES, "video", "videos", "audio", "audios")
OF_CHATS = (*ROW_WEIGHTS, "loss_scale", *VERDICTS, *REJECTED_ANSWERS, *MEDIA)  # all that a chat's row may have

# Keys of a message
TURN_FLAGS = ("train", "training")  # these can also give a loss to a turn that is not the assistant's
TURN_WEIGHTS = (*TURN_FLAGS, "weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "masked")
TURN_REFUSED = ("train_detail", "training_detail", *MEDIA)

MAX_WEIGHT = 1e6

_FLAGS = {"true": 1.0, "false": 0.0}
_LOOKS_NUMERIC = re.compile(r"[\d\s.,%+\[\]-]+")
_OR_IGNORE = "or leave the column out, with the source's `ignore_columns`"
_IMAGES_NEED = (
    "images need a vision-language model, and if they are rare, the source's `image_root`; "
    "its `ignore_columns` can leave the column out"
)


def number_of(value: object) -> float | None:
    """Read a value as a number, or give None. A CSV file's cells are all text, so this reads "0.5" and "FALSE" too."""
    if isinstance(value, str):
        value = _FLAGS.get(value.strip().lower(), value)
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


def is_filled(value: object) -> bool:
    """Tell whether a value holds a text, an image or a list of them, as against nothing or a flag."""
    if isinstance(value, dict):
        return any(map(is_filled, value.values()))
    if isinstance(value, list):
        return any(map(is_filled, value))
    return isinstance(value, str | bytes) and value.strip() not in ("", "[]", b"")


def only_shares_name(part: str, value: object) -> bool:
    """Tell whether this value cannot mean what the modifier named `part` means."""
    if part in ROW_WEIGHTS:
        # "2 kg" is no weight in the loss. But "0,5" may be meant as one, and so has to be refused.
        return isinstance(value, str) and number_of(value) is None and not _LOOKS_NUMERIC.fullmatch(value.strip())
    if part in VERDICTS:
        return number_of(value) not in (0, 1)
    if part in REJECTED_ANSWERS or part in MEDIA:
        return isinstance(value, int | float) or str(value).lower() in _FLAGS
    return False


def row_weight(modifiers: Record, column_names: dict[str, str]) -> float:
    """Give a row's weight in the loss, or raise `BadRow` if a modifier rules the row out.

    `modifiers` has the row's values by part, and `column_names` has the file's names for the parts.
    """
    weight = 1.0
    for part, value in modifiers.items():
        if only_shares_name(part, value):
            continue
        name = f"'{column_names.get(part, part)}'"
        if part in VERDICTS and not number_of(value):
            raise BadRow(f"{name} marks the answer as a bad one. Set train.objective=kto", _OR_IGNORE)
        if part in REJECTED_ANSWERS and is_filled(value):
            raise BadRow(f"{name} makes it a preference pair. Set train.objective=dpo", _OR_IGNORE)
        if part in IMAGES and is_filled(value):
            raise BadRow(f"{name} holds more than text, which is unsupported", _IMAGES_NEED)
        if part in MEDIA and is_filled(value):
            raise unsupported_column(name, f"holds {part.removesuffix('s')}")
        if part in ROW_WEIGHTS or part == "loss_scale":
            weight *= _checked_weight(value, name)
    return weight


def turn_weight(turn: Record) -> float | None:
    """Give a message's weight in the loss, or None if it has no key for that."""
    for key in TURN_REFUSED:
        is_set = is_filled(turn.get(key)) if key in MEDIA else bool(turn.get(key))
        if is_set:
            raise BadRow(f"a message has '{key}', which is unsupported")
    factors = []
    for key in TURN_WEIGHTS:
        if key in turn:
            weight = _checked_weight(turn[key], f"a message's '{key}'")
            factors.append(float(not weight) if key == "masked" else weight)
    return math.prod(factors) if factors else None


def unsupported_column(name: str, meaning: str) -> BadRow:
    return BadRow(f"{name} {meaning}, which is unsupported", "the source's `ignore_columns` can leave the column out")


def _checked_weight(value: object, name: str) -> float:
    number = number_of(value)
    if number is None or not 0 <= number <= MAX_WEIGHT:
        raise BadRow(f"{name} is not a weight from 0 to {MAX_WEIGHT:,.0f}", repr(value))
    return number
