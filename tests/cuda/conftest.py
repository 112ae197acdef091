from pathlib import Path

import pytest
import torch

from tests.cuda import standin
from tests.engine.steps import one_rank


def pytest_collection_modifyitems(items):
    """Start the whole training jobs first. Begun last, one would leave the other core idle until it ends."""
    jobs = Path(__file__).with_name("test_train.py")
    items.sort(key=lambda item: item.path != jobs)


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not standin.is_active():
        pytest.skip("it needs the stand-in GPU: run `make test-cuda`")
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU, or the stand-in of `make test-cuda`")


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """An NCCL process group of one, in the test's own process."""
    with one_rank(tmp_path, monkeypatch, torch.device("cuda", 0)):
        yield
