"""Sharing out work of known costs, so that all ranks finish at about the same time."""

import heapq

import numpy as np

_MAX_SWAPS = 32
_GOOD_ENOUGH = 1.005  # the slowest rank's load over the mean


def balance_ranks(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Choose a rank for each item, such as a pack. `costs` and the result are `[items]`."""
    if ranks == 1 or len(costs) <= ranks:
        return np.arange(len(costs)) % ranks
    rank_of_item = _assign_greedily(costs, ranks)
    for _ in range(_MAX_SWAPS):
        if not _relieve_slowest_rank(rank_of_item, costs, ranks):
            break
    return rank_of_item


def _assign_greedily(costs: np.ndarray, ranks: int) -> np.ndarray:
    """Give each item, the most expensive first, to the rank that has the least so far."""
    item_costs = costs.tolist()  # Python's floats are faster than NumPy's, one at a time
    rank_of_item = [0] * len(costs)
    loads = [(0.0, rank) for rank in range(ranks)]  # a heap
    for item in np.argsort(-costs, kind="stable").tolist():
        load, rank = loads[0]
        rank_of_item[item] = rank
        heapq.heapreplace(loads, (load + item_costs[item], rank))
    return np.array(rank_of_item)


def _relieve_slowest_rank(rank_of_item: np.ndarray, costs: np.ndarray, ranks: int) -> bool:
    """Make the best swap of an item of the slowest rank with any other, in place. Returns whether one was made."""
    loads = np.bincount(rank_of_item, weights=costs, minlength=ranks)
    slowest = loads.argmax()
    if loads[slowest] <= _GOOD_ENOUGH * loads.mean():
        return False
    slowest_items = np.flatnonzero(rank_of_item == slowest)
    # Both are [the slowest rank's items, all items]: an entry for each possible swap.
    relief = costs[slowest_items, None] - costs
    higher_load_after = np.maximum(loads[slowest] - relief, loads[rank_of_item] + relief)
    row, item_taken = divmod(int(higher_load_after.argmin()), len(costs))
    if higher_load_after[row, item_taken] >= loads[slowest]:
        return False
    rank_of_item[slowest_items[row]] = rank_of_item[item_taken]
    rank_of_item[item_taken] = slowest
    return True
