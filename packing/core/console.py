"""Everything the user reads goes through here, so that text from their data stays text."""

import re
import sys
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from packing.core.uris import without_secrets

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EARLY_LINES = 20  # a log gets every line at first, then one now and then
_LOG_EVERY_S = 10.0


def printable(text: str) -> str:
    """Spell out the characters that would drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def notice(text: str) -> None:
    """Say something on standard error, leaving standard output to results."""
    print(printable(without_secrets(text)), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    notice(f"Warning: {text}")


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


class Progress:
    def __init__(self) -> None:
        self.live = Live(console=Console(stderr=True), transient=True) if sys.stderr.isatty() else None
        self.first: tuple[float, float] | None = None  # when the first report came, and how much was done
        self.lines, self.logged_at, self.unlogged = 0, 0.0, ""

    def __enter__(self) -> Self:
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()
        if self.unlogged:
            notice(self.unlogged)

    def show(self, text: str, done: float) -> None:
        """`done` runs from 0 to 1. It may be an estimate, and pass 1."""
        now = time.monotonic()
        began, done_then = self.first = self.first or (now, done)
        if done_then < done <= 1:
            text += f"  left {duration((now - began) * (1 - done) / (done - done_then))}"
        self.unlogged = text
        if self.live:
            grid = Table.grid()
            grid.add_row(Text(text))
            grid.add_row(ProgressBar(total=1, completed=min(done, 1), width=60))
            self.live.update(grid)
        elif self.lines < _EARLY_LINES or now - self.logged_at >= _LOG_EVERY_S:
            notice(text)
            self.lines, self.logged_at, self.unlogged = self.lines + 1, now, ""
