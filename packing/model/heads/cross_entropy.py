"""The head and its cross-entropy, a chunk of targets at a time, so that all logits never exist."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_CHUNK_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 24}
_FUSED_CHUNKS = 4  # times larger: with no float32 copy, a logit takes less than half the memory


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its head's output: Cohere and Granite scale it, and Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        scaled = raw if self.scale == 1 else raw * self.scale
        return scaled if self.cap is None else torch.tanh(scaled / self.cap) * self.cap


@dataclass(frozen=True)
class Extras:
    """What the head works out beside each cross-entropy."""

    z_loss: float = 0  # its coefficient
    predict: bool = False

    def stacked(self, losses: Tensor, total: Tensor | None, logits: Tensor) -> Tensor:
        """[1 to 3, rows]: the cross-entropy; the square of the log-normalizer `total`; the likeliest token."""
        rows = [losses, *([] if total is None or not self.z_loss else [total.square()])]
        rows += [logits.detach().argmax(-1).float()] if self.predict else []
        return torch.stack(rows) if len(rows) > 1 else losses[None]


class HeadLoss(NamedTuple):
    total: Tensor  # the weighted sum, with the z-loss
    token_losses: Tensor  # cross-entropies; detached if there are weights
    z: Tensor | None  # the z-loss before its coefficient, detached
    predictions: Tensor | None


PLAIN = Extras()
Slope = Callable[[Tensor, Tensor, LogitMap, Extras], tuple[Tensor, Tensor]]


def losses_of(logits: Tensor, wanted: Tensor, extras: Extras) -> Tensor:
    total = logits.logsumexp(-1) if extras.z_loss else None
    return extras.stacked(F.cross_entropy(logits, wanted, reduction="none"), total, logits)


def slope_in_place(raw: Tensor, wanted: Tensor, logit_map: LogitMap, extras: Extras = PLAIN) -> tuple[Tensor, Tensor]:
    """As `losses_of`, and the gradient by the scaled logits. `raw` is [rows, vocabulary], and `wanted` [rows]."""
    logits = raw if logit_map == LogitMap() else logit_map(raw.float())
    slope = torch.log_softmax(logits, -1, dtype=torch.float32)
    picked = slope.gather(1, wanted[:, None])
    total = logits.gather(1, wanted[:, None]).float() - picked if extras.z_loss else None
    losses, own = extras.stacked(-picked[:, 0], None if total is None else total[:, 0], logits), picked.expm1()
    slope.exp_()  # softmax, less one-hot
    if total is not None:
        own = own + 2 * extras.z_loss * total * picked.exp()
        slope *= 1 + 2 * extras.z_loss * total
    slope.scatter_(1, wanted[:, None], own)
    if logit_map.cap is not None:
        slope *= 1 - logits.div_(logit_map.cap).square_()
    return losses, slope.to(raw.dtype)


def slope_to_fuse(raw: Tensor, wanted: Tensor, logit_map: LogitMap, extras: Extras = PLAIN) -> tuple[Tensor, Tensor]:
    """The same with no scatter, so that the compiler makes it one kernel, which writes nothing in float32."""
    logits = logit_map(raw.float())
    total = logits.logsumexp(-1, keepdim=True)
    picked = logit_map(raw.gather(1, wanted[:, None]).float()) - total
    is_wanted, chances = torch.arange(raw.shape[1], device=raw.device) == wanted[:, None], (logits - total).exp()
    losses, slope = extras.stacked(-picked[:, 0], total[:, 0], logits), torch.where(is_wanted, picked.expm1(), chances)
    if extras.z_loss:
        slope = slope + 2 * extras.z_loss * total * chances
    if logit_map.cap is not None:
        slope = slope * (1 - (logits / logit_map.cap).square())
    return losses, slope.to(raw.dtype)


def head_loss(
    head: Any,
    logit_map: LogitMap,
    hidden: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    vocab_size: int,
    fused: Slope | None = None,
    extras: Extras = PLAIN,
) -> HeadLoss:
    """The result of `weighted`, for the cross-entropies of these targets. `hidden` is [targets, width].

    `fused` is `slope_to_fuse`, compiled.
    """
    rows = max(1, _CHUNK_LOGITS[hidden.device.type] // vocab_size)
    if weights is not None and type(head) is nn.Linear and torch.is_grad_enabled():
        rows *= _FUSED_CHUNKS if fused else 1
        options = (logit_map, rows, fused, extras)
        total, losses = _LinearLoss.apply(hidden, head.weight, head.bias, targets, weights, *options)
        return weighted(losses, weights, extras)._replace(total=total)

    def chunk_losses(states: Tensor, wanted: Tensor) -> Tensor:
        return losses_of(logit_map(head(states).float()), wanted, extras)

    run = functools.partial(checkpoint, chunk_losses, use_reentrant=False) if torch.is_grad_enabled() else chunk_losses
    return weighted(torch.cat(list(map(run, hidden.split(rows), targets.split(rows))), dim=1), weights, extras)


def weighted(losses: Tensor, weights: Tensor | None, extras: Extras) -> HeadLoss:
    """From `losses_of`. With no weights, the total is the plain sum, and each loss keeps its gradient."""
    predictions = losses[-1].long() if extras.predict else None
    if weights is None:
        return HeadLoss(losses[0].sum(), losses[0], None, predictions)
    total, z = (losses[0] * weights).sum(), (losses[1] * weights).sum() if extras.z_loss else None
    if z is None:
        return HeadLoss(total, losses[0].detach(), None, predictions)
    return HeadLoss(total + extras.z_loss * z, losses[0].detach(), z.detach(), predictions)


class _LinearLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        logit_map: LogitMap,
        rows: int,
        fused: Slope | None,
        extras: Extras,
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        matrix, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        losses = weights.new_empty(1 + bool(extras.z_loss) + extras.predict, len(targets))
        d_hidden = torch.empty_like(hidden)
        # One chunk's product is the gradient itself. Several are summed in float32.
        summed = ctx.needs_input_grad[1] and not 0 < len(targets) <= rows
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if summed else None
        d_bias = weights.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        with torch.autocast(device, enabled=False):
            for start in range(0, len(targets), rows):
                chunk = slice(start, start + rows)
                states = hidden[chunk].to(dtype)
                slope_of = fused if fused and len(states) > 1 else slope_in_place  # one row would be a new graph
                wanted = targets[chunk].clone()
                losses[:, chunk], slope = slope_of(F.linear(states, matrix, offset), wanted, logit_map, extras)
                # The weights go on the narrow side of each product, which spares a pass over the logits.
                factor = weights[chunk, None] * logit_map.scale
                d_hidden[chunk] = (slope @ matrix) * factor
                if d_weight is not None and dtype == torch.float32:
                    d_weight.addmm_(slope.T, states * factor)
                elif d_weight is not None:
                    d_weight += slope.T @ (states * factor).to(dtype)
                elif ctx.needs_input_grad[1]:
                    d_weight = slope.T @ (states * factor).to(dtype)
                if d_bias is not None:
                    d_bias += (slope * factor).sum(0)
                del slope  # before the next chunk's logits are made
        ctx.gradients = (d_hidden, d_weight, d_bias)
        ctx.mark_non_differentiable(losses)
        return weighted(losses, weights, extras).total, losses

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _: Tensor) -> Any:
        gradients = [None if each is None else each.mul_(outer) for each in ctx.gradients]
        del ctx.gradients
        return *gradients, None, None, None, None, None, None
