"""Where files that can be made again go, such as converted copies of the user's data."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
import threading

from packing.storage.location import Location, writing_to

# Deletes a folder once its standard input ends. It runs in the background of a shell that exits at once, so that it is
# no child of ours.
_SWEEPER = 'exec 3<&0; (read -r nothing <&3; rm -rf -- "$0") &'
_MAKING_FOLDER = threading.Lock()


def scratch_folder(given: str | None) -> Location:
    """Return the given folder, or else this process's temporary one."""
    return Location.of(given or temporary_folder())


def temporary_folder() -> str:
    """Return a folder that only this user can enter, and that is deleted when this process ends, however it ends."""
    parent = tempfile.gettempdir()
    with _MAKING_FOLDER, writing_to(Location.of(parent)):
        return _make_folder(parent)


@functools.cache
def _make_folder(parent: str) -> str:
    folder = tempfile.mkdtemp(prefix="packing-scratch-", dir=parent)
    atexit.register(_delete, folder, owner=os.getpid())

    # The pipe's other end is never closed, so the sweeper's input ends when this process and its forks have gone.
    read_end, _ = os.pipe()
    with open(read_end, "rb") as pipe:
        subprocess.run(
            ["/bin/sh", "-c", _SWEEPER, folder],
            stdin=pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            start_new_session=True,
            check=False,
        )
    return folder


def _delete(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)
