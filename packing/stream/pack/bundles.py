"""Bundles: documents that go into one pack together, and pay there for their common prefixes once.

A bundle is a preference pair, a group, or a part of a group that is too large for a pack. The packers see only one
length for it, its room, in the place of its first document.
"""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from packing.core.columns import GROUP_KEYS
from packing.core.prefixes import MOST_TOKENS_PER_COMPUTED, room_for, shared_with_previous, sorted_order
from packing.core.ragged import offsets_of, ranges, run_starts, sums
from packing.stream.pack.packers import Layout
from packing.stream.pack.tokenized import Tokenized
from packing.stream.settings import PackSettings

NO_GROUP = 0
_NO_RUN = -1
# The parts of a group go into consecutive packs, so that a larger micro-batch can join them again. That makes a step
# less varied. So such a run of packs is short, and ends where a cut repeats less than this share of a pack.
_MOST_PARTS_IN_A_RUN = 8
_CUT_WORTH_A_RUN = 0.05


def bundle(tokenized: Tokenized, settings: PackSettings, alone: np.ndarray | None = None) -> "Bundles":
    """Bundle a block's documents for packs of these settings. `alone` lists documents that have a pack of their own."""
    groups = number_groups(tokenized)
    if not settings.whole_groups:
        if settings.packer == "none":
            groups[:] = NO_GROUP
        elif alone is not None:
            groups[alone] = NO_GROUP
    return Bundles.of(tokenized, groups, settings.seq_len, settings.whole_groups)


def number_groups(tokenized: Tokenized) -> np.ndarray:
    """Give [documents]: the same number for the documents of one group, and `NO_GROUP` for those in none.

    Where a mixture repeats a source within the block, each repeat has its own groups, which go to different steps.
    """
    table = tokenized.segments
    if GROUP_KEYS not in table.columns:
        return np.full(len(tokenized.kept), NO_GROUP)
    keys = table.column_by_segment(GROUP_KEYS)[tokenized.bounds[:-1]]
    row_of_document = tokenized.opens_row.cumsum() - 1
    repeats = count_earlier_copies(tokenized.origins[tokenized.opens_row])[row_of_document]
    identities = np.stack([keys, tokenized.origins["source"], repeats], axis=1)
    _, numbers = np.unique(identities, axis=0, return_inverse=True)
    return np.where(keys == 0, NO_GROUP, numbers.ravel() + 1)


def count_earlier_copies(origins: np.ndarray) -> np.ndarray:
    """Give [rows]: how many of the rows before each have the same origin."""
    order = np.lexsort((origins["row"], origins["file"], origins["source"]))
    firsts = np.flatnonzero(run_starts(origins[order]))
    copies = np.empty(len(origins), np.int64)
    copies[order] = ranges(np.zeros_like(firsts), np.diff(firsts, append=len(origins)))
    return copies


@dataclass(frozen=True)
class Bundles:
    """The bundles of a block. A document that is in none is its own leader, and its room is its length."""

    kept: np.ndarray  # [documents]: as in `Tokenized`
    is_bundled: np.ndarray  # [documents]
    leaders: np.ndarray  # [documents]: the first document of each one's bundle
    rooms: np.ndarray  # [documents]: for a leader, the tokens that a packer reserves for it. For the others, 0.
    runs: np.ndarray  # [documents]: for the leader of a part, the leader of its run's first part. Else `_NO_RUN`.
    shared: np.ndarray  # [segments]: the values of `SHARED_TOKENS`

    @classmethod
    def of(cls, tokenized: Tokenized, groups: np.ndarray, capacity: int, whole_groups: bool = False) -> "Bundles":
        """Bundle each pair, and each group of `number_groups`.

        A group that is larger than `capacity` is divided. With `whole_groups` it takes a pack of its own instead, and
        overfills that, as a pair does whose sides fit only one by one.
        """
        kept = tokenized.kept
        is_placed_whole = (kept > 0) & ~tokenized.prepacked & ((kept <= capacity) | (tokenized.segment_counts > 1))
        is_grouped = is_placed_whole & (groups != NO_GROUP)
        is_bundled = is_grouped | (is_placed_whole & tokenized.is_pair)
        leaders = np.arange(len(kept))
        runs = np.full(len(kept), _NO_RUN)
        if not is_bundled.any() and not tokenized.is_pair.any():
            return cls(
                kept, is_bundled, leaders, kept, runs, shared=np.zeros(len(tokenized.segments.lengths), np.int64)
            )

        grouped = np.flatnonzero(is_grouped)
        _, firsts, group_numbers = np.unique(groups[grouped], return_index=True, return_inverse=True)
        leaders[grouped] = grouped[firsts][group_numbers]
        prefixes = _Prefixes(tokenized, is_bundled)
        shared, rooms = prefixes.measure(leaders)

        is_divided = is_grouped & (rooms[leaders] > capacity)
        if is_divided.any() and not whole_groups:
            leaders, runs = _divide_groups(prefixes, leaders, np.flatnonzero(is_divided), capacity)
            shared, rooms = prefixes.measure(leaders)
        rooms = np.where(is_bundled, np.minimum(rooms, capacity), kept)
        return cls(kept, is_bundled, leaders, rooms, runs, shared)

    @property
    def computed_tokens(self) -> int:
        """The kept tokens of all documents, with each bundle's common prefixes counted once."""
        return int(self.kept.sum() - self.shared.sum())

    def with_members(self, layout: Layout) -> Layout:
        """Turn a layout of the `rooms` into one of the documents: each leader is replaced by its whole bundle."""
        if not self.is_bundled.any():
            return layout
        by_leader = np.argsort(self.leaders, kind="stable")
        member_counts = np.bincount(self.leaders, minlength=len(self.leaders))
        counts = member_counts[layout.document]
        documents = by_leader[ranges(offsets_of(member_counts)[layout.document], counts)]
        return Layout(
            document=documents,
            start=np.repeat(layout.start, counts),
            length=np.where(self.is_bundled[documents], self.kept[documents], np.repeat(layout.length, counts)),
            bounds=offsets_of(counts)[layout.bounds],
        )

    def with_parts_adjacent(self, layout: Layout) -> Layout:
        """Move the packs that hold the parts of a run to the pack of its first part."""
        runs = self.runs[layout.document]
        parts = np.flatnonzero(runs != _NO_RUN)
        if not len(parts):
            return layout
        packs = layout.pack
        pack_of_document = np.zeros(len(self.leaders), np.int64)
        pack_of_document[layout.document] = packs
        # A pack with parts of several runs follows its largest part.
        parts = parts[np.argsort(-self.rooms[layout.document[parts]], kind="stable")]
        moved_packs, largest = np.unique(packs[parts], return_index=True)
        places = np.arange(len(layout))
        places[moved_packs] = pack_of_document[runs[parts[largest]]]
        return layout.take_packs(np.argsort(places, kind="stable"))


class _Prefixes:
    """Finds what the kept tokens of a block's documents have in common."""

    def __init__(self, tokenized: Tokenized, is_bundled: np.ndarray) -> None:
        table = tokenized.segments
        self.tokenized = tokenized
        self.ids = table.prefix_ids
        # These four are [segments].
        self.documents = np.repeat(np.arange(len(tokenized.kept)), tokenized.segment_counts)
        self.starts = table.offsets[:-1]
        is_only_segment = tokenized.segment_counts[self.documents] == 1
        self.lengths = np.where(is_only_segment, tokenized.kept[self.documents], tokenized.kept_segment_lengths())
        self.is_packed_pair = (tokenized.prepacked & tokenized.is_pair & (tokenized.kept > 0))[self.documents]
        self.measured = np.flatnonzero(is_bundled[self.documents] | self.is_packed_pair)

    def sort(self, segments: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Order these segments by their `owners`, and then by their tokens.

        Returns that order, and in it, the tokens that each has in common with the one before it of the same owner.
        """
        order = sorted_order(self.ids, self.starts[segments], self.lengths[segments])
        order = order[np.argsort(owners[order], kind="stable")]
        shared = shared_with_previous(self.ids, self.starts[segments[order]], self.lengths[segments[order]])
        shared[run_starts(owners[order])] = 0
        return order, shared

    def measure(self, leaders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the [segments] tokens that are shared within these bundles, and each leader's room as [documents]."""
        tokenized = self.tokenized
        # A row that is a pack already is placed as it is, but each of its pairs shares like any other.
        owners = np.where(self.is_packed_pair, -1 - tokenized.segments.examples, leaders[self.documents])
        order, shared_in_order = self.sort(self.measured, owners[self.measured])
        shared = np.zeros(len(self.lengths), np.int64)
        shared[self.measured[order]] = shared_in_order

        def sum_by_leader(by_document: np.ndarray) -> np.ndarray:
            return np.bincount(leaders, by_document, len(leaders)).astype(np.int64)

        return shared, room_for(sum_by_leader(tokenized.kept), sum_by_leader(sums(shared, tokenized.bounds)))


def _divide_groups(
    prefixes: _Prefixes, leaders: np.ndarray, documents: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Divide the groups that these documents make up. Returns the `leaders` and `runs` of `Bundles`."""
    tokenized = prefixes.tokenized
    order, shared = prefixes.sort(tokenized.bounds[documents], leaders[documents])
    documents = documents[order]
    tokens = tokenized.kept[documents]
    shared_within_documents, _ = prefixes.measure(np.arange(len(leaders)))
    computed_alone = tokens - sums(shared_within_documents, tokenized.bounds)[documents]

    group_edges = [*np.flatnonzero(run_starts(leaders[documents])).tolist(), len(documents)]
    leaders = leaders.copy()
    runs = np.full(len(leaders), _NO_RUN)
    for group_start, group_stop in pairwise(group_edges):
        group = slice(group_start, group_stop)
        edges = group_start + _cheapest_cuts(tokens[group], computed_alone[group], shared[group], capacity)
        run: list[int] = []
        for start, stop in pairwise(edges.tolist()):
            if len(run) == _MOST_PARTS_IN_A_RUN or shared[start] < _CUT_WORTH_A_RUN * capacity:
                run = []
            part = documents[start:stop]
            run.append(part.min())
            leaders[part] = run[-1]
            if len(run) > 1:
                runs[[run[0], run[-1]]] = run[0]
    return leaders, runs


def _cheapest_cuts(tokens: np.ndarray, computed_alone: np.ndarray, shared: np.ndarray, capacity: int) -> np.ndarray:
    """Cut a group's sorted documents into parts that fit a pack, so that the fewest tokens are computed again.

    A part computes again what its first document has `shared` with the one before it. Returns [parts + 1] edges.
    """
    tokens_before = offsets_of(tokens).tolist()
    computed_before = offsets_of(computed_alone - shared).tolist()
    repeated = shared.tolist()

    def fits(start: int, stop: int) -> bool:
        computed = computed_before[stop] - computed_before[start] + repeated[start]
        return (
            computed <= capacity and tokens_before[stop] - tokens_before[start] <= MOST_TOKENS_PER_COMPUTED * capacity
        )

    last_starts = [0]  # by the number of first documents: where the last part begins, if just those are divided
    # The places where a part may begin, each with the cost of all cuts up to it. Both rise from left to right.
    openings: deque[tuple[int, int]] = deque()
    cost = 0
    for document in range(len(tokens)):
        cost += repeated[document] + 1  # the 1 prefers fewer parts
        while openings and openings[-1][1] > cost:
            openings.pop()
        openings.append((document, cost))
        while len(openings) > 1 and not fits(openings[0][0], document + 1):
            openings.popleft()
        start, cost = openings[0]
        last_starts.append(start)

    edges = [len(tokens)]
    while edges[-1]:
        edges.append(last_starts[edges[-1]])
    return np.array(edges[::-1])
