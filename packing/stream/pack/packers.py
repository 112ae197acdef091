"""The packers. Each is a pure function of the documents' lengths.

Two of them close a pack by subset-sum. They hold the reachable sums in a Python int, as a set of bits: bit n is set if
some subset of the candidates leaves a gap of n tokens in the pack. Taking a segment shifts the set right by its length.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import filterfalse, islice
from operator import neg
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from packing.core.ragged import offsets_of, ranges, runs_at

if TYPE_CHECKING:  # a bare GPU host runs this module, and has no pydantic
    from packing.config.data import Packer

_SUBSET_SUM_LENGTHS = 256  # `best_fit` tries at most this many distinct lengths to close one pack
_LOOKAHEAD = 128  # `fair` chooses among this many segments to close one pack
_LEFT_TO_CHOOSE = 8  # before that, it takes segments in order until about this many more would fit
_PACKS_PER_SPARE = 2000  # `fair` may use one more pack than it must, for each so many


@dataclass(frozen=True)
class Layout:
    """Which piece of which document each segment is. Segments are listed pack by pack."""

    document: np.ndarray  # [segments]
    start: np.ndarray  # [segments]: within the document
    length: np.ndarray  # [segments]
    bounds: np.ndarray  # [packs + 1]: pack i holds the segments bounds[i]:bounds[i + 1]

    def __len__(self) -> int:
        """The number of packs."""
        return len(self.bounds) - 1

    def __add__(self, other: Layout) -> Layout:
        """Put the other's packs after these."""
        return Layout(
            document=np.append(self.document, other.document),
            start=np.append(self.start, other.start),
            length=np.append(self.length, other.length),
            bounds=np.append(self.bounds, other.bounds[1:] + self.bounds[-1]),
        )

    @property
    def pack(self) -> np.ndarray:
        """[segments]: the pack that each lies in."""
        return np.repeat(np.arange(len(self)), np.diff(self.bounds))

    def take_packs(self, packs: np.ndarray) -> Layout:
        """Keep these packs, in this order."""
        sizes = np.diff(self.bounds)[packs]
        return self._regroup(_Grouping(ranges(self.bounds[packs], sizes), offsets_of(sizes)))

    def _regroup(self, grouping: _Grouping) -> Layout:
        segments = grouping.segments
        return Layout(self.document[segments], self.start[segments], self.length[segments], grouping.bounds)


class _Grouping(NamedTuple):
    """Pack i holds the segments `segments[bounds[i]:bounds[i + 1]]`."""

    segments: np.ndarray
    bounds: np.ndarray

    @property
    def num_packs(self) -> int:
        return len(self.bounds) - 1


def lay_out(lengths: np.ndarray, capacity: int, packer: Packer) -> Layout:
    """Place every token in a pack. A document longer than `capacity` is split, and an empty one is left out."""
    lengths = np.asarray(lengths, np.int64)
    if packer == "wrap":
        return _wrap(lengths, capacity)
    segments = split(lengths, capacity)
    if packer == "none" or not len(segments):
        return segments
    group_segments = {"in_order": _in_order, "fair": _fair, "best_fit": _best_fit}[packer]
    return segments._regroup(group_segments(segments.length, capacity))


def split(lengths: np.ndarray, capacity: int) -> Layout:
    """Cut documents into segments of at most `capacity` tokens, and give each segment a pack of its own."""
    piece_counts = -(-lengths // capacity)
    document = np.repeat(np.arange(len(lengths)), piece_counts)
    start = ranges(np.zeros_like(piece_counts), piece_counts) * capacity
    length = np.minimum(lengths[document] - start, capacity)
    return Layout(document, start, length, np.arange(len(document) + 1))


def even_paces(sizes: np.ndarray, kinds: np.ndarray, phases: np.ndarray | None = None) -> np.ndarray:
    """Give how far through its own kind each item lies, from 0 to 1. Sorting by that spreads every kind evenly.

    `phases` say which point of each item is taken, from 0 (its end) to 1 (its start). Without them it is the middle,
    and so all kinds that have a single item meet at 0.5.
    """
    paces = np.zeros(len(sizes))
    for kind in np.unique(kinds):
        is_of_kind = kinds == kind
        kind_sizes = sizes[is_of_kind]
        phase = 0.5 if phases is None else phases[is_of_kind]
        paces[is_of_kind] = (np.cumsum(kind_sizes) - kind_sizes * phase) / kind_sizes.sum()
    return paces


def _wrap(lengths: np.ndarray, capacity: int) -> Layout:
    """Put the documents end to end, and cut after every `capacity` tokens."""
    offsets = offsets_of(lengths)
    pack_starts = np.arange(0, offsets[-1], capacity)
    cuts = np.union1d(offsets, pack_starts)
    document = runs_at(offsets, cuts[:-1])
    bounds = np.append(np.searchsorted(cuts, pack_starts), len(document))
    return Layout(document, cuts[:-1] - offsets[document], np.diff(cuts), bounds)


def _in_order(lengths: np.ndarray, capacity: int) -> _Grouping:
    """Begin a new pack whenever the next segment does not fit."""
    offsets = offsets_of(lengths)
    # For each segment: if a pack began with it, the segment that the next pack would begin with.
    next_first = runs_at(offsets, offsets[:-1] + capacity).tolist()
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(next_first[bounds[-1]])
    return _Grouping(np.arange(len(lengths)), np.array(bounds))


def _fair(lengths: np.ndarray, capacity: int) -> _Grouping:
    """Keep the segments near their own order, as far as that costs no fill.

    If it does cost fill, the emptiest packs are made again by `_best_fit`: 4 of them, then 8, and so on.
    """
    packs = _close_packs_by_subset_sum(lengths.tolist(), capacity)
    first_try = _Grouping(np.concatenate(packs), offsets_of(np.array([len(pack) for pack in packs])))

    needed = -(-int(lengths.sum()) // capacity)
    if len(packs) > needed + needed // _PACKS_PER_SPARE:  # that lower bound may be out of reach
        needed = _best_fit(lengths, capacity).num_packs
    allowed = needed + needed // _PACKS_PER_SPARE

    pack_tokens = np.add.reduceat(lengths[first_try.segments], first_try.bounds[:-1])
    emptiest_first = np.lexsort((-np.arange(len(packs)), pack_tokens))  # among equals, the later pack first
    grouping = first_try
    remade_count = 4
    while grouping.num_packs > allowed:
        kept_packs = np.sort(emptiest_first[remade_count:])
        kept_sizes = np.diff(first_try.bounds)[kept_packs]
        kept_segments = first_try.segments[ranges(first_try.bounds[kept_packs], kept_sizes)]
        freed_segments = np.sort(np.concatenate([packs[pack] for pack in emptiest_first[:remade_count]]))
        remade = _best_fit(lengths[freed_segments], capacity)
        grouping = _Grouping(
            segments=np.append(kept_segments, freed_segments[remade.segments]),
            bounds=offsets_of(np.append(kept_sizes, np.diff(remade.bounds))),
        )
        remade_count *= 2
    return grouping


def _close_packs_by_subset_sum(lengths: list[int], capacity: int) -> list[list[int]]:
    """List each pack's segments. It begins with the first ones left, and ends with the earliest that fill it best."""
    waiting = list(reversed(range(len(lengths))))  # the next segment is at the end
    room_to_choose = _LEFT_TO_CHOOSE * sum(lengths) // len(lengths)
    packs = []
    while waiting:
        pack = [waiting.pop()]
        room = capacity - lengths[pack[0]]
        while waiting and room - lengths[waiting[-1]] >= room_to_choose:
            pack.append(waiting.pop())
            room -= lengths[pack[-1]]

        history = [1 << room]  # history[i]: the gaps that subsets of the next i segments can leave
        for segment in islice(reversed(waiting), _LOOKAHEAD):
            if history[-1] & 1:  # the pack can be filled exactly
                break
            history.append(history[-1] | history[-1] >> lengths[segment])

        # Walk back from the smallest gap. A segment is needed if those before it cannot leave that gap.
        gap = history[-1] & -history[-1]
        chosen = []
        for place in range(len(history) - 1, 0, -1):
            if not history[place - 1] & gap:
                chosen.append(waiting.pop(-place))
                gap <<= lengths[chosen[-1]]
        packs.append(pack + chosen[::-1])
    return packs


def _best_fit(lengths: np.ndarray, capacity: int) -> _Grouping:
    """Pack the histogram of the lengths, and then give its slots to the segments in their own order."""
    histogram = np.bincount(lengths)
    stock = histogram.tolist()  # by length: how many segments are left
    in_stock = np.flatnonzero(histogram).tolist()  # the lengths that have any left, ascending
    stock_of = stock.__getitem__  # for `map` and `filterfalse`, which keep this hot loop in C
    slots: list[int] = []  # the length that each place in each pack takes
    pack_sizes: list[int] = []
    while in_stock:
        pack = _take_pack(stock, in_stock, capacity)
        distinct = set(pack)
        # While the stock lasts, the search would only find the same pack again.
        repeats = 0
        if all(map(stock_of, distinct)):
            repeats = min([stock[length] // pack.count(length) for length in distinct])
        if repeats:
            for length in pack:
                stock[length] -= repeats
        for length in filterfalse(stock_of, distinct):
            del in_stock[bisect_left(in_stock, length)]
        slots += pack * (1 + repeats)
        pack_sizes += [len(pack)] * (1 + repeats)

    narrow = np.min_scalar_type(capacity)  # 16-bit keys get NumPy's radix sort
    slots_by_length = np.argsort(np.array(slots, narrow), kind="stable")
    segments = np.empty(len(lengths), np.int64)
    segments[slots_by_length] = np.argsort(lengths.astype(narrow), kind="stable")
    return _Grouping(segments, offsets_of(np.array(pack_sizes)))


def _take_pack(stock: list[int], in_stock: list[int], capacity: int) -> list[int]:
    """Take one pack's lengths out of `stock`: the longest first, and the remainder by subset-sum."""
    top = len(in_stock) - 1
    pack = [in_stock[top]]
    room = capacity - in_stock[top]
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
    candidates = in_stock[fitting - 1 :: -(fitting // _SUBSET_SUM_LENGTHS + 1)]  # descending
    # Of the lengths that leave room for no other, only the longest in stock can be chosen: one of the first two.
    del candidates[2 : bisect_left(candidates, candidates[-1] - room, key=neg)]

    gaps = 1 << room
    history = [gaps]  # history[i]: the gaps that segments of the first i candidate lengths can leave
    for length in candidates:
        tokens_in_stock = stock[length] * length
        if tokens_in_stock + length > room:  # there are as many as fit, so their number can double at each turn
            shift = length
            while shift <= room:
                gaps |= gaps >> shift
                shift += shift
        else:
            while tokens_in_stock:
                gaps |= gaps >> length
                tokens_in_stock -= length
        history.append(gaps)
        if gaps & 1:  # the pack can be filled exactly
            break

    # Walk back from the smallest gap. The first entry of `history` that has it names a length that it needs.
    gap = gaps & -gaps
    shorter: list[int] = []
    needed = len(history) - 1
    while needed := bisect_left(history, gap, 0, needed, key=gap.__and__):
        length = candidates[needed - 1]
        if length == pack[-1]:  # equal lengths stay side by side
            pack.append(length)
        else:
            shorter.append(length)
        stock[length] -= 1
        gap <<= length
    return pack + shorter
