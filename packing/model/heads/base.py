"""The head seam: from a pass's last hidden states to what an objective asks for.

A head sees the logits of one chunk of targets at a time, so the logits of a whole micro-batch never exist.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packing.core.tokens import Packs
from packing.model.batch import Batch

CHUNK_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 24}  # the most logits in one chunk, by the type of device
T = TypeVar("T")


@dataclass(frozen=True)
class LogitMap:
    """What a model does to its output layer's result: Cohere and Granite scale it, and Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, raw_logits: Tensor) -> Tensor:
        scaled = raw_logits if self.scale == 1 else raw_logits * self.scale
        if self.cap is None:
            return scaled
        return torch.tanh(scaled / self.cap) * self.cap


@dataclass(frozen=True)
class FinalStates:
    """A pass's last hidden states, and how to make logits of them."""

    hidden: Tensor  # [tokens, width]
    output_layer: nn.Module | None  # None: the model has made all logits itself, and `hidden` holds those
    logit_map: LogitMap
    vocab_size: int
    score_layer: nn.Linear | None = None  # of a reward model

    @property
    def chunk_rows(self) -> int:
        """How many targets one chunk has."""
        return max(1, CHUNK_LOGITS[self.hidden.device.type] // self.vocab_size)

    def map_chunks(self, function: Callable[[Tensor, Tensor], T], batch: Batch) -> list[T]:
        """Call `function` on each chunk's float32 logits [rows, vocabulary] and target ids [rows].

        The logits are not kept: backward computes them again.
        """
        output_layer = self.output_layer
        if output_layer is None:
            return [function(self.hidden[batch.predictors].float(), batch.targets)]

        def run_chunk(hidden: Tensor, targets: Tensor) -> T:
            return function(self.logit_map(output_layer(hidden).float()), targets)

        run: Callable[..., T] = run_chunk
        if torch.is_grad_enabled():
            run = functools.partial(checkpoint, run_chunk, use_reentrant=False)
        hidden = self.hidden.index_select(0, batch.predictors)
        return list(map(run, hidden.split(self.chunk_rows), batch.targets.split(self.chunk_rows)))


class HeadOutput(NamedTuple):
    """The result of a pass. It is a tuple because DDP and FSDP look through those for tensors."""

    total: Tensor  # the loss if the batch has weights; otherwise just a scalar that depends on the whole pass
    token_losses: Tensor  # [targets]: the cross-entropies; detached if the batch has weights
    values: Tensor | None = None  # [targets, ...]: for the objective's `loss`; None where `total` is the loss
    z_loss: Tensor | None = None  # before its coefficient, and detached. `total` includes it.
    predictions: Tensor | None = None  # [targets]: the likeliest tokens
    router_loss: Tensor | None = None  # a mixture of experts' auxiliary loss, before its coefficient
    metrics: dict[str, Tensor] | None = None  # the objective's, where `total` is the loss. They are weighted as it is.


@dataclass(frozen=True)
class Head:
    """A new head implements `values`, or else `__call__` if it needs the hidden states and not the logits."""

    merges_copies: ClassVar[bool] = True  # a target that several segments share goes through the head once

    z_loss: float = field(default=0, kw_only=True)  # the coefficient of the z-loss in `total`, if the head has one

    def values(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return [rows, ...] for the objective, from one chunk's logits [rows, vocabulary] and target ids [rows]."""
        raise NotImplementedError

    def __call__(self, states: FinalStates, batch: Batch, predict: bool) -> HeadOutput:
        """Return an entry for each of the batch's distinct targets."""

        def of_chunk(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            token_losses = F.cross_entropy(logits.detach(), targets, reduction="none")
            return self.values(logits, targets), token_losses, logits.argmax(-1)

        values, token_losses, predictions = map(torch.cat, zip(*states.map_chunks(of_chunk, batch), strict=True))
        return HeadOutput(values.sum(), token_losses, values, predictions=predictions if predict else None)

    def for_micro_batch(self, batch: Batch, packs: Packs | None, teacher: FinalStates | None) -> Self:
        """Return the head for one pass, with whatever it needs of the packs' columns or of the teacher's states.

        `packs` is None for a filler, and `teacher` if the engine has none.
        """
        return self

    def compiled(self, compile_function: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Self:
        """Return this head with its inner loop compiled, if it has one that gains from that."""
        return self
