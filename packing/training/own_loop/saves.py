"""The driver's side of saving, loading and exporting.

A save is a folder like a run's, with one checkpoint. So it is replaced in one step, also in object storage, and all
that takes a run's weights takes it too.
"""

import os
import uuid
from contextlib import suppress

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import other_base
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.record import Record
from packing.checkpoint.run_folder import RUN
from packing.checkpoint.stamps import is_exported
from packing.core.errors import PackingError
from packing.model.weights.adapter_settings import Adapter
from packing.storage.location import Location, writing_to
from packing.training.job.own_loop import OwnLoopJob
from packing.training.own_loop.workers import Workers
from packing.training.worker.saver import delete_if_uncommitted

_NOT_SHARED = "Give a folder that every node mounts at that path, or one in object storage, such as s3://"


def save(workers: Workers, record: Record, folder: Location) -> None:
    """Write a new checkpoint, and only then delete the one that the folder had."""
    earlier = checkpoints.saved(folder) if not folder.is_file() else []
    if folder.is_file() or (folder / RUN).exists() or not all(map(_may_be_replaced, earlier)):
        raise PackingError(f"{folder} holds a run or other files, which saving would replace. Give another folder.")
    with writing_to(folder):
        checkpoint = checkpoints.begin(folder, record.cursor.step)
        try:
            files = workers.call("write_checkpoint", checkpoint)[0]
            if not files.keys() <= checkpoint.folder.files().keys():
                raise PackingError(f"The workers have written {folder} to disks of their own. {_NOT_SHARED}")
            checkpoint.commit(record, files)
        except Exception:  # after Ctrl-C the workers may still be writing, so the next save cleans up
            delete_if_uncommitted(checkpoint)
            raise
        for replaced in earlier:
            checkpoints.delete(replaced)


def _may_be_replaced(checkpoint: Checkpoint) -> bool:
    """Tell whether it is an earlier save, and neither a run's checkpoint nor another trainer's."""
    with suppress(checkpoints.Damaged):
        return checkpoint.record.is_of_own_loop
    return (checkpoint.folder / checkpoints.RECORD).exists()


def find_save(job: OwnLoopJob, folder: str) -> Checkpoint:
    """Return the intact checkpoint that a save, a run or a checkpoint's folder holds. Refuses another model's."""
    checkpoint = checkpoints.named(folder, "load")
    record = checkpoint.record
    if (record.model.adapter is None) != (job.model.adapter is None):
        has_or_lacks = "has no" if job.model.adapter is None else "has"
        raise PackingError(f"This engine {has_or_lacks} model.lora, unlike the one that saved {checkpoint.folder}.")
    if record.model.adapter is None or job.model.adapter is None:
        return checkpoint
    if difference := other_base(job.model.source, record):
        raise PackingError(f"{checkpoint.folder} holds an adapter for another base model: {difference}.")
    saved = Adapter(**record.model.adapter)
    ours = Adapter(**job.model.adapter)
    for key, attribute in (("rank", "rank"), ("alpha", "effective_alpha"), ("rslora", "rslora")):
        if getattr(saved, attribute) != getattr(ours, attribute):
            raise PackingError(f"{checkpoint.folder} was saved with model.lora.{key}={getattr(saved, attribute)}.")
    return checkpoint


def export(workers: Workers, job: OwnLoopJob, record: Record, folder: Location, dtype: str, adapter: bool) -> Record:
    """Have the workers write the model. Returns the record that the folder is stamped with."""
    model = job.config.model
    inputs = {"model.name": job.model.source.name, "train.teacher": job.teacher.source.name if job.teacher else None}
    if adapter and not model.lora:
        raise PackingError("adapter=True needs model.lora.")
    for key, path in inputs.items():
        if path and folder.is_local and os.path.realpath(path) == os.path.realpath(folder.path):
            raise PackingError(f"{folder} is {key}, which the export would replace. Give another folder.")

    # A stamp tells weights apart by their checkpoint's checksums, and these have no checkpoint.
    record = record.model_copy(update={"files": {"": (0, uuid.uuid4().hex)}})
    workers.call("export", record, folder, dtype, adapter)
    if not is_exported(folder, record, adapter):
        raise PackingError(f"The first worker has written {folder} to a disk of its own. {_NOT_SHARED}")
    return record
