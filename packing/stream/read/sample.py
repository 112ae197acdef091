"""Drawing a seeded, bounded sample of a source's rows, so that training can start without a pass over it.

1. Groups are drawn evenly along the source, and the front of each is read and its rows' sizes measured.
2. If a front may be unlike the rest of its group, that group is read whole. If it then differs, the rows are taken to
   be ordered by length, and more groups are read whole.
3. A small part of the measured rows is kept, for `stream/sampling.py` to estimate from once they are tokenized.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from packing.core import seeded
from packing.stream.read.blocks import IMAGE_THRIFT, Chunk, read_chunks
from packing.stream.read.estimates import BIN_COUNT, sum_by_size_bin
from packing.stream.read.source import Source

# The budget of a lone source. Those of a mixture divide twice as much between them, by their shares.
_GROUPS = 64
_FRONTS_BYTES = 64 << 20  # of all fronts together. Rows are cheap to measure ...
_WHOLE_BYTES = 512 << 20  # for the one group that is read to see whether rows are ordered by length
_ORDERED_FACTOR = 8  # if they are, so many times that is spent on whole groups
_TOKENIZED_BYTES = 12 << 20  # ... and expensive to tokenize
_TOKENIZED_ROWS = 4096
_MIN_BUDGET_SHARE = 1 / 12
_MIN_GROUPS = 16

_FRONT_BYTES = 16 << 20  # of one group, at most
_CHUNK_BYTES = 64 << 10
_SPARE_FACTOR = 4  # a group keeps so many times its part of the rows to tokenize, as others may have too few
_MIN_KEPT_ROWS = 8  # of one group, however large they are
_TREND_CHUNKS = 256  # the test for a trend takes time in the square of this


@dataclass(frozen=True)
class Sample:
    chunks: list[Chunk]  # the rows to tokenize
    weights: np.ndarray  # [rows of the chunks] in proportion to how many of the source's rows each stands for
    bytes: np.ndarray  # [bins] of the whole source, by row size
    rows: float  # of the whole source
    place_bytes: float  # the bytes of rows that one place holds, on average
    whole: bool  # the chunks are the whole source


@dataclass(frozen=True)
class _DrawnGroup:
    index: int  # in `Source.groups`
    file: int
    group: int
    places: int
    weight: float  # how many such groups of the source it stands for


@dataclass(frozen=True)
class _Measurement:
    """What was read of one group, which is all of it or its front. `bytes` and `rows` are scaled up to the group."""

    kept: Chunk | None  # each row that was read is here with the probability `keep_chance`
    draws: np.ndarray  # [kept rows] the seeded number that kept each row, below `keep_chance`
    keep_chance: float
    scale: float  # the group's places over those that were read: 1 if it was read whole
    bytes: np.ndarray  # [bins]
    rows: float
    relative_error: float  # the standard error of the mean row size, over that mean
    bytes_read: int
    has_trend: bool  # the sizes of its first rows rise or fall steadily

    @property
    def mean_row_bytes(self) -> float:
        return self.bytes.sum() / max(self.rows, 1)

    def differs_from(self, front: "_Measurement") -> bool:
        """Return whether the mean row size is further from the front's than chance explains."""
        tolerance = (0.02 + 3 * front.relative_error) * front.mean_row_bytes
        return bool(abs(self.mean_row_bytes - front.mean_row_bytes) > tolerance)


def draw_sample(source: Source, index: int, seed: int, share: float = 1, thorough: bool = True) -> Sample:
    """Sample the source numbered `index`, which has the given `share` of a mixture.

    `thorough` allows whole groups to be read, to see whether their fronts are typical of them.
    """
    budget_share = min(max(2 * share, _MIN_BUDGET_SHARE), 1)
    groups = _draw_groups(source, seed, count=max(round(_GROUPS * budget_share), _MIN_GROUPS))
    if source.images:
        budget_share /= IMAGE_THRIFT
        thorough = False
    sampler = _Sampler(source, index, seed, budget_share)

    front_bytes = min(budget_share * _FRONTS_BYTES / len(groups), _FRONT_BYTES)
    measurements = [sampler.measure(group, front_bytes) for group in groups]
    trusted = np.ones(len(groups), bool)  # whether a group's measurement is typical of the whole group
    if thorough and (remeasured := sampler.remeasure_if_ordered(groups, measurements)):
        measurements = remeasured
        trusted = np.array([measurement.scale == 1 for measurement in measurements])

    weights = np.array([group.weight for group in groups])
    places = np.array([group.places for group in groups])
    measured_bytes = np.array([measurement.bytes for measurement in measurements])  # [groups, bins]
    # This decides the stream, so it is summed exactly, and does not depend on the files' encoding.
    place_bytes = math.fsum((weights[:, None] * measured_bytes).ravel()) / math.fsum(weights * places)

    all_stored_sizes = _stored_sizes(source)
    stored_sizes = all_stored_sizes[[group.index for group in groups]]
    group_bytes = _correct_untrusted(measured_bytes, trusted, stored_sizes, places)
    source_bytes = (weights @ group_bytes) * all_stored_sizes.sum() / (weights @ stored_sizes)

    trusted_weights = weights * trusted
    group_rows = [measurement.rows for measurement in measurements]
    source_rows = source.size / (trusted_weights @ places) * (trusted_weights @ group_rows)

    tokenized_share = _share_to_tokenize(measurements, budget_share)
    chunks, row_weights = _choose_rows(groups, measurements, tokenized_share)
    has_every_row = all(measurement.scale == 1 and measurement.keep_chance == 1 for measurement in measurements)
    return Sample(
        chunks=chunks,
        weights=row_weights,
        bytes=source_bytes,
        rows=float(source_rows),
        place_bytes=place_bytes,
        whole=len(groups) == len(source.groups) and has_every_row and tokenized_share >= 1,
    )


def has_trend(values: np.ndarray) -> bool:
    """Return whether the values rise, or fall, more steadily than chance explains. It is the Mann-Kendall test."""
    count = len(values)
    signs = np.sign(values[:, None] - values)[np.tril_indices(count, -1)]  # of each value less each earlier one
    standard_deviation = math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
    return abs(signs.sum()) > 3.5 * standard_deviation


def _draw_groups(source: Source, seed: int, count: int) -> list[_DrawnGroup]:
    """Draw the groups at `count` evenly spaced places from a seeded start, or all groups if there are no more."""
    places = source.groups[:, 2]
    if len(places) <= count:
        indices = np.arange(len(places))
        weights = np.ones(len(places))
    else:
        spacing = source.size / count
        start = seeded.fractions(np.zeros(1), seed, "sample", source.key)
        points = (np.arange(count) + start) * spacing
        indices, hits = np.unique(np.searchsorted(places.cumsum(), points, "right"), return_counts=True)
        weights = hits * spacing / places[indices]

    groups = []
    for index, weight in zip(indices.tolist(), weights.tolist(), strict=True):
        file, group, group_places = source.groups[index].tolist()
        groups.append(_DrawnGroup(index, file, group, group_places, weight))
    return groups


@dataclass(frozen=True)
class _Sampler:
    """Reads and measures the drawn groups of one source."""

    source: Source
    source_index: int
    seed: int
    budget_share: float  # of a lone source's budget

    def measure(self, group: _DrawnGroup, max_bytes: float) -> _Measurement:
        """Read the group's rows until `max_bytes` are passed. Measure them all, and keep a few to tokenize."""
        source = self.source
        selected = source.selection[group.file, group.group] if source.selection else None
        tokenized_share = _SPARE_FACTOR * self.budget_share * (group.weight * group.places / source.size)

        bytes_by_bin = np.zeros(BIN_COUNT)
        chunk_means = []
        rows = 0
        row_bytes = 0
        squared_bytes = 0.0
        bytes_read = 0
        places_read = float(group.places)
        keep_chance = 1.0  # falls as more is read, so that what is kept stays within the budget
        kept_chunks = []
        kept_draws = [np.zeros(0)]
        for chunk in read_chunks(source, self.source_index, group.file, group.group, _CHUNK_BYTES):
            if bytes_read >= max_bytes:
                if selected is None:
                    places_read = max(int(chunk.rows.places[0]), 1)
                    break
                if rows > 0:
                    places_read = group.places * rows / selected.count
                    break
            # Rows outside a selection do not count as read, or the front might end before the selection begins.
            bytes_read += int(chunk.sizes.sum()) if selected is None else chunk.bytes

            sizes = chunk.sizes[chunk.kept]
            row_numbers = rows + np.arange(len(sizes))
            draws = seeded.fractions(row_numbers, self.seed, "sample rows", source.key, group.file, group.group)
            rows += len(sizes)
            row_bytes += int(sizes.sum())
            squared_bytes += math.fsum(sizes.astype(float) ** 2)
            bytes_by_bin += sum_by_size_bin(sizes, sizes)
            chunk_means.append(chunk.sizes.mean())

            keep_chance = _keep_chance(tokenized_share, rows, row_bytes)
            is_kept = draws < keep_chance
            if is_kept.any():
                kept_chunks.append(replace(chunk, kept=chunk.kept[is_kept]).compact())
                kept_draws.append(draws[is_kept])

        # Earlier rows were kept at a higher chance. Thin them to the final one, so that every row had the same.
        draws = np.concatenate(kept_draws)
        is_kept = draws < keep_chance
        scale = group.places / places_read
        relative_variance = squared_bytes / max(row_bytes, 1) ** 2 - 1 / max(rows, 1)
        return _Measurement(
            kept=Chunk.join(kept_chunks).keep_rows(is_kept).compact() if kept_chunks else None,
            draws=draws[is_kept],
            keep_chance=keep_chance,
            scale=scale,
            bytes=bytes_by_bin * scale,
            rows=rows * scale,
            relative_error=math.sqrt(max(relative_variance, 0)),
            bytes_read=bytes_read,
            has_trend=has_trend(np.array(chunk_means[:_TREND_CHUNKS])),
        )

    def remeasure_if_ordered(self, groups: list[_DrawnGroup], fronts: list[_Measurement]) -> list[_Measurement] | None:
        """If the rows prove to be ordered by length, return `fronts` with as many groups whole as the budget allows.

        Otherwise return None. A doubt may come from the file's encoding, so a false one must leave no trace.
        """
        shuffled = seeded.permutation(len(groups), self.seed, "whole", self.source.key).tolist()
        partly_read = [number for number in shuffled if fronts[number].scale > 1]
        doubted = [number for number in partly_read if self._front_may_be_untypical(groups[number], fronts[number])]
        if not doubted:
            return None
        first, *others = doubted + [number for number in partly_read if number not in doubted]

        test_bytes = self.budget_share * _WHOLE_BYTES
        measurement = self.measure(groups[first], test_bytes)
        if not measurement.differs_from(fronts[first]):
            return None
        if measurement.scale > 1:
            measurement = self.measure(groups[first], math.inf)

        measurements = list(fronts)
        measurements[first] = measurement
        bytes_left = test_bytes * _ORDERED_FACTOR - measurement.bytes_read
        for number in others:
            if bytes_left <= 0:
                break
            measurements[number] = self.measure(groups[number], math.inf)
            bytes_left -= measurements[number].bytes_read
        return measurements

    def _front_may_be_untypical(self, group: _DrawnGroup, front: _Measurement) -> bool:
        """Return whether it is worth reading the whole group to find out, which fetches it a second time."""
        if front.has_trend:
            return True
        source = self.source
        expected_bytes = float(front.bytes.sum())
        columns = set(source.columns(group.file)) - set(source.modifiers(group.file).values())
        bounds = source.file(group.file).byte_bounds(group.group, columns)
        if bounds is None:
            return expected_bytes <= _FRONTS_BYTES  # the file says nothing, so look if that is cheap
        least, most = bounds
        training_share = 1 - source.holdout.share if source.holdout else 1
        slack = 1.05 + 3 * front.relative_error
        return not least * training_share / slack <= expected_bytes <= most * training_share * slack


def _keep_chance(tokenized_share: float, rows: int, row_bytes: int) -> float:
    """Return the part of a group's rows that fits its share of the rows and bytes that may be tokenized."""
    by_rows = tokenized_share * _TOKENIZED_ROWS / max(rows, 1)
    by_bytes = tokenized_share * _TOKENIZED_BYTES / max(row_bytes, 1)
    at_least = _MIN_KEPT_ROWS / max(rows, 1)
    return min(1, by_rows, max(by_bytes, at_least))


def _stored_sizes(source: Source) -> np.ndarray:
    """Return, for each of `source.groups`, a measure of its bytes that needs no reading."""
    if source.selection:
        return np.array([selected.count for selected in source.selection.values()])
    return np.concatenate([np.array(file.stored_sizes())[np.array(file.groups) > 0] for file in source.files])


def _correct_untrusted(
    measured_bytes: np.ndarray, trusted: np.ndarray, stored_sizes: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """Return `measured_bytes` [groups, bins] with a better guess for each group that is not `trusted`.

    Where rows are ordered by length, a group's front says nothing of its bytes, and its stored size does. Its rows'
    sizes are taken to be spread like those of the trusted groups that have about as many stored bytes for a place.
    """
    group_bytes = measured_bytes.copy()
    bytes_per_stored = group_bytes[trusted].sum() / stored_sizes[trusted].sum()
    log_density = np.log(stored_sizes / places)
    for group in np.flatnonzero(~trusted):
        similar = trusted & (np.abs(log_density - log_density[group]) < 0.2)
        spread = group_bytes[similar].sum(axis=0) if similar.any() else group_bytes[group]
        group_bytes[group] = spread / max(spread.sum(), 1) * bytes_per_stored * stored_sizes[group]
    return group_bytes


def _share_to_tokenize(measurements: list[_Measurement], budget_share: float) -> float:
    """Return the part of all the kept rows that fits the budget, or just enough to include one row."""
    with_rows = [measurement for measurement in measurements if len(measurement.draws)]
    if not with_rows:
        return 1
    rows = sum(len(measurement.draws) for measurement in with_rows)
    row_bytes = sum(measurement.kept.bytes for measurement in with_rows if measurement.kept)
    fitting = min(1, budget_share * _TOKENIZED_ROWS / rows, budget_share * _TOKENIZED_BYTES / max(row_bytes, 1))
    for_one_row = min(float(measurement.draws.min()) / measurement.keep_chance * 1.001 for measurement in with_rows)
    return max(fitting, for_one_row)


def _choose_rows(
    groups: list[_DrawnGroup], measurements: list[_Measurement], share: float
) -> tuple[list[Chunk], np.ndarray]:
    """Return `share` of the kept rows, and [rows] their weights. The weights leave out the common factor 1 / share."""
    chunks = []
    weights = [np.zeros(0)]
    for group, measurement in zip(groups, measurements, strict=True):
        chosen = measurement.draws < measurement.keep_chance * share
        if measurement.kept and chosen.any():
            chunks.append(measurement.kept.keep_rows(chosen))
            weights.append(np.full(chosen.sum(), group.weight * measurement.scale / measurement.keep_chance))
    return chunks, np.concatenate(weights)
