"""One optimizer step, or one evaluation, over all ranks and micro-batches."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from packing.core import seeded
from packing.core.tokens import IGNORE, Packs
from packing.engine.compiler import Compiler
from packing.engine.layers import wrap_layers
from packing.engine.optimizer import Gradients, make_optimizer
from packing.engine.parallel import ParallelLayout
from packing.engine.reference import Reference
from packing.engine.settings import StepSettings
from packing.engine.sums import Sums
from packing.model.attention.backends import autocast
from packing.model.heads.cross_entropy import Extras, slope_to_fuse
from packing.model.isolation.check import Check, check_sequence_parallel
from packing.model.isolation.prepare import Prepared, prepare
from packing.model.isolation.sharing import not_exact, why_not_shared
from packing.model.packed import Batch, PackedModel, filler_batch, make_batch, targets_of
from packing.model.structure import layer_list, layers_of
from packing.model.weights.matmuls import FLOAT8_ALIGNMENT
from packing.objectives.base import NextToken, Objective, make_objective
from packing.stream.batching.steps import RankStep, StepInfo


@dataclass(frozen=True)
class StepResult:
    loss: float | None  # None: the step has no target
    source_losses: list[float]  # summed over each source's targets
    router_loss: float | None
    metrics: dict[str, float]  # the objective's own
    computed_tokens: int
    grad_norm: float
    signals: list[bool]  # each true if it was on any rank
    z_loss: float | None = None  # before its coefficient

    @property
    def finite(self) -> bool:
        """The same on every rank, since both come from collectives."""
        return math.isfinite((self.loss or 0) + self.grad_norm)


@dataclass(frozen=True)
class Evaluation:
    source_losses: list[float]  # cross-entropy, summed over each source's targets
    source_targets: list[int]
    source_bytes: list[int]
    metrics: dict[str, float]  # of an objective other than next-token prediction: its own, and its `loss`


class TrainStep:
    def __init__(
        self,
        settings: StepSettings,
        packed: PackedModel,
        layout: ParallelLayout,
        device: torch.device,
        dtype: torch.dtype,
        heartbeat: Callable[[], None] = lambda: None,
        log: Callable[[str], Any] = print,
    ) -> None:
        """`packed` comes from `assemble`, and no setting is `auto` any more."""
        self.settings, self.packed, self.layout, self.device, self.dtype = settings, packed, layout, device, dtype
        self.heartbeat, self.log = heartbeat, log
        self.optimizer, self.gradients = make_optimizer(packed, settings), Gradients(packed, layout)
        self.objective = make_objective(settings)
        self.prepared = self._prepare()
        self.unshared = self._why_not_shared() if settings.wants_sharing else None  # the reason
        if self.unshared and settings.share_prefixes is True:
            raise not_exact(self.unshared)
        self.sharing = settings.wants_sharing and not self.unshared
        self._reshard()
        packed.extras = Extras(settings.z_loss, settings.token_accuracy)
        self.reference = Reference(packed.model) if self.objective.needs_reference else None
        self.compiler = self._make_compiler() if settings.compile else None
        wrap_layers(packed.model, settings, self.compiler)
        if self.compiler:
            packed.fused_slope = self.compiler.compile(slope_to_fuse)
        self.replicated = layout.ranks > 1 and not settings.sharded
        self.wrapped: Any = self._replicate() if self.replicated else packed
        layers = layer_list(packed.model)
        self.gathered: list[Any] = [
            e for e in layers[len(layers) - settings.gathered_layers :] if hasattr(e, "unshard")
        ]
        if settings.sharded:
            self._prefetch()

    def __call__(
        self,
        work: RankStep,
        rate: float,
        signals: Callable[[], list[bool]] = list,
        is_spike: Callable[[StepResult], bool] = lambda _: False,
    ) -> StepResult:
        result = self.backward(work, signals)
        if work.info.target_tokens and result.finite and not is_spike(result):
            self.gradients.clip(result.grad_norm, self.settings.max_grad_norm)
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        self.zero_grad()
        return result

    def backward(
        self, work: RankStep, signals: Callable[[], list[bool]] = list, objective: Objective | None = None
    ) -> StepResult:
        """Gradient accumulation. `signals` ride along with the loss, so all ranks learn of them at the same step."""
        info, ranks, objective = work.info, self.layout.ranks, objective or self.objective
        torch.manual_seed(seeded.number(self.settings.seed, "dropout", info.number, dist.get_rank()))
        sums, computed = (
            Sums(self.device, objective, loss=1, router=1, z=1, hits=1, sources=len(info.source_targets)),
            0,
        )

        def weights(packs: Packs) -> Any:
            """DDP and FSDP average gradients over the ranks, which the factor undoes."""
            token_weights = objective.weights(packs, info)
            return None if token_weights is None else ranks * token_weights

        references = self._reference_log_probs(work, objective)
        with self.compiler.configured() if self.compiler else nullcontext():
            for batch, packs, last in self._micro_batches(work, weights):
                with self._communicating(last):
                    with autocast(self.device, self.dtype):
                        loss, token_losses, router, z, predictions = self.wrapped(batch)
                    if packs and batch.weights is None:
                        losses = (token_losses, next(references))
                        loss = ranks * self._objective_loss(objective, *losses, batch, packs, info, sums)
                    else:
                        sums["loss"].add_(loss.detach() / ranks)
                    _count_hits(sums, batch, predictions)
                    if z is not None:
                        sums["z"].add_(z / ranks)
                    sums["sources"].index_add_(0, batch.source_ids, token_losses.detach().double())
                    if router is not None:  # weighted by real tokens, so that fillers count for nothing
                        router = router * (self.layout.data_ranks * (len(packs.ids) if packs else 0) / info.tokens)
                        sums["router"].add_(router.detach())
                        loss = loss + self.packed.router_coefficient * router
                    loss.backward()
                computed += batch.computed_tokens if packs else 0
                self.heartbeat()

        sums.put("computed", [computed])
        sums.put("signals", signals())
        sums.put("squared_norm", self.gradients.squared_norm()[None])
        totals, metrics = sums.of_all_ranks()
        if self.settings.token_accuracy:
            metrics["token_accuracy"] = totals["hits"][0] / (info.target_tokens or math.nan)
        return StepResult(
            loss=totals["loss"][0] - self.settings.z_loss * totals["z"][0] if info.target_tokens else None,
            source_losses=totals["sources"],
            router_loss=totals["router"][0] / ranks if self.packed.router_coefficient else None,
            metrics=metrics,
            computed_tokens=round(totals["computed"][0] / self.layout.sequence_ranks),
            grad_norm=math.sqrt(totals["squared_norm"][0]),
            signals=[each > 0 for each in totals["signals"]],
            z_loss=totals["z"][0] if self.settings.z_loss else None,
        )

    def _objective_loss(
        self,
        objective: Objective,
        losses: Tensor,
        reference: Tensor | None,
        batch: Batch,
        packs: Packs,
        info: StepInfo,
        sums: Sums,
        weight: float = 1,
    ) -> Tensor:
        targets = replace(targets_of(packs, self.device), reference=reference)
        loss, metrics = objective.loss(-self._of_all_slices(losses, batch, packs), targets, info)
        sums["loss"].add_(loss.detach() * (weight / self.layout.sequence_ranks))
        sums.add_metrics(metrics, weight / self.layout.sequence_ranks)
        return loss

    def _of_all_slices(self, losses: Tensor, batch: Batch, packs: Packs) -> Tensor:
        """Under sequence parallelism every rank sees all log-probabilities, and has the gradient of its own."""
        if batch.target_places is None:
            return losses
        losses = losses.new_zeros(int(packs.segment_targets.sum())).index_add(0, batch.target_places, losses)
        whole = losses.detach().clone()
        dist.all_reduce(whole, group=self.layout.sequence_group)
        return whole + (losses - losses.detach())

    @torch.no_grad()
    def _reference_log_probs(self, work: RankStep, objective: Objective) -> Iterator[Tensor | None]:
        """For each micro-batch."""
        if not self.reference or not objective.needs_reference:
            return repeat(None)
        log_probs, training = [], self.packed.training
        self._reshard()
        with self.reference.in_the_model(), autocast(self.device, self.dtype):
            for batch, packs, _ in self._micro_batches(work, lambda _: None):
                losses = self.packed.eval()(batch).token_losses
                log_probs += [-self._of_all_slices(losses, batch, packs)] if packs else []
                self.heartbeat()
            self._reshard()
        self.packed.train(training)
        return iter(log_probs)

    def zero_grad(self) -> None:
        """DDP's gradients are views of its buckets. Set to None, they would be made again beside those."""
        self.optimizer.zero_grad(set_to_none=not self.replicated or self.prepared.isolation.unused_parameters)

    @torch.no_grad()
    def evaluate(self, steps: Iterable[RankStep], sources: int) -> Evaluation:
        objective, own_loss = self.objective, not isinstance(self.objective, NextToken)
        sums, targets, total = (
            Sums(self.device, objective, loss=1, hits=1, sources=sources),
            np.zeros(sources, np.int64),
            0.0,
        )
        sizes = np.zeros(sources, np.int64)
        self.packed.eval()
        for work in steps:
            sizes += work.info.source_bytes or 0
            weight, references = objective.step_weight(work.info), self._reference_log_probs(work, objective)
            targets, total = targets + work.info.source_targets, total + weight
            for batch, packs, _ in self._micro_batches(work, functools.partial(objective.weights, step=work.info)):
                with autocast(self.device, self.dtype):
                    loss, losses, *_, predictions = self.packed(batch)
                _count_hits(sums, batch, predictions)
                sums["sources"].index_add_(0, batch.source_ids, losses.double())
                if packs and batch.weights is None:
                    self._objective_loss(objective, losses, next(references), batch, packs, work.info, sums, weight)
                else:
                    sums["loss"].add_(weight * loss)
                self.heartbeat()
        self.packed.train()
        self._reshard()
        totals, metrics = sums.of_all_ranks()
        means = {name: each / (total or math.nan) for name, each in {"loss": totals["loss"][0], **metrics}.items()}
        accuracy = (
            {"token_accuracy": totals["hits"][0] / (targets.sum() or math.nan)} if self.settings.token_accuracy else {}
        )
        return Evaluation(totals["sources"], targets.tolist(), sizes.tolist(), (means if own_loss else {}) | accuracy)

    @torch.no_grad()
    def next_tokens(self, texts: list[Packs]) -> list[int]:
        """The likeliest in place of each one's last token. All ranks give the same, and get the first's answer."""
        packs, extras = Packs.join(texts), self.packed.extras
        labels = np.full(len(packs.ids), IGNORE)
        labels[packs.offsets[1:] - 1] = 0
        self.packed.eval().extras = Extras(predict=True)
        with autocast(self.device, self.dtype):
            tokens = self.packed(make_batch(packs.ids, labels, packs.lengths, self.device, images=packs)).predictions
        self.packed.train().extras = extras
        self._reshard()
        dist.broadcast(tokens, 0)
        self.heartbeat()
        return tokens.tolist()

    def _prepare(self) -> Prepared:
        settings, together = self.settings, self.layout.ranks > 1
        gradients = together or settings.sharded  # whether the check needs those of the weights
        longest = settings.micro_batch_tokens
        options = (settings.attention, longest, gradients, together, settings.images)
        prepared = prepare(self.packed, settings.seq_len, self.dtype, *options)
        if group := self.layout.sequence_group:
            check_sequence_parallel(self.packed, self.dtype, settings.seq_len, group)
        return prepared

    def _why_not_shared(self) -> str | None:
        if reason := self.settings.spares_router(self.packed.router_coefficient):
            return reason
        check = Check(self.packed, self.dtype, self.settings.seq_len)
        return why_not_shared(check, self.prepared.isolation.tolerance, self.layout.ranks > 1)

    def _make_compiler(self) -> Compiler:
        return Compiler(self.settings.may_run_eager, self.log)

    def _replicate(self) -> Any:
        known = inspect.signature(DistributedDataParallel).parameters  # torch 2.11 has the older name
        options: Any = {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}
        unused = self.prepared.isolation.unused_parameters
        return DistributedDataParallel(
            self.packed, gradient_as_bucket_view=True, find_unused_parameters=unused, **options
        )

    def _prefetch(self) -> None:
        """FSDP does this by itself in backward. In forward it relies on the host running ahead of the GPU."""
        layers: list[Any] = layers_of(self.packed.model)
        for module, following in zip([self.wrapped, *layers], layers, strict=False):
            module.set_modules_to_forward_prefetch([following])
        for layer in self.gathered:
            layer.set_reshard_after_forward(False)

    def _micro_batches(
        self, work: RankStep, weights: Callable[[Packs], Any]
    ) -> Iterator[tuple[Batch, Packs | None, bool]]:
        """Each with its packs, or None for a filler, and whether it is the last. FSDP needs as many on every rank."""
        micro_batches, settings = work.micro_batches, self.settings
        count = work.num_micro_batches if settings.sharded else max(len(micro_batches), 1)
        shape = {
            "group": self.layout.sequence_group,
            "multiple": FLOAT8_ALIGNMENT if settings.float8 else 1,
            "least": 2 if self.compiler else 1,  # one token would have a graph of its own
            "share": self.sharing,
        }
        for number, packs in enumerate([*micro_batches, *[None] * (count - len(micro_batches))], 1):
            if packs is None:
                yield filler_batch(self.device, **shape), None, number == count
            else:
                arrays, sources = (packs.ids, packs.labels, packs.lengths), packs.source_ids
                yield (
                    make_batch(*arrays, self.device, weights(packs), sources, **shape, images=packs),
                    packs,
                    number == count,
                )

    def _communicating(self, last: bool) -> AbstractContextManager[Any]:
        """DDP all-reduces gradients on the last micro-batch only. FSDP reduce-scatters after each, to keep shards."""
        if self.settings.sharded:
            self.wrapped.set_requires_all_reduce(last)
            for module in [self.wrapped, *self.gathered]:  # the root's weights are needed first and last in any case
                module.set_reshard_after_backward(last, recurse=False)
        return self.wrapped.no_sync() if self.replicated and not last else nullcontext()

    def _reshard(self) -> None:
        """After a forward pass with no backward, FSDP may still hold weights whole."""
        for module in self.packed.modules() if self.settings.sharded else ():
            if hasattr(module, "reshard"):
                module.reshard()  # type: ignore[operator]


def _count_hits(sums: Sums, batch: Batch, predictions: Tensor | None) -> None:
    if predictions is not None:
        sums["hits"].add_(
            (predictions == (batch.targets if batch.copies is None else batch.targets[batch.copies])).sum()
        )
