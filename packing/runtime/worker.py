"""What each Ray Train worker runs: the loop, in a context that reaches the driver and the feeder through Ray."""

import pkgutil
import socket
import threading
from collections.abc import Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
import ray.train.torch
import torch
import torch.distributed as dist

from packing.checkpoint.folders import Checkpoint
from packing.core.errors import PackingError, brief, whole_traceback
from packing.engine.hardware import refuse_unbuilt_gpu
from packing.engine.parallel import ParallelLayout
from packing.runtime import compat
from packing.runtime.cluster import Placement, this_node
from packing.runtime.feeder import Feed, feed_train_workers
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep
from packing.stream.cursor import Cursor
from packing.stream.spec import StreamSpec
from packing.training.context import Failed, Finished, Placed, Saved, WorkerContext
from packing.training.job import Job

_POLL_S = 0.2  # on the first rank; the others only report progress, and less often


def work(job: Job, placement: Placement, node: str, queue: Any, entry: str) -> None:
    """`entry` is the "module:function" to run, with the job, the context and the device."""
    job.spec.credentials.apply()
    torch.set_num_threads(placement.cpus)
    context = _RayContext(job, placement, node, queue)
    try:
        context.emit(Placed())
        pkgutil.resolve_name(entry)(job, context, _device(placement))
    except Exception as error:
        where, refusal = (
            f"rank {context.rank} on {socket.gethostname()}",
            error if isinstance(error, PackingError) else None,
        )
        summary = f"{type(error).__name__}: {brief(error)} ({where})."
        ray.get(
            queue.emit.remote(Failed(summary, f"{where}:\n{whole_traceback(error)}", refusal, bool(error.__context__)))
        )
        raise
    finally:
        context.closed.set()


def _device(placement: Placement) -> torch.device:
    if not placement.gpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise PackingError(
            f"Ray gave a worker on {socket.gethostname()} a GPU, but torch {torch.__version__} sees none there. "
            "Install a CUDA build of torch that fits the node's driver."
        )
    device = ray.train.torch.get_device()
    torch.cuda.set_device(device)
    refuse_unbuilt_gpu(device)
    return device


class _RayContext(WorkerContext):
    def __init__(self, job: Job, placement: Placement, node: str, queue: Any) -> None:
        self.job, self.placement, self.node, self.queue = job, placement, node, queue
        self.rank = dist.get_rank()
        self.first = self.rank == 0
        self.beating = self.stopping = False
        self.draining: set[str] = set()
        self.closed = threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    @property
    def node_id(self) -> str:
        return this_node()

    def _poll(self) -> None:
        with suppress(ray.exceptions.RayError):  # the driver has gone, and this process is about to
            while not self.closed.wait(_POLL_S if self.first else 10 * _POLL_S):
                beating, self.beating = self.beating, False
                self.stopping = ray.get(self.queue.poll.remote(beating))

    def emit(self, event: Any) -> None:
        if self.first:
            sent = self.queue.emit.remote(event)
            if isinstance(event, Finished):
                ray.get(sent)

    def heartbeat(self) -> None:
        self.beating = True

    def wants_stop(self) -> bool:
        return self.stopping

    def wants_checkpoint(self) -> bool:
        nodes = compat.preempted_nodes() - self.draining
        self.draining |= nodes
        return bool(nodes)

    def steps(
        self, spec: StreamSpec, cursor: Cursor, epochs: int | None, batching: Batching, layout: ParallelLayout
    ) -> Generator[RankStep, None, None]:
        job, train = self.job, self.job.config.train
        pool, last_step = (self.placement.pool, train.max_steps) if spec is job.spec else (None, None)
        feed = Feed(spec, cursor, train.packs_per_step, epochs, job.cost, batching, layout.data_ranks, pool, last_step)
        feed = feed if spec is job.spec else replace(feed, stored=job.evaluation_set)
        return feed_train_workers(feed, self.node, layout.data_rank)

    def report(self, checkpoint: Checkpoint) -> None:
        self.emit(Saved(checkpoint))
        if not checkpoint.folder.is_local:  # Ray Train's index is not there
            return
        ray.train.report(
            {"step": checkpoint.step},
            ray.train.Checkpoint(checkpoint.folder.path, checkpoint.folder.fs) if self.first else None,
            checkpoint_dir_name=checkpoint.folder.name,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
        )
