"""One live job to a folder. A job that was killed holds nothing."""

import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.storage.location import Location, writing_to
from packing.storage.outages import impatient

LOCK = ".lock"
_HEARTBEAT_S = 3.0
_BEATS_MISSED = 5


@dataclass(frozen=True)
class Lease:
    """It lapses in an outage, so whoever writes for its holder confirms it first."""

    file: Location
    mark: bytes

    def confirm(self) -> None:
        if not _content(self.file).startswith(self.mark):
            raise PackingError(f"Another job has taken over {self.file.parent}, so this one writes no more there.")


def _content(file: Location) -> bytes:
    try:
        return file.read()
    except FileNotFoundError:
        return b""


def exclusive(folder: Location) -> AbstractContextManager[Lease | None]:
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    return (_file_lock if folder.is_local else _lease)(folder / LOCK, holder)


def _in_use(file: Location, holder: bytes) -> PackingError:
    name = holder.decode(errors="replace").partition("\n")[0] or "another process"
    return PackingError(f"{file.parent} is in use by a job that is still running: {name}.")


@contextmanager
def _file_lock(file: Location, holder: str) -> Iterator[Lease | None]:
    """The kernel frees it when its process ends, however that happens."""
    while True:
        with writing_to(file.parent):
            file.parent.make_folder()
            handle = open(file.path, "a+b", buffering=0)  # noqa: SIM115
        with handle:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use(file, file.read()) from None
            except OSError:  # a mount without locks
                break
            if not os.fstat(handle.fileno()).st_nlink:
                continue  # its last holder removed it while it was being opened
            with suppress(OSError):  # the name only helps a message, and the disk may be full
                handle.truncate(0)
                handle.write(holder.encode())
            try:
                yield None
            finally:
                file.delete()
            return
    with _lease(file, holder) as lease:
        yield lease


@contextmanager
def _lease(file: Location, holder: str) -> Iterator[Lease]:
    """Object stores have no locks, so the holder keeps rewriting a file. No clocks are compared."""
    if seen := _content(file):
        notice(f"Another job has used {file.parent}. Watching for {_HEARTBEAT_S * _BEATS_MISSED:g} s whether it runs.")
        for _ in range(_BEATS_MISSED):
            time.sleep(_HEARTBEAT_S)
            if (now := _content(file)) and now != seen:
                raise _in_use(file, now)
    mine = f"{holder}\n{uuid.uuid4()}\n"
    file.write(mine)
    time.sleep(_HEARTBEAT_S / 6)
    if not (now := _content(file)).startswith(mine.encode()):  # two began at once, and the later write wins
        raise _in_use(file, now)
    done, lease = threading.Event(), Lease(file, mine.encode())

    def beat() -> None:
        with suppress(PackingError):  # it is lost, as the next to confirm it will find
            while not done.wait(_HEARTBEAT_S):
                with suppress(OSError):
                    lease.confirm()
                    with impatient():  # a write that had waited might land on a successor's
                        if not done.is_set():
                            file.write(f"{mine}{time.time()}")

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield lease
    finally:
        done.set()
        thread.join(_HEARTBEAT_S * _BEATS_MISSED)
        with suppress(OSError, PackingError), impatient():  # one that is left behind only delays the next job
            lease.confirm()
            file.delete()
