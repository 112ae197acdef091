"""GRPO: a policy gradient on rollouts, each against the others of its group. docs/grpo.md has the formula."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from packing.core.columns import LOSS_WEIGHTS
from packing.core.ragged import sums
from packing.core.rollouts import (
    ADVANTAGE,
    GROUP_DEVIATION,
    GROUP_MEAN,
    GROUP_SHARE,
    GROUP_SIZE,
    OLD_LOG_PROBS,
    ROLLOUT_REWARD,
)
from packing.core.tokens import IGNORE, Packs, StepCounts
from packing.objectives.base import LearningRates, Metrics, Objective, StepTotals, Targets, WholeStep, option
from packing.objectives.next_token import NextToken

Values = TypeVar("Values", np.ndarray, Tensor)

_LEAST_DEVIATION = 1e-4  # added to a group's, as in TRL


@dataclass(frozen=True)
class Grpo(Objective):
    """The mean over the step's targets of −min(ratio · advantage, clipped ratio · advantage) + β · KL."""

    row_format = "rollouts"
    also_reads = ("tokens", "packed", "prompt_completion", "messages", "sharegpt", "pairs", "alpaca", "answers")
    metrics = ("clip_share", "kl", "groups", "equal_groups", "reward_sum", "reward_count")
    may_train_on_prompts = False
    needs_whole_groups = True
    learning_rates = LearningRates(full=1e-6, lora=1e-5)
    trains_without_dropout = True  # or the ratio would differ from 1 before any update

    epsilon: float = option(0.2, ge=0, le=1)
    """With `old_log_probs`, a target's ratio is clipped below at 1 − `epsilon`. See [GRPO](grpo.md)."""

    epsilon_high: float | None = option(None, ge=0)
    """The ratio is clipped above at 1 + `epsilon_high`. By default this is `train.epsilon`. DAPO uses `0.28`."""

    beta: float = option(0.0, ge=0)
    """The weight of the KL from the reference model. At 0, no reference model is held or run."""

    scale_rewards: bool = option(True)
    """Whether a reward's distance from its group's mean is divided by the group's standard deviation."""

    totals: StepTotals = field(default_factory=StepTotals, compare=False)  # from `for_step`

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    @property
    def may_skip_examples(self) -> bool:
        return not self.needs_reference  # the KL term has a gradient where the advantage has none

    def examples_to_skip(self, packs: Packs) -> np.ndarray:
        return sums(self._advantages(packs) != 0, packs.offsets) == 0  # each example is one segment

    def for_step(self, step: WholeStep) -> Self:
        """Count the step's groups and rewards, and find whether its loss is a weighted cross-entropy."""
        own_sums = self._sum_up([*step.micro_batches, *step.skipped])
        all_sums = step.gather(own_sums)
        total = {name: sum(rank_sums[name] for rank_sums in all_sums) for name in own_sums}
        weight = self.step_weight(step.counts) or 1
        metrics = {
            "groups": total["groups"],
            "equal_groups": total["equal_groups"],
            "reward_sum": total["reward_sum"] / weight,
            "reward_count": total["reward_count"] / weight,
        }
        if total["old_log_probs"] or self.needs_reference:
            return replace(self, totals=StepTotals(metrics))
        # Every ratio is 1. So the loss is known, and its gradient is that of the cross-entropies times the advantages.
        return replace(self, totals=StepTotals(metrics, loss=-total["advantage"] / weight))

    def _sum_up(self, micro_batches: Sequence[Packs]) -> dict[str, float]:
        names = ("groups", "equal_groups", "reward_sum", "reward_count", "advantage", "old_log_probs")
        total = dict.fromkeys(names, 0.0)
        for packs in micro_batches:
            shares = packs.columns[GROUP_SHARE].astype(float)
            means = packs.columns[GROUP_MEAN]
            rollouts = shares * packs.columns[GROUP_SIZE]
            total["groups"] += float(shares.sum())
            total["equal_groups"] += float(shares[packs.columns[GROUP_DEVIATION] == 0].sum())
            total["reward_sum"] += float(np.nansum(rollouts * means))
            total["reward_count"] += float(rollouts[~np.isnan(means)].sum())
            total["advantage"] += float((self._advantages(packs) * packs.column(LOSS_WEIGHTS)).sum(dtype=float))
            total["old_log_probs"] += np.count_nonzero(~np.isnan(packs.columns[OLD_LOG_PROBS]))
        return total

    def _advantages(self, packs: Packs) -> np.ndarray:
        """Give [tokens], with 0 where a token is no target."""
        columns = packs.columns
        made = self._from_rewards(columns[ROLLOUT_REWARD], columns[GROUP_MEAN], columns[GROUP_DEVIATION])
        given = columns[ADVANTAGE]
        advantages = np.where(np.isnan(given), np.repeat(made, packs.lengths), given)
        return np.where(packs.labels != IGNORE, advantages, 0)

    def _from_rewards(self, rewards: Values, means: Values, deviations: Values) -> Values:
        distances = (rewards - means) * (deviations > 0)  # the mean of equal rewards may have been rounded
        return distances / (deviations + _LEAST_DEVIATION) if self.scale_rewards else distances

    def step_totals(self) -> StepTotals:
        return self.totals

    def token_weights(self, packs: Packs, step: StepCounts) -> np.ndarray | None:
        if self.totals.loss is None:
            return None
        return self._advantages(packs) * NextToken().token_weights(packs, step)

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        columns = targets.columns
        made = self._from_rewards(columns[ROLLOUT_REWARD.name], columns[GROUP_MEAN.name], columns[GROUP_DEVIATION.name])
        advantages = torch.where(columns[ADVANTAGE.name].isnan(), made.float(), columns[ADVANTAGE.name])
        old_log_probs = columns[OLD_LOG_PROBS.name]
        log_ratios = log_probs - torch.where(old_log_probs.isnan(), log_probs.detach(), old_log_probs)
        ratios = log_ratios.detach().exp()

        lowest = 1 - self.epsilon
        highest = 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
        is_clipped = ((ratios < lowest) & (advantages < 0)) | ((ratios > highest) & (advantages > 0))
        # A ratio may overflow. Where it has no gradient, it must stay out of the graph, or 0 · inf would give NaN.
        is_constant = is_clipped | (advantages == 0)
        free_ratios = log_ratios.masked_fill(is_constant, 0).exp()
        losses = -advantages * torch.where(is_constant, ratios.clamp(lowest, highest), free_ratios)

        weights = columns.get(LOSS_WEIGHTS.name, torch.ones_like(advantages)) / (self.step_weight(step) or 1)
        metrics = {"clip_share": (weights * is_clipped).sum()}
        if targets.reference is not None:
            # The ratio makes the gradient that of KL(policy ‖ reference), also where it is 1.
            distances = targets.reference - log_probs
            divergences = (distances.expm1() - distances) * log_ratios.exp()
            losses = losses + self.beta * divergences
            metrics["kl"] = (weights * divergences).sum()
        return (weights * losses).sum(), metrics

    def logged(self, metrics: dict[str, float]) -> dict[str, float]:
        logged = {}
        if metrics["reward_count"]:
            logged["reward"] = metrics["reward_sum"] / metrics["reward_count"]
        logged["clip_share"] = metrics["clip_share"]
        if self.needs_reference:
            logged["kl"] = metrics["kl"]
        # The shares of a group's examples add up to 1 only as far as float32 lets them.
        return logged | {name: round(metrics[name], 2) for name in ("groups", "equal_groups")}

    def step_weight(self, step: StepCounts) -> float:
        return step.target_weight

    def others_for_random_tokens(self) -> list[Objective]:
        return [] if self.needs_reference else [NextToken()]  # a step with no `old_log_probs` has `token_weights`
