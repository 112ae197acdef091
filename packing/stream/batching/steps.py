"""A step, and splitting it among the data-parallel ranks.

A bare GPU host runs this module, so it imports neither pydantic, pyarrow nor Ray.
"""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from packing.core.tokens import Packs, StepCounts
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import WHOLE_PACKS, Batching, assign_micro_batches
from packing.stream.cursor import Cursor


@dataclass(frozen=True)
class StepInfo(StepCounts):
    """What every rank knows of a whole step."""

    epoch: int  # from 1
    digest: str  # the `batch_digest` of the metrics
    cursor: Cursor  # after the step
    images: int = 0
    source_bytes: tuple[int, ...] = ()  # in an evaluation: the bytes of text that each source's targets spell
    # Only `packing.Engine` sets these two.
    call: int = 0  # how many calls have added their gradients to the step before this one
    micro_batch_tokens: int | None = None  # the size that it has chosen for this call, which may be below the settings'

    @property
    def number(self) -> int:
        """The step's number, from 1."""
        return self.cursor.step

    @property
    def ends_epoch(self) -> bool:
        # The cursor counts epochs from 0, so it reaches this step's number only once it has moved on to the next.
        return self.cursor.address.epoch >= self.epoch


@dataclass(frozen=True)
class GlobalStep:
    """The global batch of one optimizer step, before it is split among the ranks."""

    info: StepInfo
    packs: Packs


@dataclass(frozen=True)
class RankStep:
    """One data-parallel rank's part of a step."""

    info: StepInfo
    micro_batches: Sequence[Packs]  # there may be none
    num_micro_batches: int  # the most that any rank has
    imbalance: float = 1.0  # the slowest rank's modelled cost over the mean
    tower_flops: float = 0  # the vision tower's modelled work on the whole step

    @classmethod
    def made_up(cls, micro_batches: Sequence[Packs]) -> Self:
        """Make a first step of just these micro-batches, which come from no stream, for a trial or a trace."""
        info = StepInfo.of(Packs.join(micro_batches), 1, epoch=1, digest="", cursor=Cursor(step=1))
        return cls(info, micro_batches, num_micro_batches=len(micro_batches))


@dataclass(frozen=True)
class RankSteps:
    """One rank's parts of several steps, in the form in which they are sent. Iterating gives each `RankStep`."""

    packs: Packs  # of all the micro-batches, joined, because sending costs by the object
    micro_batch_sizes: list[list[int]]  # for each step, how many packs each of its micro-batches holds
    # The `RankStep`s without their micro-batches. They are the same for all ranks and grow with the number of sources,
    # so they are pickled only once.
    pickled_headers: bytes

    def __iter__(self) -> Iterator[RankStep]:
        first_pack = 0
        for header, sizes in zip(pickle.loads(self.pickled_headers), self.micro_batch_sizes, strict=True):
            edges = list(accumulate(sizes, initial=first_pack))
            yield replace(header, micro_batches=[self.packs.slice(start, stop) for start, stop in pairwise(edges)])
            first_pack = edges[-1]


def assign_to_ranks(
    steps: Sequence[GlobalStep], ranks: int, cost: Cost, batching: Batching = WHOLE_PACKS
) -> list[RankSteps]:
    """Split several steps among the ranks, and return what is to be sent to each rank.

    Where a step's examples are regrouped, each of them travels as a pack of its own.
    """
    step_units: list[Packs] = []  # each step's tokens, with a pack for each unit of its assignment
    headers: list[RankStep] = []
    units_of_rank: list[list[int]] = [[] for _ in range(ranks)]  # numbered through all the steps
    sizes_of_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    first_unit = 0
    for step in steps:
        assignment = assign_micro_batches(step.packs, ranks, cost, batching)
        step_units.append(replace(step.packs, bounds=assignment.bounds))
        header = RankStep(
            info=step.info,
            micro_batches=(),
            num_micro_batches=max(len(micro_batches) for micro_batches in assignment.units),
            imbalance=assignment.imbalance,
            tower_flops=float(cost.image_flops(step.packs).sum()),
        )
        headers.append(header)
        for rank, micro_batches in enumerate(assignment.units):
            units_of_rank[rank] += [first_unit + unit for micro_batch in micro_batches for unit in micro_batch]
            sizes_of_rank[rank].append([len(micro_batch) for micro_batch in micro_batches])
        first_unit += len(assignment.bounds) - 1

    all_units = Packs.join(step_units)
    pickled_headers = pickle.dumps(headers)
    return [
        RankSteps(all_units.take(np.array(units, np.int64)), sizes, pickled_headers)
        for units, sizes in zip(units_of_rank, sizes_of_rank, strict=True)
    ]


def split_step(step: GlobalStep, ranks: int, cost: Cost, batching: Batching = WHOLE_PACKS) -> list[RankStep]:
    """Split one step among the ranks, and return each rank's part."""
    return [part for sent in assign_to_ranks([step], ranks, cost, batching) for part in sent]
