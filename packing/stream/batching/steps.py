"""Cutting packed blocks into steps, and assigning each step's packs to the data-parallel ranks."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

import numpy as np

from packing.core.stages import BatchSize, value_at
from packing.core.tokens import Packs, StepCounts
from packing.stream.batching.balance import Cost
from packing.stream.batching.micro_batches import WHOLE_PACKS, Batching, assign
from packing.stream.cursor import Address, Cursor, add_counts
from packing.stream.pack.packed_block import PackedBlock

if TYPE_CHECKING:  # a bare GPU host runs this module, and has no pydantic
    from packing.stream.spec import StreamSpec


@dataclass(frozen=True)
class StepInfo(StepCounts):
    """What every rank knows of a whole step."""

    epoch: int  # from 1
    digest: str
    cursor: Cursor  # after the step
    images: int = 0
    source_bytes: tuple[int, ...] = ()  # in an evaluation: of the text that each source's targets spell

    @property
    def number(self) -> int:
        return self.cursor.step

    @property
    def ends_epoch(self) -> bool:
        return self.cursor.address.epoch >= self.epoch


@dataclass(frozen=True)
class Step:
    info: StepInfo
    packs: Packs


def cut_steps(
    spec: "StreamSpec", blocks: Iterable[PackedBlock], cursor: Cursor, packs_per_step: BatchSize
) -> Iterator[Step]:
    """`blocks` begin with the cursor's block. An epoch's last step may be short, and is never empty."""
    held: list[Packs] = []
    counts, offset, room = cursor.counts, cursor.pack, value_at(packs_per_step, cursor.tokens)

    def finish(epoch: int, address: Address, singles: int) -> Step:
        nonlocal cursor, held, room
        packs = Packs.join(held)
        targets = int(packs.segment_targets.sum())
        by_source = dict(cursor.source_tokens)
        for name, tokens in zip(spec.names, packs.by_source(packs.lengths, len(spec.names)), strict=True):
            by_source[name] = by_source.get(name, 0) + tokens
        read = address.part + offset  # of the block's packs
        part = cursor.epoch_part + len(packs.ids) / max(spec.epoch.tokens, 1)
        cursor = Cursor(
            address=address,
            pack=offset,
            step=cursor.step + 1,
            packs=cursor.packs + len(packs),
            documents=cursor.documents + len(packs.lengths),
            target_tokens=cursor.target_tokens + targets,
            source_tokens=by_source,
            counts=counts,
            singles=singles,
            epoch_part=part if address.epoch == epoch and address.bookmarks else 0,
            spans=block.spans if read else (),
            read=np.packbits(block.first_packs < read, bitorder="little").tobytes() if read else b"",
        )
        held, room = [], value_at(packs_per_step, cursor.tokens)
        more = {"epoch": epoch + 1, "digest": packs.digest(), "cursor": cursor, "images": int(packs.image_counts.sum())}
        return Step(StepInfo.of(packs, len(spec.names), **more), packs)

    for block in blocks:
        epoch = block.address.epoch
        while True:
            # A full step is held until the next pack is seen: only then is it known not to end the epoch.
            if not room and offset < len(block.packs):
                yield finish(epoch, block.address, block.singles)
            if offset == 0:
                counts = add_counts(counts, block.counts)
            taken = min(room, len(block.packs) - offset)
            if taken:
                held.append(block.packs.slice(offset, offset + taken))
            offset, room = offset + taken, room - taken
            if offset == len(block.packs):
                break
        offset = 0
        if block.following.epoch > epoch:
            spec.require_yield(counts)
            if held:
                yield finish(epoch, block.following, block.singles_after)


@dataclass(frozen=True)
class RankStep:
    """One data-parallel rank's part of a step."""

    info: StepInfo
    micro_batches: Sequence[Packs]  # there may be none
    num_micro_batches: int  # the most that any rank has
    imbalance: float = 1.0  # the slowest rank's modelled cost over the mean
    tower_flops: float = 0  # of the whole step, modelled

    @classmethod
    def made_up(cls, micro_batches: Sequence[Packs]) -> "RankStep":
        """A first step of just these, for a trial or a trace."""
        info = StepInfo.of(Packs.join(micro_batches), 1, epoch=1, digest="", cursor=Cursor(step=1))
        return cls(info, micro_batches, len(micro_batches))


@dataclass(frozen=True)
class RankSteps:
    """One rank's parts of several steps. Sending costs by the object, so all their packs lie in one set."""

    packs: Packs
    sizes: list[list[int]]  # for each step, how many packs each micro-batch holds
    common: bytes  # the steps without their micro-batches. They grow with the sources, so they are pickled only once.

    def __iter__(self) -> Iterator[RankStep]:
        edges = [0]
        for step, sizes in zip(pickle.loads(self.common), self.sizes, strict=True):
            edges = list(accumulate(sizes, initial=edges[-1]))
            yield replace(step, micro_batches=[self.packs.slice(a, b) for a, b in pairwise(edges)])


def assign_to_ranks(steps: Sequence[Step], ranks: int, cost: Cost, batching: Batching = WHOLE_PACKS) -> list[RankSteps]:
    """Where a step is regrouped, each of its examples travels as a pack of its own."""
    assignments = [assign(step.packs, ranks, cost, batching) for step in steps]
    units = Packs.join([replace(step.packs, bounds=e.bounds) for step, e in zip(steps, assignments, strict=True)])
    taken: list[list[int]] = [[] for _ in range(ranks)]
    sizes: list[list[list[int]]] = [[] for _ in range(ranks)]
    first, empty = 0, []
    for step, assignment in zip(steps, assignments, strict=True):
        tower = float(cost.of_images(step.packs).sum())
        empty.append(RankStep(step.info, (), max(map(len, assignment.units)), assignment.imbalance, tower))
        for rank, micro_batches in enumerate(assignment.units):
            taken[rank] += [first + unit for each in micro_batches for unit in each]
            sizes[rank].append(list(map(len, micro_batches)))
        first += len(assignment.bounds) - 1
    common = pickle.dumps(empty)
    return [RankSteps(units.take(np.array(taken[rank], np.int64)), sizes[rank], common) for rank in range(ranks)]


def rank_steps(step: Step, ranks: int, cost: Cost, batching: Batching = WHOLE_PACKS) -> list[RankStep]:
    """The same for one step."""
    return [part for each in assign_to_ranks([step], ranks, cost, batching) for part in each]
