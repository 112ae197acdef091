"""KTO: learning from single answers that are labelled as good or bad. docs/objectives.md has the formula."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from packing.core.mismatched import after_prompts, carried_answers, exchange_answers
from packing.core.tokens import StepCounts
from packing.objectives.base import LearningRates, Metrics, Objective, Targets, WholeStep, option

_CLASSES = ("chosen", "rejected")  # TRL's names in the metrics for the good answers and the bad


@dataclass(frozen=True)
class Kto(Objective):
    """The mean over the step's answers of 1 − σ(±β(log-ratio − KL)), times the weight of the answer's class."""

    row_format = "unpaired"
    also_reads = ("prompt_completion", "messages", "sharegpt", "pairs", "alpaca", "answers", "preference")
    metrics = ("kl", "chosen_share", "rejected_share", "chosen_sum", "rejected_sum")
    may_train_on_prompts = False
    learning_rates = LearningRates(full=1e-6, lora=1e-5)
    needs_reference = True

    beta: float = option(0.1, gt=0)
    """β in [KTO's loss](objectives.md#kto). A larger β keeps the model closer to its reference."""

    desirable_weight: float = option(1.0, ge=0)
    """The weight of the good answers in the loss."""

    undesirable_weight: float = option(1.0, ge=0)
    """The weight of the bad answers in the loss."""

    kl: Tensor | None = field(default=None, compare=False)  # the step's estimate, from `for_step`

    @property
    def own_passes(self) -> int:
        return 2 if self.holds_reference else 1

    def for_step(self, step: WholeStep) -> Self:
        """Estimate the KL from the reference, as the mean log-ratio of each prompt with another prompt's answer."""
        if self.reference_in_rows:
            answers = carried_answers(step.micro_batches)
        else:
            answers = exchange_answers(step.micro_batches, step.gather, step.data_rank)
        log_ratios = step.log_ratios_of(after_prompts(step.micro_batches, answers, step.seq_len))
        total = sum((values.double().sum() for values in log_ratios), torch.zeros((), dtype=torch.float64))
        mean = step.sum_over_ranks(total) / max(step.counts.target_documents, 1)
        return replace(self, kl=mean.clamp_min(0).float())

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        assert targets.reference is not None and self.kl is not None
        log_ratios = targets.sum_by_segment(log_probs - targets.reference)
        is_good = targets.sum_by_segment(targets.columns["label"].float()) > 0
        leads = self.beta * (log_ratios - self.kl)
        losses = torch.where(
            is_good, self.desirable_weight * torch.sigmoid(-leads), self.undesirable_weight * torch.sigmoid(leads)
        )

        weights = targets.segment_weights / (self.step_weight(step) or 1)
        rewards = self.beta * log_ratios.detach()
        metrics = {"kl": self.kl * weights.sum()}
        for name, class_weights in zip(_CLASSES, (weights * is_good, weights * ~is_good), strict=True):
            metrics[f"{name}_share"] = class_weights.sum()
            metrics[f"{name}_sum"] = (class_weights * rewards).sum()
        return (losses * weights).sum(), metrics

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        """Give the mean reward of each class that has any answer, and the margin if both have."""
        logged = {"kl": metrics["kl"]}
        for name in _CLASSES:
            if metrics[f"{name}_share"]:
                logged[f"reward_{name}"] = metrics[f"{name}_sum"] / metrics[f"{name}_share"]
        if "reward_chosen" in logged and "reward_rejected" in logged:
            logged["reward_margin"] = logged["reward_chosen"] - logged["reward_rejected"]
        return logged

    def step_weight(self, step: StepCounts) -> float:
        return step.document_weight
