"""The checkpoints of a run: finding, checking and pruning them. No torch is needed for that."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import xxhash

from packing.core.console import warn
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.stream.cursor import Cursor

CHECKPOINT_FORMAT_VERSION = 1
CHECKPOINTS = "checkpoints"
RECORD = "checkpoint.json"  # written last: a checkpoint is complete once it is there
SAVING = "saving"  # written first and removed last, which tells a save that was cut short from later damage
DAMAGED = "damaged.txt"  # keeps a checkpoint from being pruned
KEPT = "kept.txt"  # so does this, for run.keep_every
_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")


class Damaged(Exception):
    """What is wrong with a checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Location

    @cached_property
    def record(self) -> dict[str, Any]:
        try:
            record = json.loads((self.folder / RECORD).read())
            version, checksum = record["format_version"], record.pop("checksum", None)
        except FileNotFoundError:
            raise Damaged(f"{RECORD} is missing") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{RECORD} cannot be read") from None
        if isinstance(version, int) and version > CHECKPOINT_FORMAT_VERSION:
            raise PackingError(f"{self.folder} has format version {version}, from a newer packing. Upgrade to read it.")
        if checksum != _checksum(record):
            raise Damaged(f"{RECORD} fails its checksum")
        return record

    @property
    def cursor(self) -> Cursor:
        return Cursor.from_json(self.record["cursor"])

    @property
    def step(self) -> int:
        return _order(self.folder.name)[0]

    def fault(self, share: slice | None = None, heartbeat: Callable[[], None] = lambda: None) -> str | None:
        """What is wrong, going by sizes; and by content too for the given share of the files."""
        try:
            files = self.record["files"]
        except Damaged as damage:
            return str(damage)
        sizes = self.folder.files()
        for name, (size, _) in files.items():
            if sizes.get(name) != size:
                return f"{name} is missing" if name not in sizes else f"{name} has {sizes[name]:,} of {size:,} bytes"
        for name in sorted(files)[share or slice(0)]:
            state = xxhash.xxh3_128()
            with (self.folder / name).open() as file:
                while data := file.read(16 << 20):
                    state.update(data)
                    heartbeat()
            if state.hexdigest() != files[name][1]:
                return f"{name} fails its checksum"
        return None

    def commit(self, record: dict[str, Any]) -> None:
        record = json.loads(json.dumps({"format_version": CHECKPOINT_FORMAT_VERSION, **record}))
        (self.folder / RECORD).write(json.dumps({**record, "checksum": _checksum(record)}), durable=True)
        (self.folder / SAVING).delete()

    def set_aside(self, fault: str) -> str:
        """Mark it as damaged, and give the words to tell the user."""
        (self.folder / DAMAGED).write(f"{fault}\n")
        return f"Warning: the checkpoint {self.folder} is damaged: {fault}. It is kept, and skipped."


def _checksum(record: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(record, sort_keys=True).encode())


def _order(name: str) -> tuple[int, int]:
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2] or 0)) if match else (-1, 0)


def _folders(run: Location) -> Iterator[tuple[Checkpoint, bool]]:
    """Newest first, each with whether its save was cut short."""
    for name in sorted(filter(_NAME.fullmatch, (run / CHECKPOINTS).children()), key=_order, reverse=True):
        folder = run / CHECKPOINTS / name
        names = set(folder.children())
        yield Checkpoint(folder), RECORD not in names and (SAVING in names or not names)


def saved(run: Location) -> list[Checkpoint]:
    """Every checkpoint that was once complete, newest first."""
    return [checkpoint for checkpoint, cut_short in _folders(run) if not cut_short]


def newest(run: Location) -> Checkpoint | None:
    """The newest that looks whole. Only reading it proves that."""
    return next(whole(run), None)


def whole(run: Location) -> Iterator[Checkpoint]:
    """Newest first, those that look it."""
    return (each for each in saved(run) if not (each.folder / DAMAGED).exists() and not each.fault())


def named(path: str, key: str, by_content: bool = True) -> Checkpoint:
    """A checkpoint's own folder, or the newest of a run."""
    folder, share = Location.of(path), slice(None) if by_content else None
    if _NAME.fullmatch(folder.name) or (folder / RECORD).exists():
        if not folder.exists():
            raise PackingError(f"{key}: {folder} does not exist.")
        if fault := Checkpoint(folder).fault(share):
            raise PackingError(f"{key}: the checkpoint {folder} is damaged: {fault}.")
        return Checkpoint(folder)
    for checkpoint in saved(folder):
        if not (fault := checkpoint.fault(share)):
            return checkpoint
        if by_content:
            warn(f"The checkpoint {checkpoint.folder} is damaged: {fault}. It is skipped.")
    raise PackingError(f"{key}: {folder} has no complete checkpoint.")


def begin(run: Location, step: int) -> Checkpoint:
    """A new folder for the step. A damaged checkpoint of the same step keeps its own."""
    for checkpoint, cut_short in _folders(run):
        if cut_short:
            checkpoint.folder.delete()
    taken, name, attempt = (run / CHECKPOINTS).children(), f"step-{step:08}", 1
    while name in taken:
        attempt += 1
        name = f"step-{step:08}-{attempt}"
    (run / CHECKPOINTS / name / SAVING).write("")
    return Checkpoint(run / CHECKPOINTS / name)


def prune(run: Location, keep: int, spared_step: int | None = None) -> None:
    """Those that are kept for good may be hundreds, so their records are not read."""
    newest = list(islice(whole(run), keep))
    for checkpoint in saved(run) if len(newest) == keep else ():
        older = _order(checkpoint.folder.name) < _order(newest[-1].folder.name)
        if not older or {KEPT, DAMAGED} & set(checkpoint.folder.children()) or checkpoint.fault():
            continue
        foreign = checkpoint.folder.files().keys() - {*checkpoint.record["files"], RECORD, SAVING}
        if checkpoint.step != spared_step and all(name.startswith(".") for name in foreign):  # none is the user's
            (checkpoint.folder / SAVING).write("")  # if this is cut short, what is left is not taken for damage
            (checkpoint.folder / RECORD).delete()
            for name in sorted(checkpoint.folder.files(), key=lambda name: name == SAVING):
                (checkpoint.folder / name).delete()
            checkpoint.folder.delete()
