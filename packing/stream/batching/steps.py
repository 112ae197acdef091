"""Cutting packed blocks into steps, and splitting each step among the data-parallel ranks.

A bare GPU host runs this module, so it imports neither pydantic, pyarrow nor Ray.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from packing.core.stages import BatchSize, value_at
from packing.core.tokens import Packs, StepCounts
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import WHOLE_PACKS, Batching, assign_micro_batches
from packing.stream.cursor import Address, Counts, Cursor, add_counts
from packing.stream.pack.packed_block import PackedBlock

if TYPE_CHECKING:
    from packing.stream.spec import StreamSpec


@dataclass(frozen=True)
class StepInfo(StepCounts):
    """What every rank knows of a whole step."""

    epoch: int  # from 1
    digest: str  # the `batch_digest` of the metrics
    cursor: Cursor  # after the step
    images: int = 0
    source_bytes: tuple[int, ...] = ()  # in an evaluation: the bytes of text that each source's targets spell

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


def cut_steps(
    spec: "StreamSpec", blocks: Iterable[PackedBlock], cursor: Cursor, packs_per_step: BatchSize
) -> Iterator[GlobalStep]:
    """Cut the packs of `blocks` into steps, from the cursor on. The first block must be the cursor's.

    An epoch's last step may be short, and is never empty.
    """
    step = _OpenStep(spec, cursor, packs_per_step)
    counts = cursor.counts
    next_pack = cursor.pack  # within the block
    for block in blocks:
        while True:
            # A full step is held until the next pack is seen: only then is it known not to end the epoch.
            if not step.free_packs and next_pack < len(block.packs):
                finished = step.finish(block, block.address, next_pack, counts, block.singles)
                yield finished
                step = _OpenStep(spec, finished.info.cursor, packs_per_step)
            if next_pack == 0:  # a cursor inside a block has counted that block already
                counts = add_counts(counts, block.counts)
            next_pack += step.take_packs(block.packs, next_pack)
            if next_pack == len(block.packs):
                break
        next_pack = 0
        if block.following.epoch > block.address.epoch:
            spec.require_yield(counts)
            if step.pieces:
                finished = step.finish(block, block.following, next_pack, counts, block.singles_after)
                yield finished
                step = _OpenStep(spec, finished.info.cursor, packs_per_step)


class _OpenStep:
    """A step that is being filled with packs."""

    def __init__(self, spec: "StreamSpec", before: Cursor, packs_per_step: BatchSize) -> None:
        self.spec = spec
        self.before = before
        self.pieces: list[Packs] = []  # one from each block
        self.free_packs: int = value_at(packs_per_step, before.tokens)

    def take_packs(self, packs: Packs, start: int) -> int:
        """Take as many packs from `start` on as there is room for, and return how many that was."""
        count = min(self.free_packs, len(packs) - start)
        if count:
            self.pieces.append(packs.slice(start, start + count))
            self.free_packs -= count
        return count

    def finish(
        self, block: PackedBlock, next_address: Address, next_pack: int, counts: tuple[Counts, ...], singles: int
    ) -> GlobalStep:
        """Make the step, with a cursor that points to the pack `next_pack` of the block at `next_address`.

        `block` is the latest that has been seen. It is the one at `next_address`, unless it has ended the epoch.
        """
        before = self.before
        names = self.spec.names
        epoch = block.address.epoch
        packs = Packs.join(self.pieces)

        source_tokens = dict(before.source_tokens)
        for name, tokens in zip(names, packs.by_source(packs.lengths, len(names)), strict=True):
            source_tokens[name] = source_tokens.get(name, 0) + tokens

        epoch_part = 0.0
        if next_address.epoch == epoch and next_address.bookmarks:
            epoch_part = before.epoch_part + len(packs.ids) / max(self.spec.epoch.tokens, 1)

        # A branch that starts from inside a block must know which of its rows have been trained on.
        spans: tuple[int, ...] = ()
        rows_read = b""
        packs_read = next_address.part + next_pack
        if packs_read:
            spans = block.spans
            rows_read = np.packbits(block.first_packs < packs_read, bitorder="little").tobytes()

        cursor = Cursor(
            address=next_address,
            pack=next_pack,
            step=before.step + 1,
            packs=before.packs + len(packs),
            documents=before.documents + len(packs.lengths),
            target_tokens=before.target_tokens + int(packs.segment_targets.sum()),
            source_tokens=source_tokens,
            counts=counts,
            singles=singles,
            epoch_part=epoch_part,
            spans=spans,
            read=rows_read,
        )
        images = int(packs.image_counts.sum())
        info = StepInfo.of(packs, len(names), epoch=epoch + 1, digest=packs.digest(), cursor=cursor, images=images)
        return GlobalStep(info, packs)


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
