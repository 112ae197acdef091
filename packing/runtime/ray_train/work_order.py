"""What the driver sends to each of Ray Train's workers."""

from dataclasses import dataclass

from packing.runtime.placement import Placement
from packing.runtime.ray_train.event_queue import EventQueue
from packing.training.job.job import Job


@dataclass(frozen=True)
class WorkOrder:
    """All that a worker is sent."""

    entry: str  # the "module:function" to call with the job, a `WorkerContext` and the device
    job: Job
    placement: Placement
    driver_node: str  # where the feeders run
    queue: EventQueue
