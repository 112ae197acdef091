import subprocess
import sys
import threading

import pytest

from packing.core.errors import PackingError
from packing.storage import lock
from packing.storage.location import Location


def test_a_live_job_blocks_another_and_a_killed_one_does_not(tmp_path):
    code = "from packing.storage.lock import *\n"
    code += f"with exclusive(Location.of({str(tmp_path)!r})): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(PackingError, match=f"process {holder.pid} on"), lock.exclusive(Location.of(tmp_path)):
            pass
        holder.kill()
    with lock.exclusive(Location.of(tmp_path)):
        pass
    assert not list(tmp_path.iterdir())


def test_a_lease_that_has_lapsed_is_not_confirmed_and_leaves_its_successor_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_EVERY_S", 0.05)
    file = Location.of(tmp_path) / lock.LOCK
    with lock._hold_lease(file, "the first") as lease:
        lease.confirm()
        while any(thread.name == "lease renewer" for thread in threading.enumerate()):
            file.write("the second\n")
        with pytest.raises(PackingError, match="Another job has taken over"):
            lease.confirm()
    assert file.read() == b"the second\n"


def test_a_lease_does_the_same_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_EVERY_S", 0.1)
    file = Location.of(tmp_path) / lock.LOCK
    file.write("a job that was killed\n")
    with (
        lock._hold_lease(file, "the first"),
        pytest.raises(PackingError, match="the first"),
        lock._hold_lease(file, "the second"),
    ):
        pass
    assert not file.exists()
