import asyncio
import pickle
from itertools import islice

import pytest

from packing.core.errors import whole_traceback
from packing.runtime.feeder import Feed, _Feeder
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching
from tests.support import config_of, spec_of, steps_of


@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_failed_pipeline_is_never_taken_for_the_end_of_the_data(model, corpus, good_steps):
    spec = spec_of(config_of(model, corpus))
    feeder = _Feeder(Feed(spec, spec.start(), 4, 1, Cost(1, 1), Batching(), 2, None), readers=2)

    def failing(steps):
        yield from islice(steps, good_steps)
        raise OSError("the disk has gone")

    async def ask():
        await feeder.prepare(0)
        return [await feeder.deliver(number, rank) for number in (0, 1) for rank in (0, 1)]

    feeder.steps = failing(feeder.steps)
    deliveries = asyncio.run(ask())
    assert [len(list(delivery.steps)) for delivery in deliveries] == [good_steps, good_steps, 0, 0]
    assert all("the disk has gone" in str(delivery.error) and not delivery.is_last for delivery in deliveries)
    assert "in failing" in whole_traceback(pickle.loads(pickle.dumps(deliveries[0].error)))


def test_a_feed_ends_at_its_last_step_also_after_a_resume(model, corpus):
    spec = spec_of(config_of(model, corpus))
    cursor = list(islice(steps_of(spec, 4), 3))[-1].info.cursor
    feeder = _Feeder(Feed(spec, cursor, 4, None, Cost(1, 1), Batching(), 1, None, last_step=7), readers=1)
    delivery = asyncio.run(feeder.deliver(0, 0))
    assert [step.info.number for step in delivery.steps] == [4, 5, 6, 7] and delivery.is_last
