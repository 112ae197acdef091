"""The packers. Each is a pure function of the documents' lengths."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import filterfalse, islice
from operator import neg
from typing import TYPE_CHECKING

import numpy as np

from packing.core.tokens import offsets_of, ranges

if TYPE_CHECKING:  # a bare GPU host runs this module, and has no pydantic
    from packing.config.schema import Packer

_SUBSET_SUM_LENGTHS = 256  # distinct lengths tried for one pack's remainder
_LOOKAHEAD = 128  # segments that `fair` may choose from to close a pack
_LEFT_TO_CHOOSE = 8  # it takes them in order until about this many more would fit


@dataclass(frozen=True)
class Layout:
    """Which piece of which document each segment is. Segments are listed pack by pack."""

    document: np.ndarray
    start: np.ndarray  # within the document
    length: np.ndarray
    bounds: np.ndarray  # pack i holds the segments bounds[i]:bounds[i + 1]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __add__(self, other: Layout) -> Layout:
        return Layout(
            np.append(self.document, other.document),
            np.append(self.start, other.start),
            np.append(self.length, other.length),
            np.append(self.bounds, other.bounds[1:] + self.bounds[-1]),
        )

    def regroup(self, segments: np.ndarray, bounds: np.ndarray) -> Layout:
        return Layout(self.document[segments], self.start[segments], self.length[segments], bounds)

    def reorder(self, packs: np.ndarray) -> Layout:
        sizes = np.diff(self.bounds)[packs]
        return self.regroup(ranges(self.bounds[packs], sizes), offsets_of(sizes))


def lay_out(lengths: np.ndarray, capacity: int, packer: Packer) -> Layout:
    """Place every token. A document longer than `capacity` is split; an empty one is left out."""
    lengths = np.asarray(lengths, np.int64)
    if packer == "wrap":
        return _wrap(lengths, capacity)
    return group(split(lengths, capacity), capacity, packer)


def split(lengths: np.ndarray, capacity: int) -> Layout:
    """Cut documents into segments of at most `capacity`, one to a pack."""
    pieces = -(-lengths // capacity)
    document = np.repeat(np.arange(len(lengths)), pieces)
    start = ranges(np.zeros_like(pieces), pieces) * capacity
    length = np.minimum(lengths[document] - start, capacity)
    return Layout(document, start, length, np.arange(len(document) + 1))


def group(segments: Layout, capacity: int, packer: Packer) -> Layout:
    """Put whole segments into packs."""
    if packer == "none" or not len(segments):
        return segments
    if packer == "in_order":
        return segments.regroup(np.arange(len(segments)), _in_order(segments.length, capacity))
    return segments.regroup(*(_fair if packer == "fair" else _best_fit)(segments.length, capacity))


def even_paces(sizes: np.ndarray, kinds: np.ndarray, phases: np.ndarray | None = None) -> np.ndarray:
    """How far through its own kind each item lies. Sorting by this spreads every kind evenly.

    `phases` say where in each item that is taken. Without them, all the kinds of one item meet in the middle.
    """
    paces = np.zeros(len(sizes))
    for kind in np.unique(kinds):
        own = kinds == kind
        paces[own] = (np.cumsum(sizes[own]) - sizes[own] * (0.5 if phases is None else phases[own])) / sizes[own].sum()
    return paces


def _wrap(lengths: np.ndarray, capacity: int) -> Layout:
    offsets = offsets_of(lengths)
    pack_starts = np.arange(0, offsets[-1], capacity)
    cuts = np.union1d(offsets, pack_starts)
    document = np.searchsorted(offsets, cuts[:-1], side="right") - 1
    bounds = np.append(np.searchsorted(cuts, pack_starts), len(document))
    return Layout(document, cuts[:-1] - offsets[document], np.diff(cuts), bounds)


def _in_order(lengths: np.ndarray, capacity: int) -> np.ndarray:
    offsets = offsets_of(lengths)
    next_pack = (np.searchsorted(offsets, offsets[:-1] + capacity, side="right") - 1).tolist()
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(next_pack[bounds[-1]])
    return np.array(bounds)


def _fair(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """In their own order as far as that costs no fill: the loosest packs are made again by `_best_fit`, if need be."""
    packs = _closed_by_subset_sum(lengths.tolist(), capacity)
    segments, bounds = np.concatenate(packs), offsets_of(np.array(list(map(len, packs))))
    allowed = -(-int(lengths.sum()) // capacity)
    if len(packs) > allowed + allowed // 2000:
        allowed = len(_best_fit(lengths, capacity)[1]) - 1
    loosest = np.lexsort((-np.arange(len(packs)), np.add.reduceat(lengths[segments], bounds[:-1])))
    made, count = (segments, bounds), 4
    while len(made[1]) - 1 > allowed + allowed // 2000:
        kept, again = np.sort(loosest[count:]), np.sort(np.concatenate([packs[each] for each in loosest[:count]]))
        order, edges = _best_fit(lengths[again], capacity)
        sizes = np.diff(bounds)[kept]
        made = (
            np.append(segments[ranges(bounds[kept], sizes)], again[order]),
            offsets_of(np.append(sizes, np.diff(edges))),
        )
        count *= 2
    return made


def _closed_by_subset_sum(lengths: list[int], capacity: int) -> list[list[int]]:
    """Each pack begins with the first segment left, and is closed by the earliest that fill it best."""
    waiting, packs = list(reversed(range(len(lengths)))), []
    enough = _LEFT_TO_CHOOSE * sum(lengths) // len(lengths)
    while waiting:
        pack = [waiting.pop()]
        room = capacity - lengths[pack[0]]
        while waiting and room - lengths[waiting[-1]] >= enough:
            pack.append(waiting.pop())
            room -= lengths[pack[-1]]
        history = [1 << room]  # bit n: some subset leaves a gap of n; before any segment, and after each
        for segment in islice(reversed(waiting), _LOOKAHEAD):
            if history[-1] & 1:
                break
            history.append(history[-1] | history[-1] >> lengths[segment])
        gap, chosen = history[-1] & -history[-1], []
        for place in range(len(history) - 1, 0, -1):
            if not history[place - 1] & gap:
                chosen.append(waiting.pop(-place))
                gap <<= lengths[chosen[-1]]
        packs.append(pack + chosen[::-1])
    return packs


def _best_fit(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Pack the histogram of lengths, then give its slots to the segments in their own order."""
    counts = np.bincount(lengths)
    stock, in_stock = counts.tolist(), np.flatnonzero(counts).tolist()
    slots: list[int] = []
    sizes: list[int] = []
    left = stock.__getitem__
    while in_stock:
        pack = _take_pack(stock, in_stock, capacity)
        kinds = set(pack)
        # While the stock lasts, the search would only find the same pack again.
        again = all(map(left, kinds)) and min([stock[length] // pack.count(length) for length in kinds])
        if again:
            for length in pack:
                stock[length] -= again
        for length in filterfalse(left, kinds):
            del in_stock[bisect_left(in_stock, length)]
        slots += pack * (1 + again)
        sizes += [len(pack)] * (1 + again)
    segments = np.empty(len(lengths), np.int64)
    narrow = np.min_scalar_type(capacity)  # 16-bit keys get NumPy's radix sort
    segments[np.argsort(np.array(slots, narrow), kind="stable")] = np.argsort(lengths.astype(narrow), kind="stable")
    return segments, offsets_of(np.array(sizes))


def _take_pack(stock: list[int], in_stock: list[int], capacity: int) -> list[int]:
    """Take one pack's lengths out of the stock: the longest first, the remainder by subset-sum."""
    top = len(in_stock) - 1
    pack, room = [in_stock[top]], capacity - in_stock[top]
    stock[in_stock[top]] -= 1
    # Stop while a few segments still fit, so that the subset-sum has choices.
    while top >= 0 and room >= 4 * in_stock[top]:
        length = in_stock[top]
        count = min(stock[length], room // length - 3)
        pack += [length] * count
        stock[length] -= count
        room -= count * length
        if not stock[length]:
            top -= 1
    fitting = bisect_right(in_stock, room, hi=top + 1)
    if not fitting:
        return pack
    lengths = in_stock[fitting - 1 :: -(fitting // _SUBSET_SUM_LENGTHS + 1)]
    # Of the lengths that leave room for no other, only the longest in stock can be chosen.
    del lengths[2 : bisect_left(lengths, lengths[-1] - room, key=neg)]
    gaps = 1 << room  # bit n: some subset leaves a gap of n
    history = [gaps]  # before any length, and after each
    for length in lengths:
        shift, span = length, stock[length] * length
        if span + length > room:  # there are as many as fit, so their number can double at each turn
            while shift <= room:
                gaps |= gaps >> shift
                shift += shift
        else:
            while span:
                gaps |= gaps >> length
                span -= length
        history.append(gaps)
        if gaps & 1:
            break
    gap = gaps & -gaps  # the least, as its bit
    rest: list[int] = []
    needed = len(history) - 1
    while needed := bisect_left(history, gap, 0, needed, key=gap.__and__):
        length = lengths[needed - 1]
        (pack if length == pack[-1] else rest).append(length)  # equal lengths stay side by side
        stock[length] -= 1
        gap <<= length
    return pack + rest
