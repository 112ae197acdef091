"""What the training loop needs from its surroundings, and the events that it sends to the driver."""

import datetime
import socket
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from packing.checkpoint.folders import Checkpoint
from packing.core.errors import PackingError
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep
from packing.stream.cursor import Cursor
from packing.stream.spec import StreamSpec

if TYPE_CHECKING:  # the actor that passes the events on has no use for torch
    from packing.engine.parallel import ParallelLayout

# Downloading, loading and compiling keep the other ranks waiting in a collective. The driver's watch ends a hang.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=12)


@dataclass(frozen=True)
class Log:
    text: str


@dataclass(frozen=True)
class Placed:
    """The workers have their nodes."""


@dataclass(frozen=True)
class Ready:
    """From here on, the run can be stopped cleanly, and a missing heartbeat means a hang."""


@dataclass(frozen=True)
class StepDone:
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Saved:
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Finished:
    """The workers have saved the step that they ended on."""


@dataclass(frozen=True)
class Failed:
    """From any rank. It is text, since the error itself may not survive pickling."""

    summary: str
    traceback: str
    refusal: PackingError | None  # if that is what it was
    has_cause: bool


class WorkerContext(ABC):
    """Ray Train gives one to each worker. The loop itself knows nothing of Ray."""

    @property
    def node_id(self) -> str:
        return socket.gethostname()

    @abstractmethod
    def emit(self, event: Any) -> None:
        """Tell the driver. Only the first rank is heard."""

    def log(self, text: str) -> None:
        self.emit(Log(text))

    @abstractmethod
    def heartbeat(self) -> None: ...

    @abstractmethod
    def wants_stop(self) -> bool: ...

    @abstractmethod
    def wants_checkpoint(self) -> bool:
        """True once after a node has been told of its preemption."""

    @abstractmethod
    def steps(
        self, spec: StreamSpec, cursor: Cursor, epochs: int | None, batching: Batching, layout: "ParallelLayout"
    ) -> Generator[RankStep, None, None]:
        """This rank's part of a stream, which starts at once, in the background. Every rank must call it.

        It is let go of once every rank has read it to its end, or closed it.
        """

    @abstractmethod
    def report(self, checkpoint: Checkpoint) -> None:
        """Register a complete checkpoint. Every rank must call it."""
