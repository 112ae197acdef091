"""Dealing a step's packs to the ranks, so that all finish at about the same time."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from packing.data.cost import Cost
from packing.data.packs import Packs
from packing.stream.steps import Step, StepInfo

_SWAPS = 32
_GOOD_ENOUGH = 1.005


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    info: StepInfo
    batches: list[Packs]  # one for each forward pass; there may be none
    rounds: int  # the most batches that any rank has
    imbalance: float  # the slowest rank's modelled cost over the mean


class _Turn(NamedTuple):
    """A `Share` without its packs."""

    info: StepInfo
    sizes: list[int]  # the number of packs in each batch
    rounds: int
    imbalance: float


@dataclass(frozen=True)
class Hand:
    """One rank's shares of several steps. Sending costs by the array, so all their packs lie in one set."""

    packs: Packs
    steps: list[_Turn]

    def __iter__(self) -> Iterator[Share]:
        done = 0
        for info, sizes, rounds, imbalance in self.steps:
            edges = list(accumulate(sizes, initial=done))
            yield Share(info, [self.packs.slice(a, b) for a, b in pairwise(edges)], rounds, imbalance)
            done = edges[-1]


@dataclass(frozen=True)
class Dealer:
    cost: Cost
    forward_tokens: int | None = None  # None: one pack in each forward pass

    def __call__(self, step: Step, ranks: int) -> list[Share]:
        return [share for hand in self.hands([step], ranks) for share in hand]

    def hands(self, steps: Sequence[Step], ranks: int) -> list[Hand]:
        packs = Packs.join([step.packs for step in steps])
        all_costs = np.add.reduceat(self.cost.of(packs.lengths), packs.bounds[:-1])
        tokens = np.diff(packs.pack_offsets).tolist()
        taken: list[list[int]] = [[] for _ in range(ranks)]
        plans: list[list[_Turn]] = [[] for _ in range(ranks)]
        first = 0
        for step in steps:
            costs = all_costs[first : first + len(step.packs)]
            owners = balance(costs, ranks)
            held: list[list[int]] = [[] for _ in range(ranks)]
            for index, owner in enumerate(owners.tolist(), first):
                taken[owner].append(index)
                held[owner].append(tokens[index])
            sizes = [self._batch_sizes(each) for each in held]
            rounds, imbalance = max(map(len, sizes)), float(np.bincount(owners, costs).max() * ranks / costs.sum())
            for plan, own in zip(plans, sizes, strict=True):
                plan.append(_Turn(step.info, own, rounds, imbalance))
            first += len(costs)
        return [Hand(packs.take(np.array(own, np.int64)), plan) for own, plan in zip(taken, plans, strict=True)]

    def _batch_sizes(self, pack_tokens: list[int]) -> list[int]:
        if self.forward_tokens is None:
            return [1] * len(pack_tokens)
        sizes: list[int] = []
        room = 0
        for tokens in pack_tokens:
            if tokens > room:
                sizes.append(0)
                room = self.forward_tokens
            sizes[-1] += 1
            room -= tokens
        return sizes


def balance(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Each pack's rank: the dearest first to the least loaded, then swaps that relieve the most loaded."""
    if ranks == 1 or len(costs) <= ranks:
        return np.arange(len(costs)) % ranks
    chosen, each = [0] * len(costs), costs.tolist()
    heap = [(0.0, rank) for rank in range(ranks)]
    for pack in np.argsort(-costs, kind="stable").tolist():
        load, chosen[pack] = heap[0]
        heapq.heapreplace(heap, (load + each[pack], chosen[pack]))
    owners = np.array(chosen)
    for _ in range(_SWAPS):
        loads = np.bincount(owners, costs, ranks)
        slowest = loads.argmax()
        if loads[slowest] <= _GOOD_ENOUGH * loads.mean():
            break
        own = np.flatnonzero(owners == slowest)
        relief = costs[own, None] - costs
        worse_of_two = np.maximum(loads[slowest] - relief, loads[owners] + relief)
        mine, theirs = divmod(int(worse_of_two.argmin()), len(costs))
        if worse_of_two[mine, theirs] >= loads[slowest]:
            break
        owners[own[mine]], owners[theirs] = owners[theirs], slowest
    return owners
