"""Finding the files and the rows of data.eval that a training source has too."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packing.config.data import SourceConfig
from packing.core.errors import PackingError
from packing.sources.listing import list_files
from packing.storage.location import Location
from packing.storage.retries import Outage
from packing.stream.read.source import Source

RowRanges = dict[int, tuple[float, float]]  # by group, the start and the stop of some rows of a file

_HUB_COMMIT = re.compile(r"@[0-9a-f]{40}(?=/)")


@dataclass(frozen=True)
class EvaluationFiles:
    """The files of an entry of data.eval. One with a slice has none, since it may leave rows for training."""

    identities: frozenset[str] = frozenset()
    sizes: frozenset[int] = frozenset()

    @classmethod
    def of(cls, entry: SourceConfig) -> "EvaluationFiles":
        if entry.slice:
            return cls()
        try:
            listing = list_files(entry)
        except Outage:
            raise
        except (PackingError, OSError):  # a command that evaluates says so when it opens the entry
            return cls()
        identities = frozenset(identity_of(listing.folder / name) for name in listing.files)
        return cls(identities, sizes=frozenset(info.size for info in listing.files.values()))

    def includes(self, location: Location, size: int) -> bool:
        return size in self.sizes and identity_of(location) in self.identities  # the size saves a million lookups


class Overlap(NamedTuple):
    """Some rows of a file are both trained and evaluated on."""

    location: Location  # as the evaluation source has it
    training: Source
    evaluation: Source


def identity_of(location: Location) -> str:
    """Return a name that is the same for every path to a file: through links, and however it is spelt."""
    if location.is_local:
        status = os.stat(location.key)
        return f"{status.st_dev}:{status.st_ino}" if status.st_ino else os.path.realpath(location.key)
    store = location.store.replace("gcs://", "gs://")
    return store + _HUB_COMMIT.sub("", os.path.normpath(location.key))


def is_on_purpose(training: SourceConfig, evaluation: SourceConfig) -> bool:
    """Tell whether two entries name the very same rows, or divide one path between them with a row function."""
    if Location.of(training.path) != Location.of(evaluation.path):
        return False
    if training.transform or evaluation.transform:
        return True
    return all(getattr(training, key) == getattr(evaluation, key) for key in ("subset", "split", "max_rows"))


def find_overlaps(training: Sequence[Source], evaluation: Sequence[Source]) -> Iterator[Overlap]:
    """Yield each file of data.eval that has rows which are trained on. Held-out rows never are."""
    uses: dict[str, list[tuple[Source, int]]] = defaultdict(list)
    sizes = set()
    for source in evaluation:
        if not source.holdout:
            for index, file in enumerate(source.files):
                uses[identity_of(file.location)].append((source, index))
                sizes.add(file.size)
    if not uses:
        return

    for source in training:
        for index, file in enumerate(source.files):
            if file.size not in sizes:
                continue
            for eval_source, eval_index in uses.get(identity_of(file.location), []):
                if _ranges_overlap(_row_ranges(source, index), _row_ranges(eval_source, eval_index)):
                    yield Overlap(eval_source.files[eval_index].location, source, eval_source)


def refuse_overlaps(training: Sequence[Source], evaluation: Sequence[Source]) -> None:
    """Raise if rows of data.eval would be trained on, unless the config asks for just that."""
    for overlap in find_overlaps(training, evaluation):
        if not is_on_purpose(overlap.training.config, overlap.evaluation.config):
            raise PackingError(
                f"Rows of {overlap.location} are in data.eval, and would also be trained on, in the source "
                f"'{overlap.training.name}'. Give the two a `split` with slices that do not meet, such as train[:90%] "
                "and train[90%:], or use data.holdout. To evaluate on training rows, give both entries the same "
                "`path`, `split` and `max_rows`."
            )


def _row_ranges(source: Source, file: int) -> RowRanges:
    """Return the rows that the source takes from one of its files."""
    if source.selection is None:
        return dict.fromkeys(range(len(source.files[file].groups)), (0, math.inf))
    return {
        group: (selected.start, selected.stop)
        for (selected_file, group), selected in source.selection.items()
        if selected_file == file
    }


def _ranges_overlap(left: RowRanges, right: RowRanges) -> bool:
    for group in left.keys() & right.keys():
        left_start, left_stop = left[group]
        right_start, right_stop = right[group]
        if left_start < right_stop and right_start < left_stop:
            return True
    return False
