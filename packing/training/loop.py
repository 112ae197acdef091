"""The training loop. Every rank runs it, and all take the same branches."""

import functools
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.limits import epochs_done, limit_reached
from packing.checkpoint.metrics_log import MetricsLog
from packing.config.intervals import Epochs, name_interval_end
from packing.core.errors import PackingError
from packing.engine.phases import phase
from packing.engine.results import StepResult
from packing.model.agreement import gather_from_ranks
from packing.model.failures import is_out_of_gpu_memory
from packing.reports.summaries import describe_origin
from packing.storage.retries import report_outages_to, trust_all_stores
from packing.stream.batching.steps import RankStep, StepInfo
from packing.training.callbacks.builtin import (
    BestEvaluation,
    CompiledGraphs,
    ReportCheckpoints,
    TrainerState,
    WorkerCallback,
)
from packing.training.callbacks.samples import Samples
from packing.training.callbacks.speed import Profile, SpeedReport
from packing.training.callbacks.user import UserCallbacks
from packing.training.job.job import Job
from packing.training.worker.context import Finished, Ready, StepDone, WorkerContext
from packing.training.worker.evaluation import evaluate
from packing.training.worker.metrics import step_metrics
from packing.training.worker.saver import Saver
from packing.training.worker.setup import ReadyWorker, WorkerSetup, find_intact_checkpoint

CALLBACKS: list[type[WorkerCallback]] = [
    BestEvaluation,
    Samples,
    CompiledGraphs,
    SpeedReport,  # before `Profile`, which says whether the next step is profiled
    Profile,
    ReportCheckpoints,
    UserCallbacks,
]

Metrics = dict[str, Any]


class _Signals(NamedTuple):
    """Flags that travel with a step's loss. Each is true on every rank if it was on any."""

    stop: bool
    save: bool
    still_saving: bool  # the last checkpoint is still being written
    recompiled: bool  # or has fallen back to eager mode


def run(job: Job, context: WorkerContext, device: torch.device) -> None:
    """What each worker runs: go on from the newest intact checkpoint, until a limit or a stop."""
    trust_all_stores()
    report_outages_to(lambda text: context.log(f"Warning: {text}"), context.heartbeat)
    resumed = find_intact_checkpoint(job, context)
    if resumed is None and job.config.run.branch_from and job.parent is None:
        raise PackingError(f"Every checkpoint in {job.folder} is damaged. The same command will now branch again.")

    if not (resumed and job.has_finished(resumed)):
        setup = WorkerSetup(job, context, device, resumed)
        try:
            Trainer(job, context, setup.start(), resumed).run()
        except Exception as error:
            if not is_out_of_gpu_memory(error):
                raise
            raise setup.explain_out_of_memory() from None
    context.emit(Finished())


class Trainer:
    def __init__(self, job: Job, context: WorkerContext, worker: ReadyWorker, resumed: Checkpoint | None) -> None:
        """`resumed` is the run's own checkpoint, if it has one."""
        self.job = job
        self.context = context
        self.worker = worker
        self.engine = worker.engine
        cursor = job.cursor_of(resumed)
        history, why_anew = job.history_of(resumed)
        if why_anew:
            context.log(why_anew)
        self.state = TrainerState(job, context, self.engine, cursor, history, worker.planned)
        self.callbacks = [callback(self.state) for callback in CALLBACKS]
        self.cursor_before_step = cursor
        self.first_step = cursor.step + 1
        self.recompile_reason: str | None = None

        # Only the first rank writes the metrics, and the files that a checkpoint has beside its tensors.
        self.metrics_log = None
        model_files = {}
        if self.engine.layout.rank == 0:
            model_files = worker.mirror.files | job.model.processor_files | job.model.tokenizer_files
            origin = resumed or job.parent
            earlier_run = origin.folder.parent.parent if origin else job.folder
            self.metrics_log = MetricsLog(job.folder, earlier_run, cursor.step, job.confirm_lease, context.log)
        secure_metrics = self.metrics_log.secure if self.metrics_log else lambda: None
        on_save = functools.partial(self._notify, "on_save")
        self.saver = Saver(job, model_files, context, self.engine.device, secure_metrics, on_save)
        self.saver.saved_step = cursor.step
        self.saved_at = time.monotonic()

    def run(self) -> None:
        train = self.job.config.train
        self.context.emit(Ready())
        initial_metrics = self._evaluate_before_training()
        self.context.log("Training...")
        while True:
            began = time.monotonic()
            work = self._next_step()
            metrics, signals = self._train_step(work, began)
            metrics |= initial_metrics
            initial_metrics = {}

            step = work.info
            finished = bool(limit_reached(train, step.cursor))
            stopping = signals.stop
            if self.job.evaluation and (finished or self._interval_end(train.eval_every)):
                with self._saving_on_bad_data(metrics):
                    metrics |= self._evaluate()
                self._notify("on_evaluate", metrics)
                stopping |= self._any_callback_stops()
                stopping |= bool(limit_reached(train, step.cursor, self.state.history.stale))

            self._log(metrics)
            self._refuse_to_diverge()
            if not signals.still_saving:
                self.saver.finish()
            if train.callbacks:
                stopping |= self._any_callback_stops()
            self._save_if_due(step, wanted=finished or stopping or signals.save)
            if finished or stopping:
                self._end()
                return

    def _next_step(self) -> RankStep:
        with phase("waiting for data"), self._saving_on_bad_data():
            work = next(self.worker.steps, None)
            if work is None:  # as for a branch that drops all that its parent had left of the last epoch
                raise PackingError(
                    f"No row is left to train on after step {self.state.cursor.step:,}: the rest have been trained on, "
                    "or keep no target. Raise train.epochs, or the sources' max_epochs."
                )
        return work

    def _train_step(self, work: RankStep, began: float) -> tuple[Metrics, _Signals]:
        """`began` is when the wait for `work` began."""
        data_wait_s = time.monotonic() - began
        step = work.info
        before = self.state.cursor
        self.cursor_before_step = before

        result = self.engine.forward_backward(work, self.worker.objective, self._local_signals)
        is_spike = self._is_spike(result)
        if step.target_tokens and result.finite and not is_spike:
            self.engine.optim_step(self.job.schedule.rate(before))
        else:
            self.engine.zero_grad()

        step_s = time.monotonic() - began
        metrics = step_metrics(
            self.job, before, work, result, self.engine.device, data_wait_s=data_wait_s, step_s=step_s
        )
        self.state.cursor = step.cursor
        self._update_history(result, is_spike)
        metrics["skipped_steps"] = self.state.history.skipped
        if is_spike or not result.finite:
            metrics |= self._report_skipped(work, "is a spike" if is_spike else "is not finite")
        if step.number == self.first_step:
            metrics["first"] = True

        signals = _Signals(*result.signals)
        if signals.recompiled:  # the first rank tells of it, whichever rank it was
            reason = next(filter(None, gather_from_ranks(self.recompile_reason)))
            self.context.log(f"Warning: step {step.number:,} had to compile again: {reason}")
        return metrics, signals

    def _local_signals(self) -> list[bool]:
        interval_s = self.job.config.run.checkpoint_every_s
        overdue = interval_s is not None and time.monotonic() - self.saved_at >= interval_s and not self.saver.busy
        overdue = overdue and not self.state.history.skipped_in_a_row  # as with the periodic saves
        self.recompile_reason = self.engine.compiler.recompiled() if self.engine.compiler else None
        signals = _Signals(
            stop=self.context.wants_stop() or self.state.stop,
            save=self.context.wants_checkpoint() or overdue,
            still_saving=self.saver.busy,
            recompiled=bool(self.recompile_reason),
        )
        return list(signals)

    def _is_spike(self, result: StepResult) -> bool:
        deviations = self.job.config.train.skip_spikes
        if not deviations or result.loss is None or not result.finite:
            return False
        return bool(self.state.history.spikes.is_spike(result.loss, result.grad_norm, deviations))

    def _update_history(self, result: StepResult, is_spike: bool) -> None:
        train = self.job.config.train
        history = self.state.history
        if train.skip_spikes and result.finite and result.loss is not None:
            spikes = history.spikes.after(result.loss, result.grad_norm, is_spike, train.max_skipped_steps)
            history = replace(history, spikes=spikes)
        if is_spike or not result.finite:
            history = replace(history, skipped=history.skipped + 1)
        self.state.history = replace(history, skipped_in_a_row=0 if result.finite else history.skipped_in_a_row + 1)

    def _report_skipped(self, work: RankStep, reason: str) -> Metrics:
        """Warn of a skipped step, and return the metrics that name its rows."""
        local_origins = [origin for packs in work.micro_batches for origin in packs.origins.tolist()]
        all_origins = sorted(set().union(*gather_from_ranks(local_origins)))
        rows = [self.job.spec.name_origin(*origin) for origin in all_origins]
        shown = "; ".join(describe_origin(row) for row in rows[:3])
        self.context.log(f"Warning: step {work.info.number:,} {reason}, and is skipped. Its rows include {shown}.")
        return {"skipped": True, "origins": rows}

    def _refuse_to_diverge(self) -> None:
        limit = self.job.config.train.max_skipped_steps
        if self.state.history.skipped_in_a_row < limit:
            return
        self.saver.finish()
        self._close_log()
        raise PackingError(
            f"{limit} steps in a row, up to step {self.state.cursor.step:,}, had a loss or gradient "
            "that is not finite (train.max_skipped_steps). None changed a weight, and the checkpoints are "
            "intact. Their rows are in metrics.jsonl. Try a lower train.lr, or train.unpacked_steps."
        )

    def _evaluate(self) -> Metrics:
        spec = self.job.evaluation
        assert spec
        step = self.state.cursor.step
        self.context.log(f"Evaluating at step {step:,}..." if step else "Evaluating before training...")
        steps = self.context.steps(spec, spec.start(), 1, self.worker.batching, self.engine.layout)
        with phase("evaluation"), closing(steps):
            return evaluate(self.engine, self.worker.objective, steps, spec.names)

    def _evaluate_before_training(self) -> Metrics:
        if not (self.job.evaluation and self.job.config.train.eval_on_start and self.state.cursor.step == 0):
            return {}
        return {f"initial_{name}": value for name, value in self._evaluate().items()}

    def _save_if_due(self, step: StepInfo, wanted: bool) -> None:
        run = self.job.config.run
        history = self.state.history
        snapshot = self._interval_end(run.export_every)
        is_best = run.keep_best and history.best_step == step.number
        is_periodic = self._interval_end(run.checkpoint_every) or self._interval_end(run.keep_every)
        # While steps are not finite, periodic saves would push the last good checkpoints out.
        if wanted or snapshot or is_best or (is_periodic and not history.skipped_in_a_row):
            self._save(snapshot)

    def _interval_end(self, every: int | Epochs | None) -> str | None:
        """Name the point that the last step has reached, if one of these intervals ends there."""
        cursor = self.state.cursor
        epochs_before = epochs_done(self.cursor_before_step)
        return name_interval_end(every, step=cursor.step, epochs_before=epochs_before, epochs_after=epochs_done(cursor))

    def _save(self, snapshot: str | None = None) -> None:
        """Start a checkpoint. `snapshot` names a folder to export it to as well."""
        tensors = self.engine.state_tensors(adapter_only=bool(self.job.config.model.lora))
        tensors |= self.worker.mirror.tensors
        record = self.job.record(
            self.state.cursor, self.state.history, self.worker.fresh_tokens, self.worker.precision.bfloat16_usable
        )
        is_kept = bool(self._interval_end(self.job.config.run.keep_every))
        with phase("checkpoint"):
            self.saver.start(tensors, record, snapshot, is_kept)
        self.saved_at = time.monotonic()

    @contextmanager
    def _saving_on_bad_data(self, unlogged_metrics: Metrics | None = None) -> Iterator[None]:
        """Save the last step before an error in the data ends the run.

        The feeder gives every rank the error in place of the same step, so they can still save together.
        """
        try:
            yield
        except PackingError as error:
            if unlogged_metrics:
                self._log(unlogged_metrics)
            step = self.state.cursor.step
            self.saver.finish()
            if step > self.saver.saved_step:
                self._save()
            self.saver.finish(last=True)
            self._close_log()
            if step >= self.first_step:
                error.args = (f"{error} Step {step:,} has been saved.",)
            raise

    def _end(self) -> None:
        self.context.log("Saving the last checkpoint...")
        self.saver.finish(last=True)
        self._close_log()
        self._notify("on_end")
        self._any_callback_stops()  # to learn of a failure in `on_end`
        if self.state.failure:
            raise PackingError(f"{self.state.failure}Step {self.state.cursor.step:,} has been saved.")

    def _any_callback_stops(self) -> bool:
        """Return whether a callback has asked to stop, or has failed, on any rank. This is a collective."""
        stops, failures = zip(*gather_from_ranks((self.state.stop, self.state.failure)), strict=True)
        self.state.failure = next(filter(None, failures), None)
        return any(stops) or bool(self.state.failure)

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*arguments)

    def _log(self, metrics: Metrics) -> None:
        """Let the callbacks add to a step's metrics, write them, and send them to the driver."""
        self._notify("on_step", metrics)
        if self.metrics_log:
            self.metrics_log.append(metrics)
        self.context.emit(StepDone(metrics))

    def _close_log(self) -> None:
        if self.metrics_log:
            self.metrics_log.secure(whole=True)
