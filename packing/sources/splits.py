"""Telling a file's split from its name, and choosing the files of the wanted split."""

import re

from packing.core.errors import PackingError, suggestion

Splits = dict[str, str | None]  # from a file's name to its split, if it has one

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def split_of(name: str) -> str | None:
    """Return the split that a relative path names. Of several such words, the last one counts."""
    path = name.lower()
    shard = _HUB_SHARD.match(path.rpartition("/")[2])
    if shard and shard[1].startswith(("train_", "test_", "validation_")):  # such as train_sft
        return shard[1]
    words = _SPLIT_WORD.findall(path)
    if not words:
        return None
    return "validation" if words[-1] == "val" else words[-1]


def choose_split(splits: Splits, wanted: str | None, source_path: str) -> list[str]:
    """Return the names of the files in the wanted split. If none is wanted, there must be at most one."""
    known = sorted({split for split in splits.values() if split})
    if wanted == "all" or (wanted is None and len(known) < 2):
        return list(splits)
    if wanted is None:
        raise PackingError(
            f"{source_path} holds the splits {', '.join(known)}. "
            "Name one with the source's `split`, or set it to `all`."
        )

    names = [name for name, split in splits.items() if split == wanted]
    if not names and wanted.isalpha():  # another spelling, such as "valid" for "validation"
        usual_spelling = split_of(wanted)
        names = [name for name, split in splits.items() if split and split == usual_spelling]
    if not names:  # a split with a name of its own, which begins a file's or a folder's name
        begins_with_wanted = re.compile(rf"(^|/){re.escape(wanted)}[-./]")
        names = [name for name in splits if begins_with_wanted.search(name)]
    if not names:
        contents = f"It holds {', '.join(known)}." if known else "Its files name no split."
        raise PackingError(f"{source_path} has no split '{wanted}'. {contents}{suggestion(wanted, known)}")
    return names
