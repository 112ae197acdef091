"""Objectives on preference pairs: DPO, IPO, ORPO and SimPO. docs/objectives.md has their formulas."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from packing.core.tokens import StepCounts
from packing.objectives.base import LearningRates, Metrics, Objective, Targets, option


@dataclass(frozen=True)
class Answers:
    """The two answers of each pair in a micro-batch. Each tensor is [pairs, 2], with the chosen answer first."""

    log_probs: Tensor  # summed over the answer's targets
    log_ratios: Tensor  # the same, less the reference model's if there is one
    lengths: Tensor  # the number of its targets

    @property
    def mean_log_ratios(self) -> Tensor:
        return self.log_ratios / self.lengths

    @property
    def chosen_cross_entropy(self) -> Tensor:
        """[pairs]: the loss of plain fine-tuning on the chosen answer."""
        return -(self.log_probs / self.lengths)[:, 0]


@dataclass(frozen=True)
class PairObjective(Objective):
    """The mean of `pair_losses` over the step's pairs. A pair is an example of two segments, the chosen one first."""

    row_format = "preference"
    metrics = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
    may_train_on_prompts = False
    learning_rates = LearningRates(full=1e-6, lora=1e-5)

    beta: float = option(0.1, gt=0)
    """β in the [pair's loss](objectives.md#dpo-ipo-orpo-and-simpo). Under DPO, a larger β keeps the model closer to its
    reference.
    """

    def pair_losses(self, answers: Answers) -> Tensor:
        """Return [pairs]."""
        raise NotImplementedError

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        def sum_by_answer(values: Tensor) -> Tensor:
            return targets.sum_by_segment(values).view(-1, 2)

        ones = torch.ones_like(log_probs)
        summed = sum_by_answer(log_probs)
        answers = Answers(
            log_probs=summed,
            log_ratios=summed if targets.reference is None else sum_by_answer(log_probs - targets.reference),
            lengths=sum_by_answer(ones),
        )
        # A pair counts by the mean loss weight of its answers' targets.
        pair_weights = targets.segment_weights.view(-1, 2).mean(1) / self.step_weight(step)

        scores = answers.log_ratios if self.needs_reference else answers.mean_log_ratios
        chosen_rewards, rejected_rewards = self.beta * scores.detach().T
        pair_metrics = {
            "reward_accuracy": (chosen_rewards > rejected_rewards).float(),
            "reward_margin": chosen_rewards - rejected_rewards,
            "reward_chosen": chosen_rewards,
            "reward_rejected": rejected_rewards,
        }
        loss = (self.pair_losses(answers) * pair_weights).sum()
        return loss, {name: (values * pair_weights).sum() for name, values in pair_metrics.items()}

    def step_weight(self, step: StepCounts) -> float:
        return step.document_weight / 2


@dataclass(frozen=True)
class Dpo(PairObjective):
    needs_reference = True

    label_smoothing: float = option(0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be labelled wrongly."""

    sft_weight: float = option(0.0, ge=0)
    """The weight of the chosen answer's cross-entropy, which is added to the loss."""

    def pair_losses(self, answers: Answers) -> Tensor:
        chosen, rejected = answers.log_ratios.T
        losses = _logistic_loss(self.beta * (chosen - rejected), self.label_smoothing)
        return _with_sft(losses, answers, self.sft_weight)


@dataclass(frozen=True)
class Ipo(PairObjective):
    needs_reference = True

    sft_weight: float = option(0.0, ge=0)
    """The weight of the chosen answer's cross-entropy, which is added to the loss."""

    def pair_losses(self, answers: Answers) -> Tensor:
        chosen, rejected = answers.mean_log_ratios.T
        losses = (chosen - rejected - 1 / (2 * self.beta)).square()
        return _with_sft(losses, answers, self.sft_weight)


@dataclass(frozen=True)
class Orpo(PairObjective):
    def pair_losses(self, answers: Answers) -> Tensor:
        chosen, rejected = answers.mean_log_ratios.T
        return -chosen - self.beta * F.logsigmoid(_log_odds(chosen) - _log_odds(rejected))


@dataclass(frozen=True)
class Simpo(PairObjective):
    label_smoothing: float = option(0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be labelled wrongly."""

    sft_weight: float = option(0.0, ge=0)
    """The weight of the chosen answer's cross-entropy, which is added to the loss."""

    simpo_gamma: float = option(0.5, ge=0)
    """SimPO's target margin, γ."""

    def pair_losses(self, answers: Answers) -> Tensor:
        chosen, rejected = answers.mean_log_ratios.T
        losses = _logistic_loss(self.beta * (chosen - rejected) - self.simpo_gamma, self.label_smoothing)
        return _with_sft(losses, answers, self.sft_weight)


def _logistic_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


def _with_sft(losses: Tensor, answers: Answers, sft_weight: float) -> Tensor:
    return losses + sft_weight * answers.chosen_cross_entropy if sft_weight else losses


def _log_odds(log_probs: Tensor) -> Tensor:
    clamped = log_probs.clamp_max(-1e-7)  # the odds of an answer that is certain would be infinite
    return log_probs - torch.log(-clamped.expm1())
