"""Running the command as a user would, and watching the processes that it starts."""

import subprocess
import time
from contextlib import suppress

import psutil
import yaml

from tests.support import PACKING


class Command:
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
        self.family = {psutil.Process(self.process.pid)}
        self.addresses, self.watch_addresses = set(), watch_addresses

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
        with suppress(psutil.Error):
            self.family.update(psutil.Process(self.process.pid).children(recursive=True))
        pids = {process.pid for process in self.family}
        for each in psutil.net_connections("inet") if self.watch_addresses else ():
            if each.pid in pids:
                self.addresses.update(end.ip.removeprefix("::ffff:") for end in (each.laddr, each.raddr) if end)

    def alive(self, title=""):
        found = []
        for process in self.family:
            with suppress(psutil.Error):
                running = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
                if running and " ".join(process.cmdline()).startswith(title):
                    found.append(process)
        return found

    def until(self, condition):
        """A hang is ended by pytest's timeout."""
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            self.look()
            time.sleep(0.25)

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode
