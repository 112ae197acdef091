"""An output layer and a weighted sum of the targets' losses, for a head that knows its gradient by the logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Chunking:
    """How a head's loss is computed, a chunk of targets at a time."""

    rows: int  # the targets in a chunk
    statistics: int  # how many numbers `gradient` gives for each
    logit_scale: float
    # From a chunk's raw logits [rows, vocabulary], its target ids [rows] and its place among all targets, to its
    # statistics [statistics, rows] and to the gradient of its losses by the scaled logits.
    gradient: Callable[[Tensor, Tensor, slice], tuple[Tensor, Tensor]]
    total: Callable[[Tensor], Tensor]  # from the statistics of all targets to the weighted sum of their losses


def linear_loss(
    hidden: Tensor, layer: nn.Linear, targets: Tensor, weights: Tensor, chunking: Chunking
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the statistics [statistics, targets]. `hidden` is [targets, width]."""
    return _LinearLoss.apply(hidden, layer.weight, layer.bias, targets, weights, chunking)


def any_layer_loss(
    hidden: Tensor, layer: nn.Module | None, targets: Tensor, weights: Tensor, chunking: Chunking
) -> tuple[Tensor, Tensor]:
    """Do as `linear_loss` does, for a layer with an adapter, say, or with no gradient. Backward runs each chunk again.

    With no `layer`, `hidden` holds the logits.
    """

    def run_chunk(chunk_hidden: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        raw_logits = chunk_hidden.clone() if layer is None else layer(chunk_hidden)
        with torch.no_grad():
            stacked, gradient = chunking.gradient(raw_logits.detach(), targets[chunk].clone(), chunk)
        if not raw_logits.requires_grad:
            return stacked, stacked.new_zeros(())
        # This sum has the gradient of the chunk's loss, though not its value.
        return stacked, ((raw_logits * gradient).sum(-1).float() * weights[chunk]).sum() * chunking.logit_scale

    run: Callable[..., tuple[Tensor, Tensor]] = run_chunk
    if torch.is_grad_enabled():
        run = functools.partial(checkpoint, run_chunk, use_reentrant=False)
    results = [
        run(chunk_hidden, slice(number * chunking.rows, (number + 1) * chunking.rows))
        for number, chunk_hidden in enumerate(hidden.split(chunking.rows))
    ]
    stacked = torch.cat([statistics for statistics, _ in results], dim=1)
    carrier = torch.stack([chunk_sum for _, chunk_sum in results]).sum()
    return chunking.total(stacked) + (carrier - carrier.detach()), stacked


class _LinearLoss(torch.autograd.Function):
    """A linear output layer and the weighted loss in one.

    It takes each chunk's gradient while the chunk's logits are at hand, so they are neither kept nor computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [targets, width]
        layer_weight: Tensor,  # [vocabulary, width]
        layer_bias: Tensor | None,
        targets: Tensor,
        loss_weights: Tensor,  # [targets]
        chunking: Chunking,
    ) -> tuple[Tensor, Tensor]:
        device_type = hidden.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else layer_weight.dtype
        matrix = layer_weight.to(dtype)
        bias = None if layer_bias is None else layer_bias.to(dtype)
        _, weight_trains, bias_trains, *_ = ctx.needs_input_grad

        stacked = loss_weights.new_empty(chunking.statistics, len(targets))
        hidden_grad = torch.empty_like(hidden)
        # With one chunk, its matmul is the weight's gradient. Several chunks are summed in float32.
        is_one_chunk = 0 < len(targets) <= chunking.rows
        weight_grad = None
        if weight_trains and not is_one_chunk:
            weight_grad = torch.zeros_like(layer_weight, dtype=torch.float32)
        bias_grad = loss_weights.new_zeros(len(layer_weight)) if bias_trains else None

        with torch.autocast(device_type, enabled=False):
            for start in range(0, len(targets), chunking.rows):
                chunk = slice(start, start + chunking.rows)
                states = hidden[chunk].to(dtype)
                # A view of the targets would make the compiled function depend on its offset.
                stacked[:, chunk], logit_grad = chunking.gradient(
                    F.linear(states, matrix, bias), targets[chunk].clone(), chunk
                )
                # The loss weights go on the narrow side of each matmul, which saves a pass over the logits.
                factor = loss_weights[chunk, None] * chunking.logit_scale
                hidden_grad[chunk] = (logit_grad @ matrix) * factor
                if weight_grad is not None and dtype == torch.float32:
                    weight_grad.addmm_(logit_grad.T, states * factor)
                elif weight_grad is not None:
                    weight_grad += logit_grad.T @ (states * factor).to(dtype)
                elif weight_trains:
                    weight_grad = logit_grad.T @ (states * factor).to(dtype)
                if bias_grad is not None:
                    bias_grad += (logit_grad * factor).sum(0)
                del logit_grad  # before the next chunk's logits are made

        ctx.gradients = (hidden_grad, weight_grad, bias_grad)
        ctx.mark_non_differentiable(stacked)
        return chunking.total(stacked), stacked

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, _stacked_grad: Tensor) -> Any:
        gradients = [None if gradient is None else gradient.mul_(total_grad) for gradient in ctx.gradients]
        del ctx.gradients
        return *gradients, None, None, None
