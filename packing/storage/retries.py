"""The one retry policy for storage: which failures are tried again, for how long, and with what pauses.

| Failure                              | What is repeated                          | Limit              |
|--------------------------------------|-------------------------------------------|--------------------|
| The store is busy, or is unreachable | The request, or a checkpoint's uploads    | 6 minutes          |
| A data file's read fails otherwise   | The read of its row group                 | 8 tries, about 8 s |
| A data file seems damaged            | The read of its row group                 | 3 tries            |

Each failure has one row, so the limits never multiply: an outage that outlasts its limit becomes an `Outage`, which
nothing tries again. The store's own client still resends a failed HTTP request for some seconds before it reports a
failure. That is left on, because only the client can resend one part of a large upload.
"""

import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from packing.core.console import warn
from packing.core.errors import PackingError, brief

OUTAGE_LIMIT_S = 360.0
FAILED_READ_TRIES = 8
DAMAGED_READ_TRIES = 3  # some filesystems' failures cannot be told from damage, so damage gets a short second chance

_FIRST_PAUSE_S = 0.08
_LONGEST_PAUSE_S = 8.0
_WARN_EVERY_S = 60.0

# pyarrow raises a plain OSError for everything, so only the store's own words tell what went wrong.
_BUSY = re.compile(
    r"UNAVAILABLE|SLOW_DOWN|THROTTLING|INTERNAL|REQUEST_TIMEOUT|RESOURCE_EXHAUSTED"
    r"|(HTTP status|[Ee]rror) '?(5\d\d|429|408)\b|Too Many Requests"
)
_UNREACHABLE = re.compile(r"NETWORK_CONNECTION|DEADLINE_EXCEEDED")

_RETRIES_ENABLED = ContextVar("retries_enabled", default=True)

Result = TypeVar("Result")


class Outage(PackingError, OSError):
    """A store has not answered for `OUTAGE_LIMIT_S`."""


class Clock(Protocol):
    """What the policy needs of the `time` module."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


@dataclass
class ProcessState:
    """What all retries in one process share."""

    clock: Clock = time
    tell: Callable[[str], object] = field(default=warn)  # shows a warning to the user
    heartbeat: Callable[[], None] = field(default=lambda: None)  # called after each pause
    # A store that has never answered is more likely mistyped than down, so it is not waited for.
    answered_stores: set[str] = field(default_factory=set)
    in_job: bool = False  # the driver has had answers from every store that this process uses
    last_warned_at: float | None = None


PROCESS = ProcessState()


def trust_all_stores() -> None:
    """Wait for any store that is unreachable, also at its first use. For a job's processes other than the driver."""
    PROCESS.in_job = True


def report_outages_to(tell: Callable[[str], object], heartbeat: Callable[[], None]) -> None:
    """Send this process's outage warnings to `tell`, and call `heartbeat` while it waits, so it does not look hung."""
    PROCESS.tell = tell
    PROCESS.heartbeat = heartbeat


@contextmanager
def without_retries() -> Iterator[None]:
    """Let the first failure through, in this thread. For work that is optional, or that will come round again."""
    token = _RETRIES_ENABLED.set(False)
    try:
        yield
    finally:
        _RETRIES_ENABLED.reset(token)


def is_outage(error: BaseException, store: str) -> bool:
    """Return whether `error` means that `store` is down or busy for the moment."""
    if not isinstance(error, OSError) or isinstance(error, Outage | FileNotFoundError):
        return False
    if isinstance(error, ConnectionError | TimeoutError) or _UNREACHABLE.search(str(error)):
        return PROCESS.in_job or store in PROCESS.answered_stores
    return bool(_BUSY.search(str(error)))


class Retries:
    """Counts the consecutive failures of one operation, and pauses between its tries.

    With a `store`, the operation is a request to that store, and outages are retried. Without one, it is the read of
    a row group, whose requests have already waited out any outage, and the other failures are retried.
    """

    def __init__(self, store: str | None = None) -> None:
        self._store = store
        self._failures = 0
        self._first_failed_at = 0.0
        self._next_pause_s = _FIRST_PAUSE_S

    def should_retry(self, error: BaseException) -> bool:
        """Count a failure, and return whether the policy allows another try. Call `pause` before that try."""
        now = PROCESS.clock.monotonic()
        if self._failures == 0:
            self._first_failed_at = now
        self._failures += 1

        if isinstance(error, Outage) or not _RETRIES_ENABLED.get():
            return False
        if self._store is not None:
            return is_outage(error, self._store) and now - self._first_failed_at < OUTAGE_LIMIT_S
        if isinstance(error, OSError):
            return self._failures < FAILED_READ_TRIES
        return self._failures < DAMAGED_READ_TRIES

    def pause(self, error: BaseException) -> None:
        """Sleep for as long as the server asks, or else with exponential backoff."""
        if self._store is not None:
            _warn_of_outage(self._store, error)
        seconds = _retry_after(error)
        if seconds is None:
            seconds = self._next_pause_s * random.uniform(0.5, 1)  # jitter, so that the workers do not return together
        PROCESS.clock.sleep(seconds)
        self._next_pause_s = min(2 * self._next_pause_s, _LONGEST_PAUSE_S)
        PROCESS.heartbeat()


def call_with_retries(store: str, request: Callable[[], Result]) -> Result:
    """Call `request`, and repeat it for as long as `store` has an outage that the policy waits out."""
    retries = Retries(store)
    while True:
        try:
            result = request()
        except OSError as error:
            if retries.should_retry(error):
                retries.pause(error)
            elif _RETRIES_ENABLED.get() and is_outage(error, store):
                raise Outage(f"{store} has not answered for {OUTAGE_LIMIT_S:g} s: {brief(error)}") from error
            else:
                raise
        else:
            PROCESS.answered_stores.add(store)
            return result


def _warn_of_outage(store: str, error: BaseException) -> None:
    now = PROCESS.clock.monotonic()
    if PROCESS.last_warned_at is None or now - PROCESS.last_warned_at >= _WARN_EVERY_S:
        PROCESS.last_warned_at = now
        PROCESS.tell(f"{store} does not answer, and is waited for up to {OUTAGE_LIMIT_S:g} s: {brief(error)}")


def _retry_after(error: BaseException) -> float | None:
    """Return the seconds in the Retry-After header of the response that `error` carries, as the hub's errors do."""
    response = getattr(error, "response", None)
    header = getattr(response, "headers", {}).get("Retry-After", "")
    if not header.isdecimal():
        return None
    return min(int(header), OUTAGE_LIMIT_S)
