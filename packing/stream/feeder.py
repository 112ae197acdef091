"""The feeder: one actor that cuts the stream into steps and serves each rank its share, ahead of need."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray

from packing.data.spec import StreamSpec
from packing.errors import PackingError
from packing.stream.cursor import Cursor
from packing.stream.deal import Share, deal
from packing.stream.fork_server import ROLE_VARIABLE
from packing.stream.pipeline import Pool, ray_blocks
from packing.stream.steps import cut_steps

_DELIVERY_TOKENS = 1 << 17  # for each rank; a call to an actor costs about the same whatever it carries
_DELIVERY_STEPS = 32
_DELIVERIES_AHEAD = 3


@dataclass(frozen=True)
class Feed:
    """What a feeder is to serve."""

    spec: StreamSpec
    packs_per_step: int
    epochs: int | None
    pool: Pool
    node: str  # where it runs: the driver's node, which is not a spot instance


@dataclass(frozen=True)
class _Delivery:
    shares: list[Share]
    last: bool
    error: PackingError | None  # what follows these shares


class _Feeder:
    def __init__(self, feed: Feed, cursor: Cursor, ranks: int, readers: int) -> None:
        blocks = ray_blocks(feed.spec, cursor.address, feed.epochs, feed.pool)
        self.steps = cut_steps(feed.spec, blocks, cursor, feed.packs_per_step)
        self.ranks, self.readers = ranks, readers
        rank_tokens = feed.spec.config.seq_len * -(-feed.packs_per_step // ranks)
        self.steps_per_delivery = min(max(_DELIVERY_TOKENS // rank_tokens, 1), _DELIVERY_STEPS)
        self.made = 0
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

    async def prepare(self, number: int) -> None:
        while self.made <= number:
            async with self.making:
                if self.made <= number:
                    self.ready[self.made] = await asyncio.to_thread(self._make)
                    self.unread[self.made] = self.readers
                    self.made += 1

    def _make(self) -> list[_Delivery]:
        dealt: list[list[Share]] = []
        last, error = False, None
        try:
            while len(dealt) < self.steps_per_delivery:
                dealt.append(deal(next(self.steps), self.ranks))
        except StopIteration:
            last = True
        except PackingError as found:
            error = found
        return [_Delivery([shares[rank] for shares in dealt], last, error) for rank in range(self.ranks)]


def start_feeder(feed: Feed, cursor: Cursor, ranks: int, readers: int) -> Any:
    """`readers` is the number of processes that will ask; those that give the same rank get the same shares."""
    feeder = (
        ray.remote(_Feeder)
        .options(
            num_cpus=0,
            max_concurrency=readers * (_DELIVERIES_AHEAD + 1) + 1,
            label_selector={"ray.io/node-id": feed.node},
            runtime_env={"env_vars": {ROLE_VARIABLE: ""}},
            scheduling_strategy="DEFAULT",  # outside the workers' placement group
        )
        .remote(feed, cursor, ranks, readers)
    )
    feeder.prepare.remote(0)  # the pipeline starts while the model loads
    return feeder


def shares_from(feeder: Any, rank: int) -> Iterator[Share]:
    asked = deque(feeder.deliver.remote(number, rank) for number in range(_DELIVERIES_AHEAD))
    number = len(asked)
    while True:
        delivery = ray.get(asked.popleft())
        asked.append(feeder.deliver.remote(number, rank))
        ray.wait(list(asked), num_returns=len(asked), timeout=0)  # has finished ones copied to this node
        number += 1
        yield from delivery.shares
        if delivery.error:
            raise delivery.error
        if delivery.last:
            return
