"""Waiting out object storage's bad minutes."""

import io
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from packing.core.console import warn
from packing.core.errors import PackingError, brief

PATIENCE_S = 360.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _TELL_EVERY_S = 0.25, 8.0, 60.0
# pyarrow raises a plain OSError, with the store's own words.
_BUSY = re.compile(
    r"UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL|REQUEST_TIMEOUT|RESOURCE_EXHAUSTED"
    r"|(HTTP status|[Ee]rror) '?(5\d\d|429|408)\b|Too Many Requests"
)
_UNREACHABLE = re.compile(r"NETWORK_CONNECTION|DEADLINE_EXCEEDED")
_PATIENT = ContextVar("patient", default=True)
Result = TypeVar("Result")


class Outage(PackingError, OSError):
    """One that has outlasted our patience."""


@dataclass
class _Process:
    answered: set[str] = field(default_factory=set)  # an address that never has is more likely mistyped than down
    in_job: bool = False  # the driver has had answers from all that the job uses
    tell: Callable[[str], Any] = field(default=warn)
    heartbeat: Callable[[], None] = field(default=lambda: None)
    told_at: float = -_TELL_EVERY_S


PROCESS = _Process()


class Wait:
    """For the tries of one operation on one store."""

    def __init__(self, store: str) -> None:
        self.store, self.since, self.pause = store, 0.0, _FIRST_PAUSE_S

    def worth_it(self, error: BaseException) -> bool:
        self.since = self.since or time.monotonic()
        return _PATIENT.get() and self.passes(error) and time.monotonic() - self.since < PATIENCE_S

    def passes(self, error: BaseException) -> bool:
        if not isinstance(error, OSError) or isinstance(error, Outage | FileNotFoundError):
            return False
        cut_off = isinstance(error, ConnectionError | TimeoutError) or _UNREACHABLE.search(str(error))
        return (PROCESS.in_job or self.store in PROCESS.answered) if cut_off else bool(_BUSY.search(str(error)))

    def rest(self, error: BaseException) -> None:
        if time.monotonic() - PROCESS.told_at >= _TELL_EVERY_S:
            PROCESS.told_at = time.monotonic()
            PROCESS.tell(f"{self.store} does not answer, and is waited for up to {PATIENCE_S:g} s: {brief(error)}")
        asked = getattr(getattr(error, "response", None), "headers", {}).get("Retry-After", "")
        time.sleep(min(int(asked), PATIENCE_S) if asked.isdecimal() else self.pause * random.uniform(0.5, 1))
        self.pause = min(2 * self.pause, _LONGEST_PAUSE_S)
        PROCESS.heartbeat()


def patiently(store: str, operation: Callable[[], Result]) -> Result:
    wait = Wait(store)
    while True:
        try:
            result = operation()
        except OSError as error:
            if wait.worth_it(error):
                wait.rest(error)
                continue
            if _PATIENT.get() and wait.passes(error):
                raise Outage(f"{store} has not answered for {PATIENCE_S:g} s: {brief(error)}") from error
            raise
        PROCESS.answered.add(store)
        return result


@contextmanager
def impatient() -> Iterator[None]:
    """For what will be tried again anyway."""
    token = _PATIENT.set(False)
    try:
        yield
    finally:
        _PATIENT.reset(token)


class PatientFile(io.RawIOBase):
    """A remote file, each read of which is tried again."""

    def __init__(self, store: str, open_file: Callable[[], Any]) -> None:
        self.store, self.file, self.position = store, patiently(store, open_file), 0
        self.size = self.file.size()

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = (0, self.position, self.size)[whence] + offset
        return self.position

    def read(self, size: int = -1) -> bytes:
        size = self.size - self.position if size < 0 else min(size, self.size - self.position)
        data = patiently(self.store, lambda: self.file.read_at(size, self.position)) if size > 0 else b""
        self.position += len(data)
        return data
