"""The training loop. Every rank runs it, and all take the same turns."""

import math
import time
from typing import Any

import torch
import torch.distributed as dist

from packing.errors import PackingError
from packing.stream.steps import StepInfo
from packing.train import checkpoints
from packing.train.build import build_model
from packing.train.checkpoints import Checkpoint
from packing.train.export import pretrained_files
from packing.train.job import Job
from packing.train.learner import Learner, Outcome
from packing.train.line import Finished, Line, Notice, Ready, StepDone
from packing.train.metrics import MetricsLog
from packing.train.saver import Saver
from packing.train.schedule import limit_reached
from packing.train.state import restore, training_tensors
from packing.train.tensor_store import TensorStore


def run(job: Job, line: Line, device: torch.device) -> None:
    rank, ranks, settings = dist.get_rank(), dist.get_world_size(), job.config.run
    own = _newest_intact(job, line)
    if own is None and job.config.run.branch_from and job.parent is None:
        raise PackingError(f"Every checkpoint in {job.folder} is damaged. The same command will now branch again.")
    cursor = own.cursor if own else job.start
    if limit_reached(job.config.train, cursor):
        return line.post(Finished())
    shares = line.shares(cursor, rank, ranks)
    learner = Learner(job.config, build_model(job, lambda text: line.post(Notice(text))), device, line.tick)
    for text in learner.describe():
        line.post(Notice(text))
    if origin := own or job.parent:
        restore(learner.model, learner.optimizer, TensorStore(origin.folder, line.tick))
        line.post(Notice(f"Resuming after step {cursor.step:,}, from {origin.folder}"))
    saver = Saver(job, line, pretrained_files(learner.model, job.pretrained.tokenizer) if rank == 0 else {})
    log = (
        MetricsLog(job.folder, origin.folder.parent.parent if origin else job.folder, cursor.step)
        if rank == 0
        else None
    )
    line.post(Ready())

    began = saved_at = time.monotonic()

    def signals() -> list[bool]:
        overdue = settings.checkpoint_every_s is not None and time.monotonic() - saved_at >= settings.checkpoint_every_s
        return [line.wants_stop(), line.wants_checkpoint() or (overdue and not saver.busy), saver.busy]

    for share in shares:
        waited = time.monotonic() - began
        info, cursor = share.info, share.info.cursor
        rate = job.schedule.rate(info.number)
        outcome = learner.step(share, rate, signals)
        stopping, asked_to_save, still_saving = outcome.signals
        record = _record(job, info, outcome, rate, waited, time.monotonic() - began)
        if log:
            log.append(record)
        line.post(StepDone(record))
        if not math.isfinite((outcome.loss or 0) + outcome.grad_norm):
            saver.finish()
            raise PackingError(f"Step {cursor.step} has a loss or gradient that is not finite. Try a lower train.lr.")

        if not still_saving:
            saver.finish()
        ending = stopping or limit_reached(job.config.train, cursor)
        snapshot = settings.export_every and settings.export_every.name_at(info.number, info.epoch, info.ends_epoch)
        if ending or snapshot or asked_to_save or info.number % settings.checkpoint_every == 0:
            if log:
                log.secure()
            saver.start(training_tensors(learner.model, learner.optimizer), job.record(cursor), snapshot or None)
            saved_at = time.monotonic()
        if ending:
            break
        began = time.monotonic()
    saver.finish()
    line.post(Finished())


def _newest_intact(job: Job, line: Line) -> Checkpoint | None:
    """The ranks share out the reading of each candidate's files."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    candidates: list[Any] = [checkpoints.saved(job.folder) if rank == 0 else None]
    dist.broadcast_object_list(candidates)
    for checkpoint in candidates[0]:
        faults: list[Any] = [None] * ranks
        dist.all_gather_object(faults, checkpoint.fault(slice(rank, None, ranks), line.tick))
        if rank == 0:
            (checkpoint.folder / checkpoints.DAMAGED).delete()  # it may have been mended
        if not any(faults):
            return checkpoint
        if rank == 0:
            line.post(Notice(checkpoint.set_aside(next(filter(None, faults)))))
    return None


def _record(job: Job, info: StepInfo, outcome: Outcome, rate: float, waited: float, took: float) -> dict[str, Any]:
    return {
        "step": info.number,
        "epoch": info.epoch,
        "loss": outcome.loss,
        "grad_norm": outcome.grad_norm,
        "lr": rate,
        "packs": info.packs,
        "documents": info.documents,
        "tokens": info.tokens,
        "target_tokens": info.target_tokens,
        "consumed_tokens": info.cursor.tokens,
        "source_tokens": info.cursor.source_tokens,
        "fill": info.tokens / (info.packs * job.config.data.seq_len),
        "tokens_per_s": info.tokens / took,
        "step_s": took,
        "data_wait_s": waited,
        "batch_digest": info.digest,
    }
