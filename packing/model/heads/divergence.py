"""The heads of distillation: the divergence from a teacher's whole distribution, or from its stored top k.

Both take a chunk's gradient by formula while its logits are at hand, so neither model's logits are kept or made twice.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from packing.core.columns import TOP_IDS, TOP_LOG_PROBS
from packing.core.tokens import IGNORE, Packs
from packing.model.batch import Batch, on_device
from packing.model.heads.base import FinalStates, Head, HeadOutput, LogitMap
from packing.model.heads.weighted_loss import Chunking, any_layer_loss, linear_loss

_NEVER = -1e4  # the log-probability of a class that is not there. Unlike -inf, it makes no NaN.
_LEAST_TEACHER_REST = 2.0**-24  # 1 less a sum of float32 probabilities says nothing below this
_LEAST_STUDENT_REST = 1e-30


@dataclass(frozen=True)
class Formula:
    """A target's loss: the divergence at `temperature`, plus `sft_weight` times the cross-entropy of its label."""

    temperature: float = 1.0
    reverse_kl: float = 0.0
    sft_weight: float = 0.0


@dataclass(frozen=True)
class _Student:
    """What the functions for one chunk need to know, beside its tensors."""

    formula: Formula
    logit_map: LogitMap
    predict: bool


@dataclass(frozen=True)
class _DivergenceHead(Head):
    """It computes the loss itself, so the batch must have weights."""

    formula: Formula

    def chunk_rows(self, states: FinalStates) -> int:
        return max(states.chunk_rows // 2, 1)  # twice as many tensors are alive as for the cross-entropy

    def chunk_gradient(
        self, student: _Student, raw_logits: Tensor, targets: Tensor, chunk: slice
    ) -> tuple[Tensor, Tensor]:
        """Return what `_with_labels` does, for the targets at `chunk`."""
        raise NotImplementedError

    def __call__(self, states: FinalStates, batch: Batch, predict: bool) -> HeadOutput:
        weights = batch.weights
        assert weights is not None
        student = _Student(self.formula, states.logit_map, predict)
        chunking = Chunking(
            rows=self.chunk_rows(states),
            statistics=2 + predict,
            logit_scale=states.logit_map.scale,
            gradient=functools.partial(self.chunk_gradient, student),
            total=lambda stacked: ((stacked[0] + self.formula.sft_weight * stacked[1]) * weights).sum(),
        )
        layer = states.output_layer
        hidden = states.hidden.index_select(0, batch.predictors)
        if type(layer) is nn.Linear and torch.is_grad_enabled():
            total, stacked = linear_loss(hidden, layer, batch.targets, weights, chunking)
        else:
            total, stacked = any_layer_loss(hidden, layer, batch.targets, weights, chunking)
        return HeadOutput(
            total=total,
            token_losses=stacked[1],
            predictions=stacked[2].long() if predict else None,
            metrics={"divergence": (stacked[0] * weights).sum(), "cross_entropy": (stacked[1] * weights).sum()},
        )


@dataclass(frozen=True)
class TeacherDivergence(_DivergenceHead):
    """The divergence over the whole vocabulary, from the last hidden states of the engine's teacher."""

    fused_gradient: Callable[..., tuple[Tensor, Tensor]] | None = None  # `_whole_gradient`, compiled
    teacher: FinalStates | None = None  # of one micro-batch, with a row for each distinct target

    def for_micro_batch(self, batch: Batch, packs: Packs | None, teacher: FinalStates | None) -> Self:
        assert teacher is not None, "the engine needs a teacher for this objective"
        return replace(self, teacher=teacher)

    def compiled(self, compile_function: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Self:
        return replace(self, fused_gradient=compile_function(_whole_gradient))

    def chunk_rows(self, states: FinalStates) -> int:
        return 2 * states.chunk_rows if self.fused_gradient else super().chunk_rows(states)

    def chunk_gradient(
        self, student: _Student, raw_logits: Tensor, targets: Tensor, chunk: slice
    ) -> tuple[Tensor, Tensor]:
        teacher = self.teacher
        assert teacher is not None
        hidden = teacher.hidden[chunk]
        teacher_logits = hidden.clone() if teacher.output_layer is None else teacher.output_layer(hidden)
        function: Callable[..., tuple[Tensor, Tensor]] = _whole_gradient
        if self.fused_gradient and len(targets) > 1:  # a single row would compile a new graph
            function = self.fused_gradient
        return function(raw_logits, teacher_logits, targets, teacher.logit_map, student)


@dataclass(frozen=True)
class TopKDivergence(_DivergenceHead):
    """The divergence over k + 1 classes: the tokens in each target's `TOP_IDS`, and all others as one."""

    merges_copies = False  # two copies of a target may have been given different top k

    top_ids: Tensor | None = None  # [targets, k], of one micro-batch
    top_log_probs: Tensor | None = None

    def for_micro_batch(self, batch: Batch, packs: Packs | None, teacher: FinalStates | None) -> Self:
        ids = np.zeros((0, 0))
        log_probs = np.zeros((0, 0))
        if packs is not None:
            is_target = packs.labels != IGNORE
            ids = packs.column(TOP_IDS)[is_target]
            log_probs = packs.column(TOP_LOG_PROBS)[is_target]

        def of_this_rank(values: np.ndarray, dtype: Any) -> Tensor:
            tensor = on_device(batch.targets.device, values, dtype)
            return tensor if batch.target_places is None else tensor.index_select(0, batch.target_places)

        return replace(self, top_ids=of_this_rank(ids, np.int64), top_log_probs=of_this_rank(log_probs, np.float32))

    def chunk_gradient(
        self, student: _Student, raw_logits: Tensor, targets: Tensor, chunk: slice
    ) -> tuple[Tensor, Tensor]:
        assert self.top_ids is not None and self.top_log_probs is not None
        return _top_k_gradient(raw_logits, self.top_ids[chunk], self.top_log_probs[chunk], targets, student)


def _whole_gradient(
    raw_logits: Tensor, raw_teacher_logits: Tensor, targets: Tensor, teacher_map: LogitMap, student: _Student
) -> tuple[Tensor, Tensor]:
    """Compare the two models over the ids that both have. Any others only pad one's embedding."""
    temperature = student.formula.temperature
    width = min(raw_logits.shape[1], raw_teacher_logits.shape[1])
    padding = raw_logits.shape[1] - width

    def tempered_log_probs(logits: Tensor) -> Tensor:
        return (logits[:, :width] if temperature == 1 else logits[:, :width] / temperature).log_softmax(-1)

    teacher_log_probs = tempered_log_probs(teacher_map(raw_teacher_logits.float()))
    logits = student.logit_map(raw_logits.float())
    log_probs = logits.log_softmax(-1)
    compared = log_probs if temperature == 1 and not padding else tempered_log_probs(logits)
    divergences, gradient = _divergence(compared, teacher_log_probs, student.formula.reverse_kl)
    del compared, teacher_log_probs
    if temperature != 1:
        gradient /= temperature
    if padding:
        gradient = nn.functional.pad(gradient, (0, padding))
    stacked, gradient = _with_labels(divergences, gradient, logits, log_probs, targets, student)
    return stacked, gradient.to(raw_logits.dtype)


def _top_k_gradient(
    raw_logits: Tensor, top_ids: Tensor, top_log_probs: Tensor, targets: Tensor, student: _Student
) -> tuple[Tensor, Tensor]:
    """`top_ids` and `top_log_probs` are [rows, k]. An id of -1 is no entry."""
    is_absent = top_ids < 0
    ids = top_ids.clamp_min(0)
    teacher_top = top_log_probs.masked_fill(is_absent, _NEVER)
    teacher_rest = (1 - teacher_top.exp().sum(-1, keepdim=True)).clamp_min(_LEAST_TEACHER_REST)
    teacher_classes = torch.cat([teacher_top, teacher_rest.log()], dim=1).log_softmax(-1)

    logits = student.logit_map(raw_logits.float())
    log_probs = logits.log_softmax(-1)
    # The rest is summed, since 1 less the top k would lose it to rounding as the student grows confident.
    other_probs = log_probs.exp()
    other_probs.scatter_add_(1, ids, -other_probs.gather(1, ids).masked_fill(is_absent, 0))
    rest = other_probs.sum(-1, keepdim=True).clamp_min(_LEAST_STUDENT_REST)
    classes = torch.cat([log_probs.gather(1, ids).masked_fill(is_absent, _NEVER), rest.log()], dim=1)

    divergences, by_class = _divergence(classes, teacher_classes, student.formula.reverse_kl)
    # The tokens of the last class divide its gradient by their probabilities.
    gradient = other_probs.mul_(by_class[:, -1:] / rest).scatter_add_(1, ids, by_class[:, :-1])
    stacked, gradient = _with_labels(divergences, gradient, logits, log_probs, targets, student)
    return stacked, gradient.to(raw_logits.dtype)


def _divergence(student: Tensor, teacher: Tensor, reverse_kl: float) -> tuple[Tensor, Tensor]:
    """From log-probabilities [rows, classes], return each row's divergence, and its gradient by the student's logits.

    `teacher` is overwritten.
    """
    if reverse_kl == 0:
        log_ratios = teacher - student
        teacher_probs = teacher.exp_()
        divergences = log_ratios.mul_(teacher_probs).sum(-1)
        del log_ratios
        return divergences, student.exp().sub_(teacher_probs)
    if reverse_kl == 1:
        return _student_kl(student, teacher)

    log_mixture = torch.logaddexp(student + math.log1p(-reverse_kl), teacher + math.log(reverse_kl))
    teacher_kl = (teacher - log_mixture).mul_(teacher.exp_()).sum(-1)
    # What reaches the student through the mixture cancels between the two terms, so the mixture counts as fixed.
    student_kl, gradient = _student_kl(student, log_mixture)
    return reverse_kl * teacher_kl + (1 - reverse_kl) * student_kl, gradient.mul_(1 - reverse_kl)


def _student_kl(student: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return KL(student ‖ other), and its gradient by the student's logits. `other` is overwritten."""
    probs = student.exp()
    terms = other.neg_().add_(student).mul_(probs)
    divergences = terms.sum(-1)
    return divergences, terms.sub_(probs.mul_(divergences[:, None]))


def _with_labels(
    divergences: Tensor, gradient: Tensor, logits: Tensor, log_probs: Tensor, targets: Tensor, student: _Student
) -> tuple[Tensor, Tensor]:
    """Add the labels' cross-entropy to a chunk's divergences and their gradient. `log_probs` is overwritten.

    Returns the statistics [2 or 3, rows], which are the divergence, the cross-entropy and the likeliest token; and the
    gradient of the losses by the scaled logits.
    """
    statistics = [divergences, -log_probs.gather(1, targets[:, None])[:, 0]]
    if student.predict:
        statistics.append(logits.argmax(-1).float())
    if sft_weight := student.formula.sft_weight:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        gradient += log_probs.exp_().add_(is_target, alpha=-1).mul_(sft_weight)
    if student.logit_map.cap is not None:
        gradient *= 1 - (logits / student.logit_map.cap).square_()
    return torch.stack(statistics), gradient
