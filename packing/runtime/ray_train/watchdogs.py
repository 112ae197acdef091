"""The driver's timers for one attempt: for workers that get no nodes, and for workers that make no progress."""

import threading
import time
from contextlib import suppress

import ray

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.runtime import compat
from packing.runtime.placement import Placement
from packing.stream.spec import StreamSpec

_REMIND_EVERY_S = 60
_PROBE_AFTER_S = 30


class NodeWatchdog:
    """Says now and then what the workers are waiting for, and gives up after `timeout_s`."""

    def __init__(self, placement: Placement, timeout_s: float) -> None:
        self.placement = placement
        self.deadline = time.monotonic() + timeout_s
        self.reminded_at: float | None = None

    def check(self) -> None:
        """Call this while the workers have not been placed."""
        now = time.monotonic()
        is_due = self.reminded_at is None or now - self.reminded_at > _REMIND_EVERY_S
        if is_due and self._remind_if_nodes_are_missing():
            self.reminded_at = now
        if now > self.deadline:
            raise PackingError(
                f"After run.wait_for_nodes_s there is no room for {self.placement.describe_workers()}."
                f"{compat.describe_launch_failure()}"
            )

    def _remind_if_nodes_are_missing(self) -> bool:
        """Returns false, and says nothing, if the nodes are there and the workers are merely starting."""
        placement = self.placement
        resources = ray.cluster_resources()
        gpus = resources.get("GPU", 0)
        cpus = resources.get("CPU", 0)
        if placement.use_gpu:
            has_room = gpus >= placement.min_workers
        else:
            has_room = cpus >= placement.min_workers * placement.cpus_per_worker
        if has_room:
            return False
        notice(
            f"Waiting for {placement.describe_workers()}. The cluster has {gpus:g} GPUs and {cpus:g} CPUs so far."
            f"{compat.describe_launch_failure()}"
        )
        return True


class StallWatchdog:
    """Measures how long the workers have been silent."""

    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        self.progress_at = time.monotonic()
        self.probed_at = self.progress_at

    def reset(self) -> None:
        self.progress_at = time.monotonic()

    def has_stalled(self, timeout_s: float) -> bool:
        """Tell whether the silence has lasted longer than `timeout_s`. During a long one, also probe the storage."""
        now = time.monotonic()
        if now - max(self.progress_at, self.probed_at) > _PROBE_AFTER_S:
            self.probed_at = now
            threading.Thread(target=_probe_storage, args=(self.spec,), daemon=True).start()
        return now - self.progress_at > timeout_s


def _probe_storage(spec: StreamSpec) -> None:
    """Read a byte from each remote store that the data is in.

    The read tasks wait out an outage where nobody hears them. This read meets the same outage, and warns the user.
    """
    first_files = [source.files[0].stored_at for source in spec.sources]
    one_file_by_store = {location.root: location for location in first_files}
    for location in one_file_by_store.values():
        if not location.is_local:
            with suppress(OSError), location.open() as file:
                file.read(1)
