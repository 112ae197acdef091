import pytest

from tests.training.steps import one_rank, without_cpp


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A process group of one, in the test's own process."""
    without_cpp(monkeypatch.setattr)
    with one_rank(tmp_path, monkeypatch):
        yield
