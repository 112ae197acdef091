"""Telling a dataset's splits apart by its file names, so that test rows are not trained on by accident."""

import re

from packing.errors import PackingError, suggestion

_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_USUAL = {"val": "validation"}


def split_of(name: str) -> str | None:
    lower = name.lower()
    shard = _SHARD.match(lower.rpartition("/")[2])
    if shard and shard[1].startswith(("train_", "test_", "validation_")):  # such as train_sft
        return shard[1]
    words = _WORD.findall(lower)
    return _USUAL.get(words[-1], words[-1]) if words else None


def choose_split(splits: dict[str, str | None], wanted: str | None, source: str) -> list[str]:
    """`splits` gives each file's split, where it has one."""
    known = sorted({split for split in splits.values() if split})
    if wanted == "all" or (wanted is None and len(known) < 2):
        return list(splits)
    if wanted is None:
        raise PackingError(
            f"{source} holds the splits {', '.join(known)}. Name one with the source's `split`, or set it to `all`."
        )
    names = (
        [name for name, split in splits.items() if split == wanted]
        or [name for name, split in splits.items() if split and wanted.isalpha() and split == split_of(wanted)]
        or [name for name in splits if re.search(rf"(^|/){re.escape(wanted)}[-./]", name)]
    )
    if not names:
        held = f"It holds {', '.join(known)}." if known else "Its files name no split."
        raise PackingError(f"{source} has no split '{wanted}'. {held}{suggestion(wanted, known)}")
    return names
