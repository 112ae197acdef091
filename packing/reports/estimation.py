"""Estimating one source's counts from a sample, each with an error that covers the truth about 19 times in 20.

The sample has two stages: some of the source's row groups are read, and some chunks of those are tokenized. Both stages
draw evenly along the data, with chances that follow the sizes, and scale up by a ratio to a size that is known for all.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from packing.core import seeded
from packing.reports.lengths import LengthRecorder
from packing.sources.text.lines import LineFile
from packing.stream.cursor import Address, Counts
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.read.blocks import Block, Chunk, read_chunks
from packing.stream.read.sample import has_trend
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec

_ROW_WORK = 200  # each row takes as long as so many more bytes of text
_SLOW_FACTOR = 10  # for chats, images and the slow tokenizer
_READ_FACTOR = 8  # reading is cheaper than tokenizing, so this many times as much is read and measured
_DRAWN_GROUPS = 48
_TOKENIZED_CHUNKS = 12  # of each group, unless they would be too large
_MAX_CHUNK_BYTES = 4 << 20

_COUNT_NAMES = list(Counts().numbers())  # the order of every [counts] axis here
_ROWS = _COUNT_NAMES.index("rows")
_INPUT_TOKENS = _COUNT_NAMES.index("input_tokens")


def tokenizing_work(spec: StreamSpec, source: Source, text_bytes: float, rows: float) -> float:
    """Estimate how long these rows take to tokenize, as the bytes of plain text that would take as long."""
    work = text_bytes + rows * _ROW_WORK
    is_slow = source.has_prompts or source.images or not spec.tokenizer.fast
    return work * _SLOW_FACTOR if is_slow else work


@dataclass(frozen=True)
class EpochEstimate:
    counts: Counts
    errors: dict[str, float]  # for each of `counts.numbers()`


@dataclass(frozen=True)
class _Totals:
    """Estimated totals, with their uncertainty."""

    values: np.ndarray  # [counts]
    variance_terms: np.ndarray  # [terms, counts]. Their sum is each value's variance.


@dataclass
class _GroupSample:
    """What was read of one row group, which is all of it or its front. A chunk's size is (rows, bytes)."""

    places_read: int
    read_sizes: list[tuple[int, int]] = field(default_factory=list)  # of every chunk that was read
    # These three have an entry for each chunk that was also tokenized.
    sizes: list[tuple[int, int]] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)


class SourceEstimator:
    """Samples the source numbered `index`. The lengths of all documents that it tokenizes go to `lengths`."""

    def __init__(self, spec: StreamSpec, index: int, packer: BlockPacker, lengths: LengthRecorder) -> None:
        self.spec = spec
        self.index = index
        self.source = spec.sources[index]
        self.packer = packer
        self.lengths = lengths
        self.sampled_counts = Counts()  # of all tokenized chunks, not scaled up

    def estimate_epoch(self, passes: float, work_budget: float) -> EpochEstimate:
        """Estimate the counts of `passes` passes over the source, by tokenizing about `work_budget` of it."""
        if not passes:
            return EpochEstimate(Counts(), dict.fromkeys(_COUNT_NAMES, 0.0))
        one_pass = self._estimate_one_pass(work_budget)
        errors = _confidence_radius(one_pass.variance_terms)
        if fraction := passes % 1:  # which rows the last, partial pass takes is left to chance
            deviation = math.sqrt(fraction * (1 - fraction) / max(one_pass.values[_ROWS], 1))
            errors = np.hypot(errors, 2 * one_pass.values / passes * deviation)
        return EpochEstimate(
            counts=self._make_counts(one_pass.values * passes),
            errors=dict(zip(_COUNT_NAMES, (errors * passes).tolist(), strict=True)),
        )

    def _make_counts(self, values: np.ndarray) -> Counts:
        """Round the estimates, and divide the skipped and the incomplete rows by kind as the sample has them."""
        numbers = dict(zip(_COUNT_NAMES, np.rint(values).astype(int).tolist(), strict=True))
        # Each count was estimated by itself, but the account must add up.
        numbers["input_tokens"] = numbers["tokens"] + numbers["truncated_tokens"] + numbers["dropped_tokens"]
        sampled = self.sampled_counts
        skipped_scale = numbers["skipped_rows"] / max(sampled.skipped_rows, 1)
        return Counts(
            **numbers,
            skipped_by_reason={why: round(rows * skipped_scale) for why, rows in sampled.skipped_by_reason.items()},
            skipped_examples=sampled.skipped_examples,
            omitted={what: round(rows * numbers["rows"] / sampled.rows) for what, rows in sampled.omitted.items()},
        )

    def _estimate_one_pass(self, work_budget: float) -> _Totals:
        # [groups, 2]: two measures of each group's size that need no reading.
        stored_sizes = [file.stored_sizes() for file in self.source.files]
        groups = self.source.groups.tolist()
        sizes = np.array([[places, stored_sizes[file][group]] for file, group, places in groups], float)
        places, stored_bytes = sizes.T

        # Bytes decide the tokens. Places count too, so that groups of many short rows are not missed.
        chances = _inclusion_chances(stored_bytes / stored_bytes.sum() + places / places.sum() / 4, _DRAWN_GROUPS)
        # Systematic sampling: a group is drawn where the running sum of the chances passes a whole number.
        running_sum = chances.cumsum() + self._seeded_fraction("groups")
        drawn = np.flatnonzero(np.diff(np.floor(running_sum), prepend=0))

        # Each drawn group gets the share of the budget that it stands for in the source.
        estimate = self.spec.estimates[self.index]
        group_work = self._work(estimate.bytes, estimate.rows) * stored_bytes / stored_bytes.sum()
        represented_work = (group_work / chances)[drawn]
        budgets = work_budget * (represented_work / represented_work.sum())
        group_totals = [
            self._estimate_group(int(number), group_work[number], budget)
            for number, budget in zip(drawn, budgets, strict=True)
        ]

        totals = _scale_up(
            counts=np.array([group.values for group in group_totals]),
            sizes=sizes[drawn],
            total_sizes=sizes.sum(axis=0),
            chances=chances[drawn],
        )
        within_groups = [
            group.variance_terms / chance for group, chance in zip(group_totals, chances[drawn], strict=True)
        ]
        return _Totals(totals.values, np.concatenate([totals.variance_terms, *within_groups]))

    def _estimate_group(self, number: int, expected_work: float, work_budget: float) -> _Totals:
        """Estimate the counts of `source.groups[number]`."""
        file, _, places = self.source.groups[number].tolist()
        sample = self._sample_group(number, expected_work, work_budget)
        if not np.any(sample.sizes):  # the hold-out has left it no rows
            return _Totals(np.zeros(len(_COUNT_NAMES)), np.zeros((0, len(_COUNT_NAMES))))
        read_sizes = np.array(sample.read_sizes, float)
        front = _scale_up(
            counts=np.array(sample.counts, float),
            sizes=np.array(sample.sizes),
            total_sizes=read_sizes.sum(axis=0),
            chances=np.array(sample.chances),
        )

        scale = places / sample.places_read
        doubt = _doubt_about_unread(front.values, read_sizes, unread_ratio=scale - 1)
        if not isinstance(self.source.files[file], LineFile):  # the places are rows, so their number is known
            doubt[_ROWS] = 0
        variance_terms = np.vstack([front.variance_terms * scale**2, doubt**2])
        return _Totals(front.values * places / sample.places_read, variance_terms)

    def _sample_group(self, number: int, expected_work: float, work_budget: float) -> _GroupSample:
        """Read a group, and tokenize evenly spaced chunks of it.

        Parquet cannot seek within a group. So only the front of a huge one is read, unless that front shows the group
        to be ordered by length.
        """
        file, group, places = self.source.groups[number].tolist()
        read_limit = _READ_FACTOR * work_budget
        stride = min(expected_work, read_limit) / work_budget  # one chunk in this many is tokenized
        chunk_bytes = min(_MAX_CHUNK_BYTES, work_budget / self._work(text_bytes=1, rows=0) / _TOKENIZED_CHUNKS)

        sample = _GroupSample(places_read=places)
        work_read = 0.0
        credit = self._seeded_fraction(number)  # each chunk adds its chance, and one that reaches 1 is tokenized
        for chunk in read_chunks(self.source, self.index, file, group, int(chunk_bytes) + 1):
            if work_read >= read_limit:
                mean_row_bytes = np.array([size / max(rows, 1) for rows, size in sample.read_sizes])
                if not has_trend(mean_row_bytes):
                    sample.places_read = int(chunk.rows.places[0])
                    break
                read_limit = math.inf
                stride = max(stride, expected_work / work_budget)

            work_read += self._work(int(chunk.sizes.sum()), len(chunk.sizes))
            size = (len(chunk.kept), chunk.bytes)
            sample.read_sizes.append(size)

            chance = min(1, max(chunk.bytes / chunk_bytes, 1) / stride)  # higher for a chunk with a huge row
            credit += chance
            is_due = credit >= 1
            if is_due:
                credit -= 1
            is_first_with_rows = len(chunk.kept) > 0 and not sample.counts  # so that no group is left unsampled
            if is_due or is_first_with_rows:
                sample.sizes.append(size)
                sample.counts.append(self._count_chunk(chunk))
                sample.chances.append(chance)
        return sample

    def _count_chunk(self, chunk: Chunk) -> list[int]:
        """Tokenize and pack one chunk as the stream would, and return its [counts]."""
        tokenized = self.packer.tokenize([chunk])
        self.lengths.add(tokenized)
        packed = self.packer.pack(Block(Address(), Address(), []), tokenized)
        counts = sum((part.counts[self.index] for part in self.packer.finished(packed)), Counts())
        self.sampled_counts += counts
        return list(counts.numbers().values())

    def _work(self, text_bytes: float, rows: float) -> float:
        return tokenizing_work(self.spec, self.source, text_bytes, rows)

    def _seeded_fraction(self, key: int | str) -> float:
        (fraction,) = seeded.fractions(np.zeros(1, np.int64), self.spec.reading.seed, "survey", self.source.key, key)
        return float(fraction)


def _inclusion_chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return each item's chance to be among `count` drawn. It follows the item's size, up to certainty."""
    is_certain = np.full(len(sizes), len(sizes) <= count)
    while not is_certain.all():
        draws_left = count - is_certain.sum()
        chances = np.where(is_certain, 1, sizes * draws_left / sizes[~is_certain].sum())
        if chances.max() <= 1:
            return chances
        is_certain |= chances > 1
    return np.ones(len(sizes))


def _scale_up(counts: np.ndarray, sizes: np.ndarray, total_sizes: np.ndarray, chances: np.ndarray) -> _Totals:
    """Make a ratio estimate of each count's total, by whichever measure of size gives it the lower variance.

    The drawn items have `counts` [drawn, counts], `sizes` [drawn, measures] and `chances` [drawn]. `total_sizes`
    [measures] is of all items.
    """
    weights = 1 / chances  # how many items each stands for
    estimated_sizes = weights @ sizes  # [measures]
    rates = (weights @ counts) / estimated_sizes[:, None]  # [measures, counts]

    # [measures, drawn, counts]. An item that was certain to be drawn has the weight 1, and adds no variance.
    predicted = sizes.T[:, :, None] * rates[:, None]
    residuals = (counts - predicted) * (total_sizes / estimated_sizes)[:, None, None]
    random_draws = np.count_nonzero(chances < 1)
    terms = residuals**2 * (weights * (weights - 1))[:, None] * random_draws / max(random_draws - 1, 1)

    best_measure = terms.sum(axis=1).argmin(axis=0)  # [counts]
    every_count = np.arange(counts.shape[1])
    return _Totals(
        values=rates[best_measure, every_count] * total_sizes[best_measure],
        variance_terms=terms[best_measure, :, every_count].T,
    )


def _doubt_about_unread(front_values: np.ndarray, read_sizes: np.ndarray, unread_ratio: float) -> np.ndarray:
    """Return [counts]: a standard deviation for the unread part of a group, which is `unread_ratio` times its front.

    With every further stretch of the front's length, the rows may drift by as much as the front's two halves differ.
    """
    halves = [half.sum(axis=0) for half in np.array_split(read_sizes, 2)]
    first_density, second_density = (max(rows, 1) / max(size, 1) for rows, size in halves)  # rows per byte
    drift = abs(first_density - second_density) / (first_density + second_density)
    # A count that is 0 in the front need not be 0 in the rest, so each is measured against all rows or all tokens.
    scales = np.array([front_values[_INPUT_TOKENS if name.endswith("tokens") else _ROWS] for name in _COUNT_NAMES])
    return scales * unread_ratio * min(drift * (unread_ratio + 1), 1) / 2


def _confidence_radius(variance_terms: np.ndarray) -> np.ndarray:
    """Return [counts]: half the width of the 95% confidence interval.

    Where a few outliers make up the variance, the variance is itself uncertain. So the factor is from Student's t,
    with Satterthwaite's degrees of freedom.
    """
    variance = variance_terms.sum(axis=0)
    degrees_of_freedom = np.maximum(2 * variance**2 / np.maximum((variance_terms**2).sum(axis=0), 1e-300), 2)
    t_quantile = 1.96 + 2.4 / degrees_of_freedom + 4 / degrees_of_freedom**2  # an approximation
    return t_quantile * np.sqrt(variance)
