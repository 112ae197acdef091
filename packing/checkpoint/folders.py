"""The checkpoints of a run: finding, checking, committing and pruning their folders. None of that needs torch."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import xxhash

from packing.checkpoint.record import FORMAT_VERSION, Record
from packing.checkpoint.upgrade import read_record
from packing.core.console import warn
from packing.core.errors import PackingError
from packing.storage.location import Location
from packing.stream.cursor import Cursor

CHECKPOINTS = "checkpoints"
RECORD = "checkpoint.json"  # written last: a checkpoint is complete once this file is there
SAVING = "saving"  # written first and removed last, which tells an interrupted save from later damage
DAMAGED = "damaged.txt"  # marks a checkpoint that is skipped, and never pruned
KEPT = "kept.txt"  # marks a checkpoint that is never pruned, for run.keep_every

_FOLDER_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")  # the second number counts the attempts at one step
_READ_BYTES = 16 << 20


class Damaged(Exception):
    """A checkpoint's record cannot be used. The message says why."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Location

    @cached_property
    def record(self) -> Record:
        """The checkpoint's record, in today's format. Raises `Damaged`."""
        try:
            stored = json.loads((self.folder / RECORD).read())
            version = stored["format_version"]
            checksum = stored.pop("checksum", None)
        except FileNotFoundError:
            raise Damaged(f"{RECORD} is missing") from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{RECORD} cannot be read") from None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise PackingError(f"{self.folder} has format version {version}, from a newer packing. Upgrade to read it.")
        if checksum != _record_checksum(stored):
            raise Damaged(f"{RECORD} fails its checksum")
        try:
            return read_record(stored)
        except ValueError as error:
            # The file is as it was written. Calling it damaged would make the run start again from nothing.
            raise PackingError(f"{self.folder / RECORD} is intact, but this release cannot read it: {error}") from error

    @property
    def cursor(self) -> Cursor:
        return self.record.cursor

    @property
    def step(self) -> int:
        """The step in the folder's name. The record is not read."""
        step, _ = _step_and_attempt(self.folder.name)
        return step

    @property
    def run_folder(self) -> Location:
        return self.folder.parent.parent

    def fault(self, share: slice | None = None, heartbeat: Callable[[], None] = lambda: None) -> str | None:
        """Say what is wrong with the checkpoint, or return None.

        Every file's size is checked. `share` slices the files, in name order, whose content is checked too.
        """
        try:
            files = self.record.files
        except Damaged as damage:
            return str(damage)

        sizes = self.folder.files()
        for name, (expected_size, _) in files.items():
            if name not in sizes:
                return f"{name} is missing"
            if sizes[name] != expected_size:
                return f"{name} has {sizes[name]:,} of {expected_size:,} bytes"

        if share is None:
            return None
        for name in sorted(files)[share]:
            _, expected_checksum = files[name]
            if _file_checksum(self.folder / name, heartbeat) != expected_checksum:
                return f"{name} fails its checksum"
        return None

    def commit(self, record: Record, files: dict[str, tuple[int, str]] | None = None) -> None:
        """Write the record, which makes the checkpoint complete. `files` has the size and checksum of every file."""
        stored = record.to_stored() | {"files": files}
        stored["checksum"] = _record_checksum(stored)
        (self.folder / RECORD).write(json.dumps(stored), durable=True)
        (self.folder / SAVING).delete()

    def set_aside(self, fault: str) -> str:
        """Mark the checkpoint as damaged, and return the warning for the user."""
        (self.folder / DAMAGED).write(f"{fault}\n")
        return f"Warning: the checkpoint {self.folder} is damaged: {fault}. It is kept, and skipped."


def _record_checksum(stored: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(stored, sort_keys=True).encode())


def _file_checksum(location: Location, heartbeat: Callable[[], None]) -> str:
    state = xxhash.xxh3_128()
    with location.open() as file:
        while data := file.read(_READ_BYTES):
            state.update(data)
            heartbeat()
    return state.hexdigest()


def _step_and_attempt(folder_name: str) -> tuple[int, int]:
    """Parse a checkpoint folder's name. The result sorts from the oldest to the newest."""
    match = _FOLDER_NAME.fullmatch(folder_name)
    if not match:  # a checkpoint that the user has renamed
        return -1, 0
    return int(match[1]), int(match[2] or 0)


def _all_folders(run: Location) -> list[Checkpoint]:
    """List every folder that is named like a checkpoint, newest first."""
    names = [name for name in (run / CHECKPOINTS).children() if _FOLDER_NAME.fullmatch(name)]
    names.sort(key=_step_and_attempt, reverse=True)
    return [Checkpoint(run / CHECKPOINTS / name) for name in names]


def _was_interrupted(checkpoint: Checkpoint) -> bool:
    """Whether saving or pruning the checkpoint was cut short."""
    names = set(checkpoint.folder.children())
    return RECORD not in names and (SAVING in names or not names)


def saved(run: Location) -> list[Checkpoint]:
    """List every checkpoint that was once complete, newest first. Some may have been damaged since."""
    return [checkpoint for checkpoint in _all_folders(run) if not _was_interrupted(checkpoint)]


def whole(run: Location) -> Iterator[Checkpoint]:
    """Yield the checkpoints that look whole, newest first. The content of their files is not checked."""
    for checkpoint in saved(run):
        if not (checkpoint.folder / DAMAGED).exists() and not checkpoint.fault():
            yield checkpoint


def newest(run: Location) -> Checkpoint | None:
    """Return the newest checkpoint that looks whole."""
    return next(whole(run), None)


def named(path: str, key: str, by_content: bool = True) -> Checkpoint:
    """Return the checkpoint that a path names: the path itself, or the newest intact one of the run at that path.

    `key` is the config key or the option that gave the path, for messages. `by_content` checks the files' checksums.
    """
    folder = Location.of(path)
    checked_files = slice(None) if by_content else None
    has_checkpoints_name = _FOLDER_NAME.fullmatch(folder.name) and not (folder / CHECKPOINTS).exists()
    if has_checkpoints_name or (folder / RECORD).exists():
        if not folder.exists():
            raise PackingError(f"{key}: {folder} does not exist.")
        checkpoint = Checkpoint(folder)
        if fault := checkpoint.fault(checked_files):
            raise PackingError(f"{key}: the checkpoint {folder} is damaged: {fault}.")
        return checkpoint

    for checkpoint in saved(folder):
        fault = checkpoint.fault(checked_files)
        if not fault:
            return checkpoint
        if by_content:  # a quick look is followed by a thorough one, and one warning is enough
            warn(f"The checkpoint {checkpoint.folder} is damaged: {fault}. It is skipped.")
    raise PackingError(f"{key}: {folder} has no complete checkpoint.")


def begin(run: Location, step: int) -> Checkpoint:
    """Make a new folder for the step's checkpoint, and delete what interrupted saves have left."""
    for checkpoint in _all_folders(run):
        if _was_interrupted(checkpoint):
            checkpoint.folder.delete()

    taken_names = (run / CHECKPOINTS).children()
    name = f"step-{step:08}"
    attempt = 1
    while name in taken_names:  # a damaged checkpoint of the same step keeps its folder
        attempt += 1
        name = f"step-{step:08}-{attempt}"
    (run / CHECKPOINTS / name / SAVING).write("")
    return Checkpoint(run / CHECKPOINTS / name)


def prune(run: Location, keep: int, spared_step: int | None = None) -> None:
    """Delete the checkpoints that are older than the newest `keep` whole ones, but for that of `spared_step`."""
    newest_whole = list(islice(whole(run), keep))
    if len(newest_whole) < keep:
        return
    oldest_kept = _step_and_attempt(newest_whole[-1].folder.name)
    for checkpoint in saved(run):
        is_older = _step_and_attempt(checkpoint.folder.name) < oldest_kept
        if is_older and checkpoint.step != spared_step and _may_be_pruned(checkpoint):
            delete(checkpoint)


def _may_be_pruned(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is unmarked and intact, and holds no file of the user's."""
    # The marks come first: there may be hundreds of kept checkpoints, whose records should not be read.
    if {KEPT, DAMAGED} & set(checkpoint.folder.children()) or checkpoint.fault():
        return False
    foreign_files = checkpoint.folder.files().keys() - {*checkpoint.record.files, RECORD, SAVING}
    return all(name.startswith(".") for name in foreign_files)


def delete(checkpoint: Checkpoint) -> None:
    """Delete a checkpoint in an order that makes an interruption look like one of a save, and not like damage."""
    folder = checkpoint.folder
    (folder / SAVING).write("")
    (folder / RECORD).delete()
    for name in folder.files():
        if name != SAVING:
            (folder / name).delete()
    (folder / SAVING).delete()
    folder.delete()
