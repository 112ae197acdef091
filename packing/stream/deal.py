"""Dealing a step's packs to the ranks, so that all finish at about the same time."""

import heapq
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Dealer:
    cost: Cost
    forward_tokens: int | None = None  # None: one pack in each forward pass

    def __call__(self, step: Step, ranks: int) -> list[Share]:
        packs = step.packs
        costs = np.add.reduceat(self.cost.of(packs.lengths), packs.bounds[:-1])
        owners = balance(costs, ranks)
        hands: list[list[Packs]] = [[] for _ in range(ranks)]
        for index, owner in enumerate(owners.tolist()):
            hands[owner].append(packs.slice(index, index + 1))
        hands = [self._batches(hand) for hand in hands]
        imbalance = float(np.bincount(owners, costs).max() * ranks / costs.sum())
        return [Share(step.info, hand, max(map(len, hands)), imbalance) for hand in hands]

    def _batches(self, packs: list[Packs]) -> list[Packs]:
        if self.forward_tokens is None:
            return packs
        batches: list[list[Packs]] = []
        room = 0
        for pack in packs:
            if len(pack.ids) > room:
                batches.append([])
                room = self.forward_tokens
            batches[-1].append(pack)
            room -= len(pack.ids)
        return [Packs.join(batch) for batch in batches]


def balance(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Each pack's rank: the dearest first to the least loaded, then swaps that relieve the most loaded."""
    if ranks == 1 or len(costs) <= ranks:
        return np.arange(len(costs)) % ranks
    owners = np.zeros(len(costs), np.int64)
    heap = [(0.0, rank) for rank in range(ranks)]
    for pack in np.argsort(-costs, kind="stable").tolist():
        load, owners[pack] = heap[0]
        heapq.heapreplace(heap, (load + costs[pack], heap[0][1]))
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
