"""What each Ray Train worker runs: the loop, with Ray at the other end of its line."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
import ray.train.collective
import ray.train.torch
import torch
import torch.distributed as dist

from packing.errors import PackingError
from packing.stream.cursor import Cursor
from packing.stream.deal import Share
from packing.stream.feeder import Feed, shares_from, start_feeder
from packing.train import loop
from packing.train.checkpoints import Checkpoint
from packing.train.job import Job
from packing.train.line import Finished, Saved
from packing.train.placement import Placement

_POLL_S = 0.2  # on the first rank; the others only report progress, and less often


def work(job: Job, placement: Placement, node: str, mailbox: Any) -> None:
    device = ray.train.torch.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(placement.cpus)
    train = job.config.train
    line = _RayLine(Feed(job.spec, train.packs_per_step, train.epoch_limit, placement.pool, node), mailbox)
    try:
        loop.run(job, line, device)
    except PackingError as error:
        ray.get(mailbox.post.remote(error))  # the other ranks' errors will only be echoes of this one
        raise
    finally:
        line.closed.set()


class _RayLine:
    def __init__(self, feed: Feed, mailbox: Any) -> None:
        self.feed, self.mailbox, self.first = feed, mailbox, dist.get_rank() == 0
        self.ticked = self.stopping = False
        self.draining: set[str] = set()
        self.closed = threading.Event()
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        with suppress(ray.exceptions.RayError):  # the driver has gone, and this process is about to
            while not self.closed.wait(_POLL_S if self.first else 10 * _POLL_S):
                ticked, self.ticked = self.ticked, False
                self.stopping = ray.get(self.mailbox.poll.remote(ticked))

    def post(self, event: Any) -> None:
        if self.first:
            sent = self.mailbox.post.remote(event)
            if isinstance(event, Finished):
                ray.get(sent)

    def tick(self) -> None:
        self.ticked = True

    def wants_stop(self) -> bool:
        return self.stopping

    def wants_checkpoint(self) -> bool:
        notice = ray.train.get_preemption_info()
        nodes = set(notice.preempted_node_ids if notice else ()) - self.draining
        self.draining |= nodes
        return bool(nodes)

    def shares(self, cursor: Cursor, rank: int, ranks: int) -> Iterator[Share]:
        # The first rank owns the feeder, so that each new group of workers gets a new one, at its own cursor.
        feeder = start_feeder(self.feed, cursor, ranks, dist.get_world_size()) if self.first else None
        return shares_from(ray.train.collective.broadcast_from_rank_zero(feeder), rank)

    def report(self, checkpoint: Checkpoint) -> None:
        self.post(Saved(checkpoint))
        ray.train.report(
            {"step": checkpoint.step},
            ray.train.Checkpoint(checkpoint.folder.path, ray.train.get_context().get_storage().storage_filesystem)
            if self.first
            else None,
            checkpoint_dir_name=checkpoint.folder.name,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
        )
