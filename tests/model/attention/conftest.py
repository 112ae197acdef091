import pytest

from tests.model import stand_ins


@pytest.fixture
def gpu(monkeypatch):
    """The CPU passes for an H100 that has every package."""
    library = stand_ins.install(monkeypatch)
    yield
    library._destroy()
