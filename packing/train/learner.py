"""One optimizer step, over all ranks and micro-batches."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from packing.config import Config
from packing.data import seeded
from packing.model.backends import autocast, compute_dtype
from packing.model.batch import Batch, filler_batch, make_batch
from packing.model.packed import PackedModel
from packing.model.prepare import prepare
from packing.stream.deal import Share
from packing.train.optimizer import make_optimizer


@dataclass(frozen=True)
class Outcome:
    loss: float | None  # None: the step has no target
    grad_norm: float
    signals: list[bool]  # each true if it was on any rank


class Learner:
    def __init__(self, config: Config, model: Any, device: torch.device, tick: Callable[[], None]) -> None:
        self.config, self.device, self.tick = config, device, tick
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.dtype = compute_dtype(config.model.dtype, device)
        self.model = model
        packed = PackedModel(self.model).to(device)
        self.prepared = prepare(packed, config.data.seq_len, self.dtype, config.model.attention)
        self.wrapped: Any = packed
        if self.ranks > 1:
            self.wrapped = DistributedDataParallel(
                packed,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=self.prepared.isolation.unused_parameters,
            )
        self.optimizer = make_optimizer(packed, config.train)

    def describe(self) -> list[str]:
        return [
            f"Workers: {self.ranks} on {self.device.type}, computing in {str(self.dtype).removeprefix('torch.')}",
            f"Attention: {self.prepared.backend}",
            f"Isolation check passed: {self.prepared.isolation}",
        ]

    def step(self, share: Share, rate: float, signals: Callable[[], list[bool]]) -> Outcome:
        """`signals` ride along with the loss, so that all ranks learn of them at the same step."""
        info = share.info
        torch.manual_seed(seeded.number(self.config.data.seed, "dropout", info.number, self.rank))
        # DDP averages gradients over the ranks, so the weight undoes that and divides by the step's targets.
        batches = self._batches(share, weight=self.ranks / max(info.target_tokens, 1))
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for batch in batches:
            reduce = batch is batches[-1] or self.ranks == 1
            with nullcontext() if reduce else self.wrapped.no_sync():
                with autocast(self.device, self.dtype):
                    loss, _ = self.wrapped(batch)
                loss.backward()
            total += loss.detach()
            self.tick()
        sums = torch.cat([total[None], torch.tensor(signals(), dtype=torch.float64).to(self.device, non_blocking=True)])
        dist.all_reduce(sums)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.train.max_grad_norm or math.inf)
        grad_norm, mean_loss, *raised = torch.cat([norm.double()[None], sums / self.ranks]).tolist()
        if info.target_tokens and math.isfinite(mean_loss + grad_norm):
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=True)
        return Outcome(mean_loss if info.target_tokens else None, grad_norm, [each > 0 for each in raised])

    def _batches(self, share: Share, weight: float) -> list[Batch]:
        packs = [share.packs.slice(i, i + 1) for i in range(len(share.packs))]
        batches = [make_batch(pack.ids, pack.labels, pack.lengths, self.device, weight) for pack in packs]
        return batches or [filler_batch(self.device)]
