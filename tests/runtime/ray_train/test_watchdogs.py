from types import SimpleNamespace

import pytest

from packing.core.errors import PackingError
from packing.runtime.placement import Placement, Pool
from packing.runtime.ray_train import watchdogs

TWO_GPUS = Placement(min_workers=2, max_workers=2, use_gpu=True, cpus_per_worker=1, pool=Pool(1, 1))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watchdogs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_stall_is_counted_from_the_last_progress(clock):
    watchdog = watchdogs.StallWatchdog(SimpleNamespace(sources=[]))
    clock.now = 90
    assert not watchdog.has_stalled(100)
    watchdog.reset()
    clock.now = 180
    assert not watchdog.has_stalled(100)
    clock.now = 191
    assert watchdog.has_stalled(100)


@pytest.mark.parametrize(("gpus", "reminders"), [(1, 2), (2, 0)])
def test_missing_nodes_are_told_of_once_a_minute_until_the_timeout(clock, monkeypatch, capsys, gpus, reminders):
    monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": gpus, "CPU": 4})
    monkeypatch.setattr("packing.runtime.compat.describe_launch_failure", lambda: " No capacity.")
    watchdog = watchdogs.NodeWatchdog(TWO_GPUS, timeout_s=100)
    for second in range(2, 100, 2):
        clock.now = second
        watchdog.check()
    reminder = (
        "Waiting for 2 workers, each with a GPU and 1 CPU. The cluster has 1 GPUs and 4 CPUs so far. No capacity."
    )
    assert capsys.readouterr().err.splitlines() == [reminder] * reminders
    clock.now = 101
    with pytest.raises(PackingError, match=r"no room for 2 workers.* No capacity\."):
        watchdog.check()
