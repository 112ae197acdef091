"""A user's own function as an objective."""

from dataclasses import dataclass

import torch
from torch import Tensor

from packing.core.errors import PackingError, brief
from packing.core.tokens import StepCounts
from packing.core.user_code import UserFunction
from packing.model.failures import is_machine_failure
from packing.objectives.base import Metrics, Objective, Targets


@dataclass(frozen=True)
class FunctionObjective(Objective):
    """The function takes the arguments of `loss`. It returns the loss, or the loss and a dict of metrics."""

    metrics = None

    code: UserFunction

    @property
    def needs_reference(self) -> bool:
        return bool(getattr(self.code.function, "needs_reference", False))

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        setting = f"train.objective={self.code}"
        try:
            result = self.code.function(log_probs, targets, step)
        except Exception as error:  # the user's own code may raise anything
            if is_machine_failure(error):
                raise
            message = f"{setting} raised {type(error).__name__}: {brief(error)}."
            if isinstance(error, KeyError):
                message += f" Its columns are: {', '.join(targets.columns) or 'none'}. data.keep_columns adds others."
            raise PackingError(message) from error

        if isinstance(result, tuple) and len(result) == 2:
            loss, metrics = result
        else:
            loss = result
            metrics = {}
        is_scalar = isinstance(loss, Tensor) and loss.ndim == 0
        if not is_scalar or (log_probs.requires_grad and not loss.requires_grad):
            raise PackingError(f"{setting} should return one number, as a tensor that is made from `log_probs`.")
        if not isinstance(metrics, dict) or any(torch.as_tensor(value).ndim for value in metrics.values()):
            raise PackingError(f"The metrics of {setting} should be a dict of single numbers.")
        return loss, {str(name): torch.as_tensor(value) for name, value in metrics.items()}
