"""Telling files' splits from their names, and choosing the files of the wanted split.

The words and the layouts are those of `datasets`. Where that library would train on a file that is named for
evaluation, or would drop a file that may well be meant for training, the user is asked instead.
"""

import re
from collections.abc import Collection

from packing.core.errors import Ambiguous, PackingError, suggestion

Splits = dict[str, tuple[str, ...]]  # from a file's name to its splits. Only a card can give a file several.

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_PUSHED_SHARD = re.compile(r"data/(?!data-)([\w.]+)-\d{5}-of-\d{5}[^/]*$")  # as `push_to_hub` lays a dataset out
_TRAIN_SHARD = re.compile(r"(^|/)(data/train-|train-\d)[^/]*$")
_SYNONYMS = {"validation": "dev", "test": "eval"}
_SHOWN_FILES = 3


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


def splits_by_last_word(names: list[str]) -> Splits:
    """Give each file the split that its own path names, whatever lies beside it."""
    return {name: _as_tuple(split_of(name)) for name in names}


def splits_by_layout(names: list[str]) -> Splits:
    """Find the splits of a folder's files: from shards in `data/`, or else from folders' names, or else from files'."""
    shards = {name: shard[1] for name in names if (shard := _PUSHED_SHARD.match(name))}
    shard_names = set(shards.values())
    # Alone, data/part-00000-of-00002 has a mere file name, and so also serves `split: train`.
    is_mere_name = len(shard_names) == 1 and len(shards) == len(names) and not split_of(min(shard_names))
    if shards and not is_mere_name:
        return {name: _as_tuple(shards.get(name)) for name in names}

    by_folder = {name: _split_of_folder(name.rpartition("/")[0]) for name in names}
    has_split_folders = len(set(by_folder.values()) - {None}) > 1
    splits = {}
    for name, folder_split in by_folder.items():
        file_split = split_of(name.rpartition("/")[2])
        if has_split_folders and folder_split:
            split: str | None = folder_split
        elif folder_split and not _is_for_training(folder_split):
            split = folder_split
        elif has_split_folders and file_split == "train" and "train" in by_folder.values():
            split = None  # a stray beside the folder train/
        else:  # so training_data/test.jsonl is not trained on
            split = file_split or folder_split
        splits[name] = _as_tuple(split)
    return splits


def choose_files(splits: Splits, wanted: str | None, source_path: str, evaluated: Collection[str]) -> list[str]:
    """Return the names of the files in the wanted split, without those that are `evaluated` on unless no other is left.

    If no split is wanted, it must be clear which files are meant.
    """
    if wanted is None:
        wanted = _default_split(splits, source_path, evaluated)
    known = _split_names(splits)
    unnamed = [name for name, of_file in splits.items() if not of_file]

    if wanted == "train" and unnamed and not any(map(_is_for_training, known)):
        names = unnamed
    elif _SYNONYMS.get(wanted) in known:
        names = [name for name, of_file in splits.items() if wanted in of_file or _SYNONYMS[wanted] in of_file]
    else:
        names = files_in_split(splits, wanted, source_path)
    return [name for name in names if name not in evaluated] or names


def files_in_split(splits: Splits, wanted: str | None, source_path: str) -> list[str]:
    """Return the names of the files in the wanted split. If none is wanted, there must be at most one."""
    known = _split_names(splits)
    if wanted == "all" or (wanted is None and len(known) < 2):
        return list(splits)
    if wanted is None:
        raise _several_splits_error(source_path, known)

    names = [name for name, of_file in splits.items() if wanted in of_file]
    if not names and wanted.isalpha():  # another spelling, such as "valid" for "validation"
        usual_spelling = split_of(wanted)
        names = [name for name, of_file in splits.items() if usual_spelling in of_file]
    if not names:  # a split with a name of its own, which begins a file's or a folder's name
        begins_with_wanted = re.compile(rf"(^|/){re.escape(wanted)}[-./]")
        names = [name for name in splits if begins_with_wanted.search(name)]
    if not names:
        contents = f"It holds {', '.join(known)}." if known else "Its files name no split."
        raise PackingError(f"{source_path} has no split '{wanted}'. {contents}{suggestion(wanted, known)}")
    return names


def _default_split(splits: Splits, source_path: str, evaluated: Collection[str]) -> str:
    """Return the split that a source without `split` stands for, or raise if it could be several."""
    candidates = {name: of_file for name, of_file in splits.items() if name not in evaluated} or splits
    known = _split_names(splits)
    remaining = _split_names(candidates)
    if not remaining:
        return "all"
    split = remaining[0]
    if len(remaining) > 1 or (len(known) > 1 and not _is_for_training(split)):
        raise _several_splits_error(source_path, known)

    named = [name for name, of_file in candidates.items() if of_file]
    unnamed = [name for name, of_file in candidates.items() if not of_file]
    are_training_shards = _is_for_training(split) and all(
        _TRAIN_SHARD.search(name) or _PUSHED_SHARD.match(name) for name in named
    )
    if not unnamed or are_training_shards:
        return split
    raise Ambiguous(
        f"{source_path} holds the split {split} ({_some_of(named)}) beside files that name no split "
        f"({_some_of(unnamed)}). Set the source's `split`: `train` takes the "
        f"{'former' if _is_for_training(split) else 'latter'}, and `all` takes both."
    )


def _several_splits_error(source_path: str, known: list[str]) -> Ambiguous:
    return Ambiguous(
        f"{source_path} holds the splits {', '.join(known)}. Name one with the source's `split`, or set it to `all`."
    )


def _split_of_folder(folder: str) -> str | None:
    """Return the split that a relative folder names. A part such as `train_test_split` names none."""
    parts = [part for part in folder.lower().split("/") if len(set(_SPLIT_WORD.findall(part))) == 1]
    return split_of("/".join(parts))


def _split_names(splits: Splits) -> list[str]:
    return sorted({split for of_file in splits.values() for split in of_file})


def _is_for_training(split: str) -> bool:
    return split.startswith("train")


def _as_tuple(split: str | None) -> tuple[str, ...]:
    return (split,) if split else ()


def _some_of(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN_FILES])
    return shown if len(names) <= _SHOWN_FILES else f"{shown} and {len(names) - _SHOWN_FILES:,} more"
