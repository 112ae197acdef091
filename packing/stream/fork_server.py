"""Starts the embedded Ray's workers by forking one process that has already imported Ray.

A training job has about a dozen Ray processes, and each would spend two CPU seconds on the same imports.
Ray runs this file in place of its own worker launcher. It hands its arguments, environment and standard
streams to the server, and lives for as long as the forked worker does. Whatever the server cannot take,
such as a runtime environment with its own Python, goes to Ray's launcher as usual.

Only the standard library may be imported at the top: the launcher has to start at once.
"""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "PACKING_FORK_SERVER"  # with the role appended, the path of a server's socket
ROLE_VARIABLE = "PACKING_FORK_ROLE"  # in an actor's runtime environment: which server it should come from
_CONTEXT = "--serialized-runtime-env-context="


def serve(roles: list[tuple[int, list[str]]]) -> None:
    """Fork a worker for each launcher, until standard input closes. It brings the session ids of Ray's processes.

    A role is a listening socket and the modules to import for it. Each role after the first has a server of its own,
    forked from the one before, so that nothing is imported twice.
    """
    import gc
    import importlib
    import select
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()
    for number, (listener_fd, modules) in enumerate(roles, 1):
        listener = socket.socket(fileno=listener_fd)
        for module in modules:
            importlib.import_module(module)
        gc.freeze()  # the collector would touch, and so copy, every page that the workers share
        if number == len(roles) or os.fork():
            break
        listener.close()
    for later_fd, _ in roles[number:]:
        os.close(later_fd)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    watched = [listener, sys.stdin] if number == 1 else [listener]
    sessions = b""
    while True:
        if sys.stdin in select.select(watched, [], [])[0]:
            if not (more := os.read(0, 4096)):
                return _clean_up({*map(int, sessions.split()), os.getsid(0)})
            sessions += more
            continue
        launcher, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _become_worker(launcher)
        launcher.close()


def _clean_up(sessions: set[int]) -> None:
    """The command has been killed, or it would have ended this server first. End its Ray, and remove its files."""
    import shutil
    from contextlib import suppress

    import psutil

    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != os.getpid() and os.getsid(process.pid) in sessions:
                process.kill()
    shutil.rmtree(os.path.dirname(os.environ[SOCKET_VARIABLE]), ignore_errors=True)
    os._exit(0)


def _become_worker(launcher: socket.socket) -> None:
    import runpy

    import numpy

    _, streams, _, _ = socket.recv_fds(launcher, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with launcher.makefile("rb") as lines:
        request = json.loads(lines.readline())
    launcher.detach()  # stays open until this process ends, which is how the launcher knows
    os.setpgid(0, 0)  # Ray ends a worker's whole process group
    os.environ.clear()
    os.environ.update(request["environment"])
    numpy.random.seed()
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def launch(arguments: list[str]) -> None:
    context: dict = next(
        (json.loads(each[len(_CONTEXT) :] or "{}") for each in arguments if each.startswith(_CONTEXT)), {}
    )
    variables = context.pop("env_vars", None) or {}
    plain = all(value == sys.executable or not value for value in context.values())
    if plain and all(name.startswith(("RAY_", "PACKING_")) for name in variables):  # others may matter at import
        with socket.socket(socket.AF_UNIX) as server:
            if server.connect_ex(os.environ[SOCKET_VARIABLE] + variables.get(ROLE_VARIABLE, "")) == 0:
                request = {
                    "arguments": [each for each in arguments if not each.startswith((_CONTEXT, "--language="))],
                    "environment": {**os.environ, **variables},
                }
                socket.send_fds(server, [b"."], [0, 1, 2])
                server.sendall(json.dumps(request).encode() + b"\n")
                server.recv(1)
                return
    launcher = os.path.join(os.path.dirname(arguments[0]), "setup_worker.py")
    os.execv(sys.executable, [sys.executable, launcher, *arguments])


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(json.loads(os.environ["PACKING_FORK_ROLES"]))
    else:
        launch(sys.argv[1:])
