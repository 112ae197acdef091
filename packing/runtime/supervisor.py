"""Watching a job from the driver: progress, signals, hangs and retries."""

import os
import re
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import ray

from packing.checkpoint.run_folder import LOGS
from packing.core.console import Progress, notice, warn
from packing.core.errors import PackingError, StepDown, brief
from packing.runtime import compat
from packing.runtime.cluster import Placement, this_node
from packing.runtime.compat import launch_failures
from packing.runtime.train_job import start_event_queue, start_fit
from packing.runtime.visibility import Needed, Visibility, data_paths, marked
from packing.storage.location import log_failure
from packing.training.callbacks import Callback
from packing.training.context import Failed, Finished, Log, Placed, Ready, Saved, StepDone
from packing.training.job import Job

_ABORT_WAIT_S, _PROBE_AFTER_S = 10, 30
_FIRST_LOOK_S, _LOOK_EVERY_S, _TELL_EVERY_S = 30, 2, 60


class Supervisor:
    def __init__(self, job: Job, placement: Placement, entry: str, callbacks: Sequence[Callback] = ()) -> None:
        self.job, self.placement, self.entry, self.callbacks = job, placement, entry, callbacks
        self.logs = job.folder / LOGS
        self.failed: list[Failed] = []  # in this attempt, in the order of their arrival
        self.results: list[Any] = []  # events that are the entry's own
        self.node = this_node()
        self.signal: int | None = None  # that asked the run to stop
        self.placed = self.ready = self.stepping = self.finished = False
        self.failures = 0  # since the last checkpoint
        self.logged: set[str] = set()

    def run(self) -> None:
        """Returns once the workers have reached a limit, or have saved after a signal."""
        with self._catching_signals(), Progress() as progress, marked(self.job.folder, "run.dir") as needed:
            visibility = Visibility(needed + _shared_paths(self.job))
            visibility.check(_FIRST_LOOK_S)
            while cause := self._attempt_until_it_fits(progress, visibility):
                self.failures += 1
                most = self.job.config.run.max_failures
                if self.signal:
                    raise PackingError(f"The run failed while it was stopping, and keeps its last checkpoint: {cause}")
                if self.failures > most:
                    raise PackingError(
                        f"Training failed more than run.max_failures={most} times with no new checkpoint: {cause}"
                    )
                warn(
                    f"Training failed ({self.failures} of {most} allowed), and returns to its last checkpoint: {cause}"
                )

    def _attempt_until_it_fits(self, progress: Progress, visibility: Visibility) -> str | None:
        """Each step down is to lighter settings, so they end, and none counts as a failure."""
        while True:
            try:
                return self._attempt(progress, visibility)
            except StepDown as error:
                if self.signal:
                    return "it ran out of GPU memory"
                warn(str(error))
                self.job = replace(self.job, memory_limit=error.limit)

    def _attempt(self, progress: Progress, visibility: Visibility) -> str | None:
        """Why it failed, if it did."""
        self.placed, self.ready, self.stepping, self.failed = False, False, False, []
        queue = start_event_queue(self.node)
        fit = start_fit(self.job, self.placement, self.node, queue, self.entry)
        moved_at, limit = time.monotonic(), self.job.config.run.stall_timeout_s
        first_limit = max(limit, self.job.config.run.wait_for_nodes_s)  # the tokenizer actors may need a new node
        began = looked_at = told_at = probed_at = moved_at
        try:
            while True:
                over = bool(wait([fit], timeout=0.1).done)
                events, moved = ray.get(queue.collect.remote(self.signal is not None))
                for event in events:
                    self._handle(event, progress)
                if over:
                    return None if self.finished else self._cause(fit.exception())
                if time.monotonic() - looked_at > _LOOK_EVERY_S:
                    visibility.check()
                    looked_at = time.monotonic()
                    if not self.placed and (told_at == began or looked_at - told_at > _TELL_EVERY_S):
                        told_at = looked_at if self._tell_of_waiting() else told_at
                    if not self.placed and looked_at - began > self.job.config.run.wait_for_nodes_s:
                        raise PackingError(
                            f"After run.wait_for_nodes_s there is no room for {self.placement}.{launch_failures()}"
                        )
                if self.ready and time.monotonic() - max(moved_at, probed_at) > _PROBE_AFTER_S:
                    probed_at = time.monotonic()
                    threading.Thread(target=_probe_storage, args=(self.job,), daemon=True).start()
                if moved or not self.ready:
                    moved_at = time.monotonic()
                elif time.monotonic() - moved_at > (limit if self.stepping else first_limit):
                    return f"no worker has made progress for run.stall_timeout_s={limit:g}, so one of them hangs"
        except ray.exceptions.RayActorError as error:
            return self._cause(error)
        finally:
            self.ready = False
            _abort(fit, queue)

    def _cause(self, error: Any) -> str:
        """In a line that names the log. A worker's death makes the others fail too, so their errors come second."""
        texts = [str(each).strip() for each in getattr(error, "worker_failures", {}).values()] or [str(error)]
        deaths = [text for text in texts if re.search("actor (has )?died|unavailable|is dead", text)]
        causes = [each for each in self.failed if not re.search("gloo|NCCL|ActorDied|ActorUnavailable", each.summary)]
        if causes or (self.failed and not deaths):
            summary = (causes or self.failed)[0].summary
        elif deaths:
            actors = {"_Feeder": "the feeder", "TrainWorker": "a training worker", "": "an actor"}
            summary = f"{next(name for key, name in actors.items() if key in deaths[0])} died, or its node did."
        else:
            summary = brief(Exception(texts[0].splitlines()[-1]))
        parts = [*(each.traceback for each in self.failed), "From Ray:", *texts, *_stderr_of_workers()]
        return summary + log_failure(self.logs, "\n\n".join(parts))

    def _tell_of_waiting(self) -> bool:
        """Say what for, unless the nodes are there and the workers are merely starting."""
        total, kind = ray.cluster_resources(), "GPU" if self.placement.gpu else "CPU"
        if total.get(kind, 0) >= self.placement.least * (1 if self.placement.gpu else self.placement.cpus):
            return False
        held = f"{total.get('GPU', 0):g} GPUs and {total.get('CPU', 0):g} CPUs"
        notice(f"Waiting for {self.placement}. The cluster has {held} so far.{launch_failures()}")
        return True

    def _handle(self, event: Any, progress: Progress) -> None:
        if isinstance(event, Failed):
            self.failed.append(event)
            if refusal := event.refusal:  # the other ranks' errors will only be echoes of this one
                where = log_failure(self.logs, event.traceback) if event.has_cause else ""
                raise refusal if isinstance(refusal, StepDown) or not where else PackingError(f"{refusal}{where}")
        elif isinstance(event, Log) and event.text not in self.logged:
            self.logged.add(event.text)
            notice(event.text)
        elif isinstance(event, StepDone):
            self.stepping = True
            progress.show(_progress_line(event.metrics), event.metrics["step"] / self.job.schedule.steps)
            if "initial_eval_loss" in event.metrics:
                notice(f"before step 1  eval loss {event.metrics['initial_eval_loss']:.4f}")
            if "eval_loss" in (record := event.metrics):
                pairs = "eval_reward_accuracy" in record
                more = "reward accuracy {eval_reward_accuracy:.1%}" if pairs else "perplexity {eval_perplexity:.2f}"
                notice(("step {step}  eval loss {eval_loss:.4f}  " + more).format(**record))
            for sample in record.get("eval_samples", ()):
                notice(f"  {sample['prompt'][-200:]!r} → {sample['completion']!r}")
            for callback in self.callbacks:
                callback.on_step(record)
        elif isinstance(event, Saved):
            self.failures = 0
        elif not isinstance(event, Log | Placed | Ready | Finished):
            self.results.append(event)
        self.placed |= isinstance(event, Placed)
        self.ready |= isinstance(event, Ready)
        self.finished |= isinstance(event, Finished)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def caught(number: int, _frame: Any) -> None:
            if not self.ready or (self.signal and number == signal.SIGINT):  # nothing to save, or no patience
                raise KeyboardInterrupt
            if not self.signal:
                notice("Stopping: finishing the step and saving. Press Ctrl-C again to exit at once.")
            self.signal = number

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, caught))
            yield


def _shared_paths(job: Job) -> list[Needed]:
    name = job.model.source.name
    model = [Needed(name, f"the model folder {name}", "Copy it to that path on every node, or name a hub model")]
    return data_paths(job.spec) + model * os.path.isabs(name)


def _abort(fit: Future[Any], queue: Any) -> None:
    """Leave no worker behind, to go on writing to the run's folder."""
    deadline = time.monotonic() + _ABORT_WAIT_S
    with suppress(ray.exceptions.RayError):
        while not fit.done() and time.monotonic() < deadline:
            started = ray.get(queue.abort.remote(), timeout=_ABORT_WAIT_S)
            wait([fit], timeout=_ABORT_WAIT_S if started else 0.1)
    ray.kill(queue)


def _probe_storage(job: Job) -> None:
    """The read tasks wait out an outage where nobody hears them. If there is one, this tells the user."""
    places = {source.files[0].stored_at.root: source.files[0].stored_at for source in job.spec.sources}
    for place in (each for each in places.values() if not each.is_local):
        with suppress(OSError), place.open() as file:
            file.read(1)


def _progress_line(record: dict[str, Any]) -> str:
    loss = "none" if record["loss"] is None else f"{record['loss']:.4f}"
    return (
        f"step {record['step']}  epoch {record['epoch']}  loss {loss}  {record['tokens_per_s']:,.0f} tokens/s  "
        f"fill {record['fill']:.1%}  data wait {record['data_wait_s']:.2f}s"
    )


def _stderr_of_workers() -> Iterator[str]:
    """Of this job, on this node. A crash in native code shows only there, and an embedded Ray's logs are deleted."""
    with suppress(OSError):
        for file in sorted(
            (compat.session_folder() / "logs").glob(f"worker-*-{ray.get_runtime_context().get_job_id()}-*.err")
        ):
            lines = [line for line in file.read_text(errors="replace").splitlines() if not line.startswith(":")]
            yield from [f"{file.name}:\n" + "\n".join(lines[-100:])] * bool(lines)
