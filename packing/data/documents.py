"""Tokenized rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from packing.data.ragged import count_equal, gather, offsets_of

IGNORE = -100  # the label of a token that has no loss


@dataclass(frozen=True)
class Problem:
    """Why a row is bad. Rows are counted by `reason`; `detail` is what differs from row to row."""

    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


FILTERED = Problem("the row function filtered it out")  # counted apart, and never an error


@dataclass(frozen=True)
class Documents:
    """One document for each row, in flat arrays. A bad row's document is empty."""

    ids: np.ndarray  # int32
    lengths: np.ndarray
    labels: np.ndarray | None = None  # None: the ids themselves
    marks: np.ndarray | None = None  # true on the last token of each answer, or of each segment of a packed row
    problems: dict[int, Problem] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.lengths)

    def bad_rows(self) -> list[int]:
        return sorted(row for row, problem in self.problems.items() if problem != FILTERED)

    def masked(self) -> np.ndarray:
        """Whether each document has a token without loss, its first aside: a prompt, as a rule."""
        if self.labels is None:
            return np.zeros(len(self), bool)
        return self.targets(self.lengths) < self.lengths - 1

    def targets(self, kept: np.ndarray) -> np.ndarray:
        """How many targets the first `kept` tokens of each document hold."""
        if self.labels is None:
            return np.maximum(kept - 1, 0)
        starts = self.offsets[:-1]
        edges = np.stack([starts + np.minimum(kept, 1), starts + kept], axis=1).ravel()
        return np.maximum(kept - 1, 0) - count_equal(self.labels, IGNORE, edges)[::2]

    def select(self, rows: np.ndarray) -> "Documents":
        starts, lengths = self.offsets[rows], self.lengths[rows]
        problems = {}
        if self.problems:
            problems = {new: self.problems[old] for new, old in enumerate(rows.tolist()) if old in self.problems}
        labels = None if self.labels is None else gather(self.labels, starts, lengths)
        marks = None if self.marks is None else gather(self.marks, starts, lengths)
        return Documents(gather(self.ids, starts, lengths), lengths, labels, marks, problems)

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        if not parts:
            return Documents(np.zeros(0, np.int32), np.zeros(0, np.int64))
        labels = marks = None
        if any(part.marks is not None for part in parts):
            marks = np.concatenate(
                [np.zeros(len(part.ids), bool) if part.marks is None else part.marks for part in parts]
            )
        if any(part.labels is not None for part in parts):
            labels = np.concatenate([part.ids if part.labels is None else part.labels for part in parts])
        firsts = offsets_of(np.array([len(part) for part in parts])).tolist()
        return Documents(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            labels,
            marks,
            {firsts[i] + row: problem for i, part in enumerate(parts) for row, problem in part.problems.items()},
        )
