"""Counting an epoch: exactly, by making it, or from a seeded sample of row groups."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from packing.core import seeded
from packing.core.tokens import Packs
from packing.reports.lengths import Lengths
from packing.sources.lines import LineFile
from packing.stream.cursor import Address, Counts, add_counts
from packing.stream.pack.block_packer import BlockPacker, Blocks, in_stages
from packing.stream.pack.row_tokenizer import Tokenized
from packing.stream.read.blocks import Block, Chunk, read_chunks
from packing.stream.read.sample import has_trend
from packing.stream.spec import StreamSpec

_TEXT_BYTES = 128 << 20  # what about a second of tokenizing covers
_ROW_COST = 200  # bytes of text that take as long as a row does; a chat takes far longer
_CHAT_COST = 10
_BATCH_BYTES = 4 << 20
_GROUPS = 48
_FIRST_PACKS = 32  # that are kept, where blocks come in parts
_READ_FACTOR = 8  # reading is cheaper than tokenizing, so this many times as much is measured in bytes


@dataclass(frozen=True)
class Survey:
    counts: tuple[Counts, ...]
    errors: tuple[dict[str, float], ...] | None  # of each count, for 95% confidence; None if they are exact
    packs: int | None  # known only if the counts are exact
    lengths: Lengths
    first_packs: Packs


def take_survey(spec: StreamSpec, full: bool) -> Survey:
    epoch = spec.plan.passes
    work = sum(_work(spec, index, each.bytes, each.rows) * epoch[index] for index, each in enumerate(spec.estimates))
    return (
        _exact(spec)
        if full or work <= 2 * _TEXT_BYTES or any(e.selection for e in spec.sources)
        else _sampled(spec, epoch)
    )


def _work(spec: StreamSpec, source: int, size: float, rows: float) -> float:
    slow = spec.sources[source].has_prompts or spec.sources[source].images or not spec.tokenizer.fast
    return (size + rows * _ROW_COST) * (_CHAT_COST if slow else 1)


def _exact(spec: StreamSpec) -> Survey:
    packer, lengths = BlockPacker(spec), Lengths(spec)
    counts, packs, first = (Counts(),) * len(spec.sources), 0, list[Packs]()
    latest: list[Tokenized] = []

    def blocks(start: Address, _singles: int) -> Blocks:
        for block in spec.plan.blocks(start, 1):
            latest[:] = [packer.tokenize(block.chunks)]
            yield from packer.finished(packer.pack(block, latest[0]))

    for packed in in_stages(spec, spec.start(), blocks):
        if not packed.address.part:
            lengths.add(latest[0])
        if not first or (packed.address.part and packs < _FIRST_PACKS):
            first += [packed.packs] * bool(packed.packs)
        counts, packs = add_counts(counts, packed.counts), packs + len(packed.packs)
    spec.require_yield(counts)
    return Survey(counts, None, packs, lengths, Packs.join(first))


def _sampled(spec: StreamSpec, epoch: list[float]) -> Survey:
    spec = replace(spec, config=spec.config.model_copy(update={"cache_dir": None}))  # these are not the stream's chunks
    packer, lengths = BlockPacker(spec), Lengths(spec)
    estimates = [_Sampler(spec, index, packer, lengths).estimate(passes) for index, passes in enumerate(epoch)]
    counts, errors = zip(*estimates, strict=True)
    spec.require_yield(counts)
    block = next(each for each in map(packer, spec.plan.blocks(Address(), 1)) if each.packs)
    first = Packs.join([each.packs for each in islice(packer.finished(block), _FIRST_PACKS)])
    return Survey(counts, errors, None, lengths, first)


class _Sampler:
    """Samples groups of one source, and chunks of those: evenly along it, each with a chance that follows its size."""

    def __init__(self, spec: StreamSpec, index: int, packer: BlockPacker, lengths: Lengths) -> None:
        self.spec, self.index, self.source, self.packer, self.lengths = (
            spec,
            index,
            spec.sources[index],
            packer,
            lengths,
        )
        self.names = list(Counts().numbers())
        self.seen = Counts()

    def estimate(self, passes: float) -> tuple[Counts, dict[str, float]]:
        if not passes:
            return Counts(), dict.fromkeys(self.names, 0.0)
        source, budget = self.source, _TEXT_BYTES / math.sqrt(len(self.spec.sources))
        stored = [file.stored_sizes() for file in source.files]
        sizes = np.array([[places, stored[file][group]] for file, group, places in source.groups.tolist()], float)
        chances = _chances(sizes[:, 1] / sizes[:, 1].sum() + sizes[:, 0] / sizes[:, 0].sum() / 4, _GROUPS)
        drawn = np.flatnonzero(np.diff(np.floor(chances.cumsum() + self._start("groups")), prepend=0))
        whole = self.spec.estimates[self.index]
        works = _work(self.spec, self.index, whole.bytes, whole.rows) * sizes[:, 1] / sizes[:, 1].sum()
        shares = (works / chances)[drawn] / (works / chances)[drawn].sum()  # of the source, that each stands for
        groups = [
            self._group(int(group), works[group], budget * share) for group, share in zip(drawn, shares, strict=True)
        ]
        totals, within = zip(*groups, strict=True)
        inner = np.concatenate([each / chance for each, chance in zip(within, chances[drawn], strict=True)])
        values, terms = _scale_up(np.array(totals), sizes[drawn], sizes.sum(axis=0), chances[drawn])
        errors = _error(np.concatenate([terms, inner]))
        if passes % 1:  # which rows the last, partial pass takes is left to chance
            errors = np.hypot(
                errors, 2 * values / passes * math.sqrt(passes % 1 * (1 - passes % 1) / max(values[0], 1))
            )
        numbers = dict(zip(self.names, np.rint(values * passes).astype(int).tolist(), strict=True))
        numbers["input_tokens"] = numbers["tokens"] + numbers["truncated_tokens"] + numbers["dropped_tokens"]
        scale = numbers["skipped_rows"] / max(self.seen.skipped_rows, 1)
        reasons = {reason: round(count * scale) for reason, count in self.seen.skipped_by_reason.items()}
        omitted = {what: round(count * numbers["rows"] / self.seen.rows) for what, count in self.seen.omitted.items()}
        counts = Counts(
            **numbers, skipped_by_reason=reasons, skipped_examples=self.seen.skipped_examples, omitted=omitted
        )
        return counts, dict(zip(self.names, (errors * passes).tolist(), strict=True))

    def _start(self, *key: int | str) -> float:
        return float(seeded.fractions(np.zeros(1, np.int64), self.spec.config.seed, "survey", self.source.key, *key)[0])

    def _group(self, number: int, expected: float, allowance: float) -> tuple[np.ndarray, np.ndarray]:
        """Its counts, and the terms of their variance.

        Parquet cannot seek, so a huge group is judged by its front, unless that shows it to be ordered by length.
        """
        file, group, size = self.source.groups[number].tolist()
        stride = min(expected, _READ_FACTOR * allowance) / allowance  # one chunk in this many is tokenized
        chunk_bytes = min(_BATCH_BYTES, allowance / _work(self.spec, self.index, 1, 0) / 12)
        parts, chances, sampled, read = list[Any](), list[float](), list[Any](), list[Any]()
        due, work, places, limit = self._start(int(number)), 0.0, size, _READ_FACTOR * allowance
        for chunk in read_chunks(self.source, self.index, file, group, int(chunk_bytes) + 1):
            if work >= limit:
                if not has_trend(np.array([each / max(rows, 1) for rows, each in read])):
                    places = int(chunk.rows.places[0])
                    break
                limit, stride = math.inf, max(stride, expected / allowance)
            work += _work(self.spec, self.index, int(chunk.sizes.sum()), len(chunk.sizes))
            read.append([len(chunk.kept), chunk.bytes])
            chance = min(1, max(chunk.bytes / chunk_bytes, 1) / stride)
            if (due := due + chance) >= 1 or (len(chunk.kept) and not parts):
                due -= due >= 1
                parts.append(self._count(chunk))
                chances, sampled = [*chances, chance], [*sampled, read[-1]]
        if not np.any(sampled):
            return np.zeros(len(self.names)), np.zeros((0, len(self.names)))
        counts, measured = np.array(parts, float), np.array(read, float)
        values, terms = _scale_up(counts, np.array(sampled), measured.sum(axis=0), np.array(chances))
        # The rest may differ from the front by as much as the front's halves do, for each such stretch of it.
        halves = [each.sum(axis=0) for each in np.array_split(measured, 2)]
        rows = [max(each[0], 1) / max(each[1], 1) for each in halves]
        drift, unread = abs(rows[0] - rows[1]) / sum(rows), size / places - 1
        scales = [
            values[self.names.index("input_tokens" if name.endswith("tokens") else "rows")] for name in self.names
        ]
        doubt = np.array(scales) * unread * min(drift * (unread + 1), 1) / 2
        doubt[self.names.index("rows")] *= isinstance(self.source.files[file], LineFile)  # others' places are rows
        return values * size / places, np.vstack([terms * (size / places) ** 2, doubt**2])

    def _count(self, chunk: Chunk) -> list[int]:
        rows = self.packer.tokenize([chunk])
        self.lengths.add(rows)
        parts = self.packer.finished(self.packer.pack(Block(Address(), Address(), []), rows))
        counts = sum((each.counts[self.index] for each in parts), Counts())
        self.seen += counts
        return list(counts.numbers().values())


def _chances(sizes: np.ndarray, count: int) -> np.ndarray:
    """Of being among `count` drawn: in proportion to size, but that the largest are certain."""
    certain = np.full(len(sizes), len(sizes) <= count)
    while not certain.all():
        chances = np.where(certain, 1, sizes * (count - certain.sum()) / sizes[~certain].sum())
        if chances.max() <= 1:
            return chances
        certain |= chances > 1
    return np.ones(len(sizes))


def _scale_up(
    totals: np.ndarray, sampled: np.ndarray, every: np.ndarray, chances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A ratio estimate of each count, by whichever measure of size fits it better; and the terms of its variance.

    `totals` and the terms are [drawn, count], `sampled` is [drawn, measure], and `every` is [measure].
    """
    weights, drawn = 1 / chances, np.count_nonzero(chances < 1)
    rates = (weights @ totals) / (weights @ sampled)[:, None]  # [measure, count]
    residuals = (totals - sampled.T[:, :, None] * rates[:, None]) * (every / (weights @ sampled))[:, None, None]
    terms = residuals**2 * (weights * (weights - 1))[:, None] * drawn / max(drawn - 1, 1)
    best, count = terms.sum(axis=1).argmin(axis=0), np.arange(totals.shape[1])
    return rates[best, count] * every[best], terms[best, :, count].T


def _error(terms: np.ndarray) -> np.ndarray:
    """Where a few outliers make the variance, it is itself uncertain: Student's t, for Satterthwaite's freedom."""
    variance = terms.sum(axis=0)
    freedom = np.maximum(2 * variance**2 / np.maximum((terms**2).sum(axis=0), 1e-300), 2)
    return (1.96 + 2.4 / freedom + 4 / freedom**2) * np.sqrt(variance)
