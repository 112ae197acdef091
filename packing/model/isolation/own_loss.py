"""For those who train through the model's own loss: it must be that of `Batches`, and take a weight for each label."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from packing.core.tokens import IGNORE, WEIGHTS
from packing.model.attention.backends import autocast
from packing.model.isolation.check import TOLERANCE, Check
from packing.model.structure import base_of
from packing.model.weights.matmuls import replace_forward


@torch.no_grad()
def prepare_own_loss(model: Any, check: Check) -> list[str]:
    """Returns what the user should be told."""
    base, batch = base_of(model).eval(), check.short
    if not isinstance(base.loss_function, _WeightedLoss):
        base.loss_function = _WeightedLoss(base.loss_function)
    labels = batch.input_ids.masked_fill(batch.position_ids == 0, IGNORE)
    routing = {"output_router_logits": False} if getattr(base.config, "output_router_logits", False) else {}

    def own(items: int, **more: Any) -> float:
        try:
            return float(model(**batch.inputs(), **routing, labels=labels, num_items_in_batch=items, **more).loss)
        except (TypeError, ValueError, RuntimeError, NotImplementedError):  # it takes no labels, or not these
            return math.nan

    def same(found: float, expected: Any) -> bool:
        return math.isclose(found, expected, rel_tol=TOLERANCE[check.dtype] / 10)

    with autocast(check.device, check.dtype):
        logits, loss = model(**batch.inputs(), **routing).logits, own(7)
        unshifted = F.cross_entropy(logits[0].float(), labels[0], reduction="sum") / 7
        expected = _summed(logits, labels, None) / 7
        if same(own(14), loss / 2) and abs(loss - unshifted) > 1e-2 * abs(loss - expected):
            if not same(own(7, **{WEIGHTS: torch.full_like(labels, 3.0, dtype=torch.float32)}), 3 * expected):
                replace_forward(base, _weighted_from_logits)
            other = f"Warning: the loss of {type(base).__name__} is not plain next-token cross-entropy. It is kept."
            return [] if same(loss, expected) else [other]
    replace_forward(base, _from_logits)
    return [
        f"The loss of {type(base).__name__} does not shift the labels, or does not divide by the step's targets. "
        "Packed batches get next-token cross-entropy from its logits instead."
    ]


def _summed(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    losses = F.cross_entropy(logits[0, :-1].float(), labels[0, 1:].to(logits.device), reduction="none")
    return (losses if weights is None else losses * weights[0, 1:].to(logits.device)).sum()


class _WeightedLoss:
    def __init__(self, plain: Callable[..., Tensor]) -> None:
        self.plain = plain

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (weights := kwargs.pop(WEIGHTS, None)) is None:
            return self.plain(logits, labels, *args, **kwargs)
        return _summed(logits, labels, weights) / kwargs["num_items_in_batch"]


def _weighted_from_logits(former: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return _from_logits(former, model, *args, **kwargs) if WEIGHTS in kwargs else former(model, *args, **kwargs)


def _from_logits(former: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("segments") is None or kwargs.get("labels") is None:
        return former(model, *args, **kwargs)
    labels, weights, items = (kwargs.pop(key, None) for key in ("labels", WEIGHTS, "num_items_in_batch"))
    output = former(model, *args, **kwargs)
    loss = _summed(output.logits, labels, weights) / ((labels[0, 1:] != IGNORE).sum() if items is None else items)
    has_place = dataclasses.is_dataclass(output) and hasattr(output, "loss")
    return type(output)(loss=loss, **output) if has_place else CausalLMOutput(loss=loss, logits=output.logits)
