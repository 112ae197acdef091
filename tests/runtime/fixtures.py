"""The Ray cluster that the tests of one pytest process share. `tests/conftest.py` loads this file as a plugin."""

import pytest

from packing.runtime.embedded import EmbeddedRay

CLUSTER_CPUS = 8  # logical ones


class SharedRay:
    """An embedded Ray that is started when a test first needs it, and again if a test has had it stopped."""

    def __init__(self):
        self.embedded = None

    def start(self):
        if self.embedded is None:
            self.embedded = EmbeddedRay()
            self.embedded.start(CLUSTER_CPUS)

    def stop(self):
        if self.embedded is not None:
            self.embedded.close()
            self.embedded = None


@pytest.fixture(scope="session")
def shared_ray():
    shared = SharedRay()
    yield shared
    shared.stop()


@pytest.fixture(scope="module", autouse=True)
def _ray_stops_once_no_test_needs_it(request, shared_ray):
    """An idle Ray takes a tenth of a core."""
    tests = request.session.items
    first_of_this_file = next(number for number, test in enumerate(tests) if test.path == request.path)
    if not any("cluster" in test.fixturenames for test in tests[first_of_this_file:]):
        shared_ray.stop()


@pytest.fixture(scope="module")
def cluster(shared_ray):
    """Ray runs in this process. Its workers have the environment and the folder that the process had at its start."""
    shared_ray.start()


@pytest.fixture
def no_cluster(shared_ray):
    """No Ray runs in this process, so the test can start its own. Do not use it in a file that uses `cluster`."""
    shared_ray.stop()
