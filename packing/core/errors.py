"""The errors that users are meant to read, and helpers for their messages."""

import difflib
import traceback
from collections.abc import Iterable

from packing.core.uris import without_secrets

_BRIEF_CHARS = 300


class PackingError(Exception):
    """A fault in the config, the data, the model or the cluster that you can fix.

    ```python
    try:
        packing.train("my.yaml", "data.seq_length=4096")
    except packing.PackingError as error:
        print(error)  # Unknown key 'data.seq_length'. Did you mean 'seq_len'?
    ```

    The command line prints its message with no traceback. A run that raises one is not retried.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class Ambiguous(PackingError):
    """The data could be read in several ways. The message names the key that settles it."""


class StepDown(PackingError):
    """A rank ran out of GPU memory, and there are settings that need less.

    The other ranks may be waiting in a collective, which cannot be cancelled. So all workers start again, and plan
    their settings for `limit` bytes.
    """

    def __init__(self, limit: float) -> None:
        super().__init__(limit)  # an exception is unpickled by calling its class with these arguments
        self.limit = limit

    def __str__(self) -> str:
        return f"Out of GPU memory. The workers start again, with settings planned for {self.limit / 1e9:.3g} GB."


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known word that is nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def brief(error: BaseException) -> str:
    """Shorten a library's error to one line without secrets, to quote in a message of ours."""
    text = " ".join(without_secrets(str(error)).split())
    if not text:
        return type(error).__name__
    if len(text) > _BRIEF_CHARS:
        return text[:_BRIEF_CHARS] + "…"
    return text


def whole_traceback(error: BaseException) -> str:
    """Format an error for a log file, with every error that led to it, even those that `from None` hides."""
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.__suppress_context__ = False
        link = link.__cause__ or link.__context__
    return without_secrets("".join(report.format()))


def missing_extra(needed_by: str, library: str, extra: str) -> PackingError:
    """Make the error for an optional library that is not installed. `needed_by` is usually a config key."""
    return PackingError(f"{needed_by} needs {library}: install packing's `{extra}` extra, or run pip install {library}")
