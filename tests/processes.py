"""Running the command as a user would, and watching the processes that it starts."""

import subprocess
import time
from contextlib import suppress

import psutil
import yaml

from tests.support import PACKING


def alive(processes, title=""):
    """Return those of the processes that are running, and whose command line begins with `title`."""
    running = []
    for process in processes:
        with suppress(psutil.Error):
            is_running = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            if is_running and " ".join(process.cmdline()).startswith(title):
                running.append(process)
    return running


class Command:
    """`packing VERB config.yaml ...`, started in `folder`. Leaving its `with` block kills all that it has started."""

    def __init__(self, folder, verb, config, *arguments, env=None, watch_addresses=False, program=PACKING):
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        self.log = folder / f"log-{time.monotonic_ns()}.txt"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, verb, "config.yaml", *arguments],
                cwd=folder,
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.family = {psutil.Process(self.process.pid)}  # the command, and every descendant that has been seen
        self.watch_addresses = watch_addresses
        self.addresses = set()  # at either end of the family's sockets

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.output)
        self.kill()

    def kill(self):
        self.look()
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def look(self):
        """Note the command's descendants, and their sockets' addresses if those are watched."""
        with suppress(psutil.Error):
            self.family.update(psutil.Process(self.process.pid).children(recursive=True))
        if self.watch_addresses:
            pids = {process.pid for process in self.family}
            for connection in psutil.net_connections("inet"):
                if connection.pid in pids:
                    ends = (connection.laddr, connection.raddr)
                    self.addresses.update(end.ip.removeprefix("::ffff:") for end in ends if end)

    def alive(self, title=""):
        return alive(self.family, title)

    def until(self, condition):
        """Wait for a condition, and fail if the command ends first. A hang is ended by pytest's timeout."""
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            self.look()
            time.sleep(0.25)

    def wait(self):
        """Wait for the command to end, and return its exit status."""
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode
