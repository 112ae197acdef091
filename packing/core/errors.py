"""The error that users are meant to read."""

import difflib
import traceback
from collections.abc import Iterable

from packing.core.uris import without_secrets


class PackingError(Exception):
    """A fault in the config, the data, the model or the cluster that the user can fix.

    The command line prints the message alone, and a run that raises one is not retried.
    """

    def __init__(self, *parts: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in parts))


class StepDown(PackingError):
    """A rank ran out of memory, and lighter settings exist.

    The others may be inside a collective, from which there is no way back. So all start again, with this limit.
    """

    def __init__(self, limit: float) -> None:
        super().__init__(limit)
        self.limit = limit

    def __str__(self) -> str:
        return f"Out of GPU memory. The workers start again, with settings planned for {self.limit / 1e9:.3g} GB."


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the known word nearest to `word`, or nothing."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


def brief(error: BaseException) -> str:
    """A library's error on one line, to quote in ours."""
    text = " ".join(without_secrets(str(error)).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "…"


def whole_traceback(error: BaseException) -> str:
    """With the errors that it replaced, also those that `from None` keeps off the terminal."""
    report = link = traceback.TracebackException.from_exception(error)
    while link := link.__cause__ or link.__context__:  # type: ignore[assignment]
        link.__suppress_context__ = False
    report.__suppress_context__ = False
    return without_secrets("".join(report.format()))
