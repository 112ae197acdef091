"""One call of Ray Train's `fit`, in the background."""

import functools
import tempfile
import threading
from concurrent.futures import Future

from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig

from packing.checkpoint.folders import CHECKPOINTS
from packing.runtime import compat
from packing.runtime.placement import Placement
from packing.runtime.ray_train.event_queue import EventQueue
from packing.runtime.ray_train.process_group import make_backend_config
from packing.runtime.ray_train.work_order import WorkOrder
from packing.storage.location import Location
from packing.training.worker.context import COLLECTIVE_TIMEOUT

_RAY_CHECKPOINT_INDEX = "checkpoint_manager_snapshot.json"
_RESIZE_EVERY_S = 300  # a resize goes back to the last checkpoint, so it should not be frequent


def start_fit(order: WorkOrder, stall_timeout_s: float) -> Future[object]:
    """Start Ray Train, and return a future that ends when it does. It makes no retries: those are the supervisor's."""
    # The supervisor is to notice a hang, so no collective may time out before it does.
    collective_timeout_s = int(max(stall_timeout_s, COLLECTIVE_TIMEOUT.total_seconds()))
    trainer = compat.trainer_class()(
        functools.partial(_run_worker, order),
        backend_config=make_backend_config(order.placement.use_gpu, collective_timeout_s),
        scaling_config=_make_scaling_config(order.placement),
        run_config=_make_run_config(order.job.folder, order.queue),
    )
    future: Future[object] = Future()

    def fit() -> None:
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()  # on the main thread, `fit` would take over Ctrl-C
    return future


def _run_worker(order: WorkOrder) -> None:
    from packing.runtime.ray_train.worker import run_worker  # Ray Train's controller has no use for torch

    run_worker(order)


def _make_scaling_config(placement: Placement) -> ScalingConfig:
    is_elastic = placement.min_workers < placement.max_workers
    resources = {"CPU": placement.cpus_per_worker}
    if placement.use_gpu:
        resources["GPU"] = 1
    return ScalingConfig(
        num_workers=(placement.min_workers, placement.max_workers) if is_elastic else placement.min_workers,
        use_gpu=placement.use_gpu,
        resources_per_worker=resources,
        elastic_resize_monitor_interval_s=_RESIZE_EVERY_S,
    )


def _make_run_config(run_folder: Location, queue: EventQueue) -> RunConfig:
    # Ray Train keeps an index of the checkpoints. For a run in object storage, that goes to a scratch folder, since Ray
    # would end the run on the first write that failed.
    storage = run_folder if run_folder.is_local else Location.of(tempfile.mkdtemp(dir=compat.session_folder()))
    # An old index would raise if it is cut off or names a pruned checkpoint. Our own records decide what to resume.
    (storage / CHECKPOINTS / _RAY_CHECKPOINT_INDEX).delete()
    return RunConfig(
        name=CHECKPOINTS,
        storage_path=storage.path,
        storage_filesystem=storage.fs,
        failure_config=FailureConfig(max_failures=0, controller_failure_limit=-1),
        callbacks=[compat.make_controller_callback(queue.set_controller)],
        logging_config=LoggingConfig(log_level="ERROR"),
    )
