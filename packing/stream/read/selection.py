"""Taking a part of a source: a slice of its rows, a seeded sample of them (`max_rows`), or one row."""

import math
from collections.abc import Iterator
from dataclasses import replace

from packing.core import seeded
from packing.core.errors import PackingError
from packing.formats.rows.scored import ScoredExamples
from packing.sources.text.lines import LineFile
from packing.stream.read.source import Selected, Source

# A sample comes from at least so many groups, unless counting their rows would read more than so many bytes.
_MIN_SAMPLED_GROUPS = 64
_MAX_COUNTED_BYTES = 256 << 20

Selection = dict[tuple[int, int], Selected]  # by file and group


def select_rows(source: Source, seed: int) -> Source:
    """Return the source with only the rows of its config's slice, and of those only `max_rows`."""
    config = source.config
    if config.slice:
        start, stop = _resolve_slice(source, *config.slice)
        selection = dict(slice_rows(source, start, stop))
    elif config.max_rows:
        selection = _sample_groups(source, seed, config.max_rows)
    else:
        return source

    rows = sum(selected.count for selected in selection.values())
    if rows == 0:
        raise PackingError(f"The source {config.path} has no row in the split {config.split}.")
    if config.max_rows and config.max_rows < rows:
        selection = _thin_out(selection, rows, config.max_rows, seed)
    return replace(source, selection={key: selection[key] for key in sorted(selection)})


def slice_rows(source: Source, start: float, stop: float) -> Iterator[tuple[tuple[int, int], Selected]]:
    """Yield (file, group) and its rows, for the source's rows `start:stop`, counted through the files in name order."""
    first_row = 0  # of the group, in the source
    for file, group, _ in source.groups.tolist():
        if first_row >= stop:
            return
        rows = _count_rows(source, file, group, enough=stop - first_row)
        start_in_group = int(max(start - first_row, 0))
        stop_in_group = int(min(stop - first_row, rows))
        if start_in_group < stop_in_group:
            yield (file, group), Selected(start_in_group, stop_in_group, count=stop_in_group - start_in_group)
        first_row += rows


def _count_rows(source: Source, file: int, group: int, enough: float = math.inf) -> int:
    """Return a group's number of rows. A file that does not say is read, but only until `enough` have been seen."""
    data_file = source.files[file]
    if isinstance(source.formats[file].kind, ScoredExamples):  # a row may take several lines
        return sum(len(rows.places) for rows in source.read(file, group))
    if data_file.places_are_rows:
        return data_file.groups[group]
    count = 0
    for rows in data_file.read(group, []):
        count += len(rows.places)
        if count >= enough:
            break
    return count


def _resolve_slice(source: Source, start: str, stop: str) -> tuple[float, float]:
    """Turn a slice's ends into row numbers, as `datasets` does.

    A percentage goes to the nearest row, and a negative end counts from the last row.
    """
    total = 0
    if any("%" in end or "-" in end for end in (start, stop)):  # only these need the count, which may take a pass
        total = sum(_count_rows(source, file, group) for file, group, _ in source.groups.tolist())

    def row_number(end: str) -> int:
        row = round(int(end.removesuffix("%")) * total / 100) if end.endswith("%") else int(end)
        return total + row if row < 0 else row

    start_row = row_number(start) if start else 0
    stop_row = row_number(stop) if stop else math.inf
    return start_row, stop_row


def _sample_groups(source: Source, seed: int, min_rows: int) -> Selection:
    """Choose whole groups with at least `min_rows` between them. Sampling from all would take a pass over a corpus."""
    selection: Selection = {}
    total_rows = 0
    counted_bytes = 0
    order = seeded.permutation(len(source.groups), seed, "max_rows", source.key)
    for groups_seen, (file, group, places) in enumerate(source.groups[order].tolist()):
        is_varied_enough = groups_seen >= _MIN_SAMPLED_GROUPS or counted_bytes >= _MAX_COUNTED_BYTES
        if total_rows >= min_rows and is_varied_enough:
            break
        rows = _count_rows(source, file, group)
        if rows:
            selection[file, group] = Selected(0, rows, count=rows)
        total_rows += rows
        if isinstance(source.files[file], LineFile):
            counted_bytes += places
    return selection


def _thin_out(selection: Selection, rows: int, wanted_rows: int, seed: int) -> Selection:
    """Cut a selection of `rows` down to exactly `wanted_rows`, each group in proportion. `seed` picks which rows."""
    thinned: Selection = {}
    rows_so_far = 0
    kept_so_far = 0
    for key, selected in selection.items():
        rows_so_far += selected.count
        count = rows_so_far * wanted_rows // rows - kept_so_far  # rounding the running total leaves no remainder
        kept_so_far += count
        if count:
            thinned[key] = Selected(selected.start, selected.stop, count=count, seed=seed)
    return thinned
