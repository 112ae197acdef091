"""Keeps Ray Data's scheduler from spinning."""

import time
from typing import Any

from ray.data._internal.execution.execution_callback import ExecutionCallback

_LONGEST_REST_S = 0.5


class Pacing(ExecutionCallback):
    """When the consumer is the slower side, as training should be, the scheduler's wait returns at once
    and its loop takes a whole core. So it rests for as long as the consumer has blocks in hand.
    """

    def on_execution_step(self, executor: Any) -> None:
        until = time.monotonic() + _LONGEST_REST_S
        time.sleep(0.002)
        while not executor._consumer_idling() and not executor._shutdown and time.monotonic() < until:
            time.sleep(0.01)
