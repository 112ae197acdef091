"""What a worker does before its first step: choose the precision and the settings, build the engine, and restore it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from packing.checkpoint import folders
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.tensor_store import TensorStore
from packing.core.errors import PackingError, StepDown
from packing.engine.checks.hardware import hardware_notices
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.loading.build import build
from packing.engine.loading.initial_weights import LazyModel
from packing.engine.settings import EngineSettings
from packing.engine.warm_up import warm_up
from packing.exporting.mirror import Mirror, mirror_base
from packing.model.agreement import gather_from_ranks, own_rank
from packing.model.isolation.sharing import DROPOUT_REASON, describe_sharing
from packing.model.packed import router_coefficient
from packing.model.weights.counting import count_parameters
from packing.objectives.base import Objective
from packing.planner.search import Choice
from packing.planner.tuning import Tuning, tune
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import RankStep
from packing.training.job.job import EngineJob, Job
from packing.training.job.reference import with_reference_of_rows
from packing.training.worker.context import CHECKING_ISOLATION, COLLECTIVE_TIMEOUT, DriverLink, WorkerContext
from packing.training.worker.metrics import peak_flops
from packing.training.worker.network import bus_bandwidth, describe_network, first_on_each_node
from packing.training.worker.precision import Precision, choose_precision
from packing.training.worker.settings import engine_settings, initial_weights, objective_of
from packing.training.worker.teacher import start_teacher, teacher_blueprint

OUT_OF_MEMORY = (
    "Out of GPU memory. Any of these takes less: train.activation_checkpointing=true; train.sharding=fsdp with more "
    "train.workers; a lower train.forward_tokens or data.seq_len; a higher train.sequence_parallel; "
    "train.offload=true; model.lora.rank=16. `packing plan` says what fits."
)


@dataclass(frozen=True)
class ReadyWorker:
    """All that the loop needs, at the step where the run goes on."""

    engine: Engine
    objective: Objective
    steps: Iterator[RankStep]
    batching: Batching
    precision: Precision
    fresh_tokens: list[int]
    mirror: Mirror
    planned: Choice | None


class EngineSetup:
    """Every rank makes one, and calls `choose_settings`, `start_engine` and `warm_up`, in that order."""

    # From `choose_settings`.
    precision: Precision
    tuning: Tuning
    layout: ParallelLayout
    has_router_loss: bool
    # From `start_engine`.
    fresh_tokens: list[int]
    mirror: Mirror

    def __init__(self, job: EngineJob, link: DriverLink, device: torch.device, origin: Checkpoint | None) -> None:
        """`origin` is the checkpoint that will be loaded, if that is known."""
        self.job = job
        self.link = link
        self.device = device
        self.origin = origin
        # Once the settings are chosen: the memory to plan for if these run out of it. None: nothing would take less.
        self.lower_memory_limit: float | None = None

    def choose_settings(self, objective: Objective) -> None:
        """Resolve every `auto`, and lay out the ranks."""
        self._lazy_model = LazyModel(initial_weights(self.job, self.origin), self.link.log, self.device)
        self.precision = self._agree_on_precision(self._lazy_model)
        self.tuning = self._tune(self._lazy_model, objective, self.precision)
        self.layout = ParallelLayout.of(self.tuning.settings, self.device)
        for group in self.layout.groups():
            group.set_timeout(COLLECTIVE_TIMEOUT)  # they do not inherit the default group's
        self._nodes = gather_from_ranks(self.link.node_id)
        with self._downloading():
            self.has_router_loss = bool(router_coefficient(self.job.model.source.load_config()))

    def start_engine(self, objective: Objective) -> Engine:
        """Load the model and any teacher, and put them through their checks."""
        job = self.job
        log = self.link.log
        settings = self.tuning.settings
        dtype = self.precision.dtype
        built = build(self._lazy_model, settings, self.layout, self.device, dtype, self._downloading)
        self.fresh_tokens = built.fresh_tokens
        self._describe_workers(built.packed.model, settings, self._nodes, self.precision)
        if objective.trains_without_dropout:
            built.packed.switch_off_dropout()  # before the checks, since dropout rules out some kernels, and sharing
            if job.config.model.lora and job.config.model.lora.dropout:
                log("model.lora.dropout is not applied, since this objective trains without dropout.")
        self.mirror = mirror_base(built, self._lazy_model.weights, log)
        teacher = None
        if job.teacher:
            teacher = start_teacher(job.teacher, settings, self.layout, self.device, dtype, nodes=self._nodes, log=log)
            self.link.heartbeat()
        log(CHECKING_ISOLATION)
        engine = Engine.start(
            built.packed,
            settings,
            self.layout,
            self.device,
            dtype,
            teacher=teacher,
            heartbeat=self.link.heartbeat,
            log=log,
        )
        self._describe_checks(engine)
        return engine

    def warm_up(self, engine: Engine, objective: Objective) -> None:
        if engine.compiler:
            self.link.log("Compiling the layers, which can take minutes...")
        elif self.lower_memory_limit is not None:
            self.link.log("Trying the largest step, to see that it fits in GPU memory...")
        warm_up(engine, objective, trial=self.lower_memory_limit is not None)
        if engine.compiler and not engine.compiler.failure:
            self.link.log(f"Compiled graphs: {engine.compiler.graphs}. Layers of one kind share a graph.")

    def explain_out_of_memory(self) -> PackingError:
        """Return the error to raise in place of an OOM: one that has the workers start again, if that could help."""
        if self.lower_memory_limit:
            return StepDown(self.lower_memory_limit)
        return PackingError(OUT_OF_MEMORY)

    def _downloading(self) -> AbstractContextManager[Any]:
        if os.path.isabs(self.job.model.source.name):
            return nullcontext()
        return first_on_each_node(self._nodes)

    def _agree_on_precision(self, lazy_model: LazyModel) -> Precision:
        """The first rank checks the model, unless the run has done so before, and tells the others."""
        config = self.job.config
        bfloat16_usable = self.origin.record.model.bfloat16_usable if self.origin else None
        if own_rank() == 0:
            chosen = choose_precision(
                config.model.dtype,
                self.device,
                lazy_model.peek,
                self.link.log,
                seq_len=config.data.seq_len,
                from_scratch=config.model.from_scratch,
                bfloat16_usable=bfloat16_usable,
            )
            bfloat16_usable = chosen.bfloat16_usable
            torch.cuda.empty_cache()  # the planner goes by the memory that is free
        precision = Precision.of(config.model.dtype, self.device, gather_from_ranks(bfloat16_usable)[0])
        for line in hardware_notices(self.device, precision.dtype):
            self.link.log(line)
        return precision

    def _tune(self, lazy_model: LazyModel, objective: Objective, precision: Precision) -> Tuning:
        job = self.job
        traits = job.traits
        asked = engine_settings(job.config, traits.shared, traits.images, traits.limits)
        asked = asked.updated(tolerated_len=traits.tolerated_len)
        blueprint = lazy_model.weights.blueprint
        teacher = teacher_blueprint(job.teacher, has_images=bool(traits.images))
        tuning = tune(
            blueprint, asked, precision.name, self.device, self.link.log, job.memory_limit, objective, teacher
        )
        self.lower_memory_limit = tuning.lower_limit
        return tuning

    def _describe_workers(self, model: Any, settings: EngineSettings, nodes: list[str], precision: Precision) -> None:
        config = self.job.config
        log = self.link.log
        log(f"Workers: {len(nodes)} on {self.device.type}, computing in {precision.name}")
        log(f"Trainable parameters: {count_parameters(model)}")
        for line in settings.idle_notices(len(nodes)):
            log(line)
        if len(set(nodes)) > 1 and (bandwidth := bus_bandwidth(self.device)):
            peak = config.train.peak_flops or peak_flops(self.device)
            token_flops = self.job.cost.step_flops(1, 0, bool(config.model.lora))
            for line in describe_network(model, settings, nodes, bandwidth, token_flops / peak if peak else None):
                log(line)

    def _describe_checks(self, engine: Engine) -> None:
        log = self.link.log
        prepared = engine.checked.prepared
        log(f"Attention: {prepared.backend}")
        log(f"Isolation: {prepared.way}")
        for line in prepared.warnings:
            log(line)
        log(f"Isolation check passed: {prepared.isolation}")
        if self.job.traits.images:
            model = self.job.config.model
            log(f"Images: model.vision_tower={model.vision_tower} model.projector={model.projector}")
        if engine.sharing:
            log(f"Prefix sharing: {describe_sharing(engine.model)}.")
        elif engine.checked.why_not_shared:
            log(f"Prefix sharing: off, since {engine.checked.why_not_shared}.")
            if self.job.dropout_warning and engine.checked.why_not_shared == DROPOUT_REASON:
                log(f"Warning: {self.job.dropout_warning}")


class WorkerSetup(EngineSetup):
    """The setup of a run, which also opens its stream and loads its checkpoint. Every rank calls `start`."""

    job: Job

    def __init__(self, job: Job, context: WorkerContext, device: torch.device, resumed: Checkpoint | None) -> None:
        """`resumed` is the run's own checkpoint, if it has one."""
        super().__init__(job, context, device, origin=resumed or job.parent)
        self.context = context
        self.resumed = resumed

    def start(self) -> ReadyWorker:
        job = self.job
        objective = with_reference_of_rows(objective_of(job.config.train), job.spec, job.evaluation)
        self.choose_settings(objective)
        settings = self.tuning.settings

        # The stream starts while the model loads, unless its batching depends on the check of prefix sharing.
        steps = None
        if not settings.wants_sharing:
            steps = self._open_stream(settings.batching(share=False, routed=self.has_router_loss))
        engine = self.start_engine(objective)
        batching = settings.batching(share=engine.sharing, routed=self.has_router_loss)
        steps = steps or self._open_stream(batching)

        if objective.holds_reference:
            engine.keep_reference()
        elif objective.needs_reference:
            self.context.log("The reference's log-probabilities come with the rows, so no reference model is held.")
        if self.origin:
            self._restore(engine, self.origin)
        self.warm_up(engine, objective)
        return ReadyWorker(
            engine, objective, steps, batching, self.precision, self.fresh_tokens, self.mirror, self.tuning.planned
        )

    def _open_stream(self, batching: Batching) -> Iterator[RankStep]:
        job = self.job
        layout = self.layout
        return self.context.steps(job.spec, job.cursor_of(self.resumed), job.config.train.epoch_limit, batching, layout)

    def _restore(self, engine: Engine, origin: Checkpoint) -> None:
        self.context.log("Loading the checkpoint...")
        store = TensorStore(origin.folder, self.context.heartbeat)
        engine.load_state(store, adapter_only=bool(self.job.config.model.lora), may_lack_reference=not self.resumed)
        self.context.log(f"Resuming after step {self.job.cursor_of(self.resumed).step:,}, from {origin.folder}")


def find_intact_checkpoint(job: Job, context: WorkerContext) -> Checkpoint | None:
    """Return the run's newest checkpoint whose files are intact, and mark any newer ones as damaged.

    Each rank reads a share of a candidate's files.
    """
    rank = dist.get_rank()
    share = slice(rank, None, dist.get_world_size())
    candidates: list[Any] = [folders.saved(job.folder) if rank == 0 else None]
    dist.broadcast_object_list(candidates)
    for checkpoint in candidates[0]:
        faults = [fault for fault in gather_from_ranks(checkpoint.fault(share, context.heartbeat)) if fault]
        if rank == 0:
            (checkpoint.folder / folders.DAMAGED).delete()  # it may have been repaired
        if not faults:
            return checkpoint
        if rank == 0:
            context.log(checkpoint.set_aside(faults[0]))
    return None
