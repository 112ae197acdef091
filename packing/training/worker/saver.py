"""Saving checkpoints. Training waits only for the copy to host memory, and a thread does the rest."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.record import Record
from packing.checkpoint.tensor_store import TensorStore
from packing.compat.torch_checkpoint import copy_to_host
from packing.core.errors import PackingError, brief
from packing.exporting.model_folder import PRETRAINED, write_model
from packing.model.agreement import gather_from_ranks
from packing.storage.location import writing_to
from packing.storage.retries import without_retries
from packing.training.job.job import Job
from packing.training.worker.context import WorkerContext
from packing.training.worker.network import host_group

_EARLIER_ARE_INTACT = "The checkpoints before it are intact."

Result = TypeVar("Result")


class Saver:
    """Saves one checkpoint at a time, beside training. Every rank makes the same calls."""

    def __init__(
        self,
        job: Job,
        pretrained_files: dict[str, bytes],
        context: WorkerContext,
        device: torch.device,
        before_save: Callable[[], None],
        on_save: Callable[[Checkpoint], None],
    ) -> None:
        """Every checkpoint gets a copy of the first rank's `pretrained_files`: the model's config and tokenizer.

        `before_save` is called on the first rank, in the saving thread. `on_save` is called on every rank by `finish`.
        """
        self.saved_step = 0  # of the last save that has been started; 0 if that one has failed
        self._job = job
        self._pretrained_files = pretrained_files
        self._context = context
        self._before_save = before_save
        self._on_save = on_save
        self._group = host_group()
        # A new thread starts on GPU 0. Any CUDA call there would open a second context, on another rank's GPU.
        set_device = torch.get_device_module(device).set_device
        self._thread = ThreadPoolExecutor(max_workers=1, initializer=set_device, initargs=(device,))
        self._pending: Future[Checkpoint] | None = None

    @property
    def busy(self) -> bool:
        """Whether this rank is still writing."""
        return self._pending is not None and not self._pending.done()

    def start(self, tensors: dict[str, Tensor], record: Record, snapshot: str | None, is_kept: bool) -> None:
        """Begin a save, once the previous one has ended. `snapshot` is a name under which to export the model too.

        A checkpoint that `is_kept` is never pruned.
        """
        self.finish()
        self._pending = self._thread.submit(self._save, copy_to_host(tensors), record, snapshot, is_kept)
        self.saved_step = record.cursor.step

    def finish(self, last: bool = False) -> None:
        """Wait for the save under way, if there is one.

        If object storage has failed, it may be back for the next save, so that is an error only for the `last` one.
        A disk that refuses is always an error.
        """
        pending = self._pending
        if pending is None:
            return
        self._pending = None
        try:
            checkpoint = pending.result()
        except OSError as error:  # a disk's refusal has already become a PackingError
            failure = f"Step {self.saved_step:,} could not be saved in {self._job.folder}: {brief(error)}"
            if last:
                raise PackingError(f"{failure}. {_EARLIER_ARE_INTACT}") from error
            self._context.log(f"Warning: {failure}. Training goes on until the next save is due.")
            self.saved_step = 0
        else:
            self._on_save(checkpoint)

    def _save(self, tensors: dict[str, Tensor], record: Record, snapshot: str | None, is_kept: bool) -> Checkpoint:
        with writing_to(self._job.folder, _EARLIER_ARE_INTACT):
            checkpoint = self._on_first_rank(lambda: self._begin(record.cursor.step))
        try:
            with writing_to(checkpoint.folder, _EARLIER_ARE_INTACT):
                store = write_tensors(tensors, checkpoint, self._group, self._context.heartbeat)
                self._on_first_rank(lambda: self._commit(checkpoint, store, record, snapshot, is_kept))
        except Exception as error:
            if dist.get_rank() == 0:
                delete_if_uncommitted(checkpoint)
            # All ranks raise the storage's error. The first to do so ends the others, so it waits for the deletion.
            if isinstance(error, PackingError | OSError):
                dist.barrier(self._group)
            raise
        return checkpoint

    def _begin(self, step: int) -> Checkpoint:
        self._before_save()
        self._job.confirm_lease()
        return checkpoints.begin(self._job.folder, step)

    def _commit(
        self, checkpoint: Checkpoint, store: TensorStore, record: Record, snapshot: str | None, is_kept: bool
    ) -> None:
        job = self._job
        run = job.config.run
        for name, data in self._pretrained_files.items():
            store.write(f"{PRETRAINED}/{name}", data)
        job.confirm_lease()
        if snapshot:  # before the record, so that a run which resumes from this checkpoint has it
            write_model(store, record, job.folder / "snapshots" / snapshot, adapter=bool(job.config.model.lora))
        if is_kept:
            (checkpoint.folder / checkpoints.KEPT).write("Delete this file to let the checkpoint be pruned.\n")
        checkpoint.commit(record, store.written)

        best_step = record.history.best_step if run.keep_best else None
        checkpoints.prune(job.folder, keep=run.keep_checkpoints, spared_step=best_step)

    def _on_first_rank(self, work: Callable[[], Result]) -> Result:
        """Call `work` on the first rank alone. Every rank gets its result, or raises its error."""
        outcome: list[Any] = [None, None]
        if dist.get_rank() == 0:
            try:
                outcome = [work(), None]
            except Exception as error:
                outcome = [None, error]
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        result, failure = outcome
        if failure is not None:
            raise failure
        return result


def write_tensors(
    tensors: dict[str, Tensor], checkpoint: Checkpoint, group: Any, heartbeat: Callable[[], None]
) -> TensorStore:
    """Write every rank's tensors, which are on the host, and return a store that knows the files of all of them.

    If any rank fails, every rank raises: the storage's own error, where there is one.
    """
    store = TensorStore(checkpoint.folder, heartbeat)
    failure = None
    try:
        store.save(tensors, group)
    except dcp.CheckpointException as error:
        failure = RuntimeError(str(error))  # DCP's is no `Exception`, so it would pass every handler
    for written, write_error in gather_from_ranks((store.written, store.write_error), group):
        if write_error is not None:
            raise write_error
        store.written = store.written | written
    if failure is not None:
        raise failure
    return store


def delete_if_uncommitted(checkpoint: Checkpoint) -> None:
    """Give back the space of a failed save. If that fails too, the next save deletes what is left."""
    with suppress(OSError), without_retries():
        if not (checkpoint.folder / checkpoints.RECORD).exists():
            checkpoint.folder.delete()
