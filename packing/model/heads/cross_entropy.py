"""The default head: each target's log-probability, and the weighted cross-entropy loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packing.model.batch import Batch
from packing.model.heads.base import FinalStates, Head, HeadOutput, LogitMap
from packing.model.heads.weighted_loss import Chunking, linear_loss

_FUSED_CHUNK_FACTOR = 4  # a fused chunk is this much larger: with no float32 copy, a logit takes under half the memory


@dataclass(frozen=True)
class Statistics:
    """Which numbers are computed for each target. They travel as the rows of one tensor, [1 to 3, targets].

    The first row is the cross-entropy. With a z-loss, the next is the square of the log-normalizer. With `predict`,
    the last is the likeliest token.
    """

    z_loss: float = 0  # its coefficient
    predict: bool = False

    @property
    def rows(self) -> int:
        return 1 + bool(self.z_loss) + self.predict

    def stack(self, losses: Tensor, log_normalizer: Tensor | None, logits: Tensor) -> Tensor:
        rows = [losses]
        if self.z_loss and log_normalizer is not None:
            rows.append(log_normalizer.square())
        if self.predict:
            rows.append(logits.detach().argmax(-1).float())
        return torch.stack(rows) if len(rows) > 1 else losses[None]

    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_normalizer = logits.logsumexp(-1) if self.z_loss else None
        return self.stack(F.cross_entropy(logits, targets, reduction="none"), log_normalizer, logits)

    def to_output(self, stacked: Tensor, weights: Tensor | None) -> HeadOutput:
        """Sum the losses by their weights. With no weights, each target's log-probability keeps its gradient."""
        losses = stacked[0]
        predictions = stacked[-1].long() if self.predict else None
        if weights is None:
            return HeadOutput(losses.sum(), losses, values=-losses, predictions=predictions)
        total = (losses * weights).sum()
        if not self.z_loss:
            return HeadOutput(total, losses.detach(), predictions=predictions)
        z_loss = (stacked[1] * weights).sum()
        total = total + self.z_loss * z_loss
        return HeadOutput(total, losses.detach(), z_loss=z_loss.detach(), predictions=predictions)


_LOSSES_ALONE = Statistics()

# From one chunk's raw logits [rows, vocabulary] and target ids [rows], to its statistics and to the gradient of its
# losses by the scaled logits.
ChunkGradient = Callable[[Tensor, Tensor, LogitMap, Statistics], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class LogProbs(Head):
    """Gives the objective each target's log-probability. If the batch has weights, it computes the loss itself."""

    fused_gradient: ChunkGradient | None = None  # `gradient_to_fuse`, compiled

    def __call__(self, states: FinalStates, batch: Batch, predict: bool) -> HeadOutput:
        trains_on_weights = batch.weights is not None and torch.is_grad_enabled()
        # The z-loss is only for training, and is weighted as the cross-entropy is.
        statistics = Statistics(self.z_loss if trains_on_weights else 0, predict)
        layer = states.output_layer
        if not (trains_on_weights and type(layer) is nn.Linear):
            stacked = torch.cat(states.map_chunks(statistics.of_logits, batch), dim=1)
            return statistics.to_output(stacked, batch.weights)

        def gradient(raw_logits: Tensor, targets: Tensor, _chunk: slice) -> tuple[Tensor, Tensor]:
            function: ChunkGradient = gradient_in_place
            if self.fused_gradient and len(targets) > 1:  # a single row would compile a new graph
                function = self.fused_gradient
            return function(raw_logits, targets, states.logit_map, statistics)

        chunking = Chunking(
            rows=states.chunk_rows * (_FUSED_CHUNK_FACTOR if self.fused_gradient else 1),
            statistics=statistics.rows,
            logit_scale=states.logit_map.scale,
            gradient=gradient,
            total=lambda stacked: statistics.to_output(stacked, batch.weights).total,
        )
        assert batch.weights is not None
        hidden = states.hidden.index_select(0, batch.predictors)
        total, stacked = linear_loss(hidden, layer, batch.targets, batch.weights, chunking)
        return statistics.to_output(stacked, batch.weights)._replace(total=total)

    def compiled(self, compile_function: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Self:
        return replace(self, fused_gradient=compile_function(gradient_to_fuse))


def gradient_in_place(
    raw_logits: Tensor, targets: Tensor, logit_map: LogitMap, statistics: Statistics = _LOSSES_ALONE
) -> tuple[Tensor, Tensor]:
    """A `ChunkGradient` for eager mode. It turns the log-softmax into the gradient in place, to save memory."""
    logits = raw_logits if logit_map == LogitMap() else logit_map(raw_logits.float())
    log_probs = torch.log_softmax(logits, -1, dtype=torch.float32)
    target_log_probs = log_probs.gather(1, targets[:, None])
    log_normalizer = None
    if statistics.z_loss:
        log_normalizer = logits.gather(1, targets[:, None]).float() - target_log_probs
    stacked = statistics.stack(
        -target_log_probs[:, 0], None if log_normalizer is None else log_normalizer[:, 0], logits
    )

    # The gradient is the softmax less the one-hot target. expm1 keeps it precise for a target that is nearly certain.
    at_target = target_log_probs.expm1()
    gradient = log_probs.exp_()
    if log_normalizer is not None:
        at_target = at_target + 2 * statistics.z_loss * log_normalizer * target_log_probs.exp()
        gradient *= 1 + 2 * statistics.z_loss * log_normalizer
    gradient.scatter_(1, targets[:, None], at_target)
    if logit_map.cap is not None:
        gradient *= 1 - logits.div_(logit_map.cap).square_()
    return stacked, gradient.to(raw_logits.dtype)


def gradient_to_fuse(
    raw_logits: Tensor, targets: Tensor, logit_map: LogitMap, statistics: Statistics = _LOSSES_ALONE
) -> tuple[Tensor, Tensor]:
    """A `ChunkGradient` for the compiler. With no scatter it becomes one kernel, which writes nothing in float32."""
    logits = logit_map(raw_logits.float())
    log_normalizer = logits.logsumexp(-1, keepdim=True)
    target_log_probs = logit_map(raw_logits.gather(1, targets[:, None]).float()) - log_normalizer
    is_target = torch.arange(raw_logits.shape[1], device=raw_logits.device) == targets[:, None]
    probs = (logits - log_normalizer).exp()
    stacked = statistics.stack(-target_log_probs[:, 0], log_normalizer[:, 0], logits)

    gradient = torch.where(is_target, target_log_probs.expm1(), probs)
    if statistics.z_loss:
        gradient = gradient + 2 * statistics.z_loss * log_normalizer * probs
    if logit_map.cap is not None:
        gradient = gradient * (1 - (logits / logit_map.cap).square())
    return stacked, gradient.to(raw_logits.dtype)
