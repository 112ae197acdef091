"""Turning a rank's part of a step into the tensors of its passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packing.core.tokens import Packs
from packing.engine.distributed.collectives import gather_from_data_ranks, join_slices
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.phases import phase
from packing.engine.settings import EngineSettings
from packing.model.batch import Batch, filler_batch, make_batch
from packing.model.heads.score import scored_tokens
from packing.model.packed import PackedModel
from packing.model.weights.matmuls import FLOAT8_ALIGNMENT
from packing.objectives.base import Objective
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching
from packing.stream.batching.steps import GlobalStep, RankStep, StepInfo, split_step


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    packs: Packs | None  # None for a filler, which only keeps this rank in step with the others
    is_last: bool


@dataclass(frozen=True)
class MicroBatcher:
    packed: PackedModel
    settings: EngineSettings
    layout: ParallelLayout
    device: torch.device
    shares_prefixes: bool
    is_compiled: bool

    def __call__(self, work: RankStep, objective: Objective | None, weight_factor: int = 1) -> Iterator[MicroBatch]:
        """Make each micro-batch's tensors as it is needed, and then any fillers.

        Under FSDP every pass is a collective, so all ranks run as many. Under DDP every rank runs at least one.
        """
        count = work.num_micro_batches if self.settings.sharded else max(len(work.micro_batches), 1)
        shape: dict[str, Any] = {
            "group": self.layout.sequence_group,
            "multiple": FLOAT8_ALIGNMENT if self.settings.float8 else 1,
            "least": 2 if self.is_compiled else 1,  # a single token would compile a graph of its own
            "share": self.shares_prefixes,
            "merge_copies": objective is None or objective.head.merges_copies,
        }
        for number, packs in enumerate(work.micro_batches, 1):
            weights = objective.token_weights(packs, work.info) if objective else None
            if weights is not None:
                weights = weight_factor * weights
            with phase("making the batch"):
                batch = make_batch(
                    packs.ids,
                    packs.labels,
                    packs.lengths,
                    self.device,
                    weights,
                    source=packs.source_ids,
                    images=packs,
                    scored=self._scored_tokens(packs),
                    **shape,
                )
            yield MicroBatch(batch, packs, is_last=number == count)
        for number in range(len(work.micro_batches) + 1, count + 1):
            yield MicroBatch(filler_batch(self.device, **shape), None, is_last=number == count)

    def divide(self, packs: Packs | None, step: StepInfo) -> RankStep:
        """Divide other packs than the step's into passes that share prefixes, and are no larger than its own.

        Every rank calls it, with packs of its own.
        """
        micro_batches: Sequence[Packs] = ()
        if packs is not None:
            (part,) = split_step(GlobalStep(step, packs), 1, Cost(linear=1, quadratic=0), self._batching_anew(step))
            micro_batches = part.micro_batches
        most_micro_batches = max(gather_from_data_ranks(len(micro_batches), self.layout))
        return RankStep(step, micro_batches, num_micro_batches=most_micro_batches)

    def skip_examples(self, work: RankStep, objective: Objective) -> tuple[RankStep, list[Packs]]:
        """Take the objective's `examples_to_skip` out of the step, and balance the ranks again. Every rank calls it.

        Returns this rank's new part, and the examples that were taken out of its old one.
        """
        if not objective.may_skip_examples:
            return work, []
        masks = [(packs, objective.examples_to_skip(packs)) for packs in work.micro_batches]
        skipped = [packs.take_examples(is_skipped) for packs, is_skipped in masks if is_skipped.any()]
        if not any(gather_from_data_ranks(bool(skipped), self.layout)):
            return work, []

        kept = [packs.take_examples(~is_skipped) for packs, is_skipped in masks if not is_skipped.all()]
        if self.settings.images:  # pixels are too large to send to every rank
            rest = self.divide(Packs.join(kept) if kept else None, work.info)
        else:
            all_kept = [packs for of_rank in gather_from_data_ranks(kept, self.layout) for packs in of_rank]
            rest = RankStep(work.info, (), num_micro_batches=0)
            if all_kept:
                step = GlobalStep(work.info, Packs.join(all_kept))
                cost = Cost.from_model_config(self.packed.model.config)
                rest = split_step(step, self.layout.data_ranks, cost, self._batching_anew(work.info))[
                    self.layout.data_rank
                ]
        # If nothing is left, a filler gives every weight its gradient of 0.
        return replace(rest, num_micro_batches=max(rest.num_micro_batches, 1)), skipped

    def _batching_anew(self, step: StepInfo) -> Batching:
        settings = self.settings
        tokens = min(settings.micro_batch_tokens, settings.packs_per_rank(self.layout.ranks) * settings.seq_len)
        tokens = step.micro_batch_tokens or tokens
        return Batching(forward_tokens=tokens, regrouped_tokens=tokens, share=self.shares_prefixes)

    def of_all_slices(self, values: Tensor, batch: Batch, packs: Packs) -> Tensor:
        """Under sequence parallelism, gather the head's values for all of the micro-batch."""
        if batch.target_places is None:
            return values
        count = len(packs.lengths) if self.packed.is_reward_model else int(packs.segment_targets.sum())
        return join_slices(values, batch.target_places, count, self.layout)

    def _scored_tokens(self, packs: Packs) -> np.ndarray | None:
        """Return where a reward model reads each segment. Its head then has a value for each, and not for targets."""
        if not self.packed.is_reward_model:
            return None
        return scored_tokens(packs, self.packed.model.config.get_text_config().pad_token_id)
