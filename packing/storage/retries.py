"""The one retry policy for storage: which failures are tried again, for how long, and with what pauses.

| Failure                              | What is repeated                          | Limit              |
|--------------------------------------|-------------------------------------------|--------------------|
| The store is busy, or is unreachable | The request, or the upload of one file    | 6 minutes          |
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
    r"|(HTTP status |[Ee]rror ['(]?|Azure Error: \[\w*\] )(5\d\d|429|408)\b|Too Many Requests"
)
# In the words of S3, of GCS, of Azure, which then has no status to give, and of the hub's client for large files.
_UNREACHABLE = re.compile(
    r"NETWORK_CONNECTION|DEADLINE_EXCEEDED|CURL error|Azure Error: \[\] \D|error (sending request|decoding response)"
)
_BUSY_STATUSES = {408, 429, *range(500, 600)}
# The hub's client lets these out. They are httpx's or httpx2's, depending on its version, and are no `OSError`.
_HTTPX_UNREACHABLE = {"TimeoutException", "NetworkError", "RemoteProtocolError"}

_RETRIES_ENABLED = ContextVar("retries_enabled", default=True)

Result = TypeVar("Result")


class StoreError(OSError):
    """A request to a store has failed, which says nothing about the file's content."""


class Outage(PackingError, StoreError):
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


def is_storage_failure(error: BaseException) -> bool:
    """Return whether a disk or a store has failed. Arrow raises `OSError` for damaged bytes too, but with no errno."""
    return isinstance(error, StoreError) or (isinstance(error, OSError) and bool(error.errno))


def is_outage(error: BaseException, store: str, trust_driver: bool = True) -> bool:
    """Return whether `error` means that `store` is down or busy for the moment.

    A store that cannot be reached must be known to exist: it has answered this process, or else the job's driver.
    """
    if isinstance(error, Outage):
        return False
    for cause in _explicit_causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status is not None:
            return status in _BUSY_STATUSES
        if _is_unreachable(cause):
            return store in PROCESS.answered_stores or (trust_driver and PROCESS.in_job)
        if _BUSY.search(_clients_words(cause)):
            return True
    return False


def _explicit_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, the one that it was raised from, and so on. The hub's client wraps an outage in "not found"."""
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__


def _is_unreachable(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if any(kind.__name__ in _HTTPX_UNREACHABLE for kind in type(error).__mro__):
        return True
    return bool(_UNREACHABLE.search(_clients_words(error)))


def _clients_words(error: BaseException) -> str:
    """Return the error's text, or "" if its class already shows that it is no outage, whatever its file is called."""
    if isinstance(error, FileNotFoundError | PermissionError) or not isinstance(error, OSError | RuntimeError):
        return ""
    return str(error)


class Retries:
    """Counts the consecutive failures of one operation, and pauses between its tries.

    With a `store`, the operation is a request to that store, and outages are retried. Without one, it is the read of
    a row group, whose requests have already waited out any outage, and the other failures are retried.
    """

    def __init__(self, store: str | None = None, trust_driver: bool = True) -> None:
        self._store = store
        self._trust_driver = trust_driver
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
            has_time = now - self._first_failed_at < OUTAGE_LIMIT_S
            return has_time and is_outage(error, self._store, self._trust_driver)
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


def call_with_retries(store: str, request: Callable[[], Result], trust_driver: bool = True) -> Result:
    """Call `request`, which the store must answer, and wait out any outage. `trust_driver` is as in `is_outage`."""
    result = wait_out_outages(store, request, trust_driver)
    PROCESS.answered_stores.add(store)
    return result


def wait_out_outages(store: str, work: Callable[[], Result], trust_driver: bool = True) -> Result:
    """Call `work`, and repeat it for as long as `store` has an outage that the policy waits out."""
    retries = Retries(store, trust_driver)
    while True:
        try:
            return work()
        except Exception as error:  # not every client's errors are an `OSError`
            if retries.should_retry(error):
                retries.pause(error)
            elif _RETRIES_ENABLED.get() and is_outage(error, store, trust_driver):
                raise Outage(f"{store} has not answered for {OUTAGE_LIMIT_S:g} s: {_describe(error)}") from error
            else:
                raise


def _describe(error: BaseException) -> str:
    """Quote the failure that carries the store's response, if there is one, and not an error that wraps it."""
    answers = [cause for cause in _explicit_causes(error) if hasattr(cause, "response")]
    return brief(answers[0] if answers else error)


def _warn_of_outage(store: str, error: BaseException) -> None:
    now = PROCESS.clock.monotonic()
    if PROCESS.last_warned_at is None or now - PROCESS.last_warned_at >= _WARN_EVERY_S:
        PROCESS.last_warned_at = now
        PROCESS.tell(f"{store} does not answer, and is waited for up to {OUTAGE_LIMIT_S:g} s: {_describe(error)}")


def _retry_after(error: BaseException) -> float | None:
    """Return the seconds in the Retry-After header of the response that `error` carries, as the hub's errors do."""
    for cause in _explicit_causes(error):
        response = getattr(cause, "response", None)
        header = getattr(response, "headers", {}).get("Retry-After", "")
        if header.isdecimal() and int(header) > 0:
            return min(int(header), OUTAGE_LIMIT_S)
    return None
