"""One call of Ray Train, with its process group, and the queue by which its workers reach the driver."""

import datetime
import functools
import os
import shutil
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

from packing.checkpoint.folders import CHECKPOINTS
from packing.runtime import compat
from packing.runtime.cluster import Placement
from packing.storage.location import Location
from packing.training.context import COLLECTIVE_TIMEOUT
from packing.training.job import Job

_RAY_INDEX = "checkpoint_manager_snapshot.json"
_RESIZE_EVERY_S = 300  # a resize goes back to the last checkpoint, so it should not be frequent
GPU_BACKEND = "nccl"


def start_fit(job: Job, placement: Placement, node: str, queue: Any, entry: str) -> Future[Any]:
    """In a thread: on the main one, `fit` would take over Ctrl-C. Retries are the driver's, so it makes none."""
    # Ray's index raises if it is cut off or names a pruned checkpoint. Our own records decide what to resume.
    # In object storage it is not kept at all: Ray would end the run on the first write that failed.
    index = job.folder if job.folder.is_local else Location.of(tempfile.mkdtemp(dir=compat.session_folder()))
    (index / CHECKPOINTS / _RAY_INDEX).delete()
    trainer = compat.trainer_class()(
        functools.partial(_work, job, placement, node, queue, entry),
        backend_config=torch_config(
            placement.gpu, int(max(job.config.run.stall_timeout_s, COLLECTIVE_TIMEOUT.total_seconds()))
        ),
        scaling_config=ScalingConfig(
            num_workers=placement.least if placement.least == placement.most else (placement.least, placement.most),
            use_gpu=placement.gpu,
            resources_per_worker={"CPU": placement.cpus, **({"GPU": 1} if placement.gpu else {})},
            elastic_resize_monitor_interval_s=_RESIZE_EVERY_S,
        ),
        run_config=RunConfig(
            name=CHECKPOINTS,
            storage_path=index.path,
            storage_filesystem=index.fs,
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=-1),
            callbacks=[compat.share_controller(lambda controller: queue.set_controller.remote(controller))],
            logging_config=LoggingConfig(log_level="ERROR"),
        ),
    )
    future: Future[Any] = Future()

    def fit() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return future


def _work(job: Job, placement: Placement, node: str, queue: Any, entry: str) -> None:
    """Its arguments are spelled out, since Ray Train passes a config to a function that has room for one."""
    from packing.runtime.worker import work  # here, since Ray Train's controller has no use for torch

    work(job, placement, node, queue, entry)


def is_on_loopback() -> bool:
    return all(node["NodeManagerAddress"].startswith("127.") for node in ray.nodes())


def torch_config(gpu: bool, timeout_s: int) -> Any:
    backend = GPU_BACKEND if gpu else "gloo"
    if is_on_loopback():
        return _LoopbackConfig(backend, timeout_s)
    from ray.train.torch import TorchConfig

    return TorchConfig(backend=backend, timeout_s=timeout_s)


@dataclass
class _LoopbackConfig(BackendConfig):
    """In place of TorchConfig, whose store would listen on every address."""

    backend: str
    timeout_s: int

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True
    folder = ""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        self.folder = tempfile.mkdtemp(dir=compat.session_folder())
        worker_group.execute(
            _join, backend_config.backend, os.path.join(self.folder, "store"), backend_config.timeout_s
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _join(backend: str, store: str, timeout_s: int) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    dist.init_process_group(
        backend,
        f"file://{store}",
        datetime.timedelta(seconds=timeout_s),
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )


class _EventQueue:
    def __init__(self) -> None:
        self.events: list[Any] = []
        self.beating = self.stopping = False
        self.controller: Any = None

    def emit(self, event: Any) -> None:
        self.events.append(event)

    def poll(self, beating: bool) -> bool:
        """For workers: whether to stop."""
        self.beating |= beating
        return self.stopping

    def collect(self, stopping: bool) -> tuple[list[Any], bool]:
        """For the driver: the events since it last asked, and whether anything has moved."""
        events, moved = self.events, self.beating or bool(self.events)
        self.events, self.beating, self.stopping = [], False, stopping
        return events, moved

    def set_controller(self, controller: Any) -> None:
        self.controller = controller

    def abort(self) -> bool:
        """End Ray Train's controller and its workers, if it has started."""
        if self.controller:
            compat.abort(self.controller)
        return self.controller is not None


def start_event_queue(node: str) -> Any:
    return ray.remote(_EventQueue).options(num_cpus=0, label_selector={"ray.io/node-id": node}).remote()
