"""Distillation: from a frozen teacher, or from the top k that the rows carry. docs/objectives.md has the formulas."""

from dataclasses import dataclass, replace

import numpy as np

from packing.core.errors import PackingError
from packing.core.tokens import Packs, StepCounts
from packing.model.heads.base import Head
from packing.model.heads.divergence import Formula, TeacherDivergence, TopKDivergence
from packing.objectives.base import Objective, option
from packing.objectives.next_token import NextToken


@dataclass(frozen=True)
class Distill(Objective):
    """The mean over the step's targets of the divergence from the teacher, and of `sft_weight` cross-entropies."""

    row_format = "top_k"
    also_reads = ("tokens", "packed")
    metrics = ("divergence", "cross_entropy")

    teacher: str | None = option(None)
    """The model to [distill](objectives.md#distillation) from: a hub id, a folder, a run, a checkpoint or an adapter.
    With no teacher, the rows must carry the columns that `packing score --top-k` writes.
    """

    temperature: float = option(1.0, gt=0)
    """Both models' logits are divided by this before the divergence is taken. It needs `train.teacher`."""

    reverse_kl: float = option(0.0, ge=0, le=1)
    """Which divergence is used. 0 is KL(teacher ‖ student), 1 is the reverse KL, and a value between them is the
    generalised JSD.
    """

    sft_weight: float = option(0.0, ge=0)
    """The weight of the labels' cross-entropy, which is added to the divergence."""

    def __post_init__(self) -> None:
        if self.temperature != 1 and not self.teacher:
            raise PackingError(
                f"train.temperature={self.temperature:g} needs train.teacher. The top k in the rows do not say what "
                "the rest of the vocabulary would get at another temperature."
            )

    @property
    def teacher_name(self) -> str | None:
        return self.teacher

    @property
    def source_format(self) -> str | None:
        return None if self.teacher else self.row_format

    @property
    def head(self) -> Head:
        formula = Formula(self.temperature, self.reverse_kl, self.sft_weight)
        return TeacherDivergence(formula) if self.teacher else TopKDivergence(formula)

    def token_weights(self, packs: Packs, step: StepCounts) -> float | np.ndarray:
        return NextToken().token_weights(packs, step)

    def step_weight(self, step: StepCounts) -> float:
        return step.target_weight

    def for_random_tokens(self) -> Objective:
        # Random tokens have no top k, so without the labels there would be no gradient for the warm-up to check.
        return self if self.teacher else replace(self, sft_weight=1.0)
