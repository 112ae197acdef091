"""The model's own loss, for those who train through it in a loop of their own.

It must be the loss that `Batches` describes: next-token cross-entropy with a weight for each label, divided by the
step's targets. The functions whose first argument is `former` replace the model's forward: see `replace_forward`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from packing.core.columns import LOSS_WEIGHTS
from packing.core.tokens import IGNORE
from packing.model.devices import autocast
from packing.model.isolation.check import TOLERANCE, IsolationCheck
from packing.model.structure import base_of
from packing.model.weights.subclassing import replace_forward

# Any values would do that a model cannot arrive at by itself.
_TRIED_TARGET_COUNT = 7
_TRIED_WEIGHT = 3.0


@torch.no_grad()
def prepare_own_loss(model: PreTrainedModel, check: IsolationCheck) -> list[str]:
    """Try the model's loss on a short pack, and replace what is wrong with it. Return what the user should be told."""
    base = base_of(model)
    base.eval()
    if not isinstance(base.loss_function, _WeightedLoss):
        base.loss_function = _WeightedLoss(base.loss_function)

    batch = check.short
    labels = batch.input_ids.masked_fill(batch.position_ids == 0, IGNORE)
    inputs = batch.inputs()
    if getattr(base.config, "output_router_logits", False):
        inputs["output_router_logits"] = False  # or the router's loss would be added

    def model_loss(target_count: int, **keywords: Tensor) -> float:
        try:
            return float(model(**inputs, labels=labels, num_items_in_batch=target_count, **keywords).loss)
        except (TypeError, ValueError, RuntimeError, NotImplementedError):  # it takes no labels, or not these
            return math.nan

    def is_close(actual: float, expected: float) -> bool:
        return math.isclose(actual, expected, rel_tol=TOLERANCE[check.dtype] / 10)

    with autocast(check.device, check.dtype):
        logits = model(**inputs).logits
        loss = model_loss(_TRIED_TARGET_COUNT)
        unshifted_loss = float(F.cross_entropy(logits[0].float(), labels[0], reduction="sum")) / _TRIED_TARGET_COUNT
        expected_loss = float(_summed_cross_entropy(logits, labels, None)) / _TRIED_TARGET_COUNT
        divides_by_targets = is_close(model_loss(2 * _TRIED_TARGET_COUNT), loss / 2)
        shifts_labels = abs(loss - unshifted_loss) > 1e-2 * abs(loss - expected_loss)
        if not (divides_by_targets and shifts_labels):
            replace_forward(base, _forward_with_loss_from_logits)
            return [
                f"The loss of {type(base).__name__} does not shift the labels, or does not divide by the step's "
                "targets. Packed batches get next-token cross-entropy from its logits instead."
            ]
        weights = torch.full_like(labels, _TRIED_WEIGHT, dtype=torch.float32)
        weighted_loss = model_loss(_TRIED_TARGET_COUNT, **{LOSS_WEIGHTS.name: weights})

    if not is_close(weighted_loss, _TRIED_WEIGHT * expected_loss):  # the weights do not reach `loss_function`
        replace_forward(base, _forward_with_weighted_loss_from_logits)
    if not is_close(loss, expected_loss):
        return [f"Warning: the loss of {type(base).__name__} is not plain next-token cross-entropy. It is kept."]
    return []


def _summed_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Sum the next-token losses. `logits` is [1, tokens, vocabulary]; `labels` and `weights` are [1, tokens]."""
    losses = F.cross_entropy(logits[0, :-1].float(), labels[0, 1:].to(logits.device), reduction="none")
    if weights is not None:
        losses = losses * weights[0, 1:].to(logits.device)
    return losses.sum()


class _WeightedLoss:
    """A model's `loss_function` that also takes a weight for each label."""

    def __init__(self, unweighted: Callable[..., Tensor]) -> None:
        self.unweighted = unweighted

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weights = kwargs.pop(LOSS_WEIGHTS.name, None)
        if weights is None:
            return self.unweighted(logits, labels, *args, **kwargs)
        return _summed_cross_entropy(logits, labels, weights) / kwargs["num_items_in_batch"]


def _forward_with_weighted_loss_from_logits(former: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace the model's loss only for a batch that has weights."""
    if LOSS_WEIGHTS.name in kwargs:
        return _forward_with_loss_from_logits(former, model, *args, **kwargs)
    return former(model, *args, **kwargs)


def _forward_with_loss_from_logits(former: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace the model's loss for a packed batch that has labels."""
    if kwargs.get("segments") is None or kwargs.get("labels") is None:
        return former(model, *args, **kwargs)
    labels = kwargs.pop("labels")
    weights = kwargs.pop(LOSS_WEIGHTS.name, None)
    target_count = kwargs.pop("num_items_in_batch", None)
    if target_count is None:
        target_count = (labels[0, 1:] != IGNORE).sum()
    output = former(model, *args, **kwargs)
    loss = _summed_cross_entropy(output.logits, labels, weights) / target_count
    has_loss_field = dataclasses.is_dataclass(output) and hasattr(output, "loss")
    if has_loss_field:
        return type(output)(loss=loss, **output)
    return CausalLMOutput(loss=loss, logits=output.logits)
