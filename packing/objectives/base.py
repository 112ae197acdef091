"""Objectives: from each target's log-probability to a loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from packing.core.errors import PackingError, brief
from packing.core.tokens import WEIGHTS, Packs, StepCounts
from packing.model.failures import is_machine_failure

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Targets:
    """Of one micro-batch. Each tensor has an entry for each target."""

    segment: Tensor  # its number in the micro-batch
    example: Tensor  # likewise. An example is whole in one micro-batch.
    columns: dict[str, Tensor]  # the row format's own, of the target's token or of its segment
    num_segments: int
    num_examples: int
    reference: Tensor | None = None  # the log-probability under the model as the run began, if the objective asks


class Objective:
    """A step's loss is the sum over its micro-batches on all ranks, so divide by the step's own counts."""

    metrics: tuple[str, ...] = ()  # the names that `loss` gives. They are summed in the same way, and logged.
    names_metrics = True  # or else the ranks have to tell each other
    needs_reference = False

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        raise NotImplementedError

    def step_weight(self, step: StepCounts) -> float:
        """In the mean over an evaluation's steps."""
        return step.examples

    def weights(self, packs: Packs, step: StepCounts) -> float | np.ndarray | None:
        """In place of `loss`, where that is a weighted sum of the targets' cross-entropies: each token's weight.

        The head's gradient is then made with its logits. Otherwise backward computes them again.
        """
        return None


class NextToken(Objective):
    """The mean over the step's targets, or over its documents' means. A weight of 2 counts as a second copy would."""

    def weights(self, packs: Packs, step: StepCounts) -> float | np.ndarray:
        given = packs.token_columns.get(WEIGHTS, 1.0)
        if self.settings.loss_weighting == "token":
            return given * (1 / (step.target_weight or 1))
        return given * np.repeat(1 / (step.document_weight or 1) / np.maximum(packs.segment_targets, 1), packs.lengths)


class _Unweighted(Objective):
    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        return -log_probs.sum() / max(step.target_tokens, 1), {}


def stand_in_for(objective: Objective) -> Objective:
    """For made-up packs. It takes the same way through the head, and needs no pairs, columns or reference."""
    return objective if isinstance(objective, NextToken) else _Unweighted(objective.settings)


class Preference(Objective):
    """The mean over the step's pairs. A pair is two segments, the chosen answer's first."""

    metrics = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")
    per_token = True  # an answer's score is the mean over its targets, and not their sum

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        def by_answer(values: Tensor) -> Tensor:
            """[pairs, 2]"""
            return values.new_zeros(targets.num_segments).index_add(0, targets.segment, values).view(-1, 2)

        ones, beta = torch.ones_like(log_probs), self.settings.beta
        sizes = by_answer(ones)
        shares = (by_answer(targets.columns.get(WEIGHTS, ones)) / sizes).mean(1) / self.step_weight(step)
        sums = by_answer(log_probs if targets.reference is None else log_probs - targets.reference)
        losses = self.pair_losses(*(sums / sizes if self.per_token else sums).T)
        if self.settings.sft_weight:
            losses = losses - self.settings.sft_weight * (by_answer(log_probs) / sizes)[:, 0]
        chosen, rejected = beta * (sums if self.needs_reference else sums / sizes).detach().T
        rewards = ((chosen > rejected).float(), chosen - rejected, chosen, rejected)
        return (losses * shares).sum(), {
            name: (e * shares).sum() for name, e in zip(self.metrics, rewards, strict=True)
        }

    def step_weight(self, step: StepCounts) -> float:
        return step.document_weight / 2

    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """From the two answers' scores: log-probabilities, less the reference's if there is one."""
        raise NotImplementedError

    def _logistic(self, leads: Tensor) -> Tensor:
        doubt = self.settings.label_smoothing
        return -(1 - doubt) * F.logsigmoid(leads) - doubt * F.logsigmoid(-leads)


class Dpo(Preference):
    needs_reference, per_token = True, False

    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self._logistic(self.settings.beta * (chosen - rejected))


class Ipo(Preference):
    needs_reference = True

    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return (chosen - rejected - 1 / (2 * self.settings.beta)).square()


class Orpo(Preference):
    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        def log_odds(score: Tensor) -> Tensor:
            return score - torch.log(-score.clamp_max(-1e-7).expm1())  # an answer that is certain has no odds

        return -chosen - self.settings.beta * F.logsigmoid(log_odds(chosen) - log_odds(rejected))


class Simpo(Preference):
    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self._logistic(self.settings.beta * (chosen - rejected) - self.settings.simpo_gamma)


class UserObjective(Objective):
    """`settings.objective` is a `UserFunction`."""

    names_metrics = False

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.name, self.function = f"train.objective={settings.objective}", settings.objective.function
        self.needs_reference = bool(getattr(self.function, "needs_reference", False))

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        try:
            result = self.function(log_probs, targets, step)
        except Exception as error:  # the user's own code
            if is_machine_failure(error):
                raise
            columns = f" Its columns are: {', '.join(targets.columns) or 'none'}. data.keep_columns adds others."
            hint = columns * isinstance(error, KeyError)
            raise PackingError(f"{self.name} raised {type(error).__name__}: {brief(error)}.{hint}") from error
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor) or loss.ndim or loss.requires_grad < log_probs.requires_grad:
            raise PackingError(f"{self.name} should return one number, as a tensor that is made from `log_probs`.")
        if not isinstance(metrics, dict) or any(torch.as_tensor(each).ndim for each in metrics.values()):
            raise PackingError(f"The metrics of {self.name} should be a dict of single numbers.")
        return loss, {str(name): torch.as_tensor(each) for name, each in metrics.items()}


OBJECTIVES: dict[str, type[Objective]] = {"sft": NextToken, "dpo": Dpo, "ipo": Ipo, "orpo": Orpo, "simpo": Simpo}


def make_objective(settings: Any) -> Objective:
    if not isinstance(name := settings.objective, str):
        return UserObjective(settings)
    if name not in OBJECTIVES:
        raise PackingError(
            f"train.objective should be one of {', '.join(OBJECTIVES)} or module:function, not '{name}'."
        )
    return OBJECTIVES[name](settings)
