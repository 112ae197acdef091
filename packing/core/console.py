"""Messages and progress lines, which all go through the standard logger "packing".

A program that has not configured logging sees them on standard error, which leaves standard output to results. Once the
logger or the root logger has a handler, that handler gets them instead. A message may quote the user's data or URIs,
so secrets and control characters are removed before any handler sees it.
"""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from packing.core.uris import without_secrets

LOGGER = logging.getLogger("packing")
WARNING_PREFIX = "Warning: "

_PREFIXES = {logging.WARNING: WARNING_PREFIX, logging.ERROR: "Error: "}
_BREAK_BEFORE_WARNING = re.compile(f"\n(?={WARNING_PREFIX})")
# Control codes other than tab and newline, overrides of the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Without a live bar, the first progress lines are all logged, and later ones only now and then.
_EARLY_LINES = 20
_LOG_EVERY_S = 10.0
_NOTICEABLE_WAIT_S = 3.0


class _DefaultHandler(logging.Handler):
    """Writes to standard error, unless the program has a handler of its own, which would show the line again."""

    def emit(self, record: logging.LogRecord) -> None:
        if _program_has_handler():
            return
        prefix = _PREFIXES.get(record.levelno, "")
        # `sys.stderr` is looked up each time, because notebooks and the live progress bar replace it.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _program_has_handler() -> bool:
    if any(not isinstance(handler, _DefaultHandler) for handler in LOGGER.handlers):
        return True
    return LOGGER.propagate and logging.getLogger().hasHandlers()


LOGGER.addHandler(_DefaultHandler())
# The level would otherwise be the root logger's WARNING. This module is imported on first use, so the program may
# already have chosen one.
if LOGGER.level == logging.NOTSET:
    LOGGER.setLevel(logging.INFO)


def notice(text: str) -> None:
    """Log a message at level INFO.

    A line that begins with "Warning: " starts a message at level WARNING, without that prefix. Workers send their
    messages to the driver as plain text, and mark warnings in this way.
    """
    for message in _BREAK_BEFORE_WARNING.split(text):
        if message.startswith(WARNING_PREFIX):
            warn(message.removeprefix(WARNING_PREFIX))
        else:
            LOGGER.info(_scrub(message))


def warn(text: str) -> None:
    """Log a message at level WARNING. On standard error it begins with "Warning: "."""
    LOGGER.warning(_scrub(text))


def log_error(text: str) -> None:
    """Log a message at level ERROR. On standard error it begins with "Error: "."""
    LOGGER.error(_scrub(text))


@contextmanager
def notice_if_slow(text: str, after_s: float = _NOTICEABLE_WAIT_S) -> Iterator[None]:
    """Log a message if a `with` block is still running after some seconds."""
    timer = threading.Timer(after_s, notice, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def bypassing_root_logger() -> Iterator[None]:
    """Keep messages from the root logger's handlers for the length of a `with` block.

    Any library that calls `logging.warning` gives the root logger a handler, which would change how every line looks.
    """
    propagated = LOGGER.propagate
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.propagate = propagated


def printable(text: str) -> str:
    """Replace the characters that would drive a terminal with their escape sequences."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _scrub(text: str) -> str:
    return printable(without_secrets(text))


def duration(seconds: float) -> str:
    """Format a time as H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


@dataclass(frozen=True)
class _ProgressPoint:
    time: float
    done: float


class Progress:
    """Shows how far a job has got: as a live bar on a terminal, and otherwise as log lines at level INFO."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._live: Live | None = None
        # A program's own handler should get the lines, and what it writes to the terminal would tear the bar.
        if sys.stderr.isatty() and LOGGER.isEnabledFor(logging.INFO) and not _program_has_handler():
            self._live = Live(console=Console(stderr=True), transient=True)
        self._first: _ProgressPoint | None = None  # a resumed job does not begin at 0
        self._logged_lines = 0
        self._logged_at = 0.0
        self._unlogged_line = ""  # the latest line, if it is not in the log

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
        if self._unlogged_line:
            notice(self._unlogged_line)

    def show(self, text: str, done: float, first_estimate_s: float | None = None) -> None:
        """Show `text` and the time that is left. `done` runs from 0 to 1, but is an estimate and may pass 1.

        `first_estimate_s` is the time left that is shown until there are two points to measure the pace by.
        """
        now = self._clock()
        if self._first is None:
            self._first = _ProgressPoint(time=now, done=done)
        if self._first.done < done <= 1:
            seconds_left = (now - self._first.time) * (1 - done) / (done - self._first.done)
            text += f"  left {duration(seconds_left)}"
        elif first_estimate_s is not None:
            text += f"  left {duration(first_estimate_s)}"

        self._unlogged_line = text
        if self._live:
            grid = Table.grid()
            grid.add_row(Text(_scrub(text)))
            grid.add_row(ProgressBar(total=1, completed=min(done, 1), width=60))
            self._live.update(grid)
        elif self._logged_lines < _EARLY_LINES or now - self._logged_at >= _LOG_EVERY_S:
            notice(text)
            self._logged_lines += 1
            self._logged_at = now
            self._unlogged_line = ""
