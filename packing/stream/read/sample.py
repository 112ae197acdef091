"""A seeded, bounded sample of a source, and what it says of the whole. Footers hold no token counts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from packing.config.schema import DataConfig
from packing.core import seeded
from packing.stream.pack.packers import lay_out
from packing.stream.pack.row_tokenizer import Tokenized
from packing.stream.read.blocks import IMAGE_THRIFT, Chunk, read_chunks
from packing.stream.read.source import Source

# For a lone source. Those of a mixture divide twice as much between them, by their shares.
_GROUPS = 64
_FRONTS_BYTES = 64 << 20  # rows are cheap to measure ...
_WHOLE_BYTES = 512 << 20
_IF_ORDERED = 8  # times as much, once rows are seen to be ordered by length
_TOKENIZED_BYTES = 12 << 20  # ... and expensive to tokenize
_TOKENIZED_ROWS = 4096
_LEAST_PART = 1 / 12

_FRONT_BYTES = 16 << 20  # of one group
_CHUNK_BYTES = 64 << 10
_EDGES = np.array([quarters << octave for octave in range(30) for quarters in range(4, 8)][1:])  # of row sizes
_UNIT = 1 << 16


def _bins(sizes: np.ndarray) -> np.ndarray:
    return np.searchsorted(_EDGES, sizes, "right")


def _by_bin(sizes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(_bins(sizes), values, len(_EDGES) + 1)


@dataclass(frozen=True)
class Estimate:
    """One pass over a source."""

    bytes: float
    rows: float
    tokens: float  # after the policy for long documents
    packs: float


@dataclass(frozen=True)
class TokenRates:
    """All of the sample that decides the stream. A run keeps it."""

    place_bytes: float
    per_byte: tuple[int, ...]  # for each bin of row sizes: the tokens that are kept, in `_UNIT`s

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array(self.per_byte) / _UNIT

    def tokens(self, sizes: np.ndarray) -> np.ndarray:
        return sizes * self._table[_bins(sizes)]

    def to_json(self) -> list[Any]:
        return [self.place_bytes, list(self.per_byte)]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "TokenRates":
        return cls(saved[0], tuple(saved[1]))


@dataclass(frozen=True)
class Sample:
    chunks: list[Chunk]  # to be tokenized
    weights: np.ndarray  # how many of the source's rows each of theirs stands for
    bytes: np.ndarray  # of the whole source, by bin
    rows: float
    place_bytes: float
    whole: bool  # the chunks are the whole source


@dataclass(frozen=True)
class _Measured:
    """A group, or its front scaled up to it."""

    chunk: Chunk | None  # a part `chance` of the rows that were read
    draws: np.ndarray  # each below `chance`
    chance: float
    scale: float
    bytes: np.ndarray  # by bin
    rows: float
    error: float  # the standard one of its mean row, relative
    read: int  # bytes
    trend: bool  # in the size of its first rows

    def differs(self, front: "_Measured") -> bool:
        """In the size of its rows, by more than chance."""
        mean, first = self.bytes.sum() / max(self.rows, 1), front.bytes.sum() / max(front.rows, 1)
        return bool(abs(mean - first) > (0.02 + 3 * front.error) * first)


def draw_sample(source: Source, index: int, seed: int, share: float = 1, thorough: bool = True) -> Sample:
    """The fronts of groups that lie evenly along the source. `thorough`: see whether the rest is like them."""
    part = min(max(2 * share, _LEAST_PART), 1)
    count, sizes = max(round(_GROUPS * part), 16), source.groups[:, 2]
    part, thorough = (part / IMAGE_THRIFT, False) if source.images else (part, thorough)
    drawn, stands_for = np.arange(len(sizes)), np.ones(len(sizes))
    if len(sizes) > count:
        points = (np.arange(count) + seeded.fractions(np.zeros(1), seed, "sample", source.key)) * (source.size / count)
        drawn, hits = np.unique(np.searchsorted(sizes.cumsum(), points, "right"), return_counts=True)
        stands_for = hits * (source.size / count) / sizes[drawn]
    groups, shares = source.groups[drawn].tolist(), (stands_for * sizes[drawn] / source.size).tolist()

    def measure(number: int, most: float) -> _Measured:
        file, group, size = groups[number]
        return _measure(source, index, seed, file, group, size, most, 4 * part * shares[number])

    fronts = [measure(each, min(part * _FRONTS_BYTES / len(groups), _FRONT_BYTES)) for each in range(len(groups))]
    measured, ordered, budget = list(fronts), False, part * _WHOLE_BYTES
    cut = [each for each in seeded.permutation(len(groups), seed, "whole", source.key) if fronts[each].scale > 1]
    doubts = {each: thorough and _doubtful(source, groups[each][0], groups[each][1], fronts[each]) for each in cut}
    for number in sorted(cut, key=lambda each: not doubts[each]) if any(doubts.values()) else ():
        measured[number] = measure(number, math.inf if ordered else budget)
        if not ordered and (ordered := measured[number].differs(fronts[number])):
            measured[number] = measure(number, math.inf) if measured[number].scale > 1 else measured[number]
            budget *= _IF_ORDERED
        if not ordered:  # so that a false doubt, which may come from the encoding, leaves no trace
            measured = fronts
        if not ordered or (budget := budget - measured[number].read) <= 0:
            break
    stored = np.concatenate([np.array(each.stored_sizes())[np.array(each.groups) > 0] for each in source.files])
    if source.selection:
        stored = np.array([each.count for each in source.selection.values()])
    by_bin, trusted = (
        np.array([each.bytes for each in measured]),
        np.array([e.scale == 1 or not ordered for e in measured]),
    )
    place_bytes = math.fsum((stands_for[:, None] * by_bin).ravel()) / math.fsum(stands_for * sizes[drawn])
    total = (
        stands_for
        @ _by_footers(by_bin, trusted, stored[drawn], sizes[drawn])
        * stored.sum()
        / (stands_for @ stored[drawn])
    )
    rows = (
        source.size / (stands_for * trusted @ sizes[drawn]) * (stands_for * trusted @ [each.rows for each in measured])
    )
    chunks, weights, whole = _chosen(measured, stands_for, part)
    return Sample(chunks, weights, total, float(rows), place_bytes, whole and len(drawn) == len(sizes))


def has_trend(values: np.ndarray) -> bool:
    """Whether they rise, or fall, more steadily than chance would have it."""
    count = len(values)
    signs = np.sign(values[:, None] - values)[np.tril_indices(count, -1)]  # Mann and Kendall's test
    return abs(signs.sum()) > 3.5 * math.sqrt(count * (count - 1) * (2 * count + 5) / 18)


def _doubtful(source: Source, file: int, group: int, front: _Measured) -> bool:
    """Whether the rest of the group may differ from its front. Reading it to find out fetches it twice."""
    guess = float(front.bytes.sum())
    columns = set(source.columns(file)) - set(source.modifiers(file).values())
    if (bounds := source.file(file).byte_bounds(group, columns)) is None:
        return front.trend or guess <= _FRONTS_BYTES
    slack, kept = 1.05 + 3 * front.error, 1 - (source.holdout.share if source.holdout else 0)
    return front.trend or not bounds[0] * kept / slack <= guess <= bounds[1] * kept * slack


def _by_footers(by_bin: np.ndarray, trusted: np.ndarray, stored: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Where rows are ordered by length, a group's front says nothing of its bytes, and its stored size does.

    Its rows are taken to be like those of a group that was read whole, if one has rows of that mean size.
    """
    by_bin, ratio, density = by_bin.copy(), by_bin[trusted].sum() / stored[trusted].sum(), np.log(stored / places)
    for group in np.flatnonzero(~trusted):
        alike = trusted & (np.abs(density - density[group]) < 0.2)
        sizes = by_bin[alike].sum(axis=0) if alike.any() else by_bin[group]
        by_bin[group] = sizes / max(sizes.sum(), 1) * ratio * stored[group]
    return by_bin


def _measure(
    source: Source, index: int, seed: int, file: int, group: int, size: int, most: float, part: float
) -> _Measured:
    """Keeps about `part` of what may be tokenized."""
    by_bin, parts, draws, means = np.zeros(len(_EDGES) + 1), [], [], []
    rows = read = kept = 0
    squares, chance, places, selected = 0.0, 1.0, float(size), source.selection and source.selection[file, group]
    for chunk in read_chunks(source, index, file, group, _CHUNK_BYTES):
        if read >= most and (rows or not selected):
            places = size * rows / selected.count if selected else max(int(chunk.rows.places[0]), 1)
            break
        sizes, read = chunk.sizes[chunk.kept], read + (chunk.bytes if selected else int(chunk.sizes.sum()))
        own = seeded.fractions(rows + np.arange(len(sizes)), seed, "sample rows", source.key, file, group)
        rows, kept, squares = rows + len(sizes), kept + int(sizes.sum()), squares + math.fsum(sizes.astype(float) ** 2)
        means.append(chunk.sizes.mean())
        by_bin += _by_bin(sizes, sizes)
        chance = min(
            1, part * _TOKENIZED_ROWS / max(rows, 1), max(part * _TOKENIZED_BYTES / max(kept, 1), 8 / max(rows, 1))
        )
        if (own < chance).any():
            parts.append(replace(chunk, kept=chunk.kept[own < chance]).compact())
            draws.append(own[own < chance])
    scale, error = size / places, math.sqrt(max(squares / max(kept, 1) ** 2 - 1 / max(rows, 1), 0))
    every = np.concatenate([np.zeros(0), *draws])
    joined = Chunk.join(parts).keeping(every < chance).compact() if parts else None
    return _Measured(
        joined,
        every[every < chance],
        chance,
        scale,
        by_bin * scale,
        rows * scale,
        error,
        read,
        has_trend(np.array(means[:256])),
    )


def _chosen(measured: list[_Measured], stands_for: np.ndarray, part: float) -> tuple[list[Chunk], np.ndarray, bool]:
    """As many of the kept rows as may be tokenized, their weights, and whether they are all the groups' rows."""
    kept = [(each, weight) for each, weight in zip(measured, stands_for, strict=True) if len(each.draws)]
    rows, size = sum(len(each.draws) for each, _ in kept), sum(each.chunk.bytes for each, _ in kept if each.chunk)
    share = min(1, part * _TOKENIZED_ROWS / max(rows, 1), part * _TOKENIZED_BYTES / max(size, 1))
    share = max([share, *sorted(float(each.draws.min()) / each.chance * 1.001 for each, _ in kept)[:1]])  # one at least
    chunks, weights = [], [np.zeros(0)]
    for each, weight in kept:
        if each.chunk and (wanted := each.draws < each.chance * share).any():
            chunks.append(each.chunk.keeping(wanted))
            weights.append(np.full(wanted.sum(), weight * each.scale / each.chance))
    return chunks, np.concatenate(weights), share >= 1 and all(each.scale == each.chance == 1 for each in measured)


def estimate(sample: Sample, rows: Tokenized, config: DataConfig) -> tuple[Estimate, TokenRates]:
    """Tokens for each byte, by the row's size: truncating, filters and a template's own tokens all follow that."""
    sizes = np.concatenate([np.zeros(0, np.int64), *(each.sizes[each.kept] for each in sample.chunks)])
    row = rows.opens_row.cumsum() - 1
    tokens = np.bincount(row, rows.kept, len(sizes))
    seen, given = _by_bin(sizes, sizes * sample.weights), _by_bin(sizes, tokens * sample.weights)
    rates, bins, known = np.zeros(len(seen)), np.arange(len(seen)), np.flatnonzero(seen)
    if len(known):
        rates = (given[known] / seen[known])[np.minimum(np.searchsorted(known, bins), len(known) - 1)]
        if (rows.kept < rows.documents.lengths)[row == sizes.argmax()].any():  # longer rows keep no more tokens
            rates *= np.minimum(sizes.max() / np.append(1, _EDGES), 1)
    total = float(sample.bytes @ rates)
    copies = np.rint(sample.weights / sample.weights.mean()).astype(int)[row] if len(sizes) else row
    lengths, prepacked = np.repeat(rows.kept, copies), np.repeat(rows.prepacked, copies)
    layout = lay_out(lengths[~prepacked], config.seq_len, config.packer)
    packs = len(layout) + float(prepacked.sum())
    if not sample.whole and len(layout) > 1 and config.packer != "none":  # a sample's emptiest pack is its own
        packs -= 1 - np.add.reduceat(layout.length, layout.bounds[:-1]).min() / config.seq_len
    units = tuple(np.maximum(np.rint(rates * _UNIT), 1).astype(int).tolist())
    whole = Estimate(float(sample.bytes.sum()), sample.rows, total, packs * total / max(int(lengths.sum()), 1))
    return whole, TokenRates(sample.place_bytes, units)
