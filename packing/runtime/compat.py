"""Every use of a private Ray name. A test looks each of `PRIVATE_NAMES` up in the Ray that is installed."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.data._internal.execution.execution_callback import ExecutionCallback

PRIVATE_NAMES = {
    "ray._private.accelerators:NvidiaGPUAcceleratorManager": [
        "get_current_process_visible_accelerator_ids",
        "get_current_node_num_accelerators",
    ],
    "ray._private.node:Node": [
        "start_api_server",
        "start_monitor",
        "start_log_monitor",
        "all_processes",
        "get_session_dir_path",
    ],
    "ray._private.ray_constants": ["ENABLE_RAY_CLUSTER"],
    "ray._private.services": ["ConsolePopen"],
    "ray._private.utils": ["get_num_cpus"],
    "ray._private.worker": ["_global_node", "listen_error_messages"],
    "ray._raylet:AuthenticationTokenLoader": ["instance", "reset_cache"],
    "ray.autoscaler.v2.sdk": ["get_cluster_status"],
    "ray.data:DataContext": ["_max_num_blocks_in_streaming_gen_buffer", "custom_execution_callback_classes"],
    "ray.data._internal.execution.execution_callback:ExecutionCallback": [
        "before_execution_starts",
        "on_execution_step",
    ],
    "ray.data._internal.execution.streaming_executor:StreamingExecutor": ["_output_node", "_shutdown"],
    "ray.data._internal.execution.streaming_executor_state:OpState": ["_num_waiting_consumers"],
    "ray.train.v2._internal.execution.callback:ControllerCallback": ["after_controller_start"],
    "ray.train.v2._internal.execution.context": ["get_train_context"],
    "ray.train.v2._internal.execution.context:TrainContext": ["preemption_context"],
    "ray.train.v2._internal.execution.controller:TrainController": ["abort"],
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer": ["_create_default_callbacks"],
}
_LONGEST_REST_S = 0.5


def container_cpus() -> int:
    return ray._private.utils.get_num_cpus()


def local_gpus() -> int:
    """Those that a Ray on this machine would hand out."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager as Nvidia

    visible, count = Nvidia.get_current_process_visible_accelerator_ids(), Nvidia.get_current_node_num_accelerators()
    return count if visible is None else min(count, len(visible))


def session_folder() -> Path:
    return Path(ray._private.worker._global_node.get_session_dir_path())


def forget_token() -> None:
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def on_loopback() -> AbstractContextManager[None]:
    """Ray reads the variable for this when it is first imported."""
    return _replaced(ray._private.ray_constants, ENABLE_RAY_CLUSTER=False)


def init_private(**options: Any) -> list[int]:
    """`ray.init`, less what reports usage, autoscales or prints. Returns the session ids of Ray's processes."""

    def skip(*_: Any, **__: Any) -> None:
        pass

    with (
        _replaced(ray._private.node.Node, start_api_server=skip, start_monitor=skip, start_log_monitor=skip),
        _replaced(ray._private.worker, listen_error_messages=skip),
        # A signal to the command's process group is for the command, which needs Ray in order to save.
        _replaced(ray._private.services, ConsolePopen=partial(subprocess.Popen, start_new_session=psutil.LINUX)),
    ):
        ray.init(_temp_dir=options.pop("folder"), **options)
    return [each.process.pid for kind in ray._private.worker._global_node.all_processes.values() for each in kind]


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def launch_failures() -> str:
    """What the autoscaler says of nodes that it could not start, as a sentence, or nothing."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    with suppress(Exception):  # this only adds to a message
        failed = get_cluster_status(ray.get_runtime_context().gcs_address, 5).failed_launches
        if failed:
            return f" The autoscaler could not start {failed[-1].ray_node_type_name}: {failed[-1].details}."
    return ""


def pace_pipeline(context: Any, waiting_outputs: int) -> None:
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, Pacing]
    context._max_num_blocks_in_streaming_gen_buffer = waiting_outputs


class Pacing(ExecutionCallback):
    """When the consumer is the slower side, as training should be, the scheduler's wait returns at once and its
    loop takes a whole core. So it rests: the longer since the consumer last waited for a block, the longer.
    """

    def before_execution_starts(self, executor: Any) -> None:
        self.wanted_at = time.monotonic()

    def on_execution_step(self, executor: Any) -> None:
        _, output = executor._output_node
        now = time.monotonic()
        until = now + min((now - self.wanted_at) / 8, _LONGEST_REST_S)
        time.sleep(0.002)
        while not output._num_waiting_consumers and not executor._shutdown and time.monotonic() < until:
            time.sleep(0.01)
        if output._num_waiting_consumers:
            self.wanted_at = time.monotonic()


def preempted_nodes() -> set[str]:
    """Not `ray.train.get_preemption_info`, which would have every step wait on an actor."""
    from ray.train.v2._internal.execution.context import get_train_context

    notice = get_train_context().preemption_context.preemption_info
    return set(notice.preempted_node_ids if notice else ())


def share_controller(receive: Callable[[Any], Any]) -> Any:
    """A callback for `RunConfig`. Only Ray Train's controller can abort a run, and `fit` gives no handle to it."""
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class Share(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            receive(ray.get_runtime_context().current_actor)

    return Share()


def abort(controller: Any) -> None:
    controller.abort.remote()


def trainer_class() -> Any:
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class Trainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # This one polls the dashboard, and where there is none it holds the GPUs for ten seconds at the end.
            # Ray frees a placement group anyway when the actor that made it dies.
            callbacks = super()._create_default_callbacks()
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

    return Trainer
