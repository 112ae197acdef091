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

if TYPE_CHECKING:  # Ray Train's controller imports this module, and has no use for torch
    from packing.engine.distributed.layout import ParallelLayout

# Downloading, loading and compiling keep the other ranks waiting in a collective. It is the driver that ends a hang.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=12)

CHECKING_ISOLATION = "Choosing the attention kernel, and checking that packed documents stay apart..."


@dataclass(frozen=True)
class Log:
    """A message for the user. The driver shows each text only once."""

    text: str


@dataclass(frozen=True)
class Placed:
    """The workers have their nodes."""


@dataclass(frozen=True)
class Ready:
    """From here on, the run can be stopped cleanly, and a missing heartbeat means a hang."""


@dataclass(frozen=True)
class StepDone:
    metrics: dict[str, Any]  # the step's line of metrics.jsonl


@dataclass(frozen=True)
class Advanced:
    """A job that does not train has finished a step."""

    text: str  # for the progress bar
    share_done: float


@dataclass(frozen=True)
class Saved:
    """A checkpoint is complete, or a job that does not train has saved its progress."""


@dataclass(frozen=True)
class Finished:
    """The workers have saved the step that they ended on."""


@dataclass(frozen=True)
class Failed:
    """A worker has raised an error. Any rank may send this. It is text, since the error may not survive pickling."""

    summary: str  # one line
    traceback: str
    refusal: PackingError | None  # the error itself, if it is one that the user is meant to read
    has_cause: bool  # it was raised while another error was being handled, so its traceback is worth keeping


class DriverLink(ABC):
    """A worker's link to the driver, which lets it know nothing of Ray."""

    @property
    def node_id(self) -> str:
        """A name that is the same for the workers of one node."""
        return socket.gethostname()

    @abstractmethod
    def emit(self, event: object) -> None:
        """Send the driver an event. Only the first rank is heard."""

    def log(self, text: str) -> None:
        """Show the user a message. Only the first rank is heard."""
        self.emit(Log(text))

    @abstractmethod
    def heartbeat(self) -> None:
        """Note that this worker is making progress, so that a long step or save is not taken for a hang."""


class WorkerContext(DriverLink):
    """A job's link to the driver and to the data."""

    @abstractmethod
    def wants_stop(self) -> bool:
        """Tell whether the driver has asked the run to save and stop. Ranks may hear of it at different times."""

    @abstractmethod
    def wants_checkpoint(self) -> bool:
        """Return true once each time that a worker's node is given notice of its preemption."""

    @abstractmethod
    def steps(
        self, spec: StreamSpec, cursor: Cursor, epochs: int | None, batching: Batching, layout: "ParallelLayout"
    ) -> Generator[RankStep, None, None]:
        """Start a stream in the background, and return this rank's part of its steps. Every rank must call it.

        The stream's resources are freed once every rank has read it to its end, or closed it.
        """

    @abstractmethod
    def report(self, checkpoint: Checkpoint) -> None:
        """Register a complete checkpoint. Every rank must call it."""
