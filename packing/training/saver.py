"""Saving checkpoints. Training waits for the copy to host memory; a thread does the rest."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.tensor_store import TensorStore
from packing.core.errors import PackingError, brief
from packing.exporting.model_folder import PRETRAINED, write_model
from packing.storage.location import Location, writing_to
from packing.storage.retries import Retries, without_retries
from packing.training.context import WorkerContext
from packing.training.job import Job
from packing.training.network import from_all_ranks, host_group


class Saver:
    """Every rank makes the same calls."""

    def __init__(
        self,
        job: Job,
        pretrained_files: dict[str, bytes],
        context: WorkerContext,
        device: torch.device,
        before_save: Callable[[], None],
        on_save: Callable[[Checkpoint], None],
    ) -> None:
        self.job, self.pretrained_files, self.context = job, pretrained_files, context
        self.before_save, self.on_save = before_save, on_save
        self.group = host_group()
        # A new thread starts on GPU 0. Any CUDA call there would open a second context, on another rank's GPU.
        self.thread = ThreadPoolExecutor(1, initializer=torch.get_device_module(device).set_device, initargs=(device,))
        self.pending: Future[Checkpoint] | None = None
        self.saved_step = 0  # of the last save that has not failed

    @property
    def busy(self) -> bool:
        return self.pending is not None and not self.pending.done()

    def start(self, tensors: dict[str, Tensor], record: dict[str, Any], snapshot: str | None) -> None:
        """`snapshot`: a name under which to export the model too."""
        self.finish()
        self.pending = self.thread.submit(self._save, BlockingAsyncStager().stage(tensors), record, snapshot)
        self.saved_step = record["cursor"]["step"]

    def finish(self, last: bool = False) -> None:
        """Wait for the save under way, if there is one. Object storage may be back for the next; a disk is not."""
        if not self.pending:
            return
        pending, self.pending = self.pending, None
        try:
            checkpoint = pending.result()
        except OSError as error:
            failure = f"Step {self.saved_step:,} could not be saved in {self.job.folder}: {brief(error)}"
            if last:
                raise PackingError(f"{failure}. The checkpoints before it are intact.") from error
            self.context.log(f"Warning: {failure}. Training goes on until the next save is due.")
            self.saved_step = 0
        else:
            self.on_save(checkpoint)

    def _save(self, tensors: dict[str, Any], record: dict[str, Any], snapshot: str | None) -> Checkpoint:
        def begin() -> Checkpoint:
            self.before_save()
            self.job.confirm_lease()
            return checkpoints.begin(self.job.folder, record["cursor"]["step"])

        with self._naming(self.job.folder):
            checkpoint = self._on_first_rank(begin)
        try:
            with self._naming(checkpoint.folder):
                store = self._write(tensors, checkpoint)
                self._on_first_rank(lambda: self._commit(checkpoint, store, record, snapshot))
        except Exception:
            with suppress(OSError), without_retries():
                if dist.get_rank() == 0 and not (checkpoint.folder / checkpoints.RECORD).exists():
                    checkpoint.folder.delete()  # give the space back
            raise
        return checkpoint

    def _naming(self, place: Location) -> AbstractContextManager[None]:
        return writing_to(place, "The checkpoints before it are intact.") if place.is_local else nullcontext()

    def _write(self, tensors: dict[str, Any], checkpoint: Checkpoint) -> TensorStore:
        """An upload cannot go on where it broke off, so in an outage all ranks write their files again."""
        wait = Retries(checkpoint.folder.store)
        while True:
            store, failure = TensorStore(checkpoint.folder, self.context.heartbeat), None
            try:
                dcp.save(tensors, storage_writer=store.writer(), process_group=self.group)
            except CheckpointException as error:  # raised on every rank if any fails
                failure = RuntimeError(str(error))
            reports = from_all_ranks((store.written, store.error), self.group)
            if not (failure := next((error for _, error in reports if error), failure)):
                store.written = {name: each for written, _ in reports for name, each in written.items()}
                return store
            if checkpoint.folder.is_local or not all(from_all_ranks(wait.should_retry(failure), self.group)):
                raise failure
            wait.pause(failure)

    def _on_first_rank(self, work: Callable[[], Any]) -> Any:
        """All ranks get its result, or its error."""
        outcome: list[Any] = [None, None]
        if dist.get_rank() == 0:
            try:
                outcome[0] = work()
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def _commit(self, checkpoint: Checkpoint, store: TensorStore, record: dict[str, Any], snapshot: str | None) -> None:
        for name, data in self.pretrained_files.items():
            store.write(f"{PRETRAINED}/{name}", data)
        self.job.confirm_lease()
        if snapshot:  # first, so that a run which resumes from this checkpoint has it
            write_model(
                store, record, self.job.folder / "snapshots" / snapshot, adapter=bool(self.job.config.model.lora)
            )
        run = self.job.config.run
        if run.keep_every and checkpoint.step % run.keep_every == 0:
            (checkpoint.folder / checkpoints.KEPT).write("Delete this file to let the checkpoint be pruned.\n")
        checkpoint.commit({**record, "files": store.written})
        checkpoints.prune(
            self.job.folder, run.keep_checkpoints, record["history"]["best_step"] if run.keep_best else None
        )
