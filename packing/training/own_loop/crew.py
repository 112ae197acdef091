"""Keeping `packing.Engine`'s workers going: starting them, getting over a failed call, and replacing lost ones."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from packing.checkpoint.folders import Checkpoint
from packing.core.console import notice, warn
from packing.core.errors import PackingError, StepDown
from packing.core.tokens import Packs
from packing.stream.batching.steps import RankStep, StepInfo
from packing.training.job.own_loop import OwnLoopJob
from packing.training.own_loop.call import Divider
from packing.training.own_loop.worker import OutOfMemory, Started
from packing.training.own_loop.workers import Workers
from packing.training.worker.setup import OUT_OF_MEMORY

_HOW_TO_GO_ON = "All workers have been ended. `engine.load(folder)` starts new ones, and goes on from that save."


class Crew:
    def __init__(self, job: OwnLoopJob, workers: Workers) -> None:
        """Have new workers load the model."""
        self._job = job
        self._workers = workers
        self._lost: str | None = None  # why there are no workers with the weights that the user has trained
        self._is_closed = False
        self._most_tokens: int | None = None  # of a micro-batch, once a larger one has run out of memory
        self._must_recover = False  # `Worker.recover` is due before the next call
        self._must_drop_gradients = False  # its argument
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    @property
    def is_lost(self) -> bool:
        return self._lost is not None

    def require_open(self) -> None:
        if self._is_closed:
            raise PackingError("This engine has been closed.")

    def require_workers(self) -> None:
        self.require_open()
        if self._lost:
            raise PackingError(f"{self._lost} {_HOW_TO_GO_ON}")

    @contextmanager
    def working(self) -> Iterator[Workers]:
        """Yield the workers, to call."""
        self.require_workers()
        workers = self._workers
        try:
            if self._must_recover:
                workers.call("recover", self._must_drop_gradients)
                self._must_recover = False
                self._must_drop_gradients = False
            yield workers
        except BaseException as error:
            self._must_recover = True
            self._lost = workers.lost
            if self._lost and isinstance(error, PackingError):
                error.args = (f"{self._lost} {_HOW_TO_GO_ON}",)
            raise

    def drop_gradients(self) -> None:
        """Have the workers drop their gradients before their next call, however far a failed one has got."""
        self._must_recover = True
        self._must_drop_gradients = True

    def run(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `Worker` on every rank, and return the results in the ranks' order."""
        with self.working() as workers:
            return workers.call(method, *arguments)

    def run_on(
        self,
        method: str,
        packs: Packs,
        step: StepInfo,
        *arguments: Any,
        has_backward: bool = False,
        may_repeat: bool = True,
    ) -> tuple[list[RankStep], list[Any]]:
        """Divide the packs, and call a method with each rank's part. Return each data-parallel rank's part and result.

        After an OOM, micro-batches are smaller from then on. If the call `may_repeat`, it is tried again with those.
        """
        most_tokens = self._most_tokens
        while True:
            divider = self._divider(most_tokens)
            parts = divider(packs, step)
            with suppress(OutOfMemory):
                with self.working() as workers:
                    results = workers.call_each(method, [(part, *arguments) for part in parts])
                self._most_tokens = most_tokens
                return parts[:: divider.sequence_ranks], results[:: divider.sequence_ranks]
            if has_backward:
                self.drop_gradients()
            most_tokens = self._after_out_of_memory(packs, divider, may_repeat)

    def load(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint, into new workers if the last ones are lost."""
        lost = self._lost
        if lost:
            self._workers.renew()
            self._start()
            self._lost = None
        try:
            self.run("load", checkpoint)
        except BaseException as error:
            # A refusal comes before any weight has changed. But new workers do not have the user's weights yet.
            if not isinstance(error, PackingError):
                lost = f"Loading {checkpoint.folder} was cut short."
            self._lost = self._lost or lost
            raise

    def close(self) -> None:
        self._is_closed = True
        self._workers.close()

    def _start(self) -> None:
        """Have the workers load the model, and new ones with lighter settings for as long as the memory trial fails."""
        while True:
            try:
                self.started: Started = self._workers.call("start", self._job.for_workers(self._workers.count))[0]
            except StepDown as step_down:
                notice(str(step_down))
                self._job = replace(self._job, memory_limit=step_down.limit)
            else:
                self._must_recover = False
                self._must_drop_gradients = False
                return
            self._workers.renew()

    def _divider(self, most_tokens: int | None) -> Divider:
        settings = self.started.settings
        is_unplanned = not self.started.is_on_gpu and self._job.config.train.forward_tokens == "auto"
        return Divider(
            cost=self._job.cost,
            data_ranks=self._workers.count // settings.sequence_parallel,
            sequence_ranks=settings.sequence_parallel,
            shares_prefixes=self.started.shares_prefixes,
            lockstep=settings.sharded,
            most_tokens=min(settings.micro_batch_tokens, most_tokens or settings.micro_batch_tokens),
            least_tokens=settings.seq_len if is_unplanned else None,
        )

    def _after_out_of_memory(self, packs: Packs, divider: Divider, may_repeat: bool) -> int:
        """Return the size of micro-batch with which to try the call again, or raise an error that says what to do."""
        longest = int(packs.lengths.max())
        tried = min(divider.most_tokens, len(packs.ids))
        smaller = max(tried // 2, longest)
        if self._lost:
            self._job = replace(self._job, memory_limit=self.started.lower_memory_limit or self._job.memory_limit)
        if smaller < tried and may_repeat and not self._lost:
            warn(f"Out of GPU memory. The call is tried again, with micro-batches of {smaller:,} tokens.")
            return smaller

        if smaller < tried:
            self._most_tokens = smaller
            message = f"Out of GPU memory. From now on, micro-batches have {smaller:,} tokens."
        elif longest > self.started.settings.seq_len:
            message = (
                f"Out of GPU memory on a row of {longest:,} tokens. An engine with data.seq_len={longest} or more "
                "plans its memory for such rows."
            )
        else:
            message = OUT_OF_MEMORY
        raise OutOfMemory(f"{message} {_HOW_TO_GO_ON}" if self._lost else message)
