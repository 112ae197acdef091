"""The actor through which the workers reach the driver, and the driver asks them to stop.

Events pass through it pickled, so that it need not import their modules, some of which load torch.
"""

import pickle
from dataclasses import dataclass

import ray
import ray.cloudpickle

from packing.runtime import compat
from packing.runtime.cluster import select_node


class _EventQueue:
    """The actor itself. `EventQueue` says what each call is for."""

    def __init__(self) -> None:
        self.events: list[bytes] = []
        self.had_heartbeat = False
        self.stop_requested = False
        self.controller: ray.actor.ActorHandle | None = None

    def put(self, event: bytes) -> None:
        self.events.append(event)

    def check_in(self, had_heartbeat: bool) -> bool:
        self.had_heartbeat |= had_heartbeat
        return self.stop_requested

    def collect(self, request_stop: bool) -> tuple[list[bytes], bool]:
        collected = (self.events, self.had_heartbeat)
        self.events = []
        self.had_heartbeat = False
        self.stop_requested = request_stop
        return collected

    def set_controller(self, controller: "ray.actor.ActorHandle") -> None:
        self.controller = controller

    def abort_training(self) -> bool:
        if self.controller is None:
            return False
        compat.abort_training(self.controller)
        return True


@dataclass(frozen=True)
class News:
    """What has happened since the driver last asked."""

    events: list[object]
    made_progress: bool  # there was an event, or a worker's heartbeat


class EventQueue:
    """A handle to the actor, which starts on `node` when this is made. It can be sent to other processes."""

    def __init__(self, node: str) -> None:
        self.actor = ray.remote(_EventQueue).options(num_cpus=0, label_selector=select_node(node)).remote()

    # For workers

    def put(self, event: object, wait: bool = False) -> None:
        """Send the driver an event. `wait` for it to arrive if this process may end soon, which would lose it."""
        receipt = self.actor.put.remote(ray.cloudpickle.dumps(event))
        if wait:
            ray.get(receipt)

    def check_in(self, had_heartbeat: bool) -> bool:
        """Say whether this worker has made progress, and return whether the driver wants the run to stop."""
        return ray.get(self.actor.check_in.remote(had_heartbeat))

    # For Ray Train's controller

    def set_controller(self, controller: "ray.actor.ActorHandle") -> None:
        self.actor.set_controller.remote(controller)

    # For the driver

    def collect(self, request_stop: bool) -> News:
        """Take the events so far, and say whether the workers should stop."""
        events, had_heartbeat = ray.get(self.actor.collect.remote(request_stop))
        return News([pickle.loads(event) for event in events], made_progress=had_heartbeat or bool(events))

    def abort_training(self, timeout_s: float) -> bool:
        """Have Ray Train's controller end its workers. Returns false if there is no controller yet."""
        return ray.get(self.actor.abort_training.remote(), timeout=timeout_s)

    def close(self) -> None:
        ray.kill(self.actor)
