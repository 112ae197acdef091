"""One call's tokens: dividing them into each rank's micro-batches, and putting results back in the rows' order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from packing.core.columns import PLACES
from packing.core.pack_limits import PACKS_JOINED, SMALL_DIVISION_COST
from packing.core.ragged import gather, offsets_of
from packing.core.tokens import Packs
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching, assign_micro_batches
from packing.stream.batching.steps import GlobalStep, RankStep, StepInfo, split_step


@dataclass(frozen=True)
class CallRows:
    """A call's rows, tokenized."""

    count: int
    packs: Packs | None = None  # one for each document, with `PLACES`. None: no row keeps a token.
    truncated_rows: int = 0
    left_out_rows: int = 0  # those with no target, and those that data.bad_rows or data.overlong leaves out
    has_reference: bool = False  # they bring the reference model's log-probabilities

    def by_row(self, micro_batches: Sequence[Packs], values: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Turn [targets] values for each micro-batch into an array for each row, in the order of its tokens."""
        if not micro_batches:
            return [np.zeros(0, np.float32) for _ in range(self.count)]
        rows = np.concatenate([packs.origins["row"] for packs in micro_batches])
        starts_in_rows = np.concatenate([packs.columns[PLACES][:, 1] for packs in micro_batches])
        targets = np.concatenate([packs.segment_targets for packs in micro_batches])
        order = np.lexsort((starts_in_rows, rows))
        in_order = gather(np.concatenate(values), offsets_of(targets)[order], targets[order])
        row_targets = np.bincount(rows, targets, self.count).astype(np.int64)
        return [row_values.copy() for row_values in np.split(in_order, row_targets.cumsum()[:-1])]


@dataclass(frozen=True)
class Divider:
    """Divides a call among the ranks."""

    cost: Cost
    data_ranks: int
    sequence_ranks: int
    shares_prefixes: bool
    lockstep: bool  # as in `Batching`
    most_tokens: int  # that a micro-batch computes, unless it is one example
    # If set, a micro-batch has this many, or twice or four times as many where that shares clearly more. It is for a
    # CPU, where a larger one is no faster, and where nothing has planned the memory.
    least_tokens: int | None = None

    def __call__(self, packs: Packs, step: StepInfo) -> list[RankStep]:
        """Return each rank's part. The ranks that share a sequence get the same."""
        batching = self._choose_batching(packs)
        step = replace(step, micro_batch_tokens=batching.forward_tokens)
        parts = split_step(GlobalStep(step, packs), self.data_ranks, self.cost, batching)
        return [part for part in parts for _ in range(self.sequence_ranks)]

    def _choose_batching(self, packs: Packs) -> Batching:
        if self.least_tokens is None:
            return self._batching(self.most_tokens)
        sizes = [min(joined * self.least_tokens, self.most_tokens) for joined in PACKS_JOINED]
        if not self.shares_prefixes or len(packs.ids) <= sizes[0]:
            return self._batching(sizes[0])
        batchings = [self._batching(size) for size in sizes]
        assignments = [assign_micro_batches(packs, self.data_ranks, self.cost, batching) for batching in batchings]
        flops = [sum(map(sum, assignment.costs)) for assignment in assignments]
        enough = SMALL_DIVISION_COST * min(flops)
        return next(batching for batching, work in zip(batchings, flops, strict=True) if work <= enough)

    def _batching(self, tokens: int) -> Batching:
        return Batching(
            forward_tokens=tokens, regrouped_tokens=tokens, share=self.shares_prefixes, lockstep=self.lockstep
        )
