"""What a survey has seen of each source's groups, and what they save."""

import math
from dataclasses import dataclass

import numpy as np

from packing.core.ragged import run_starts, sums
from packing.reports.tables import Result
from packing.stream.pack.bundles import NO_GROUP, bundle, number_groups
from packing.stream.pack.tokenized import Tokenized
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec


@dataclass
class GroupCounts:
    """Of one source, counting only what the length policy keeps. A group counts once for each block that it lies in."""

    rows: int = 0
    examples: int = 0
    groups: int = 0
    grouped_examples: int = 0
    tokens: int = 0
    computed_tokens: int = 0  # with the common prefixes of a group's part in one pack counted once
    room: int = 0  # the tokens that count toward the packs' fill
    room_variance: float = 0  # of `room`, if these groups are a random sample


class GroupRecorder:
    def __init__(self, spec: StreamSpec) -> None:
        self.spec = spec
        self.counts = {index: GroupCounts() for index, source in enumerate(spec.sources) if source.grouping}

    def add(self, tokenized: Tokenized) -> None:
        """Count the documents of a block, or of a sample of whole groups."""
        if not self.counts or not tokenized.kept.any():
            return
        table = tokenized.segments
        bundles = bundle(tokenized, self.spec.packing)
        # These four are [documents].
        groups = number_groups(tokenized)
        examples = sums(run_starts(table.examples), tokenized.bounds)
        shared = sums(bundles.shared, tokenized.bounds)
        rows = table.rows[tokenized.bounds[:-1]]

        for index, counts in self.counts.items():
            is_counted = (tokenized.origins["source"] == index) & (tokenized.kept > 0)
            is_grouped = is_counted & (groups != NO_GROUP)
            tokens = tokenized.kept[is_counted]
            rooms = bundles.rooms[is_counted]
            counts.rows += len(np.unique(rows[is_counted]))
            counts.examples += int(examples[is_counted].sum())
            counts.groups += len(np.unique(groups[is_grouped]))
            counts.grouped_examples += int(examples[is_grouped].sum())
            counts.tokens += int(tokens.sum())
            counts.computed_tokens += int(tokens.sum() - shared[is_counted].sum())
            counts.room += int(rooms.sum())
            residuals = rooms - tokens * rooms.sum() / max(tokens.sum(), 1)
            counts.room_variance += float((np.bincount(bundles.leaders[is_counted], residuals) ** 2).sum())

    def examples_per_row(self, index: int) -> float:
        """Return the mean number of answers in a source of lists, and 1 for any other."""
        if index not in self.counts or not self.spec.sources[index].lists_answers:
            return 1
        return self.counts[index].examples / max(self.counts[index].rows, 1)

    @property
    def relative_room_error(self) -> float:
        """The most by which a source's room for each token may be off, 19 times in 20, if it comes from a sample."""
        errors = [2 * math.sqrt(counts.room_variance) / max(counts.room, 1) for counts in self.counts.values()]
        return max(errors, default=0)

    def describe(self, epoch_tokens: list[int]) -> dict[str, Result]:
        """Return the `groups` key. `epoch_tokens` has each source's, and the groups are scaled up to them."""
        return {
            self.spec.sources[index].name: {
                "group_by": _group_by(self.spec.sources[index]),
                "groups": round(counts.groups * epoch_tokens[index] / counts.tokens),
                "examples_per_group": counts.grouped_examples / max(counts.groups, 1),
                "saving": counts.tokens / counts.computed_tokens,
            }
            for index, counts in self.counts.items()
            if counts.tokens
        }


def _group_by(source: Source) -> str:
    """Return the source's `group_by`, or the column of its rows that `auto` has taken."""
    if source.group_column and not source.is_prepacked:
        return source.group_column
    return source.group_by
