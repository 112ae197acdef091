"""Next-token prediction, for pre-training and supervised fine-tuning."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from packing.core.columns import LOSS_WEIGHTS
from packing.core.tokens import Packs, StepCounts
from packing.model.heads.base import Head
from packing.model.heads.cross_entropy import LogProbs
from packing.objectives.base import Objective, option


@dataclass(frozen=True)
class NextToken(Objective):
    """The mean cross-entropy over the step's targets, or the mean over its documents' means.

    A target with a loss weight of 2 counts as two copies of it would.
    """

    is_cross_entropy = True

    loss_weighting: Literal["token", "document"] = option("token")
    """`token` gives every target the same weight in the loss. `document` gives every segment the same weight, however
    long it is.
    """

    z_loss: float = option(0.0, ge=0)
    """The coefficient of the [z-loss](training.md#loss-spikes-and-z-loss), such as `1e-4`."""

    @property
    def head(self) -> Head:
        return LogProbs(z_loss=self.z_loss)

    def token_weights(self, packs: Packs, step: StepCounts) -> float | np.ndarray:
        loss_weights = packs.column(LOSS_WEIGHTS) if LOSS_WEIGHTS in packs.columns else 1.0
        if self.loss_weighting == "token":
            return loss_weights * (1 / (step.target_weight or 1))
        segment_weights = 1 / (step.document_weight or 1) / np.maximum(packs.segment_targets, 1)
        return loss_weights * np.repeat(segment_weights, packs.lengths)

    def for_random_tokens(self) -> Objective:
        return self
