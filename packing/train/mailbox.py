"""The workers' way to the driver, which does all the talking to the user."""

from typing import Any

import ray


class _Mailbox:
    def __init__(self) -> None:
        self.events: list[Any] = []
        self.ticked = self.stopping = False
        self.controller: Any = None

    def post(self, event: Any) -> None:
        self.events.append(event)

    def poll(self, ticked: bool) -> bool:
        """For workers: whether to stop."""
        self.ticked |= ticked
        return self.stopping

    def collect(self, stopping: bool) -> tuple[list[Any], bool]:
        """For the driver: the events since it last asked, and whether anything has moved."""
        events, moved = self.events, self.ticked or bool(self.events)
        self.events, self.ticked, self.stopping = [], False, stopping
        return events, moved

    def set_controller(self, controller: Any) -> None:
        self.controller = controller

    def abort(self) -> bool:
        """End Ray Train's controller and its workers, if it has started."""
        if self.controller:
            self.controller.abort.remote()
        return self.controller is not None


def start_mailbox(node: str) -> Any:
    return ray.remote(_Mailbox).options(num_cpus=0, label_selector={"ray.io/node-id": node}).remote()
