"""Taking a part of a source: a slice of its rows, a seeded sample of them, or one row."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from packing.core import seeded
from packing.core.errors import PackingError
from packing.sources.lines import LineFile
from packing.stream.read.source import Selected, Source

_SAMPLED_GROUPS = 64  # at least, where there are as many
_COUNTED_BYTES = 256 << 20  # unless counting their rows takes more than this


def rows_in(source: Source, file: int, group: int, enough: float = math.inf) -> int:
    """A file that does not say is read, until `enough` have been seen."""
    if (opened := source.files[file]).places_are_rows:
        return opened.groups[group]
    rows = 0
    for part in opened.read(group, []):
        if (rows := rows + len(part.places)) >= enough:
            break
    return rows


def sliced(source: Source, start: float, stop: float) -> Iterator[tuple[tuple[int, int], Selected]]:
    """The rows `start:stop`, counted through the files in name order."""
    first = 0
    for file, group, _ in source.groups.tolist():
        if first >= stop:
            return
        rows = rows_in(source, file, group, stop - first)
        a, b = int(max(start - first, 0)), int(min(stop - first, rows))
        if a < b:
            yield (file, group), Selected(a, b, b - a)
        first += rows


def selecting(source: Source, seed: int) -> Source:
    """With only the rows of its config's slice, and of those only `max_rows`."""
    config = source.config
    if not config.slice and not config.max_rows:
        return source
    chosen = dict(sliced(source, *_ends(source, *config.slice))) if config.slice else _enough_groups(source, seed)
    if not (total := sum(each.count for each in chosen.values())):
        raise PackingError(f"The source {config.path} has no row in the split {config.split}.")
    if config.max_rows and config.max_rows < total:
        edges = np.cumsum([0, *(each.count for each in chosen.values())]).tolist()
        counts = np.diff([each * config.max_rows // total for each in edges]).tolist()
        chosen = {
            key: each._replace(count=n, seed=seed) for (key, each), n in zip(chosen.items(), counts, strict=True) if n
        }
    return replace(source, selection=dict(sorted(chosen.items())))


def _ends(source: Source, start: str, stop: str) -> tuple[float, float]:
    """As `datasets` has them: a percentage goes to the nearest row, and a negative end counts from the last."""
    total = sum(rows_in(source, *each[:2]) for each in source.groups.tolist()) if set(start + stop) & set("%-") else 0

    def end(text: str) -> int:
        row = round(int(text[:-1]) * total / 100) if text.endswith("%") else int(text)
        return total + row if row < 0 else row

    return end(start or "0"), end(stop) if stop else math.inf


def _enough_groups(source: Source, seed: int) -> dict[tuple[int, int], Selected]:
    """A sample of a huge corpus comes from some of its groups, or it would take a pass over all of it."""
    chosen: dict[tuple[int, int], Selected] = {}
    rows = counted = 0
    for file, group, size in source.groups[
        seeded.permutation(len(source.groups), seed, "max_rows", source.key)
    ].tolist():
        if rows >= (source.config.max_rows or 0) and (len(chosen) >= _SAMPLED_GROUPS or counted >= _COUNTED_BYTES):
            break
        own = rows_in(source, file, group)
        chosen[file, group], rows = Selected(0, own, own), rows + own
        counted += size * isinstance(source.files[file], LineFile)
    return {key: each for key, each in chosen.items() if each.count}
