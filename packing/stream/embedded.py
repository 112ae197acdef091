"""A private Ray on this machine: on loopback, silent towards the outside, and gone without a trace."""

import json
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil

from packing.stream import fork_server

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",  # also how soon the end of a run is noticed
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # these three feed a dashboard, and there is none
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_kill_idle_workers_interval_ms": "0",  # or a reader is ended between two windows, and started again
    "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages, which spares CPU training most of its page faults
    "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
TRAINER = "trainer"
_PRELOADED = [
    "ray.data",
    "ray.data._internal.issue_detection",
    "ray.data._internal.planner.planner",
    "ray.train.v2._internal.execution.controller",
    "pydantic.v1",
    "packing.stream.feeder",
    "packing.stream.pack_files",
]
_PRELOADED_FOR_TRAINERS = ["packing.train.worker", "packing.train.loop", "transformers.modeling_layers"]
_AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")
_MARK = "PACKING_EMBEDDED_RAY"
_SOCKET_ROOM = 40  # Ray's sockets lie deep in its folder, and a socket's path is limited to about 104 bytes


def cores() -> int:
    from ray._private.utils import get_num_cpus  # knows a container's limit

    return max(1, min(get_num_cpus(), len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1))


class EmbeddedRay(ExitStack):
    """Entering begins the slow imports in the background. Ray itself waits for `start`."""

    def __init__(self, cpu_trainers: bool = False) -> None:
        super().__init__()
        self.server: subprocess.Popen[bytes] | None = None
        # Tokenizer actors must never see torch, and a process that has touched CUDA cannot be forked.
        self.roles = {"": _PRELOADED, **({TRAINER: _PRELOADED_FOR_TRAINERS} if cpu_trainers else {})}

    def __enter__(self) -> Self:
        short = len(tempfile.gettempdir()) + len("/packing-12345678") <= _SOCKET_ROOM
        self.folder = Path(tempfile.mkdtemp(prefix="packing-", dir=None if short else "/tmp"))
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.callback(_forget_token)
        self.enter_context(_environment({**_SETTINGS, "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        self.variables = {
            **_stand_in_home(self.folder / "home"),
            _MARK: str(self.folder),
            fork_server.SOCKET_VARIABLE: str(self.folder / "fork"),
        }
        self.callback(lambda: self.server and self.server.communicate())
        self.callback(_shut_down, str(self.folder))
        if psutil.LINUX:  # elsewhere, system libraries do not survive a fork
            self._start_fork_server()
        return self

    def start(self, cpus: int) -> None:
        import ray
        from ray._private import ray_constants
        from ray._private.node import Node

        _forget_token()
        self.enter_context(_replaced(ray_constants, ENABLE_RAY_CLUSTER=False))  # read when Ray was first imported
        if threading.current_thread() is threading.main_thread():
            self.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Ray sets its own
        start_raylet = Node.start_raylet

        def with_launcher(node: Any, *args: Any, **kwargs: Any) -> None:
            node._ray_params.setup_worker_path = fork_server.__file__
            for port in _AGENT_PORTS:  # the raylet waits for these; -1 is "not in use"
                ray._raylet.persist_port(node.get_session_dir_path(), node.node_id, getattr(ray._raylet, port), -1)
            start_raylet(node, *args, **kwargs)
            # Ray's own wait for the node looks only once a second, and says what went wrong if this one ends.
            deadline = time.monotonic() + 10
            while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
                time.sleep(0.02)

        def agent_command(kind: str, _session: str) -> list[str]:
            """The raylet must have a dashboard agent, so it gets a process that waits for its input to close."""
            idle = [sys.executable, "-ISc", "import sys; sys.stdin.read()"]
            return idle if kind == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT else [sys.executable, "-u"]

        def skip(*_: Any, **__: Any) -> None:
            """`ray.init` has no switch for three processes that only slow the start, or for the raylet's remarks."""

        changes = {"start_api_server": skip, "start_monitor": skip, "start_log_monitor": skip}
        with (
            _environment(self.variables),
            _replaced(Node, start_raylet=with_launcher, **changes),
            # A signal to the command's process group is for the command, which needs Ray in order to save.
            _replaced(ray._private.services, ConsolePopen=partial(subprocess.Popen, start_new_session=psutil.LINUX)),
            _replaced(ray._private.services, _build_python_executable_command_memory_profileable=agent_command),
            _replaced(ray._private.utils, get_dashboard_dependency_error=ImportError),  # it imports the dashboard
            _replaced(ray._private.worker, listen_error_messages=skip),
        ):
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(self.folder),
            )
        # Each of these leads a session of its own.
        started = [
            each.process.pid for kind in ray._private.worker._global_node.all_processes.values() for each in kind
        ]
        if self.server:
            with suppress(OSError):  # without the server, workers start in the usual way
                os.write(self.server.stdin.fileno(), " ".join(map(str, started)).encode())  # type: ignore[union-attr]

    def _start_fork_server(self) -> None:
        with ExitStack() as listeners:
            roles = {}
            for role, modules in self.roles.items():
                listener = listeners.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(self.variables[fork_server.SOCKET_VARIABLE] + role)
                listener.listen(256)
                roles[listener.fileno()] = modules
            self.server = subprocess.Popen(
                [sys.executable, "-P", fork_server.__file__, "--serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=list(roles),
                env={
                    "OMP_NUM_THREADS": "1",
                    **os.environ,
                    **self.variables,
                    "PACKING_FORK_ROLES": json.dumps(list(roles.items())),
                },
                start_new_session=True,
            )


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _stand_in_home(home: Path) -> dict[str, str]:
    """A home folder for Ray's processes, with links to everything in the real one, such as credentials.

    Ray asks the clouds' metadata addresses where it is running unless it finds this file there.
    """
    real = Path.home()
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    with suppress(OSError):
        for entry in real.iterdir():
            if entry.name not in (".ray", "ray_bootstrap_config.yaml", "ray_results"):
                (home / entry.name).symlink_to(entry)
    return {"HOME": str(home), "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(real / ".cache"))}


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _forget_token() -> None:
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def _shut_down(mark: str) -> None:
    """End this Ray's processes and no others: those below this one that began with its mark."""
    import ray

    ours = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.environ().get(_MARK) == mark:
                ours |= {child, *child.children(recursive=True)}
    try:
        if ray.is_initialized():
            ray.shutdown()
    finally:
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 5  # not psutil.wait_procs, which also waits for init to reap them
        while any(map(_is_alive, ours)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
