"""The objective seam: from what the head gives for each target to a loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from packing.core.columns import GROUP_KEYS, LOSS_WEIGHTS
from packing.core.tokens import IGNORE, Packs, StepCounts
from packing.model.batch import on_device
from packing.model.heads.base import Head
from packing.model.heads.cross_entropy import LogProbs

Metrics = dict[str, Tensor]


def option(default: Any, **limits: float) -> Any:
    """Declare a field of an objective as a key of `train`. `limits` are any of `gt`, `ge`, `lt` and `le`.

    A docstring under the field describes the key in docs/config.md.
    """
    return field(default=default, metadata={"option": limits})


@dataclass(frozen=True)
class LearningRates:
    """What `train.lr: auto` stands for, by what trains."""

    full: float = 2e-5
    lora: float = 2e-4
    scratch: float = 3e-4

    def choose(self, *, lora: bool, from_scratch: bool) -> float:
        if lora:
            return self.lora
        return self.scratch if from_scratch else self.full


@dataclass(frozen=True)
class Targets:
    """What an objective is told of one micro-batch. Each tensor has an entry for each target."""

    segment: Tensor  # the number of its segment in the micro-batch
    example: Tensor  # the number of its example. An example is whole in one micro-batch.
    columns: dict[str, Tensor]  # by name: the value of its token, its segment or its example
    num_segments: int
    num_examples: int
    reference: Tensor | None = None  # its log-probability under the reference model, if the objective needs one
    group: Tensor | None = None  # the key of its example's group, or 0 if that is in none. None: no example is in one.

    @classmethod
    def of(cls, packs: Packs, device: torch.device, reference: Tensor | None = None) -> Self:
        tokens = np.flatnonzero(packs.labels != IGNORE)
        segments = np.searchsorted(packs.offsets, tokens, side="right") - 1
        examples = packs.examples
        columns = {column.name: packs.column_at(column, tokens) for column in packs.user_columns()}
        group = None
        if GROUP_KEYS in packs.columns:
            group = on_device(device, packs.column_at(GROUP_KEYS, tokens), np.int64)
        return cls(
            segment=on_device(device, segments, np.int64),
            example=on_device(device, examples[segments], np.int64),
            columns={name: on_device(device, values, values.dtype) for name, values in columns.items()},
            num_segments=len(examples),
            num_examples=int(examples[-1]) + 1,
            reference=reference,
            group=group,
        )

    def sum_by_segment(self, values: Tensor) -> Tensor:
        """Sum [targets] to [segments]."""
        return values.new_zeros(self.num_segments).index_add(0, self.segment, values)

    def mean_by_segment(self, values: Tensor) -> Tensor:
        """Average [targets] to [segments]. A segment with no target gets 0."""
        return self.sum_by_segment(values) / self.sum_by_segment(torch.ones_like(values)).clamp_min(1)

    @property
    def segment_weights(self) -> Tensor:
        """[segments]: the mean loss weight of each one's targets. They add up to the step's `document_weight`."""
        ones = torch.ones_like(self.segment, dtype=torch.float32)
        return self.mean_by_segment(self.columns.get(LOSS_WEIGHTS.name, ones))


@dataclass(frozen=True)
class WholeStep:
    """What `Objective.for_step` may look at. Its functions are collectives: every rank calls them, or none does."""

    counts: StepCounts
    targets: Callable[[], list[Targets]]  # of each of this rank's micro-batches
    log_probs: Callable[[], list[Tensor]]  # of those targets, from a forward pass with no gradient and no dropout
    sum_over_ranks: Callable[[Tensor], Tensor]  # counts each micro-batch once, also under sequence parallelism
    micro_batches: Sequence[Packs]  # this rank's
    seq_len: int
    data_rank: int
    gather: Callable[[Any], list[Any]]  # every data-parallel rank's value, in their order
    # For other packs than the step's, with segments of up to `seq_len`: their targets' log-probabilities less the
    # reference model's, in no fixed order. The passes share prefixes, and are no larger than the step's own.
    # With `reference_in_rows`, the packs need the column `STORED_REFERENCE`.
    log_ratios_of: Callable[[Packs | None], list[Tensor]]
    skipped: Sequence[Packs] = ()  # this rank's `examples_to_skip`. They are in `counts`, and in nothing else here.


@dataclass(frozen=True)
class StepTotals:
    """What `Objective.for_step` has found of the whole step. It is logged in place of the micro-batches' sums."""

    metrics: dict[str, float] = field(default_factory=dict)
    loss: float | None = None  # for a loss that has the gradient of its `token_weights`, and another value


@dataclass(frozen=True)
class Objective:
    """A loss, with its options as fields: see `option`.

    A step's loss is the sum over its micro-batches on all ranks, so divide by the counts of the whole step.
    """

    # The format of the rows that it needs. None: any that holds plain documents, as found from a file's columns.
    row_format: ClassVar[str | None] = None
    also_reads: ClassVar[tuple[str, ...]] = ()  # a source may name one of these formats, and is read as `row_format`
    # The names of the metrics that `loss` returns. They are summed as the loss is, and logged.
    # None: they are not known beforehand, so the ranks have to tell each other.
    metrics: ClassVar[tuple[str, ...] | None] = ()
    may_train_on_prompts: ClassVar[bool] = True  # whether data.targets=all is allowed
    # Whether all examples of a group must lie in one step, where `for_step` finds them by `Targets.group`. They may lie
    # in several micro-batches, and on several ranks. It sets data.whole_groups.
    needs_whole_groups: ClassVar[bool] = False
    is_cross_entropy: ClassVar[bool] = False  # if so, `eval_loss` is the plain mean over all targets
    learning_rates: ClassVar[LearningRates] = LearningRates()

    # The rows were written by `score`, and `targets.reference` is their log-probabilities.
    reference_in_rows: bool = field(default=False, kw_only=True)

    @property
    def needs_reference(self) -> bool:
        """Whether `loss` reads `targets.reference`, from a frozen copy of the model as the run began.

        The model then trains without dropout, so that the two agree for as long as their weights do.
        """
        return False

    @property
    def holds_reference(self) -> bool:
        """Whether the engine must keep the reference's weights, and make a pass with them."""
        return self.needs_reference and not self.reference_in_rows

    @property
    def trains_without_dropout(self) -> bool:
        return self.needs_reference

    @property
    def teacher_name(self) -> str | None:
        """A second, frozen model to run on every micro-batch. The head gets its states in `for_micro_batch`."""
        return None

    @property
    def source_format(self) -> str | None:
        """The format in which every source is read. Override it if that depends on the options."""
        return self.row_format

    @property
    def head(self) -> Head:
        """What makes the first argument of `loss`."""
        return LogProbs()

    @property
    def may_skip_examples(self) -> bool:
        """Whether training leaves out the `examples_to_skip`."""
        return False

    def examples_to_skip(self, packs: Packs) -> np.ndarray:
        """Return an [examples] mask of those that add nothing to the loss or its gradient, whatever the weights."""
        raise NotImplementedError

    def for_step(self, step: WholeStep) -> Self:
        """Return the objective to use for this step. Override it to pass over the whole step before backward."""
        return self

    def step_totals(self) -> StepTotals:
        """Return what `for_step` has found. It is called on the objective that `for_step` has returned."""
        return StepTotals()

    @property
    def own_passes(self) -> int:
        """How many forward passes of about the step's size `for_step` makes, for the planner."""
        return 0

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return what is logged of the summed metrics of a step or an evaluation, such as the ratio of two."""
        return metrics

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        """Return one micro-batch's part of the step's loss, and of its metrics."""
        raise NotImplementedError

    def token_weights(self, packs: Packs, step: StepCounts) -> float | np.ndarray | None:
        """Return each token's weight, if the loss is a weighted sum of cross-entropies. `loss` is then not called.

        That is faster: the head takes its gradient along with its logits, and backward need not compute them again.
        """
        return None

    def step_weight(self, step: StepCounts) -> float:
        """Return how much this step counts in the mean over an evaluation's steps."""
        return step.examples

    def for_random_tokens(self) -> "Objective":
        """Return an objective that costs the same, but needs no examples, columns or reference model.

        The warm-up and the planner run it on packs of random tokens.
        """
        return _MeanOfValues(self.head)

    def others_for_random_tokens(self) -> list["Objective"]:
        """Return more such objectives, if some rows make a step take another way through the head.

        The warm-up runs them too, and the planner leaves room for them.
        """
        return []


@dataclass(frozen=True)
class _MeanOfValues(Objective):
    original_head: Head

    @property
    def head(self) -> Head:
        return self.original_head

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        return -log_probs.sum() / max(step.target_tokens, 1), {}
