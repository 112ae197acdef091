"""Watching a job from the driver: it shows progress, passes on signals, ends hangs, and tries again after a failure."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import ray

from packing.checkpoint.run_folder import LOGS
from packing.core.console import Progress, notice, warn
from packing.core.errors import PackingError, StepDown
from packing.runtime.cluster import this_node
from packing.runtime.placement import Placement
from packing.runtime.ray_train.event_queue import EventQueue
from packing.runtime.ray_train.failures import explain_failure
from packing.runtime.ray_train.fit import start_fit
from packing.runtime.ray_train.watchdogs import NodeWatchdog, StallWatchdog
from packing.runtime.ray_train.work_order import WorkOrder
from packing.runtime.visibility import FIRST_CHECK_WAIT_S, SharedPath, VisibilityCheck, list_data_paths, marking_folder
from packing.storage.location import Location, log_failure
from packing.training.job.job import Job
from packing.training.worker.context import Advanced, Failed, Finished, Log, Placed, Ready, Saved, StepDone

if TYPE_CHECKING:
    from packing.config.train import RunConfig

_POLL_EVENTS_EVERY_S = 0.1
_POLL_NODES_EVERY_S = 2
_ABORT_TIMEOUT_S = 10
_SHOWN_PROMPT_CHARACTERS = 200


@dataclass(frozen=True)
class Patience:
    """How much the supervisor puts up with. Each field is the `run` key of the same name."""

    max_failures: int  # with no new checkpoint between them
    stall_timeout_s: float
    wait_for_nodes_s: float

    @classmethod
    def from_config(cls, run: "RunConfig") -> Self:
        return cls(
            max_failures=run.max_failures, stall_timeout_s=run.stall_timeout_s, wait_for_nodes_s=run.wait_for_nodes_s
        )


@dataclass(frozen=True)
class Outcome:
    """How a job ended, if it did not fail."""

    stopped_by: int | None  # the number of the signal that asked it to stop
    results: list[Any]  # the events that are the entry function's own


@dataclass
class _Attempt:
    """What the workers of one call of Ray Train have said so far."""

    placed: bool = False
    ready: bool = False
    has_stepped: bool = False
    finished: bool = False
    failures: list[Failed] = field(default_factory=list)  # in the order of their arrival


class Supervisor:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        entry: str,
        patience: Patience,
        on_step: Callable[[dict[str, Any]], None] | None = None,
        logs: Location | None = None,
        activity: str = "Training",
        folder_setting: str = "run.dir",
    ) -> None:
        """`entry` is the "module:function" that each worker calls, with the job, a `WorkerContext` and its device.

        `on_step` is called here with each step's metrics. Failure logs go to `logs`, by default in the job's folder.
        In messages, `activity` is what the workers do, and `folder_setting` is what has named that folder.
        """
        self.job = job
        self.placement = placement
        self.entry = entry
        self.patience = patience
        self.on_step = on_step
        self.activity = activity
        self.folder_setting = folder_setting
        self.logs = logs or job.folder / LOGS

        self.progress = Progress()
        self.attempt = _Attempt()
        self.failure_count = 0  # since the last checkpoint
        self.stopped_by: int | None = None
        self.results: list[Any] = []
        self.shown_messages: set[str] = set()  # each attempt says the same things as it starts

    def run(self) -> Outcome:
        """Run the job until the workers have reached a limit, or have saved after a signal."""
        with self._catching_signals(), self.progress, marking_folder(self.job.folder, self.folder_setting) as markers:
            visibility = VisibilityCheck(markers + _list_input_paths(self.job))
            visibility.poll(FIRST_CHECK_WAIT_S)
            while cause := self._attempt_until_it_fits(visibility):
                self._count_failure(cause)
        return Outcome(self.stopped_by, self.results)

    def _count_failure(self, cause: str) -> None:
        """Warn that the run will try again, or raise if it will not."""
        self.failure_count += 1
        allowed = self.patience.max_failures
        if self.stopped_by:
            raise PackingError(f"The run failed while it was stopping, and keeps its last checkpoint: {cause}")
        if self.failure_count > allowed:
            raise PackingError(
                f"{self.activity} failed more than run.max_failures={allowed} times with no new checkpoint: {cause}"
            )
        warn(
            f"{self.activity} failed ({self.failure_count} of {allowed} allowed), and returns to its last checkpoint: "
            f"{cause}"
        )

    def _attempt_until_it_fits(self, visibility: VisibilityCheck) -> str | None:
        """Make an attempt, and after an OOM another with lighter settings. Returns why the last failed, if it did.

        There are only so many lighter settings, so this ends, and an OOM does not count as a failure.
        """
        while True:
            try:
                return self._make_attempt(visibility)
            except StepDown as step_down:
                if self.stopped_by:
                    return "it ran out of GPU memory"
                warn(str(step_down))
                self.job = replace(self.job, memory_limit=step_down.limit)

    def _make_attempt(self, visibility: VisibilityCheck) -> str | None:
        """Call Ray Train once. Returns why that failed, if it did."""
        notice("Starting the workers...")
        node = this_node()
        queue = EventQueue(node)
        order = WorkOrder(entry=self.entry, job=self.job, placement=self.placement, driver_node=node, queue=queue)
        fit = start_fit(order, self.patience.stall_timeout_s)
        try:
            return self._watch(fit, queue, visibility)
        except ray.exceptions.RayActorError as error:  # the queue has died
            return explain_failure(error, self.attempt.failures, self.logs)
        finally:
            self.attempt = _Attempt()
            _abort(fit, queue)

    def _watch(self, fit: Future[object], queue: EventQueue, visibility: VisibilityCheck) -> str | None:
        """Handle the workers' events until Ray Train ends or they hang. Returns why the attempt failed, if it did."""
        attempt = self.attempt
        node_watchdog = NodeWatchdog(self.placement, self.patience.wait_for_nodes_s)
        stall_watchdog = StallWatchdog(self.job.spec)
        polled_nodes_at = time.monotonic()
        while True:
            # This is asked first, so that the events which are collected next include the very last.
            has_ended = bool(wait([fit], timeout=_POLL_EVENTS_EVERY_S).done)
            news = queue.collect(request_stop=self.stopped_by is not None)
            for event in news.events:
                self._handle_event(event)
            if has_ended:
                return None if attempt.finished else explain_failure(fit.exception(), attempt.failures, self.logs)

            if time.monotonic() - polled_nodes_at > _POLL_NODES_EVERY_S:
                visibility.poll()
                polled_nodes_at = time.monotonic()
                if not attempt.placed:
                    node_watchdog.check()

            if news.made_progress or not attempt.ready:  # loading and compiling may take as long as they need
                stall_watchdog.reset()
            elif stall_watchdog.has_stalled(self._stall_timeout_s):
                timeout_s = self.patience.stall_timeout_s
                return f"no worker has made progress for run.stall_timeout_s={timeout_s:g}, so one of them hangs"

    @property
    def _stall_timeout_s(self) -> float:
        if self.attempt.has_stepped:
            return self.patience.stall_timeout_s
        # The first step waits for the tokenizer actors, which may need a new node.
        return max(self.patience.stall_timeout_s, self.patience.wait_for_nodes_s)

    def _handle_event(self, event: object) -> None:
        match event:
            case Placed():
                self.attempt.placed = True
            case Ready():
                self.attempt.ready = True
            case Log(text):
                if text not in self.shown_messages:
                    self.shown_messages.add(text)
                    notice(text)
            case StepDone(metrics):
                self.attempt.has_stepped = True
                self._show_step(metrics)
                _show_evaluation(metrics)
                if self.on_step:
                    self.on_step(metrics)
            case Advanced(text, share_done):
                self.attempt.has_stepped = True
                self.progress.show(text, share_done)
            case Saved():
                self.failure_count = 0
            case Finished():
                self.attempt.finished = True
            case Failed():
                self.attempt.failures.append(event)
                self._raise_if_refusal(event)
            case _:
                self.results.append(event)

    def _show_step(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        total = max(self.job.schedule.steps, step)  # a run may outlast the estimate of its length
        at_this_pace_s = (total - step) * (metrics["step_s"] - metrics["data_wait_s"])
        self.progress.show(_describe_step(metrics, total), step / total, first_estimate_s=at_this_pace_s)

    def _raise_if_refusal(self, failure: Failed) -> None:
        """Raise a worker's `PackingError` at once. A retry would not help, and the other ranks' errors only echo it."""
        if failure.refusal is None:
            return
        log_hint = log_failure(self.logs, failure.traceback) if failure.has_cause else ""
        if log_hint and not isinstance(failure.refusal, StepDown):
            raise PackingError(f"{failure.refusal}{log_hint}")
        raise failure.refusal

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Have SIGINT and SIGTERM ask the workers to save and stop. Only the main thread can set handlers."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    original_handler = signal.signal(number, self._on_signal)
                    stack.callback(signal.signal, number, original_handler)
            yield

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        is_second_ctrl_c = self.stopped_by and number == signal.SIGINT
        if is_second_ctrl_c or not self.attempt.ready:  # before the workers are ready, there is nothing to save
            raise KeyboardInterrupt
        if not self.stopped_by:
            notice("Stopping: finishing the step and saving. Press Ctrl-C again to exit at once.")
        self.stopped_by = number


def _list_input_paths(job: Job) -> list[SharedPath]:
    paths = list_data_paths(job.spec)
    model_name = job.model.source.name
    if os.path.isabs(model_name):
        advice = "Copy it to that path on every node, or name a hub model"
        paths.append(SharedPath(model_name, f"the model folder {model_name}", advice))
    return paths


def _abort(fit: Future[object], queue: EventQueue) -> None:
    """End an attempt's workers if they still run, so that none goes on writing to the run's folder."""
    deadline = time.monotonic() + _ABORT_TIMEOUT_S
    with suppress(ray.exceptions.RayError):
        while not fit.done() and time.monotonic() < deadline:
            reached_controller = queue.abort_training(_ABORT_TIMEOUT_S)
            wait([fit], timeout=_ABORT_TIMEOUT_S if reached_controller else _POLL_EVENTS_EVERY_S)
    queue.close()


def _describe_step(metrics: Mapping[str, Any], total_steps: int) -> str:
    parts = [
        f"step {metrics['step']}/{total_steps}",
        f"epoch {metrics['epoch']}",
        "loss none" if metrics["loss"] is None else f"loss {metrics['loss']:.4f}",
        f"lr {metrics['lr']:.2e}",
        f"grad norm {metrics['grad_norm']:.3g}",
        f"{metrics['tokens_per_s']:,.0f} tokens/s",
        f"fill {metrics['fill']:.1%}",
        f"data wait {metrics['data_wait_s']:.2f}s",
    ]
    if "reward" in metrics:  # GRPO's loss says nothing of its progress
        parts.insert(3, f"reward {metrics['reward']:.3g}")
    return "  ".join(parts)


def _show_evaluation(metrics: Mapping[str, Any]) -> None:
    """Show the results of the evaluations that a step's metrics have, if any."""
    if "initial_eval_loss" in metrics:
        notice(f"before step 1  eval loss {metrics['initial_eval_loss']:.4f}")
    if "eval_loss" in metrics:
        if "eval_reward_accuracy" in metrics:
            quality = f"reward accuracy {metrics['eval_reward_accuracy']:.1%}"
        else:
            quality = f"perplexity {metrics['eval_perplexity']:.2f}"
        notice(f"step {metrics['step']}  eval loss {metrics['eval_loss']:.4f}  {quality}")
    for sample in metrics.get("eval_samples", ()):
        notice(f"  {sample['prompt'][-_SHOWN_PROMPT_CHARACTERS:]!r} → {sample['completion']!r}")
