import pytest

from packing.storage import retries
from tests.bucket import serving
from tests.storage.clock import InstantClock


@pytest.fixture
def bucket():
    """A new bucket. Called with a name, it gives that name's URI."""
    with serving() as served:
        yield served


@pytest.fixture
def clock(monkeypatch):
    """The clock of a driver that has not used any store yet."""
    clock = InstantClock()
    monkeypatch.setattr(retries, "PROCESS", retries.ProcessState(clock=clock))
    return clock
