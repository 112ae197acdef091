"""Dividing a step into each rank's micro-batches: of whole packs, or of examples that are regrouped across packs.

Regrouping has two uses. It evens out ranks whose packs differ in cost, and it brings examples with a common prefix
into one micro-batch, which then computes that prefix once.

A pack is measured with the prefixes of its pairs and groups counted once. For a model that does not share them, it may
therefore be too large, and is first cut between its examples.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np

from packing.core.columns import SHARED_TOKENS
from packing.core.prefixes import MOST_TOKENS_PER_COMPUTED, room_for, shared_with_previous, sorted_order
from packing.core.tokens import Packs
from packing.stream.batching.balance import balance_ranks
from packing.stream.batching.cost import Cost

_MIN_SPEEDUP = 1.02  # regrouping must be this much faster than whole packs
_MAX_EXAMPLES_PLACED_SINGLY = 2048  # placing more, one by one, would hold up the feeder
# However small a micro-batch is, it takes as long as this many tokens do.
_MIN_PASS_TOKENS = 512
_MIN_PASS_TOKENS_IN_LOCKSTEP = 2048  # such a pass also gathers the weights
_PASS_COST = 0.25  # of those tokens: what one more micro-batch is taken to cost, against computing a prefix again
_SEARCH_TOLERANCE = 1.002


@dataclass(frozen=True)
class Batching:
    """How a rank's part of a step may be made into micro-batches."""

    forward_tokens: int | None = None  # the most tokens in a micro-batch of whole packs. None: one pack.
    regrouped_tokens: int | None = None  # the most that one of regrouped examples computes. None: packs stay whole.
    share: bool = False  # a micro-batch computes each common prefix once
    lockstep: bool = False  # each pass waits for the slowest rank's, as under FSDP
    seq_len: int | None = None  # a pack that would compute more is cut. None: one that exceeds a micro-batch.

    @property
    def shortest_pass_tokens(self) -> int:
        return _MIN_PASS_TOKENS_IN_LOCKSTEP if self.lockstep else _MIN_PASS_TOKENS


WHOLE_PACKS = Batching()


@dataclass(frozen=True)
class Assignment:
    """Which rank trains on which units of a step, in which micro-batches. A unit is a pack, or examples."""

    bounds: np.ndarray  # [units + 1]: unit i has the step's segments bounds[i]:bounds[i + 1]
    units: list[list[list[int]]]  # units[rank][micro_batch] lists unit numbers
    costs: list[list[float]]  # costs[rank][micro_batch], in FLOPs

    @classmethod
    def empty(cls, bounds: np.ndarray, ranks: int) -> Self:
        return cls(bounds, units=[[] for _ in range(ranks)], costs=[[] for _ in range(ranks)])

    @property
    def imbalance(self) -> float:
        """The slowest rank's cost over the mean."""
        loads = [sum(rank_costs) for rank_costs in self.costs]
        return max(loads) * len(loads) / sum(loads)

    def estimate_time(self, cost: Cost, batching: Batching) -> float:
        """Estimate how long the slowest rank takes, as the FLOPs that one rank could do in that time."""
        shortest = cost.linear * batching.shortest_pass_tokens
        if batching.lockstep:
            return sum(max(shortest, *pass_costs) for pass_costs in zip_longest(*self.costs, fillvalue=0))
        return max(sum(max(pass_cost, shortest) for pass_cost in rank_costs) for rank_costs in self.costs)


def assign_micro_batches(packs: Packs, ranks: int, cost: Cost, batching: Batching) -> Assignment:
    """Divide one step's packs among the ranks, so that the slowest finishes as early as it can."""
    whole_packs = _assign_whole_packs(packs, ranks, cost, batching)
    if not batching.regrouped_tokens:
        return whole_packs
    if not batching.share and whole_packs.imbalance <= _MIN_SPEEDUP:
        return whole_packs

    line = _ExampleLine(packs, cost, batching.share)
    rank_choices = [line.cut_into_stretches(ranks)]
    if ranks > 1 and len(line.order) <= _MAX_EXAMPLES_PLACED_SINGLY:
        rank_choices.append(balance_ranks(line.costs, ranks))  # better where there are a few long documents
    candidates = [line.fill_micro_batches(choice, ranks, batching) for choice in rank_choices]

    def time_of(assignment: Assignment) -> float:
        return assignment.estimate_time(cost, batching)

    regrouped = min(candidates, key=time_of)
    if time_of(regrouped) * _MIN_SPEEDUP < time_of(whole_packs):
        return regrouped
    return whole_packs


def _assign_whole_packs(packs: Packs, ranks: int, cost: Cost, batching: Batching) -> Assignment:
    """Balance the packs over the ranks, and join a rank's packs into micro-batches of up to `forward_tokens`."""
    if not batching.share:
        packs = packs.without_columns(SHARED_TOKENS)
    if most_tokens := batching.seq_len or batching.forward_tokens or batching.regrouped_tokens:
        packs = packs.split_packs(room_for(packs.pack_tokens, packs.shared_tokens) > most_tokens, most_tokens)
    forward_tokens = batching.forward_tokens or 0

    segment_costs = _segment_costs(packs, cost, packs.column(SHARED_TOKENS))
    pack_costs = np.add.reduceat(segment_costs, packs.bounds[:-1])
    pack_ranks = balance_ranks(pack_costs, ranks)
    pack_tokens = room_for(packs.pack_tokens, packs.shared_tokens)

    assignment = Assignment.empty(packs.bounds, ranks)
    free_tokens = [0] * ranks  # in each rank's last micro-batch
    rows = zip(pack_ranks.tolist(), pack_tokens.tolist(), pack_costs.tolist(), strict=True)
    for pack, (rank, tokens, pack_cost) in enumerate(rows):
        if tokens > free_tokens[rank]:
            assignment.units[rank].append([])
            assignment.costs[rank].append(0)
            free_tokens[rank] = forward_tokens
        assignment.units[rank][-1].append(pack)
        assignment.costs[rank][-1] += pack_cost
        free_tokens[rank] -= tokens
    return assignment


def _segment_costs(packs: Packs, cost: Cost, shared: np.ndarray) -> np.ndarray:
    """Give [segments] FLOPs, if the first `shared` tokens of each are not computed."""
    # A segment that shares a prefix with another repeats that one's images.
    image_costs = np.where(shared == 0, cost.image_flops(packs), 0.0)
    return cost.segment_flops(packs.lengths) - cost.segment_flops(shared) + image_costs


class _ExampleLine:
    """A step's examples in a line, in which those with a common prefix are neighbours.

    Between examples, only what the first segments of two neighbours have in common counts as shared. A micro-batch
    may find more to share, so it never computes more than is reckoned here.
    """

    def __init__(self, packs: Packs, cost: Cost, share: bool) -> None:
        self.cost = cost
        self.share = share
        self.ids = packs.prefix_ids if share else packs.ids

        starts = packs.offsets[:-1]
        lengths = packs.lengths
        first_segments = np.flatnonzero(np.diff(packs.examples, prepend=-1))
        self.bounds = np.append(first_segments, len(lengths))

        # For each place in the line, the number of the example that stands there.
        self.order = np.arange(len(first_segments))
        if share:
            self.order = sorted_order(self.ids, starts[first_segments], lengths[first_segments])

        def sum_by_example(per_segment: np.ndarray) -> np.ndarray:
            return np.add.reduceat(per_segment, first_segments)[self.order]

        shared_within_example = self._count_shared(starts, lengths)
        shared_within_example[first_segments] = 0
        segment_costs = _segment_costs(packs, cost, shared_within_example)

        # All of these are [examples], in the order of the line.
        self.first_starts = starts[first_segments][self.order]
        self.first_lengths = lengths[first_segments][self.order]
        self.tokens = sum_by_example(lengths)
        self.computed_tokens = sum_by_example(lengths - shared_within_example)
        self.costs = sum_by_example(segment_costs)

    def _count_shared(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Count the tokens that each of these segments need not compute, because the one before it has them."""
        if not self.share:
            return np.zeros_like(lengths)
        return shared_with_previous(self.ids, starts, lengths)

    def cut_into_stretches(self, ranks: int) -> np.ndarray:
        """Cut the line into one stretch for each rank, so that the most expensive is as cheap as it can be.

        Returns the rank of each example, as `[examples]` in the order of the line.
        """
        example_count = len(self.order)
        savings = self.cost.segment_flops(self._count_shared(self.first_starts, self.first_lengths))
        cost_before = _running_totals(self.costs - savings).tolist()
        # The first example of a stretch has no neighbour before it, and so computes its prefix after all.
        opening_costs = [*savings.tolist(), 0]

        def cut(max_cost: float) -> list[int]:
            """Return the `ranks + 1` edges of stretches that are each as long as `max_cost` allows."""
            edges = [0]
            for _ in range(ranks):
                start = edges[-1]
                stop = bisect_right(cost_before, cost_before[start] + max_cost - opening_costs[start]) - 1
                edges.append(max(stop, start))
            return edges

        # Bisect for the lowest limit at which the stretches reach the end of the line.
        too_low = cost_before[-1] / ranks
        enough = too_low + 2 * self.costs.max()
        while enough > _SEARCH_TOLERANCE * too_low:
            middle = (too_low + enough) / 2
            if cut(middle)[-1] == example_count:
                enough = middle
            else:
                too_low = middle
        edges = [*cut(enough)[:-1], example_count]
        return np.repeat(np.arange(ranks), np.diff(edges))

    def fill_micro_batches(self, example_ranks: np.ndarray, ranks: int, batching: Batching) -> Assignment:
        """Put each rank's examples, in the order of the line, into micro-batches of up to `regrouped_tokens`.

        `example_ranks` is `[examples]`, in the order of the line.
        """
        max_computed = batching.regrouped_tokens
        assert max_computed
        by_rank = np.argsort(example_ranks, kind="stable")
        example_ranks = example_ranks[by_rank]
        shared = self._count_shared(self.first_starts[by_rank], self.first_lengths[by_rank])
        savings = self.cost.segment_flops(shared)
        computed_before = _running_totals(self.computed_tokens[by_rank] - shared)
        tokens_before = _running_totals(self.tokens[by_rank])
        cost_before = _running_totals(self.costs[by_rank] - savings)

        # For each example, where a micro-batch that began with it would have to stop. Its first example shares nothing.
        max_tokens = MOST_TOKENS_PER_COMPUTED * max_computed
        stops_by_computed = np.searchsorted(computed_before, computed_before[:-1] + max_computed - shared, "right") - 1
        stops_by_tokens = np.searchsorted(tokens_before, tokens_before[:-1] + max_tokens, "right") - 1
        stops_by_rank = np.searchsorted(example_ranks, example_ranks, "right")
        stops = np.min([stops_by_computed, stops_by_tokens, stops_by_rank], axis=0)

        # What it costs to stop after each example: one more pass, which computes the next example's prefix again.
        has_next = np.append(example_ranks[1:] == example_ranks[:-1], False)
        pass_cost = _PASS_COST * batching.shortest_pass_tokens * self.cost.linear
        stop_costs = pass_cost + np.where(has_next, np.roll(savings, -1), 0)

        examples = self.order[by_rank].tolist()
        assignment = Assignment.empty(self.bounds, ranks)
        start = 0
        while start < len(examples):
            stop = max(int(stops[start]), start + 1)  # an example that is over the limit goes alone
            if self.share:  # stop early where that wastes less for the work done, such as at the end of a group
                work = cost_before[start + 1 : stop + 1] - cost_before[start] + savings[start]
                stop -= int((work / stop_costs[start:stop])[::-1].argmax())
            rank = example_ranks[start]
            assignment.units[rank].append(examples[start:stop])
            assignment.costs[rank].append(float(cost_before[stop] - cost_before[start] + savings[start]))
            start = stop
        return assignment


def _running_totals(values: np.ndarray) -> np.ndarray:
    """Return `[len(values) + 1]` totals, of which entry i is the sum of the values before value i."""
    return np.append(0, values.cumsum())
