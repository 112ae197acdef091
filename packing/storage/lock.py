"""The lock that keeps a folder to one live job. A job that was killed blocks nothing.

On a disk it is a file lock, which the kernel frees however its process ends. Object stores and some mounts have no
locks. There it is a lease: a file that its holder keeps rewriting, and that a newcomer watches for changes. No two
machines' clocks are compared.
"""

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
from packing.storage.retries import without_retries

LOCK = ".lock"
_RENEW_EVERY_S = 3.0
_MISSED_RENEWALS = 5  # after so many, a lease's holder counts as dead


@dataclass(frozen=True)
class Lease:
    """A claim on a folder. It can lapse during an outage, so whoever writes for its holder confirms it first."""

    file: Location
    mark: bytes  # what the file begins with for as long as the lease is held

    def confirm(self) -> None:
        """Raise if another job has taken the folder."""
        if not _read_or_empty(self.file).startswith(self.mark):
            raise PackingError(f"Another job has taken over {self.file.parent}, so this one writes no more there.")


def exclusive(folder: Location) -> AbstractContextManager[Lease | None]:
    """Hold `folder` for the length of a `with` block, or raise if a live job has it. A file lock gives no lease."""
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    if folder.is_local:
        return _hold_file_lock(folder / LOCK, holder)
    return _hold_lease(folder / LOCK, holder)


@contextmanager
def _hold_file_lock(file: Location, holder: str) -> Iterator[Lease | None]:
    while True:
        with writing_to(file.parent):
            file.parent.make_folder()
            handle = open(file.path, "a+b", buffering=0)  # noqa: SIM115
        with handle:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _in_use_error(file, file.read()) from None
            except OSError:
                break  # a mount without locks
            if os.fstat(handle.fileno()).st_nlink == 0:
                continue  # the last holder removed the file after it was opened here, so this lock is on nothing
            with suppress(OSError):  # the name only helps a message, and the disk may be full
                handle.truncate(0)
                handle.write(holder.encode())
            try:
                yield None
            finally:
                file.delete()
            return

    with _hold_lease(file, holder) as lease:
        yield lease


@contextmanager
def _hold_lease(file: Location, holder: str) -> Iterator[Lease]:
    _refuse_live_holder(file)
    lease = _claim(file, holder)
    released = threading.Event()
    renewer = threading.Thread(target=_renew_lease, args=(lease, released), name="lease renewer", daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        released.set()
        renewer.join(_RENEW_EVERY_S * _MISSED_RENEWALS)
        with suppress(OSError, PackingError), without_retries():  # a file that is left behind only delays the next job
            lease.confirm()
            file.delete()


def _refuse_live_holder(file: Location) -> None:
    """Watch a lease that is already there, and raise if somebody renews it."""
    first_seen = _read_or_empty(file)
    if not first_seen:
        return
    watch_s = _RENEW_EVERY_S * _MISSED_RENEWALS
    notice(f"Another job has used {file.parent}. Waiting {watch_s:g} s to see whether it is still running.")
    for _ in range(_MISSED_RENEWALS):
        time.sleep(_RENEW_EVERY_S)
        content = _read_or_empty(file)
        if content and content != first_seen:
            raise _in_use_error(file, content)


def _claim(file: Location, holder: str) -> Lease:
    """Write a new lease, and read it back a moment later: of two jobs that begin at once, the later write wins."""
    mark = f"{holder}\n{uuid.uuid4()}\n".encode()
    file.write(mark)
    time.sleep(_RENEW_EVERY_S / 6)
    content = _read_or_empty(file)
    if not content.startswith(mark):
        raise _in_use_error(file, content)
    return Lease(file, mark)


def _renew_lease(lease: Lease, released: threading.Event) -> None:
    """Keep changing the lease's file, until it is released or lost."""
    while not released.wait(_RENEW_EVERY_S):
        try:
            lease.confirm()
            with without_retries():  # a write that had waited out an outage might land on a successor's lease
                if not released.is_set():
                    lease.file.write(lease.mark + str(time.time()).encode())
        except OSError:
            continue  # the store may be back for the next renewal
        except PackingError:
            return  # another job has the folder, as the next writer to confirm the lease will find


def _read_or_empty(file: Location) -> bytes:
    try:
        return file.read()
    except FileNotFoundError:
        return b""


def _in_use_error(file: Location, content: bytes) -> PackingError:
    holder = content.decode(errors="replace").partition("\n")[0] or "another process"
    return PackingError(f"{file.parent} is in use by a job that is still running: {holder}.")
