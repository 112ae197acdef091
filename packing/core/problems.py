"""Why a row gives no tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """Why a row is bad. Rows are counted by `reason`, and `detail` is what differs from row to row."""

    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


FILTERED = Problem("the row function filtered it out")  # counted apart from bad rows, and never an error
