"""Reward models: a score for each text, trained on preference pairs by the Bradley-Terry loss."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from packing.core.tokens import StepCounts
from packing.model.heads.base import Head
from packing.model.heads.score import Score
from packing.objectives.base import LearningRates, Metrics, Objective, Targets, option


@dataclass(frozen=True)
class Reward(Objective):
    """The mean over the step's pairs of −log σ(chosen − rejected − margin). The chosen segment comes first."""

    row_format = "reward_pairs"
    also_reads = ("preference",)
    metrics = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
    may_train_on_prompts = False
    learning_rates = LearningRates(full=1e-5, lora=1e-4)
    trains_without_dropout = True  # it would be noise between the two sides, and keep them from sharing their prompt

    center_rewards_coefficient: float = option(0.0, ge=0)
    """The weight of (chosen + rejected)² in a [reward model's loss](objectives.md#reward-models). That term keeps the
    scores around 0.
    """

    @property
    def head(self) -> Head:
        return Score()

    def loss(self, scores: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        chosen, rejected = scores.view(-1, 2).T
        margins = targets.mean_by_segment(targets.columns["margin"])[::2] if "margin" in targets.columns else 0
        losses = -F.logsigmoid(chosen - rejected - margins)
        losses = losses + self.center_rewards_coefficient * (chosen + rejected).square()

        pair_weights = targets.segment_weights.view(-1, 2).mean(1) / self.step_weight(step)
        pair_metrics = {
            "reward_accuracy": (chosen > rejected).float(),
            "reward_margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
        metrics = {name: (values.detach() * pair_weights).sum() for name, values in pair_metrics.items()}
        return (losses * pair_weights).sum(), metrics

    def step_weight(self, step: StepCounts) -> float:
        return step.document_weight / 2

    def for_random_tokens(self) -> Objective:
        return RaiseScores()


@dataclass(frozen=True)
class RaiseScores(Reward):
    """Needs no pairs. Its loss stays away from 0, so that the warm-up can compare two of them by their ratio."""

    metrics = ()  # type: ignore[assignment]

    def loss(self, scores: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        return self.losses(scores).sum() / step.documents, {}

    @staticmethod
    def losses(scores: Tensor) -> Tensor:
        return 1 + F.softplus(-scores)
