"""Every use of a private Ray name. Each is looked up when it is used, and a test looks all up in the installed Ray."""

import functools
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from packing.compat.lookup import PrivateName

_COUNT_CPUS = PrivateName("ray._private.utils:get_num_cpus")
_VISIBLE_GPU_IDS = PrivateName(
    "ray._private.accelerators:NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids"
)
_COUNT_GPUS = PrivateName("ray._private.accelerators:NvidiaGPUAcceleratorManager.get_current_node_num_accelerators")
_LOCAL_NODE = PrivateName("ray._private.worker:_global_node")
_TOKEN_LOADER = PrivateName("ray._raylet:AuthenticationTokenLoader.instance")
_ALLOW_OTHER_NODES = PrivateName("ray._private.ray_constants:ENABLE_RAY_CLUSTER")
_START_DASHBOARD = PrivateName("ray._private.node:Node.start_api_server")
_START_AUTOSCALER = PrivateName("ray._private.node:Node.start_monitor")
_START_LOG_MONITOR = PrivateName("ray._private.node:Node.start_log_monitor")
_PRINT_ERRORS = PrivateName("ray._private.worker:listen_error_messages")
_START_PROCESS = PrivateName("ray._private.services:ConsolePopen")
_CLUSTER_STATUS = PrivateName("ray.autoscaler.v2.sdk:get_cluster_status")
_EXECUTION_CALLBACK = PrivateName("ray.data._internal.execution.execution_callback:ExecutionCallback")
_CONTROLLER_CALLBACK = PrivateName("ray.train.v2._internal.execution.callback:ControllerCallback")
_TRAIN_CONTEXT = PrivateName("ray.train.v2._internal.execution.context:get_train_context")
_TRAINER = PrivateName("ray.train.v2.api.data_parallel_trainer:DataParallelTrainer")

# What this module uses on objects that Ray hands it, or overrides in subclasses, by the class that has it.
PRIVATE_ATTRIBUTES = {
    "ray._private.node:Node": ["all_processes", "get_session_dir_path"],
    "ray._raylet:AuthenticationTokenLoader": ["reset_cache"],
    "ray.data:DataContext": ["_max_num_blocks_in_streaming_gen_buffer", "custom_execution_callback_classes"],
    _EXECUTION_CALLBACK.path: ["before_execution_starts", "on_execution_step"],
    "ray.data._internal.execution.streaming_executor:StreamingExecutor": ["_output_node", "_shutdown"],
    "ray.data._internal.execution.streaming_executor_state:OpState": ["_num_waiting_consumers"],
    _CONTROLLER_CALLBACK.path: ["after_controller_start"],
    "ray.train.v2._internal.execution.context:TrainContext": ["preemption_context"],
    "ray.train.v2._internal.execution.controller:TrainController": ["abort"],
    _TRAINER.path: ["_create_default_callbacks"],
}

_STATUS_TIMEOUT_S = 5
_SHORTEST_REST_S = 0.002
_LONGEST_REST_S = 0.5
_WAKE_EVERY_S = 0.01


# This machine, and starting Ray on it


def count_container_cpus() -> int:
    """Count the CPUs that this process's container may use."""
    return _COUNT_CPUS.get()()


def count_local_gpus() -> int:
    """Count the GPUs that a Ray on this machine would hand out."""
    installed = _COUNT_GPUS.get()()
    visible_ids = _VISIBLE_GPU_IDS.get()()
    if visible_ids is None:
        return installed
    return min(installed, len(visible_ids))


def session_folder() -> Path:
    """Return the folder in which the running Ray keeps its logs and sockets on this node."""
    return Path(_LOCAL_NODE.get().get_session_dir_path())


def forget_auth_token() -> None:
    """Make Ray read RAY_AUTH_TOKEN again. It would keep the first token that it has seen in this process."""
    _TOKEN_LOADER.get()().reset_cache()


def on_loopback() -> AbstractContextManager[None]:
    """Make 127.0.0.1 this node's address. Ray reads the variable for that only when it is first imported."""
    return _ALLOW_OTHER_NODES.replaced_by(False)


def init_private_ray(folder: str, **options: Any) -> list[int]:
    """Call `ray.init`, without the processes and threads that report usage, autoscale or print.

    Returns the ids of the processes that it started. On Linux, each leads a session of its own.
    """

    def do_nothing(*_args: object, **_kwargs: object) -> None:
        pass

    # A signal to the command's process group, such as Ctrl-C, is meant for the command, which needs Ray to save.
    start_in_new_session = functools.partial(subprocess.Popen, start_new_session=psutil.LINUX)
    with (
        _START_DASHBOARD.replaced_by(do_nothing),
        _START_AUTOSCALER.replaced_by(do_nothing),
        _START_LOG_MONITOR.replaced_by(do_nothing),
        _PRINT_ERRORS.replaced_by(do_nothing),
        _START_PROCESS.replaced_by(start_in_new_session),
    ):
        ray.init(_temp_dir=folder, **options)
    processes_by_type = _LOCAL_NODE.get().all_processes
    return [started.process.pid for of_one_type in processes_by_type.values() for started in of_one_type]


# The autoscaler


def describe_launch_failure() -> str:
    """Say why the autoscaler last failed to start a node, as a sentence with a space before it, or else return ""."""
    with suppress(Exception):  # this only adds to a message
        status = _CLUSTER_STATUS.get()(ray.get_runtime_context().gcs_address, _STATUS_TIMEOUT_S)
        if status.failed_launches:
            launch = status.failed_launches[-1]
            return f" The autoscaler could not start {launch.ray_node_type_name}: {launch.details}."
    return ""


# Ray Data


class Pacing:
    """A callback that lets Ray Data's scheduler rest while the consumer has enough.

    When the consumer is the slower side, as training should be, the scheduler's wait returns at once and its loop takes
    a whole core. The longer it is since the consumer last waited for a block, the longer each rest is.
    """

    def before_execution_starts(self, executor: Any) -> None:
        self.consumer_waited_at = time.monotonic()

    def on_execution_step(self, executor: Any) -> None:
        _, output = executor._output_node
        now = time.monotonic()
        rest_until = now + min((now - self.consumer_waited_at) / 8, _LONGEST_REST_S)
        time.sleep(_SHORTEST_REST_S)
        while not output._num_waiting_consumers and not executor._shutdown and time.monotonic() < rest_until:
            time.sleep(_WAKE_EVERY_S)
        if output._num_waiting_consumers:
            self.consumer_waited_at = time.monotonic()


@functools.cache
def _pacing_callback_class() -> type:
    return type("PacingCallback", (Pacing, _EXECUTION_CALLBACK.get()), {})


def pace_pipeline(context: "ray.data.DataContext", waiting_outputs: int) -> None:
    """Give a dataset `Pacing`, and let each of its tasks have `waiting_outputs` blocks that are not yet collected."""
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, _pacing_callback_class()]
    context._max_num_blocks_in_streaming_gen_buffer = waiting_outputs


# Ray Train


def preempted_nodes() -> set[str]:
    """Return the ids of the workers' nodes that have been given notice. Call it in a Ray Train worker.

    The public `ray.train.get_preemption_info` would have every step wait on an actor.
    """
    preemption = _TRAIN_CONTEXT.get()().preemption_context.preemption_info
    return set(preemption.preempted_node_ids) if preemption else set()


def make_controller_callback(receive: Callable[["ray.actor.ActorHandle"], object]) -> object:
    """Make a callback for `RunConfig` that passes Ray Train's controller to `receive`, once that has started.

    Only the controller can abort a run, and `fit` gives no handle to it.
    """

    class ShareController(_CONTROLLER_CALLBACK.get()):  # type: ignore[misc]
        def after_controller_start(self, train_run_context: object) -> None:
            receive(ray.get_runtime_context().current_actor)

    return ShareController()


def abort_training(controller: "ray.actor.ActorHandle") -> None:
    """Ask Ray Train's controller to end its workers and itself. It does not wait for that."""
    controller.abort.remote()


def trainer_class() -> type:
    """Return Ray Train's `DataParallelTrainer`, without the callback that cleans up placement groups.

    That callback polls the dashboard, and where there is none it holds the GPUs for ten seconds at the end.
    Ray frees a placement group anyway when the actor that made it dies.
    """

    class Trainer(_TRAINER.get()):  # type: ignore[misc]
        def _create_default_callbacks(self) -> list[object]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if type(callback).__name__ != "PlacementGroupCleanerCallback"]

    return Trainer
