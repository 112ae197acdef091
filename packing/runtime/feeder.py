"""The feeder: one actor that cuts the stream into steps and serves each rank its part, ahead of need."""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import ray
import ray.train.collective

from packing.core.errors import PackingError, brief, whole_traceback
from packing.core.stages import BatchSize, stages_of
from packing.runtime.pipeline import Pool, ray_blocks
from packing.stream.batching.balance import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep, Step, assign_to_ranks, rank_steps
from packing.stream.cursor import Cursor
from packing.stream.evaluation import EvaluationSet
from packing.stream.pack.block_packer import steps_from
from packing.stream.spec import StreamSpec

_DELIVERY_TOKENS = 1 << 18  # for each rank; a call to an actor costs about the same whatever it carries
_ALL_RANKS_TOKENS = 1 << 28  # 2 GiB
_DELIVERY_STEPS = 32
_DELIVERY_PIXELS = 64 << 20  # bytes, for all ranks; a single step may have more
_DELIVERIES_AHEAD = 3
_LEAVE_S = 30


@dataclass(frozen=True)
class Feed:
    """What a feeder is to serve."""

    spec: StreamSpec
    cursor: Cursor
    packs_per_step: BatchSize
    epochs: int | None
    cost: Cost
    batching: Batching
    ranks: int  # data-parallel ones
    pool: Pool | None  # None: the feeder tokenizes by itself, and so needs no CPU that training's actors may hold
    last_step: int | None = None
    stored: EvaluationSet | None = None  # in place of the stream

    @property
    def most_packs(self) -> int:
        return max(packs for _, packs in stages_of(self.packs_per_step))

    def steps(self) -> Iterator[Step]:
        if self.stored:
            return self.stored.steps()
        left = None if self.last_step is None else self.last_step - self.cursor.step
        wanted = math.inf if left is None else left * self.most_packs
        pipeline = None
        if self.pool:
            pipeline = partial(ray_blocks, self.spec, epochs=self.epochs, pool=self.pool, wanted_packs=wanted)
        return islice(steps_from(self.spec, self.cursor, self.packs_per_step, self.epochs, pipeline), left)

    def in_this_process(self, rank: int) -> Generator[RankStep, None, None]:
        """With no feeder: each rank makes the whole stream for itself."""
        return (rank_steps(step, self.ranks, self.cost, self.batching)[rank] for step in self.steps())


@dataclass(frozen=True)
class _Delivery:
    steps: Iterable[RankStep]
    last: bool
    error: Exception | None  # what follows these steps


class _Feeder:
    def __init__(self, feed: Feed, readers: int) -> None:
        self.steps = feed.steps()
        self.feed, self.readers = feed, readers
        rank_tokens = feed.spec.config.seq_len * -(-feed.most_packs // feed.ranks)
        wanted = min(_DELIVERY_TOKENS, _ALL_RANKS_TOKENS // feed.ranks)
        self.steps_per_delivery = min(max(wanted // rank_tokens, 1), _DELIVERY_STEPS)
        self.made = self.left = 0
        self.error: Exception | None = None  # kept, since a generator that has raised would then seem to have ended
        self.ready: dict[int, list[_Delivery]] = {}
        self.unread: dict[int, int] = {}
        self.making = asyncio.Lock()

    async def deliver(self, number: int, rank: int) -> _Delivery:
        await self.prepare(number)
        delivery = self.ready[number][rank]
        self.unread[number] -= 1
        if not self.unread[number]:
            del self.ready[number], self.unread[number]
        return delivery

    async def leave(self) -> bool:
        """Whether this reader was the last."""
        self.left += 1
        return self.left == self.readers

    async def prepare(self, number: int) -> None:
        while self.made <= number:
            async with self.making:
                if self.made <= number:
                    self.ready[self.made] = await asyncio.to_thread(self._make)
                    self.unread[self.made] = self.readers
                    self.made += 1

    def _make(self) -> list[_Delivery]:
        steps: list[Step] = []
        last, pixels = False, 0
        try:
            while not self.error and len(steps) < self.steps_per_delivery and pixels < _DELIVERY_PIXELS:
                steps.append(next(self.steps))
                pixels += sum(each.nbytes for each in steps[-1].packs.images.values())
        except StopIteration:
            last = True
        except PackingError as error:
            self.error = error
        except Exception as error:  # as plain text, which is sure to reach the ranks
            self.error = RuntimeError(f"The data pipeline failed: {brief(getattr(error, 'cause', None) or error)}")
            self.error.add_note(whole_traceback(error))
        feed = self.feed
        parts: Any = assign_to_ranks(steps, feed.ranks, feed.cost, feed.batching) if steps else [()] * feed.ranks
        return [_Delivery(each, last, self.error) for each in parts]


def start_feeder(feed: Feed, node: str, readers: int) -> Any:
    """`readers` is the number of processes that will ask; those that give the same rank get the same steps."""
    feeder = (
        ray.remote(_Feeder)
        .options(
            num_cpus=0,
            max_concurrency=readers * (_DELIVERIES_AHEAD + 2) + 1,
            label_selector={"ray.io/node-id": node},
            scheduling_strategy="DEFAULT",  # outside the workers' placement group
        )
        .remote(feed, readers)
    )
    feeder.prepare.remote(0)  # the pipeline starts while the model loads
    return feeder


def steps_from_feeder(feeder: Any, rank: int) -> Generator[RankStep, None, None]:
    asked = deque(feeder.deliver.remote(number, rank) for number in range(_DELIVERIES_AHEAD))
    number = len(asked)
    try:
        while True:
            delivery = ray.get(asked.popleft())
            asked.append(feeder.deliver.remote(number, rank))
            ray.wait(list(asked), num_returns=len(asked), timeout=0)  # has finished ones copied to this node
            number += 1
            yield from delivery.steps
            if delivery.error:
                raise delivery.error
            if delivery.last:
                return
    finally:
        # Ray would keep the actor for good, since its handle has been broadcast.
        with suppress(ray.exceptions.RayError):
            if not sys.is_finalizing() and ray.is_initialized() and ray.get(feeder.leave.remote(), timeout=_LEAVE_S):
                ray.kill(feeder)


def in_train_worker() -> bool:
    try:
        return ray.train.get_context().get_world_rank() >= 0
    except RuntimeError:
        return False


def feed_train_workers(feed: Feed, node: str, rank: int) -> Generator[RankStep, None, None]:
    """Every worker of a Ray Train function calls this. The first owns the feeder, so a new group gets a new one."""
    context = ray.train.get_context()
    feeder = start_feeder(feed, node, context.get_world_size()) if context.get_world_rank() == 0 else None
    return steps_from_feeder(ray.train.collective.broadcast_from_rank_zero(feeder), rank)
