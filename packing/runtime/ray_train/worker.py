"""What each Ray Train worker runs: the job's entry function, in a context that reaches the driver and the feeder."""

import pkgutil
import socket
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING

import ray
import ray.train.torch
import torch
import torch.distributed as dist

from packing.checkpoint.folders import Checkpoint
from packing.core.errors import PackingError, brief, whole_traceback
from packing.engine.allocator import use_expandable_segments
from packing.engine.checks.hardware import refuse_unbuilt_gpu
from packing.runtime import compat
from packing.runtime.cluster import this_node
from packing.runtime.feeder import Feed, feed_train_workers
from packing.runtime.ray_train.work_order import WorkOrder
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep
from packing.stream.cursor import Cursor
from packing.stream.spec import StreamSpec
from packing.training.worker.context import Failed, Finished, Placed, Saved, WorkerContext

if TYPE_CHECKING:
    from packing.engine.distributed.layout import ParallelLayout

# One rank that hears of a stop is enough, since the loop tells the others. Those check in mainly to show progress.
_FIRST_RANK_CHECK_IN_S = 0.2
_OTHER_RANKS_CHECK_IN_S = 2.0


def run_worker(order: WorkOrder) -> None:
    """Call the order's entry function. If it raises, tell the driver why before Ray Train sees the error."""
    order.job.spec.credentials.apply()
    torch.set_num_threads(order.placement.cpus_per_worker)
    context = _RayContext(order)
    try:
        context.emit(Placed())
        entry = pkgutil.resolve_name(order.entry)
        device = set_up_gpu(ray.train.torch.get_device) if order.placement.use_gpu else torch.device("cpu")
        entry(order.job, context, device)
    except Exception as error:
        order.queue.put(_describe_failure(error, context.rank), wait=True)
        raise
    finally:
        context.close()


def _describe_failure(error: Exception, rank: int) -> Failed:
    where = f"rank {rank} on {socket.gethostname()}"
    return Failed(
        summary=f"{type(error).__name__}: {brief(error)} ({where}).",
        traceback=f"{where}:\n{whole_traceback(error)}",
        refusal=error if isinstance(error, PackingError) else None,
        has_cause=bool(error.__context__),
    )


def set_up_gpu(find_device: Callable[[], torch.device]) -> torch.device:
    """Make the GPU that Ray has given this worker its current device, and return it."""
    if not torch.cuda.is_available():
        raise PackingError(
            f"Ray gave a worker on {socket.gethostname()} a GPU, but torch {torch.__version__} sees none there. "
            "Install a CUDA build of torch that fits the node's driver."
        )
    device = find_device()
    torch.cuda.set_device(device)
    refuse_unbuilt_gpu(device)
    use_expandable_segments(device)
    return device


class _RayContext(WorkerContext):
    """A thread of its own talks to the driver, so that no step waits on an actor."""

    def __init__(self, order: WorkOrder) -> None:
        self.order = order
        self.rank = dist.get_rank()
        self.had_heartbeat = False  # since the last check-in
        self.stop_requested = False
        self.known_preemptions: set[str] = set()  # node ids
        self.closed = threading.Event()
        threading.Thread(target=self._keep_checking_in, daemon=True).start()

    def close(self) -> None:
        self.closed.set()

    def _keep_checking_in(self) -> None:
        interval_s = _FIRST_RANK_CHECK_IN_S if self.rank == 0 else _OTHER_RANKS_CHECK_IN_S
        with suppress(ray.exceptions.RayError):  # the driver has gone, and this process is about to
            while not self.closed.wait(interval_s):
                had_heartbeat = self.had_heartbeat
                self.had_heartbeat = False
                self.stop_requested = self.order.queue.check_in(had_heartbeat)

    @property
    def node_id(self) -> str:
        return this_node()

    def emit(self, event: object) -> None:
        if self.rank == 0:
            self.order.queue.put(event, wait=isinstance(event, Finished))

    def heartbeat(self) -> None:
        self.had_heartbeat = True

    def wants_stop(self) -> bool:
        return self.stop_requested

    def wants_checkpoint(self) -> bool:
        new_preemptions = compat.preempted_nodes() - self.known_preemptions
        self.known_preemptions |= new_preemptions
        return bool(new_preemptions)

    def steps(
        self, spec: StreamSpec, cursor: Cursor, epochs: int | None, batching: Batching, layout: "ParallelLayout"
    ) -> Generator[RankStep, None, None]:
        job = self.order.job
        is_training = spec is job.spec  # the only other stream is the evaluation set's
        feed = Feed(
            spec=spec,
            cursor=cursor,
            packs_per_step=job.config.train.packs_per_step,
            epochs=epochs,
            cost=job.cost,
            batching=batching,
            ranks=layout.data_ranks,
            pool=self.order.placement.pool if is_training else None,
            last_step=job.config.train.max_steps if is_training else None,
            evaluation_set=None if is_training else job.evaluation_set,
        )
        return feed_train_workers(feed, self.order.driver_node, layout.data_rank)

    def report(self, checkpoint: Checkpoint) -> None:
        self.emit(Saved())
        folder = checkpoint.folder
        if not folder.is_local:  # Ray Train's index of checkpoints is not kept there
            return
        ray.train.report(
            {"step": checkpoint.step},
            ray.train.Checkpoint(folder.path, folder.fs) if self.rank == 0 else None,
            checkpoint_dir_name=folder.name,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
        )
