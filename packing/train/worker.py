"""What each Ray Train worker runs."""

import math
import time
from typing import Any

import ray
import ray.train.collective
import ray.train.torch
import torch
import torch.distributed as dist

from packing.errors import PackingError
from packing.storage import writing_to
from packing.stream.cursor import Cursor
from packing.stream.feeder import shares_from, start_feeder
from packing.stream.steps import StepInfo
from packing.train.build import build_model
from packing.train.job import Job
from packing.train.learner import Learner, Outcome
from packing.train.mailbox import Finished, Notice, StepDone
from packing.train.metrics import MetricsLog
from packing.train.schedule import limit_reached


def work(job: Job, mailbox: Any) -> None:
    try:
        _train(job, mailbox)
    except PackingError as error:
        ray.get(mailbox.post.remote(error))  # the other ranks' errors will only be echoes of this one
        raise


def _train(job: Job, mailbox: Any) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = ray.train.torch.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(job.placement.cpus)

    def post(event: Any) -> Any:
        return mailbox.post.remote(event) if rank == 0 else ray.put(None)

    cursor = Cursor.start(len(job.feed.spec.sources))
    feeder = ray.train.collective.broadcast_from_rank_zero(
        start_feeder(job.feed, cursor, ranks, ranks) if rank == 0 else None
    )
    learner = Learner(job.config, build_model(job, lambda text: post(Notice(text))), device)
    post(Notice(f"Workers: {ranks} on {device.type}, computing in {str(learner.dtype).removeprefix('torch.')}"))
    post(Notice(f"Attention: {learner.prepared.backend}"))
    post(Notice(f"Isolation check passed: {learner.prepared.isolation}"))

    log = MetricsLog(job.folder)
    began = time.perf_counter()
    for share in shares_from(feeder, rank):
        waited = time.perf_counter() - began
        cursor = share.info.cursor
        rate = job.schedule.rate(cursor.step)
        outcome = learner.step(share, rate)
        if rank == 0:
            record = _record(job, share.info, outcome, rate, waited, time.perf_counter() - began)
            log.append(record)
            post(StepDone(record))
        if not math.isfinite((outcome.loss or 0) + outcome.grad_norm):
            raise PackingError(f"Step {cursor.step} has a loss or gradient that is not finite. Try a lower train.lr.")
        if limit_reached(job.config.train, cursor):
            break
        began = time.perf_counter()

    if rank == 0:
        with writing_to(job.folder):
            learner.model.save_pretrained((job.folder / "model").path)
            job.pretrained.tokenizer.save_pretrained((job.folder / "model").path)
    ray.get(post(Finished(cursor)))


def _record(job: Job, info: StepInfo, outcome: Outcome, rate: float, waited: float, took: float) -> dict[str, Any]:
    names = [source.name for source in job.feed.spec.sources]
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
        "source_tokens": dict(zip(names, info.cursor.source_tokens, strict=True)),
        "fill": info.tokens / (info.packs * job.config.data.seq_len),
        "tokens_per_s": info.tokens / took,
        "step_s": took,
        "data_wait_s": waited,
        "batch_digest": info.digest,
    }
