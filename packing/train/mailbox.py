"""The workers' line to the driver, which does all the talking to the user."""

from dataclasses import dataclass
from typing import Any

import ray

from packing.stream.cursor import Cursor


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class StepDone:
    record: dict[str, Any]


@dataclass(frozen=True)
class Finished:
    cursor: Cursor


class _Mailbox:
    def __init__(self) -> None:
        self.events: list[Any] = []

    def post(self, event: Any) -> None:
        self.events.append(event)

    def collect(self) -> list[Any]:
        events, self.events = self.events, []
        return events


def start_mailbox(node: str) -> Any:
    return ray.remote(_Mailbox).options(num_cpus=0, label_selector={"ray.io/node-id": node}).remote()
