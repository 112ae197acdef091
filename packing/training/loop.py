"""The training loop. Every rank runs it, and all take the same branches."""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.run_folder import MetricsLog
from packing.checkpoint.tensor_store import TensorStore, restore, restore_reference, training_tensors
from packing.core.errors import PackingError, StepDown
from packing.engine.build import Blueprint, WholeModel, build
from packing.engine.engine import StepResult, TrainStep
from packing.engine.hardware import hardware_notices
from packing.engine.parallel import ParallelLayout
from packing.engine.settings import StepSettings
from packing.engine.warm_up import warm_up
from packing.exporting.model_folder import pretrained_files
from packing.model.failures import is_out_of_gpu_memory
from packing.model.packed import router_coefficient
from packing.planner.tuning import Tuning, tune
from packing.storage.outages import PROCESS
from packing.stream.batching.steps import RankStep, StepInfo
from packing.stream.spec import StreamSpec
from packing.training.callbacks import CALLBACKS, TrainerState
from packing.training.context import COLLECTIVE_TIMEOUT, Finished, Ready, StepDone, WorkerContext
from packing.training.job import History, Job
from packing.training.metrics import evaluation_metrics, peak_flops, step_metrics
from packing.training.network import bus_bandwidth, describe_network, first_on_each_node, from_all_ranks
from packing.training.precision import Precision, choose_precision
from packing.training.saver import Saver
from packing.training.schedule import has_finished, limit_reached

OUT_OF_MEMORY = (
    "Out of GPU memory. Any of these takes less: train.activation_checkpointing=true; train.sharding=fsdp with more "
    "train.workers; a lower train.forward_tokens or data.seq_len; a higher train.sequence_parallel; "
    "model.lora.rank=16. `packing plan` says what fits."
)


class _Signals(NamedTuple):
    """Each is true on every rank if it was on any."""

    stop: bool
    save: bool
    saving: bool  # the last checkpoint is still being written
    recompiled: bool


def run(job: Job, context: WorkerContext, device: torch.device) -> None:
    PROCESS.in_job, PROCESS.heartbeat = True, context.heartbeat
    PROCESS.tell = lambda text: context.log(f"Warning: {text}")
    resumed = _newest_intact(job, context)
    if resumed is None and job.config.run.branch_from and job.parent is None:
        raise PackingError(f"Every checkpoint in {job.folder} is damaged. The same command will now branch again.")
    if not (resumed and has_finished(job.config.train, resumed)):
        _train_to_the_end(job, context, device, resumed)
    context.emit(Finished())


def _train_to_the_end(job: Job, context: WorkerContext, device: torch.device, resumed: Checkpoint | None) -> None:
    origin = resumed or job.parent
    whole_model = WholeModel(job, context.log, origin, device)
    lower_limit = None
    try:
        precision = _agree_on_precision(job, context, device, origin, whole_model)
        for line in hardware_notices(device, precision.dtype):
            context.log(line)
        blueprint = Blueprint.of_job(job, job.model.new_tokens)
        asked = StepSettings.of(job.config, job.spec.remarks.shared, job.images)
        tuning = tune(blueprint, asked, precision.name, device, context.log, job.memory_limit)
        lower_limit = tuning.lower_limit
        Trainer(job, context, device, resumed, tuning, precision, whole_model).run()
    except Exception as error:
        if not is_out_of_gpu_memory(error):
            raise
        raise (StepDown(lower_limit) if lower_limit else PackingError(OUT_OF_MEMORY)) from None


def _agree_on_precision(
    job: Job, context: WorkerContext, device: torch.device, origin: Checkpoint | None, whole_model: WholeModel
) -> Precision:
    """The first rank checks the model, unless the run has done so before, and tells the others."""
    verdict = origin.record["model"].get("bfloat16_usable") if origin else None
    if dist.get_rank() == 0:
        verdict = choose_precision(job.config, device, whole_model.peek, context.log, verdict).bfloat16_usable
        torch.cuda.empty_cache()  # the planner goes by the memory that is free
    return Precision.of(job.config, device, from_all_ranks(verdict)[0])


class Trainer:
    def __init__(
        self,
        job: Job,
        context: WorkerContext,
        device: torch.device,
        resumed: Checkpoint | None,
        tuning: Tuning,
        precision: Precision,
        whole_model: WholeModel,
    ) -> None:
        """`resumed` is the run's own checkpoint, if it has one."""
        self.job, self.context, self.precision = job, context, precision
        config, origin, first, log = job.config, resumed or job.parent, dist.get_rank() == 0, context.log
        settings, dtype = tuning.settings, precision.dtype
        cursor, layout = job.cursor_of(resumed), ParallelLayout.of(settings, device)

        for group in layout.groups():  # they do not take the default group's
            group.set_timeout(COLLECTIVE_TIMEOUT)

        nodes = from_all_ranks(context.node_id)
        downloading = nullcontext if os.path.isabs(job.model.source.name) else lambda: first_on_each_node(nodes)
        with downloading():
            self.routed = routed = bool(router_coefficient(job.model.source.load_config()))

        def stream(share: bool) -> Iterator[RankStep]:
            return context.steps(job.spec, cursor, config.train.epoch_limit, settings.batching(share, routed), layout)

        early = None if settings.wants_sharing else stream(False)  # else it waits for the model's check

        built = build(job, settings, layout, device, dtype, whole_model, downloading)
        self.model, self.fresh_tokens = built.packed.model, built.fresh_tokens
        log(f"Workers: {layout.ranks} on {device.type}, computing in {precision.name}")
        for line in settings.idle_notices(layout.ranks):
            log(line)
        if len(set(nodes)) > 1 and (bandwidth := bus_bandwidth(device)):
            peak, flops = config.train.peak_flops or peak_flops(device), job.cost.of_step(1, 0, bool(config.model.lora))
            log("\n".join(describe_network(self.model, settings, nodes, bandwidth, peak and flops / peak)))
        self.step = TrainStep(settings, built.packed, layout, device, dtype, context.heartbeat, log)
        log(f"Attention: {self.step.prepared.backend}")
        log("\n".join([f"Isolation: {self.step.prepared.way}", *self.step.prepared.warnings]))
        log(f"Isolation check passed: {self.step.prepared.isolation}")
        if job.images:
            log(f"Images: model.vision_tower={config.model.vision_tower} model.projector={config.model.projector}")
        self.steps = early or stream(self.step.sharing)
        if settings.wants_sharing:
            log(f"Prefix sharing: {'on' if self.step.sharing else f'off, since {self.step.unshared}'}.")
        if origin:
            store = TensorStore(origin.folder, context.heartbeat)
            restore(self.model, self.step.optimizer, store, bool(config.model.lora))
            if self.step.reference:
                restore_reference(self.step.reference, store if resumed else None)
            log(f"Resuming after step {cursor.step:,}, from {origin.folder}")
        warm_up(self.step, trial=tuning.lower_limit is not None)
        if (compiler := self.step.compiler) and not compiler.failure:
            log(f"Compiled {compiler.graphs} graphs: for each kind of layer, and for the loss.")

        history = History.from_json(resumed.record["history"]) if resumed else History()
        self.state = TrainerState(job, context, self.step, cursor, history)
        self.callbacks = [each(self.state) for each in CALLBACKS]
        files = pretrained_files(self.model, job.model.processor_files) | job.model.tokenizer_files if first else {}
        earlier = origin.folder.parent.parent if origin else job.folder
        self.metrics_log = MetricsLog(job.folder, earlier, cursor.step, job.confirm_lease, log) if first else None
        secure = self.metrics_log.secure if self.metrics_log else lambda: None
        self.saver = Saver(job, files, context, device, secure, functools.partial(self._call, "on_save"))
        self.first_step, self.saver.saved_step, self.saved_at = cursor.step + 1, cursor.step, time.monotonic()

    def run(self) -> None:
        train = self.job.config.train
        self.context.emit(Ready())
        initial = self._initial_evaluation()
        began = time.monotonic()
        while work := self._next():
            metrics, signals = self._train(work, began)
            metrics, initial = metrics | initial, {}
            done, stopping = limit_reached(train, work.info.cursor), signals.stop
            if self.job.evaluation and (done or (train.eval_every and work.info.number % train.eval_every == 0)):
                with self._saving_on_bad_data(metrics):
                    metrics |= self._evaluate(self.job.evaluation)
                self._call("on_evaluate", metrics)
                stopping |= self._agree() or bool(limit_reached(train, work.info.cursor, self.state.history.stale))
            self._call("on_step", metrics)
            self._log(metrics)
            self._refuse_to_diverge()
            if not signals.saving:
                self.saver.finish()
            stopping |= bool(train.callbacks) and self._agree()
            self._save_if_due(
                work.info, not self.state.history.skipped_in_a_row, bool(done or stopping or signals.save)
            )
            if done or stopping:
                return self._end()
            began = time.monotonic()
        raise RuntimeError(f"The stream ended after step {self.state.cursor.step:,}, before any limit was reached.")

    def _initial_evaluation(self) -> dict[str, Any]:
        if not (self.job.evaluation and self.job.config.train.eval_on_start and self.state.cursor.step == 0):
            return {}
        return {f"initial_{name}": each for name, each in self._evaluate(self.job.evaluation).items()}

    def _agree(self) -> bool:
        """Whether a callback has asked to stop, or has failed, on any rank."""
        stops, failures = zip(*from_all_ranks((self.state.stop, self.state.failure)), strict=True)
        self.state.failure = next(filter(None, failures), None)
        return any(stops) or bool(self.state.failure)

    def _end(self) -> None:
        self.saver.finish(last=True)
        self._close_log()
        self._call("on_end")
        self._agree()
        if self.state.failure:
            raise PackingError(f"{self.state.failure}Step {self.state.cursor.step:,} has been saved.")

    def _next(self) -> RankStep | None:
        with self._saving_on_bad_data():
            return next(self.steps, None)

    @contextmanager
    def _saving_on_bad_data(self, unlogged: dict[str, Any] | None = None) -> Iterator[None]:
        """The feeder gives every rank the error in place of the same step, so they can still save together."""
        try:
            yield
        except PackingError as error:
            if unlogged:
                self._call("on_step", unlogged)
                self._log(unlogged)
            step = self.state.cursor.step
            self.saver.finish()
            if step > self.saver.saved_step:
                self._save()
            self.saver.finish(last=True)
            self._close_log()
            if step >= self.first_step:
                error.args = (f"{error} Step {step:,} has been saved.",)
            raise

    def _train(self, work: RankStep, began: float) -> tuple[dict[str, Any], _Signals]:
        info, state, waited = work.info, self.state, time.monotonic() - began
        result = self.step(work, self.job.schedule.rate(state.cursor), self._signals, self._is_spike)
        metrics = step_metrics(self.job, state.cursor, work, result, self.step.device, waited, time.monotonic() - began)
        state.cursor, signals = info.cursor, _Signals(*result.signals)
        metrics |= self._count_skips(work, result) | ({"first": True} if info.number == self.first_step else {})
        if signals.recompiled:  # or fell back to eager. The first rank tells of it, whichever did.
            reason = next(filter(None, from_all_ranks(self.recompile)))
            self.context.log(f"Warning: step {info.number:,} had to compile again: {reason}")
        return metrics, signals

    def _signals(self) -> list[bool]:
        every, context = self.job.config.run.checkpoint_every_s, self.context
        overdue = every is not None and time.monotonic() - self.saved_at >= every and not self.saver.busy
        self.recompile = self.step.compiler.recompiled() if self.step.compiler else None
        stop, save = context.wants_stop() or self.state.stop, context.wants_checkpoint() or overdue
        return list(_Signals(stop, save, self.saver.busy, bool(self.recompile)))

    def _is_spike(self, result: StepResult) -> bool:
        deviations, spikes = self.job.config.train.skip_spikes, self.state.history.spikes
        return bool(
            deviations and result.loss is not None and spikes.is_spike(result.loss, result.grad_norm, deviations)
        )

    def _count_skips(self, work: RankStep, result: StepResult) -> dict[str, Any]:
        past, train, spike = self.state.history, self.job.config.train, result.finite and self._is_spike(result)
        if train.skip_spikes and result.finite and result.loss is not None:
            past = replace(
                past, spikes=past.spikes.after(result.loss, result.grad_norm, spike, train.max_skipped_steps)
            )
        past = replace(past, skipped_in_a_row=0 if result.finite else past.skipped_in_a_row + 1)
        if result.finite and not spike:
            self.state.history = past
            return {"skipped_steps": past.skipped}
        self.state.history, why = replace(past, skipped=past.skipped + 1), "is a spike" if spike else "is not finite"
        gathered = from_all_ranks([origin for packs in work.micro_batches for origin in packs.origins.tolist()])
        origins = [self.job.spec.name_origin(*origin) for origin in sorted(set().union(*gathered))]
        shown = "; ".join(f"{each['source']} {each['file']} row {each['row']}" for each in origins[:3])
        self.context.log(f"Warning: step {work.info.number:,} {why}, and is skipped. Its rows include {shown}.")
        return {"skipped_steps": past.skipped + 1, "skipped": True, "origins": origins}

    def _refuse_to_diverge(self) -> None:
        most = self.job.config.train.max_skipped_steps
        if self.state.history.skipped_in_a_row >= most:
            self.saver.finish()
            self._close_log()
            raise PackingError(
                f"{most} steps in a row, up to step {self.state.cursor.step:,}, had a loss or gradient "
                "that is not finite (train.max_skipped_steps). None changed a weight, and the checkpoints are "
                "intact. Their rows are in metrics.jsonl. Try a lower train.lr, or train.unpacked_steps."
            )

    def _evaluate(self, spec: StreamSpec) -> dict[str, Any]:
        steps = self.context.steps(
            spec, spec.start(), 1, self.step.settings.batching(self.step.sharing, self.routed), self.step.layout
        )
        with closing(steps):
            return evaluation_metrics(spec, self.step.evaluate(steps, len(spec.names)))

    def _log(self, metrics: dict[str, Any]) -> None:
        if self.metrics_log:
            self.metrics_log.append(metrics)
        self.context.emit(StepDone(metrics))

    def _close_log(self) -> None:
        if self.metrics_log:
            self.metrics_log.secure(whole=True)

    def _save_if_due(self, info: StepInfo, finite: bool, wanted: bool) -> None:
        settings, state = self.job.config.run, self.state
        snapshot = settings.export_every and settings.export_every.name_at(info.number, info.epoch, info.ends_epoch)
        best = settings.keep_best and state.history.best_step == info.number
        due = any(every and info.number % every == 0 for every in (settings.checkpoint_every, settings.keep_every))
        if wanted or snapshot or best or (finite and due):
            self._save(snapshot or None)

    def _save(self, snapshot: str | None = None) -> None:
        tensors = training_tensors(self.model, self.step.optimizer, bool(self.job.config.model.lora))
        tensors |= self.step.reference.tensors() if self.step.reference else {}
        record = self.job.record(
            self.state.cursor, self.state.history, self.fresh_tokens, self.precision.bfloat16_usable
        )
        self.saver.start(tensors, record, snapshot)
        self.saved_at = time.monotonic()

    def _call(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*arguments)


def _newest_intact(job: Job, context: WorkerContext) -> Checkpoint | None:
    """Each rank checks some of a candidate's files."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    candidates: list[Any] = [checkpoints.saved(job.folder) if rank == 0 else None]
    dist.broadcast_object_list(candidates)
    for checkpoint in candidates[0]:
        faults = from_all_ranks(checkpoint.fault(slice(rank, None, ranks), context.heartbeat))
        if rank == 0:
            (checkpoint.folder / checkpoints.DAMAGED).delete()  # it may have been repaired
        if not any(faults):
            return checkpoint
        if rank == 0:
            context.log(checkpoint.set_aside(next(filter(None, faults))))
    return None
