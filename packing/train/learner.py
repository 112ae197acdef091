"""One optimizer step, or one evaluation, over all ranks and micro-batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from packing.data import seeded
from packing.data.packs import Packs
from packing.model.attention import keep_out_of_compiler
from packing.model.backends import autocast
from packing.model.batch import Batch, filler_batch, make_batch
from packing.model.isolation import check_sequence_parallel
from packing.model.packed import PackedModel
from packing.model.prepare import prepare
from packing.train.optimizer import make_optimizer
from packing.train.sharding import layers_of, sequence_group

if TYPE_CHECKING:  # a bare GPU host runs this module, and has no pydantic
    from packing.config import Config
    from packing.stream.deal import Share


@dataclass(frozen=True)
class Outcome:
    loss: float | None  # None: the step has no target
    source_losses: list[float]  # summed over each source's targets
    router_loss: float | None
    grad_norm: float
    signals: list[bool]  # each true if it was on any rank

    @property
    def finite(self) -> bool:
        """The same on every rank, since both come from collectives."""
        return math.isfinite((self.loss or 0) + self.grad_norm)


class Learner:
    def __init__(
        self, config: Config, packed: PackedModel, device: torch.device, dtype: torch.dtype, tick: Callable[[], None]
    ) -> None:
        train = config.train
        self.config, self.packed, self.device, self.dtype, self.tick = config, packed, device, dtype, tick
        self.ranks, self.sharded = dist.get_world_size(), train.sharding == "fsdp"
        self.optimizer = make_optimizer(packed, train)
        self.group = sequence_group(train.sequence_parallel)
        longest = max(train.forward_tokens or 0, config.data.seq_len)
        gradients = self.ranks > 1 or self.sharded  # whether the check needs those of the weights
        self.prepared = prepare(packed, config.data.seq_len, dtype, config.model.attention, longest, gradients)
        if self.group:
            check_sequence_parallel(packed, device, dtype, config.data.seq_len, self.group)
        self._reshard()
        if train.activation_checkpointing:
            packed.model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
        if train.compile:  # layer by layer, for any length, and around attention, which takes the boundaries
            keep_out_of_compiler()
            for layer in layers_of(packed.model):
                layer.compile(dynamic=True)
        self.wrapped: Any = packed
        if self.ranks > 1 and not self.sharded:
            unused = self.prepared.isolation.unused_parameters
            self.wrapped = DistributedDataParallel(
                packed, forward_sync_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=unused
            )

    def step(self, share: Share, rate: float, signals: Callable[[], list[bool]]) -> Outcome:
        """`signals` ride along with the loss, so that all ranks learn of them at the same step."""
        info, train = share.info, self.config.train
        torch.manual_seed(seeded.number(self.config.data.seed, "dropout", info.number, dist.get_rank()))

        def weights(packs: Packs) -> float | np.ndarray:
            """DDP and FSDP average gradients over the ranks, which the factor undoes."""
            if train.loss_weighting == "token":
                return self.ranks / max(info.target_tokens, 1)
            return self.ranks / max(info.target_documents, 1) / np.maximum(packs.segment_targets, 1)

        sums = torch.zeros(2 + len(info.source_targets), dtype=torch.float64, device=self.device)
        for batch, tokens, last in self._batches(share, weights):
            with self._reducing(last):
                with autocast(self.device, self.dtype):
                    loss, each, router = self.wrapped(batch)
                sums[0] += loss.detach()
                sums[2:].index_add_(0, batch.tags, each.double())
                if router is not None:  # weighted by real tokens, so that fillers count for nothing
                    router = router * (self.ranks * tokens / info.tokens / train.sequence_parallel)
                    sums[1] += router.detach()
                    loss = loss + self.packed.router_coefficient * router
                loss.backward()
            self.tick()
        flags = torch.tensor(signals(), dtype=torch.float64)
        sums = torch.cat([sums, flags.to(self.device, non_blocking=True)])
        dist.all_reduce(sums)
        norm: Any = torch.nn.utils.clip_grad_norm_(self.packed.parameters(), train.max_grad_norm or math.inf)
        norm = norm.full_tensor() if self.sharded else norm
        grad_norm, loss_sum, router_sum, *rest = torch.cat([norm.double()[None], sums]).tolist()  # the step's one wait
        outcome = Outcome(
            loss=loss_sum / self.ranks if info.target_tokens else None,
            source_losses=rest[: len(info.source_targets)],
            router_loss=router_sum / self.ranks if self.packed.router_coefficient else None,
            grad_norm=grad_norm,
            signals=[each > 0 for each in rest[len(info.source_targets) :]],
        )
        if info.target_tokens and outcome.finite:
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return outcome

    @torch.no_grad()
    def evaluate(self, shares: Iterable[Share], sources: int) -> tuple[list[float], list[int]]:
        """Each source's summed loss and its number of targets."""
        sums, targets = torch.zeros(sources, dtype=torch.float64, device=self.device), np.zeros(sources, np.int64)
        self.packed.eval()
        for share in shares:
            targets += share.info.source_targets
            for batch, _, _ in self._batches(share, lambda _: 1.0):
                with autocast(self.device, self.dtype):
                    sums.index_add_(0, batch.tags, self.packed(batch).each.double())
                self.tick()
        self.packed.train()
        self._reshard()
        dist.all_reduce(sums)
        return sums.tolist(), targets.tolist()

    def _batches(self, share: Share, weights: Callable[[Packs], Any]) -> Iterator[tuple[Batch, int, bool]]:
        """Each with its real tokens and whether it is the last. FSDP needs as many on every rank."""
        count = share.rounds if self.sharded else max(len(share.batches), 1)
        for number, packs in enumerate([*share.batches, *[None] * (count - len(share.batches))], 1):
            if packs is None:
                yield filler_batch(self.device, self.group), 0, number == count
            else:
                tags = packs.origins["source"]
                batch = make_batch(
                    packs.ids, packs.labels, packs.lengths, self.device, weights(packs), tags, self.group
                )
                yield batch, len(packs.ids), number == count

    def _reducing(self, last: bool) -> AbstractContextManager[Any]:
        """Copies of the model exchange gradients once a step. Shards do after each pass, so as to stay shards."""
        if self.sharded:
            self.wrapped.set_requires_all_reduce(last)
        return self.wrapped.no_sync() if self.wrapped is not self.packed and not last else nullcontext()

    def _reshard(self) -> None:
        """After a forward pass with no backward, FSDP's root still holds its weights whole."""
        if self.sharded:
            self.packed.reshard()  # type: ignore[operator]
