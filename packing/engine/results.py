"""What the engine returns of a step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ForwardResult:
    """The result of a step's forward passes. It is the same on every rank."""

    loss: float | None  # the objective's, without a z-loss or a router's loss. None: the step has no target.
    source_losses: list[float]  # the cross-entropy, summed over each source's targets
    metrics: dict[str, float]  # the objective's own
    correct_tokens: int | None  # with `token_accuracy`: how many targets were the likeliest token


@dataclass(frozen=True)
class StepResult(ForwardResult):
    """The result of a step's forward and backward passes. It is the same on every rank."""

    router_loss: float | None  # before its coefficient
    z_loss: float | None  # before its coefficient
    computed_tokens: int
    source_targets: list[int]  # those that `source_losses` and `correct_tokens` cover: all but the skipped examples'
    grad_norm: float
    signals: list[bool]  # each is true if it was on any rank

    @property
    def finite(self) -> bool:
        return math.isfinite((self.loss or 0) + self.grad_norm)
