"""The feeder: one actor that cuts the stream into steps and serves each rank its part, ahead of need.

Ray's own `streaming_split` will not do. It drops the tail, and assigns blocks by what each worker has seen so far, so
its batches change with the number of workers.

Ray Data and Ray Train are imported where they are used. Each evaluation waits for a new feeder, which needs neither.
"""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

import ray

from packing.core.errors import PackingError, brief, whole_traceback
from packing.core.stages import BatchSize, stages_of
from packing.runtime.cluster import select_node
from packing.runtime.placement import Pool
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import GlobalStep, RankStep, assign_to_ranks, split_step
from packing.stream.cursor import Cursor
from packing.stream.evaluation import EvaluationSet
from packing.stream.local import steps_from
from packing.stream.spec import StreamSpec

# A call to an actor costs about the same whatever it carries, so a delivery has several steps, up to these limits.
_DELIVERY_STEPS = 32
_DELIVERY_TOKENS_PER_RANK = 1 << 18
_DELIVERY_TOKENS = 1 << 28  # for all ranks: 2 GiB
_DELIVERY_PIXEL_BYTES = 64 << 20  # for all ranks. A single step may have more.
_DELIVERIES_AHEAD = 3
_LEAVE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Feed:
    """What a feeder is to serve."""

    spec: StreamSpec
    cursor: Cursor  # where to begin
    packs_per_step: BatchSize
    epochs: int | None
    cost: Cost
    batching: Batching
    ranks: int  # data-parallel ones
    pool: Pool | None  # None: the feeder tokenizes by itself, and so needs no CPU that training's actors may hold
    last_step: int | None = None
    evaluation_set: EvaluationSet | None = None  # to be served in place of the stream

    @property
    def most_packs(self) -> int:
        """The most packs that any step has."""
        return max(packs for _, packs in stages_of(self.packs_per_step))

    def make_steps(self) -> Iterator[GlobalStep]:
        if self.evaluation_set:
            return self.evaluation_set.steps()
        steps_left = None if self.last_step is None else self.last_step - self.cursor.step
        packed_from = None
        if self.pool:
            from packing.runtime.pipeline import ray_blocks

            wanted_packs = math.inf if steps_left is None else steps_left * self.most_packs
            packed_from = partial(ray_blocks, self.spec, epochs=self.epochs, pool=self.pool, wanted_packs=wanted_packs)
        return islice(steps_from(self.spec, self.cursor, self.packs_per_step, self.epochs, packed_from), steps_left)

    def in_this_process(self, rank: int) -> Generator[RankStep, None, None]:
        """Give one rank's steps with no feeder. Each rank then makes the whole stream for itself."""
        return (split_step(step, self.ranks, self.cost, self.batching)[rank] for step in self.make_steps())


@dataclass(frozen=True)
class _Delivery:
    """One rank's parts of some consecutive steps."""

    steps: Iterable[RankStep]
    is_last: bool
    error: Exception | None  # to be raised after these steps


class _Feeder:
    """The actor. Deliveries are numbered from 0. Each is made once, and is kept until every reader has taken it."""

    def __init__(self, feed: Feed, readers: int) -> None:
        self.feed = feed
        self.readers = readers
        self.readers_gone = 0
        self.steps = feed.make_steps()
        self.error: Exception | None = None  # kept, since a generator that has raised would then seem to have ended

        step_tokens_per_rank = feed.spec.packing.seq_len * math.ceil(feed.most_packs / feed.ranks)
        delivery_tokens_per_rank = min(_DELIVERY_TOKENS_PER_RANK, _DELIVERY_TOKENS // feed.ranks)
        self.delivery_tokens = delivery_tokens_per_rank * feed.ranks  # packs that share prefixes reach this sooner
        self.steps_per_delivery = min(max(delivery_tokens_per_rank // step_tokens_per_rank, 1), _DELIVERY_STEPS)

        self.next_number = 0
        self.making = asyncio.Lock()
        self.deliveries: dict[int, list[_Delivery]] = {}  # by number, then by rank
        self.readers_to_come: dict[int, int] = {}  # by number

    async def deliver(self, number: int, rank: int) -> _Delivery:
        """Hand one reader its rank's part of a delivery."""
        await self.prepare(number)
        delivery = self.deliveries[number][rank]
        self.readers_to_come[number] -= 1
        if not self.readers_to_come[number]:
            del self.deliveries[number]
            del self.readers_to_come[number]
        return delivery

    async def prepare(self, number: int) -> None:
        """Make all deliveries up to this one. That runs in a thread, so that earlier ones can be served meanwhile."""
        while self.next_number <= number:
            async with self.making:
                if self.next_number <= number:  # another call may have made it while this one waited
                    self.deliveries[self.next_number] = await asyncio.to_thread(self.make_delivery)
                    self.readers_to_come[self.next_number] = self.readers
                    self.next_number += 1

    async def leave(self) -> bool:
        """Note that a reader has finished, and return whether it was the last."""
        self.readers_gone += 1
        return self.readers_gone == self.readers

    def make_delivery(self) -> list[_Delivery]:
        """Take the next few steps from the stream, and return each rank's part of them."""
        steps: list[GlobalStep] = []
        tokens = 0
        pixel_bytes = 0
        is_last = False
        try:
            while not self.error and len(steps) < self.steps_per_delivery:
                step = next(self.steps)
                steps.append(step)
                pixel_bytes += sum(image.nbytes for image in step.packs.images.values())
                tokens += step.info.tokens
                if tokens >= self.delivery_tokens or pixel_bytes >= _DELIVERY_PIXEL_BYTES:
                    break
        except StopIteration:
            is_last = True
        except PackingError as error:
            self.error = error
        except Exception as error:
            # It goes on as plain text, which is sure to survive pickling. Ray keeps a task's own error in `cause`.
            self.error = RuntimeError(f"The data pipeline failed: {brief(getattr(error, 'cause', None) or error)}")
            self.error.add_note(whole_traceback(error))

        feed = self.feed
        steps_by_rank: Sequence[Iterable[RankStep]] = [()] * feed.ranks
        if steps:
            steps_by_rank = assign_to_ranks(steps, feed.ranks, feed.cost, feed.batching)
        return [_Delivery(rank_steps, is_last, self.error) for rank_steps in steps_by_rank]


def start_feeder(feed: Feed, node: str, readers: int) -> "ray.actor.ActorHandle":
    """Start a feeder on a node. `readers` processes will ask it, and those that give the same rank get the same."""
    actor_class = ray.remote(_Feeder).options(
        num_cpus=0,
        max_concurrency=readers * (_DELIVERIES_AHEAD + 2) + 1,  # every call that can be waiting at one time
        label_selector=select_node(node),
        scheduling_strategy="DEFAULT",  # outside the workers' placement group
    )
    feeder = actor_class.remote(feed, readers)
    feeder.prepare.remote(0)  # the pipeline starts while the model loads
    return feeder


def steps_from_feeder(feeder: "ray.actor.ActorHandle", rank: int) -> Generator[RankStep, None, None]:
    """Yield one rank's steps, with the next deliveries always on their way. The last reader to stop ends the feeder."""
    requests = deque(feeder.deliver.remote(number, rank) for number in range(_DELIVERIES_AHEAD))
    next_number = _DELIVERIES_AHEAD
    try:
        while True:
            delivery = ray.get(requests.popleft())
            requests.append(feeder.deliver.remote(next_number, rank))
            next_number += 1
            ray.wait(list(requests), num_returns=len(requests), timeout=0)  # has those that are ready copied here
            yield from delivery.steps
            if delivery.error:
                raise delivery.error
            if delivery.is_last:
                return
    finally:
        _leave_feeder(feeder)


def _leave_feeder(feeder: "ray.actor.ActorHandle") -> None:
    """End the feeder if no other reader is left. Ray would keep it for good, since its handle has been broadcast."""
    if sys.is_finalizing() or not ray.is_initialized():
        return
    with suppress(ray.exceptions.RayError):
        was_last = ray.get(feeder.leave.remote(), timeout=_LEAVE_TIMEOUT_S)
        if was_last:
            ray.kill(feeder)


def in_train_worker() -> bool:
    """Tell whether this process is a worker of Ray Train."""
    import ray.train

    try:
        return ray.train.get_context().get_world_rank() >= 0
    except RuntimeError:
        return False


def feed_train_workers(feed: Feed, node: str, rank: int) -> Generator[RankStep, None, None]:
    """Start one feeder for all workers of a Ray Train function, and return this rank's steps. All must call it.

    The first worker owns the feeder, so a new group of workers gets a new one.
    """
    import ray.train.collective

    context = ray.train.get_context()
    feeder = None
    if context.get_world_rank() == 0:
        feeder = start_feeder(feed, node, readers=context.get_world_size())
    return steps_from_feeder(ray.train.collective.broadcast_from_rank_zero(feeder), rank)
