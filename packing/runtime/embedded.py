"""A private Ray on this machine. It listens on loopback only, contacts nothing outside, and leaves nothing behind."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray

from packing.core.console import notice
from packing.runtime import compat

_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # also how soon the end of a run is noticed
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # these three feed a dashboard, and there is none
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

# A program that cleans up if this process is killed and so cannot. It is given Ray's folder as its argument, and the
# session ids of Ray's processes on standard input. Reading that input ends only when this process has gone.
_SWEEPER = """
import contextlib, os, shutil, sys, psutil
sessions = set(map(int, sys.stdin.read().split()))
for process in psutil.process_iter():
    with contextlib.suppress(OSError, psutil.Error):
        if os.getsid(process.pid) in sessions:
            process.kill()
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""

_FOLDER_VARIABLE = "PACKING_EMBEDDED_RAY"  # Ray's processes have their folder in it, which tells them from any others
_MAX_FOLDER_LENGTH = 40  # Ray's sockets lie deep in its folder, and a socket's path is limited to about 104 bytes
_BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
_EXIT_TIMEOUT_S = 5


def count_cores() -> int:
    """Count the cores that this process can use, given its affinity and its container's limit."""
    allowed = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    return max(1, min(compat.count_container_cpus(), allowed))


class EmbeddedRay(ExitStack):
    """A context in which Ray runs, from the call of `start` until the context is left."""

    def start(self, cpus: int) -> None:
        """Start Ray with this many logical CPUs, and connect this process to it."""
        notice("Starting Ray...")
        # What is registered here is undone in the reverse order.
        folder = _make_short_folder()
        sweeper = subprocess.Popen(
            [sys.executable, "-Pc", _SWEEPER, folder], stdin=subprocess.PIPE, start_new_session=True
        )
        self.enter_context(sweeper)
        self.callback(sweeper.kill)
        self.callback(shutil.rmtree, folder, ignore_errors=True)

        self.callback(compat.forget_auth_token)
        self.enter_context(_with_environment({**_RAY_ENVIRONMENT, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        self.callback(_shut_down_ray, folder)
        if threading.current_thread() is threading.main_thread():
            self.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Ray sets its own
        compat.forget_auth_token()
        self.enter_context(compat.on_loopback())

        with _with_environment({**_make_stand_in_home(Path(folder, "home")), _FOLDER_VARIABLE: folder}):
            session_ids = compat.init_private_ray(
                folder,
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        assert sweeper.stdin
        os.write(sweeper.stdin.fileno(), " ".join(map(str, session_ids)).encode())


def _make_short_folder() -> str:
    """Make Ray's folder in the temporary folder, or in /tmp if its path would be too long there."""
    fits = len(tempfile.gettempdir()) + len("/packing-12345678") <= _MAX_FOLDER_LENGTH
    return tempfile.mkdtemp(prefix="packing-", dir=None if fits else "/tmp")


def _make_stand_in_home(home: Path) -> dict[str, str]:
    """Make a home folder for Ray's processes, and return the environment variables that point to it.

    Ray asks the clouds' metadata addresses where it is running, unless it finds `_BOOTSTRAP_FILE` in the home folder.
    All else in the real one, such as credentials, is linked.
    """
    real_home = Path.home()
    home.mkdir()
    (home / _BOOTSTRAP_FILE).write_text("{}\n")
    with suppress(OSError):
        for entry in real_home.iterdir():
            if entry.name not in (".ray", _BOOTSTRAP_FILE, "ray_results"):
                (home / entry.name).symlink_to(entry)
    # If there is no ~/.cache yet, there is no link to it, and downloads would be deleted with the stand-in.
    return {"HOME": str(home), "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(real_home / ".cache"))}


@contextmanager
def _with_environment(variables: dict[str, str]) -> Iterator[None]:
    originals = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, original in originals.items():
            if original is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = original


def _shut_down_ray(folder: str) -> None:
    """End the processes of the Ray in `folder`, and no others. They are looked for only below this process."""
    processes: set[psutil.Process] = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.environ().get(_FOLDER_VARIABLE) == folder:
                processes |= {child, *child.children(recursive=True)}
    try:
        if ray.is_initialized():
            ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        wait_for_exit(processes)


def wait_for_exit(processes: Collection[psutil.Process]) -> None:
    """Wait a few seconds at most for processes that have been killed. psutil would also wait for them to be reaped."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while any(_is_alive(process) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
