"""The engine: a model and its optimizer on a device mesh, behind `forward`, `forward_backward` and `optim_step`.

It takes one rank's micro-batches and an objective. Every rank calls the same methods in the same order.
The public `packing.Engine`, which takes rows, has one of these on each worker: see training/own_loop/.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.core import seeded
from packing.core.tokens import Packs, StepCounts
from packing.engine.checks.model import CheckedModel, check_model
from packing.engine.distributed.collectives import gather_from_data_ranks, sum_over_data_ranks
from packing.engine.distributed.gradients import Gradients
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.distributed.replication import Replicate, replicate_with_ddp, spread_over_ranks
from packing.engine.generation.generate import Generator
from packing.engine.generation.sampling import Answer, Prompt, Sampling
from packing.engine.layers.compiler import Compiler
from packing.engine.layers.offload import Offloader, OffloadSize
from packing.engine.layers.wrapping import wrap_layers
from packing.engine.micro_batches import MicroBatch, MicroBatcher
from packing.engine.optimizer import make_optimizer
from packing.engine.phases import phase
from packing.engine.reference import Reference, stored_reference
from packing.engine.results import ForwardResult, StepResult
from packing.engine.settings import EngineSettings
from packing.engine.state import StoredTensors, restore, restore_reference, training_tensors
from packing.engine.sums import DeviceSums, Totals
from packing.engine.teacher import Teacher
from packing.model.devices import autocast
from packing.model.heads.base import Head, HeadOutput
from packing.model.heads.cross_entropy import LogProbs
from packing.model.packed import PackedModel
from packing.model.structure import reshard_all
from packing.model.weights.experts.forward import why_experts_run_one_by_one
from packing.model.weights.matmuls import float8_as_in_training
from packing.objectives.base import Objective, Targets, WholeStep
from packing.stream.batching.steps import RankStep


class Engine:
    def __init__(
        self,
        packed: PackedModel,
        settings: EngineSettings,
        layout: ParallelLayout,
        device: torch.device,
        dtype: torch.dtype,
        *,
        checked: CheckedModel,
        compiler: Compiler | None,
        teacher: Teacher | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        log: Callable[[str], Any] = print,
        replicate: Replicate = replicate_with_ddp,
    ) -> None:
        """Wrap the layers for recomputation and compilation, and then the model for DDP. See also `Engine.start`.

        `heartbeat` is called after each micro-batch.
        """
        self.packed = packed
        self.settings = settings
        self.layout = layout
        self.device = device
        self.dtype = dtype
        self.checked = checked
        self.sharing = checked.shares_prefixes
        self.compiler = compiler
        self.heartbeat = heartbeat
        self.reference: Reference | None = None
        self.teacher = teacher

        reshard_all(packed)  # the checks may have left FSDP's weights gathered
        if settings.trains:
            self.optimizer = make_optimizer(packed, settings)
            self.gradients = Gradients(packed, layout)
        offloader = Offloader(OffloadSize.of(packed.model, settings, dtype), device) if settings.offload else None
        wrap_layers(packed.model, settings, compiler, self.sharing, offloader)
        unused_parameters = checked.prepared.isolation.unused_parameters
        self.parallel = spread_over_ranks(packed, settings, layout, unused_parameters, replicate)
        self.generator = Generator(
            packed, self.parallel, settings, layout, device, dtype, checked.prepared, heartbeat, log
        )
        self._compiled_heads: dict[Head, Head] = {}
        self._grad_norm = 0.0

    @classmethod
    def start(
        cls,
        packed: PackedModel,
        settings: EngineSettings,
        layout: ParallelLayout,
        device: torch.device,
        dtype: torch.dtype,
        *,
        teacher: Teacher | None = None,
        heartbeat: Callable[[], None] = lambda: None,
        log: Callable[[str], Any] = print,
    ) -> "Engine":
        """Check that packing leaves the model's maths alone, and make its engine.

        `packed` comes from `assemble`, and no setting is `auto` any more. `teacher` is the model that the objective
        names, if it names one.
        """
        if reason := why_experts_run_one_by_one(packed.model, device, dtype):
            log(f"Warning: the experts run one by one, which is slow, since the grouped kernel failed: {reason}")
        checked = check_model(packed, settings, layout, dtype)
        if teacher and checked.shares_prefixes and not teacher.checked.shares_prefixes:  # both take the same batch
            reason = f"the teacher cannot share: {teacher.checked.why_not_shared}"
            checked = replace(checked, shares_prefixes=False, why_not_shared=reason)
        compiler = Compiler(settings.may_run_eager, log) if settings.compile else None
        return cls(
            packed,
            settings,
            layout,
            device,
            dtype,
            checked=checked,
            compiler=compiler,
            teacher=teacher,
            heartbeat=heartbeat,
            log=log,
        )

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self.packed.model

    @property
    def micro_batcher(self) -> MicroBatcher:
        return MicroBatcher(
            self.packed,
            self.settings,
            self.layout,
            self.device,
            shares_prefixes=self.sharing,
            is_compiled=self.compiler is not None,
        )

    def keep_reference(self) -> None:
        """Copy the weights that train, as the reference model of an objective that needs one.

        The reference has no dropout, so from now on the model has none either.
        """
        self.packed.switch_off_dropout()
        self.parallel.reshard()
        self.reference = Reference(self.model)

    def state_tensors(self, *, adapter_only: bool) -> dict[str, Tensor]:
        """Return this rank's part of all that a resumed run needs: weights, optimizer state and reference model."""
        tensors = training_tensors(self.model, self.optimizer, adapter_only)
        if self.reference:
            tensors |= self.reference.tensors()
        return tensors

    def load_state(self, store: StoredTensors, *, adapter_only: bool, may_lack_reference: bool = False) -> None:
        """Load what `state_tensors` gave, in any layout.

        If the store has no reference model, `may_lack_reference` makes its weights the reference.
        """
        restore(self.model, self.optimizer, store, adapter_only)
        if self.reference:
            restore_reference(self.reference, store, required=not may_lack_reference)

    def forward_backward(
        self, work: RankStep, objective: Objective, signals: Callable[[], list[bool]] = list
    ) -> StepResult:
        """Add the gradient of the step's loss to the weights' gradients.

        `signals` is called after the last micro-batch. Its flags ride along with the loss, so that all ranks learn of
        them at the same step, with no collective of their own.
        """
        step = work.info
        ranks = self.layout.ranks
        later_call = [step.call] if step.call else []
        torch.manual_seed(seeded.number(self.settings.seed, "dropout", step.number, self.layout.rank, *later_call))
        sums = DeviceSums(self.device, loss=1, router_loss=1, z_loss=1, correct=1, sources=len(step.source_targets))
        work, skipped = self.micro_batcher.skip_examples(work, objective)
        with float8_as_in_training(self.model) if self.settings.float8 else nullcontext():
            objective, targets_of_each = self._prepare_objective(work, objective, skipped)
        head = self._compiled(objective.head)
        computed_tokens = 0

        with self.compiler.configured(self.settings.expert_parallel > 1) if self.compiler else nullcontext():
            # DDP and FSDP average the gradients over the ranks. The loss is multiplied by `ranks` to make that a sum.
            for micro_batch in self.micro_batcher(work, objective, weight_factor=ranks):
                batch_head = self._head_for(micro_batch, head)
                with self.parallel.syncing_gradients(micro_batch.is_last):
                    with phase("forward"), autocast(self.device, self.dtype):
                        output = self.parallel.module(micro_batch.batch, batch_head, self.settings.token_accuracy)
                    loss = self._loss(objective, output, micro_batch, targets_of_each, step, sums, factor=ranks)
                    if output.router_loss is not None:
                        loss = loss + self._router_loss(output.router_loss, micro_batch, step, sums)
                    with phase("backward"):
                        loss.backward()
                del batch_head  # it may hold the teacher's states
                if micro_batch.packs is not None:
                    computed_tokens += micro_batch.batch.computed_tokens
                self.heartbeat()

        self._reshard_teacher()
        sums.put("computed_tokens", [computed_tokens])
        sums.put("skipped_targets", _targets_by_source(skipped, len(step.source_targets)))
        sums.put("signals", signals())
        with phase("gradient reduction"):
            sums.put("squared_norm", self.gradients.squared_norm()[None])
            totals = sums.reduce(objective.metrics)
        self._grad_norm = math.sqrt(totals.scalar("squared_norm"))
        totals = totals.replaced_by(objective.step_totals())
        skipped_targets = [round(count / self.layout.sequence_ranks) for count in totals.values["skipped_targets"]]
        return StepResult(
            loss=totals.scalar("loss") - head.z_loss * totals.scalar("z_loss") if step.target_tokens else None,
            source_losses=totals.values["sources"],
            source_targets=np.subtract(step.source_targets, skipped_targets).tolist(),
            metrics=objective.logged(totals.metrics),
            correct_tokens=self._correct_tokens(totals),
            router_loss=totals.scalar("router_loss") / ranks if self.packed.router_coefficient else None,
            z_loss=totals.scalar("z_loss") if head.z_loss else None,
            computed_tokens=round(totals.scalar("computed_tokens") / self.layout.sequence_ranks),
            grad_norm=self._grad_norm,
            signals=[count > 0 for count in totals.values["signals"]],
        )

    def optim_step(self, lr: float) -> None:
        """Clip the gradients that `forward_backward` has left, update the weights, and clear the gradients."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with phase("optimizer"):
            self.gradients.clip(self._grad_norm, self.settings.max_grad_norm)
            self.optimizer.step()
            self.zero_grad()

    def zero_grad(self) -> None:
        """Clear the gradients. Call it in place of `optim_step` to skip a step."""
        self.optimizer.zero_grad(set_to_none=not self.parallel.keeps_gradient_buffers)

    def forward(self, work: RankStep, objective: Objective) -> ForwardResult:
        """Compute the step's loss, with no gradient and no dropout."""
        step = work.info
        sums = DeviceSums(self.device, loss=1, correct=1, sources=len(step.source_targets))
        with self._evaluating():
            objective, targets_of_each = self._prepare_objective(work, objective)
            for micro_batch in self.micro_batcher(work, objective):
                head = self._head_for(micro_batch, objective.head)
                with autocast(self.device, self.dtype):
                    output = self.packed(micro_batch.batch, head, self.settings.token_accuracy)
                self._loss(objective, output, micro_batch, targets_of_each, step, sums)
                self.heartbeat()
        totals = sums.reduce(objective.metrics).replaced_by(objective.step_totals())
        return ForwardResult(
            loss=totals.scalar("loss") if step.target_tokens else None,
            source_losses=totals.values["sources"],
            metrics=totals.metrics,
            correct_tokens=self._correct_tokens(totals),
        )

    def log_probs(self, work: RankStep, *, of_reference: bool = False, head: Head | None = None) -> list[Tensor]:
        """Return each target's log-probability, for each of this rank's micro-batches. No gradient, and no dropout.

        With another `head`, return that head's values.
        """
        weights: AbstractContextManager[None] = nullcontext()
        if of_reference:
            assert self.reference, "call keep_reference() first"
            self.parallel.reshard()  # the two sets of weights can change places only as shards
            weights = self.reference.swapped_in()
        log_probs = []
        # One autocast for all passes casts each weight once. It must end before the weights change places again.
        with weights, self._evaluating(), autocast(self.device, self.dtype):
            for micro_batch in self.micro_batcher(work, objective=None):
                output = self.packed(micro_batch.batch, head or LogProbs())
                if micro_batch.packs is not None:
                    values = self.micro_batcher.of_all_slices(output.values, micro_batch.batch, micro_batch.packs)
                    log_probs.append(values)
                self.heartbeat()
        return log_probs

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Answer]]:
        """Return each prompt's answers from the current weights. All ranks give the same prompts, and get all answers.

        A prompt and `sampling.max_tokens` must together fit in `seq_len`.
        """
        with self._evaluating():
            return self.generator(prompts, sampling)

    def _prepare_objective(
        self, work: RankStep, objective: Objective, skipped: Sequence[Packs] = ()
    ) -> tuple[Objective, Iterator[Targets]]:
        """Run the passes that precede the loss. Return the step's objective, and each micro-batch's targets."""
        references: Sequence[Tensor | None] = [None] * len(work.micro_batches)
        if objective.needs_reference:
            with phase("reference pass"):
                references = self._reference_log_probs(work, objective)

        def targets_of_each() -> Iterator[Targets]:
            for packs, reference in zip(work.micro_batches, references, strict=True):
                yield Targets.of(packs, self.device, reference)

        def log_ratios_of(packs: Packs | None) -> list[Tensor]:
            other = self.micro_batcher.divide(packs, work.info)
            pairs = zip(self.log_probs(other), self._reference_log_probs(other, objective), strict=True)
            return [log_probs - reference for log_probs, reference in pairs]

        whole_step = WholeStep(
            counts=work.info,
            targets=lambda: list(targets_of_each()),
            log_probs=functools.partial(self.log_probs, work),
            sum_over_ranks=functools.partial(sum_over_data_ranks, layout=self.layout, device=self.device),
            micro_batches=work.micro_batches,
            seq_len=self.settings.longest_segment,
            data_rank=self.layout.data_rank,
            gather=functools.partial(gather_from_data_ranks, layout=self.layout),
            log_ratios_of=log_ratios_of,
            skipped=skipped,
        )
        with phase("objective's own pass"):
            return objective.for_step(whole_step), targets_of_each()

    def _reference_log_probs(self, work: RankStep, objective: Objective) -> list[Tensor]:
        if objective.holds_reference:
            return self.log_probs(work, of_reference=True)
        return [stored_reference(packs, self.device) for packs in work.micro_batches]

    def _head_for(self, micro_batch: MicroBatch, head: Head) -> Head:
        """Run any teacher on the micro-batch, and return the head for its pass."""
        teacher_states = self.teacher.predict(micro_batch.batch) if self.teacher else None
        return head.for_micro_batch(micro_batch.batch, micro_batch.packs, teacher_states)

    def _reshard_teacher(self) -> None:
        if self.teacher:
            self.teacher.parallel.reshard()

    def _loss(
        self,
        objective: Objective,
        output: HeadOutput,
        micro_batch: MicroBatch,
        targets_of_each: Iterator[Targets],
        step: StepCounts,
        sums: DeviceSums,
        factor: int = 1,
    ) -> Tensor:
        """Return a micro-batch's loss times `factor`, and add what is logged of it to `sums`."""
        batch = micro_batch.batch
        if micro_batch.packs is None or batch.weights is not None:
            loss = output.total  # the batch's weights include the factor
            sums["loss"].add_(loss.detach() / factor)
            sums.add_metrics(output.metrics or {}, 1 / factor)
        else:
            assert output.values is not None
            values = self.micro_batcher.of_all_slices(output.values, batch, micro_batch.packs)
            loss, metrics = objective.loss(values, next(targets_of_each), step)
            share = 1 / self.layout.sequence_ranks  # each of those ranks has computed the same loss
            sums["loss"].add_(loss.detach() * share)
            sums.add_metrics(metrics, share)
            loss = factor * loss

        if output.predictions is not None:
            sums["correct"].add_((output.predictions == batch.for_each_copy(batch.targets)).sum())
        if output.z_loss is not None:
            sums["z_loss"].add_(output.z_loss / factor)
        sums["sources"].index_add_(0, batch.source_ids, output.token_losses.detach().double())
        return loss

    def _router_loss(self, router_loss: Tensor, micro_batch: MicroBatch, step: StepCounts, sums: DeviceSums) -> Tensor:
        """Weigh a micro-batch's auxiliary loss by its share of the step's tokens. A filler counts for nothing."""
        tokens = 0 if micro_batch.packs is None else len(micro_batch.packs.ids)
        router_loss = router_loss * (self.layout.data_ranks * tokens / step.tokens)
        sums["router_loss"].add_(router_loss.detach())
        return self.packed.router_coefficient * router_loss

    def _correct_tokens(self, totals: Totals) -> int | None:
        return round(totals.scalar("correct")) if self.settings.token_accuracy else None

    def _compiled(self, head: Head) -> Head:
        if self.compiler is None:
            return head
        if head not in self._compiled_heads:
            self._compiled_heads[head] = head.compiled(self.compiler.compile)
        return self._compiled_heads[head]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.packed.training
        self.packed.eval()
        try:
            with torch.no_grad():
                yield
        finally:  # a notebook goes on after an interrupt
            self.packed.train(was_training)
        self.parallel.reshard()  # with no backward pass, FSDP may still hold weights whole
        self._reshard_teacher()


def _targets_by_source(micro_batches: Sequence[Packs], sources: int) -> list[int]:
    counts = np.zeros(sources, np.int64)
    for packs in micro_batches:
        counts += packs.by_source(packs.segment_targets, sources)
    return counts.tolist()
