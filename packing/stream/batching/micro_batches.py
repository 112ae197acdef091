"""Which rank trains on what part of a step, in which micro-batches: whole packs, or examples regrouped across them."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from packing.core.prefixes import shared_with_previous, sorted_order
from packing.core.tokens import Packs
from packing.stream.batching.balance import Cost, balance

_WORTH_IT = 1.02  # regrouping must be this much faster than whole packs
_MOST_KEYS = 8  # times a micro-batch's size. Attention gathers a shared key once for each segment that has it.
_MOST_SCATTERED = 2048  # examples; placing more one by one would hold up the feeder
_SHORTEST_PASS = {False: 512, True: 2048}  # a pass takes as long as this many tokens do; longer if it gathers weights


@dataclass(frozen=True)
class Batching:
    forward_tokens: int | None = None  # the most in a micro-batch of packs; None: one pack
    regrouped_tokens: int | None = None  # the most that one of regrouped examples computes; None: packs stay whole
    share: bool = False  # a micro-batch computes each common prefix once
    lockstep: bool = False  # as under FSDP, each pass waits for the slowest rank's


WHOLE_PACKS = Batching()


@dataclass(frozen=True)
class Assignment:
    bounds: np.ndarray  # of its units, which are packs or examples, among the step's segments
    units: list[list[list[int]]]  # for each rank, those of each micro-batch
    costs: list[list[float]]  # likewise

    @property
    def imbalance(self) -> float:
        loads = list(map(sum, self.costs))
        return max(loads) * len(loads) / sum(loads)

    def time(self, cost: Cost, lockstep: bool) -> float:
        least = cost.linear * _SHORTEST_PASS[lockstep]
        if lockstep:
            return sum(max(least, *each) for each in zip_longest(*self.costs, fillvalue=0))
        return max(sum(max(each, least) for each in passes) for passes in self.costs)


def assign(packs: Packs, ranks: int, cost: Cost, batching: Batching) -> Assignment:
    """So that the slowest rank finishes as early as it can."""
    whole = _by_packs(packs, ranks, cost, batching.forward_tokens or 0)
    if not batching.regrouped_tokens or (not batching.share and whole.imbalance <= _WORTH_IT):
        return whole
    examples = _Examples(packs, cost, batching.share)
    ways = [examples.in_stretches(ranks)]
    if ranks > 1 and len(examples.order) <= _MOST_SCATTERED:  # better for a few long documents
        ways.append(balance(examples.costs, ranks))
    filled = [examples.filled(owners, ranks, batching.regrouped_tokens) for owners in ways]
    best = min(filled, key=lambda each: each.time(cost, batching.lockstep))
    faster = best.time(cost, batching.lockstep) * _WORTH_IT < whole.time(cost, batching.lockstep)
    return best if faster else whole


def _by_packs(packs: Packs, ranks: int, cost: Cost, forward_tokens: int) -> Assignment:
    costs = np.add.reduceat(cost.of(packs.lengths) + cost.of_images(packs), packs.bounds[:-1])
    made, room = Assignment(packs.bounds, [[] for _ in range(ranks)], [[] for _ in range(ranks)]), [0] * ranks
    columns = (balance(costs, ranks), np.diff(packs.pack_offsets), costs)
    for pack, (rank, tokens, own) in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
        if tokens > room[rank]:
            made.units[rank].append([])
            made.costs[rank].append(0)
            room[rank] = forward_tokens
        made.units[rank][-1].append(pack)
        made.costs[rank][-1] += own
        room[rank] -= tokens
    return made


class _Examples:
    """A step's examples in a line, with common prefixes side by side.

    Only a neighbour's first segment counts as shared, so a micro-batch never computes more than is reckoned here.
    """

    def __init__(self, packs: Packs, cost: Cost, share: bool) -> None:
        self.ids, self.cost, self.share = packs.prefix_ids if share else packs.ids, cost, share
        starts, lengths = packs.offsets[:-1], packs.lengths
        firsts = np.flatnonzero(np.diff(packs.examples, prepend=-1))
        self.bounds = np.append(firsts, len(lengths))
        self.order = sorted_order(self.ids, starts[firsts], lengths[firsts]) if share else np.arange(len(firsts))
        self.starts, self.lengths = starts[firsts][self.order], lengths[firsts][self.order]
        within = self._shared(starts, lengths)
        within[firsts] = 0
        images = cost.of_images(packs) * (within == 0)  # an example's further segments repeat its images
        self.tokens, self.computed, self.costs = (
            np.add.reduceat(each, firsts)[self.order]
            for each in (lengths, lengths - within, cost.of(lengths) - cost.of(within) + images)
        )

    def _shared(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return shared_with_previous(self.ids, starts, lengths) if self.share else np.zeros_like(lengths)

    def in_stretches(self, ranks: int) -> np.ndarray:
        """Each example's rank, for the cuts of the line that make the most expensive stretch the cheapest."""
        saved = self.cost.of(self._shared(self.starts, self.lengths))
        sums, again = _running(self.costs - saved).tolist(), [*saved.tolist(), 0]

        def cuts(most: float) -> list[int]:
            ends = [0]
            for _ in range(ranks):
                ends.append(max(bisect_right(sums, sums[ends[-1]] + most - again[ends[-1]]) - 1, ends[-1]))
            return ends

        low, high = sums[-1] / ranks, sums[-1] / ranks + 2 * self.costs.max()
        while high > 1.002 * low:
            middle = (low + high) / 2
            low, high = (low, middle) if cuts(middle)[-1] == len(saved) else (middle, high)
        return np.repeat(np.arange(ranks), np.diff([*cuts(high)[:-1], len(saved)]))

    def filled(self, owners: np.ndarray, ranks: int, room: int) -> Assignment:
        at = np.argsort(owners, kind="stable")
        owners, shared = owners[at], self._shared(self.starts[at], self.lengths[at])
        computed, tokens = _running(self.computed[at] - shared), _running(self.tokens[at])
        costs, again = _running(self.costs[at] - self.cost.of(shared)), self.cost.of(shared)
        limits = (
            np.searchsorted(computed, computed[:-1] + room - shared, "right") - 1,
            np.searchsorted(tokens, tokens[:-1] + _MOST_KEYS * room, "right") - 1,
            np.searchsorted(owners, owners, "right"),
        )
        ends, units = np.min(limits, axis=0), self.order[at].tolist()  # of a micro-batch that begins with each
        made, start = Assignment(self.bounds, [[] for _ in range(ranks)], [[] for _ in range(ranks)]), 0
        while start < len(at):
            stop = max(int(ends[start]), start + 1)
            made.units[owners[start]].append(units[start:stop])
            made.costs[owners[start]].append(float(costs[stop] - costs[start] + again[start]))
            start = stop
        return made


def _running(values: np.ndarray) -> np.ndarray:
    return np.append(0, values.cumsum())
