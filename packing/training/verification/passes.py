"""Running one pack forward and backward: through the engine, as training does, and under plain transformers."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packing.compat.transformers import supports_sdpa
from packing.core.columns import IMAGE_KEYS
from packing.core.image_spans import spans_of
from packing.core.prefixes import PrefixTree
from packing.core.tokens import IGNORE, Packs
from packing.engine.checks.model import CheckedModel
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.engine import Engine
from packing.engine.settings import EngineSettings
from packing.model.batch import make_batch
from packing.model.devices import autocast
from packing.model.isolation.instruments import reference_attention, relative_difference
from packing.model.packed import PackedModel
from packing.model.structure import using_attention
from packing.model.vision import inputs_alone
from packing.objectives.next_token import NextToken
from packing.objectives.reward import RaiseScores
from packing.stream.batching.steps import RankStep

_MOST_PADDED_TOKENS = 4096  # in one pass of the padded documents. All at once might not fit.
_MOST_TIMINGS = 10
_TIMING_SECONDS = 3


@dataclass(frozen=True)
class PassResult:
    logits: Tensor  # float32 [tokens, vocabulary], on the host
    loss: float  # the mean over the targets
    gradients: list[Tensor]  # for each weight that trains

    def differences_from(self, expected: "PassResult") -> dict[str, float]:
        """Return the differences that `verify` reports, by name."""
        gradient_errors = (actual - right for actual, right in zip(self.gradients, expected.gradients, strict=True))
        return {
            "logits": relative_difference(self.logits, expected.logits),
            "largest_logit": (self.logits - expected.logits).abs().max().item(),
            "loss": abs(self.loss - expected.loss),
            "gradient": _joint_norm(gradient_errors) / _joint_norm(expected.gradients),
        }


def _joint_norm(tensors: Iterable[Tensor]) -> float:
    return float(torch.stack([tensor.norm() for tensor in tensors]).norm())


class PassRunner:
    """Runs packs on a prepared model in this process, with no dropout."""

    def __init__(self, packed: PackedModel, checked: CheckedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.packed = packed
        self.model = packed.model
        self.device = device
        self.dtype = dtype
        # The plain passes get gradient checkpointing too. Without it, eager attention would keep every layer's scores.
        settings = EngineSettings(seq_len=0, activation_checkpointing=True).untuned()
        self.engine = Engine(packed, settings, ParallelLayout(), device, dtype, checked=checked, compiler=None)

    def compare(self, pack: Packs) -> dict[str, float]:
        """Return the differences between the pack and its documents one by one."""
        return self.run_packed(pack).differences_from(self.run_separately(pack))

    def run_packed(self, pack: Packs) -> PassResult:
        """Take the loss and the gradient from the engine. It never makes all logits, so those take another pass."""
        self.packed.eval()
        share = self.engine.sharing
        batch = make_batch(pack.ids, pack.labels, pack.lengths, self.device, share=share, images=pack)
        with autocast(self.device, self.dtype), torch.no_grad():
            logits = self.packed(**batch.inputs()).logits[0].cpu()
        if share:
            logits = logits[PrefixTree.of(pack.ids, pack.lengths).places]
        objective = RaiseScores() if self.packed.is_reward_model else NextToken()
        step = self.engine.forward_backward(RankStep.made_up([pack]), objective)
        return PassResult(logits.float(), step.loss or 0.0, self._take_gradients())

    def run_separately(self, pack: Packs) -> PassResult:
        """Run each document alone under plain transformers, with eager attention and the model's own logits."""
        self.packed.eval()
        target_count = int((pack.labels != IGNORE).sum())
        logits_by_document = []

        def document_loss(span: slice) -> Tensor:
            logits = self.model(**self._document_inputs(pack, span)).logits[0]
            logits_by_document.append(logits.detach().cpu())
            labels = self._on_device(pack.labels[span])
            return F.cross_entropy(logits[:-1].float(), labels[1:], reduction="sum") / target_count

        def score_loss(span: slice) -> Tensor:
            with torch.no_grad():
                document_loss(span)  # for its logits, which stand for its last hidden states
            score = self.model(**self._document_inputs(pack, span), own_score=True).logits[0, 0]
            return RaiseScores.losses(score.float()) / len(pack.lengths)

        loss_of = score_loss if self.packed.is_reward_model else document_loss
        loss = 0.0
        with reference_attention(self.model, self.dtype):
            for span in _document_spans(pack):
                loss += self._forward_backward(functools.partial(loss_of, span))
        return PassResult(torch.cat(logits_by_document).float(), loss, self._take_gradients())

    def measure_speeds(self, pack: Packs) -> dict[str, float]:
        """Return real tokens a second, forward and backward: of the pack, and of its documents with padding."""
        self.packed.eval()
        # Not through the engine, whose gradient norm and metrics the padded passes would lack.
        batch = make_batch(pack.ids, pack.labels, pack.lengths, self.device)
        packed_seconds = self._time_passes([lambda: self.packed(batch).total])

        spans = _document_spans(pack)
        id_rows = [self._on_device(pack.ids[span]) for span in spans]
        label_rows = [self._on_device(pack.labels[span]) for span in spans]
        ids = pad_sequence(id_rows, batch_first=True)
        labels = pad_sequence(label_rows, batch_first=True, padding_value=IGNORE)
        mask = pad_sequence([torch.ones_like(row) for row in id_rows], batch_first=True)

        def padded_loss(rows: slice) -> Tensor:
            logits = self.model(input_ids=ids[rows], attention_mask=mask[rows], use_cache=False).logits
            return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[rows, 1:].flatten())

        rows_per_pass = max(1, _MOST_PADDED_TOKENS // ids.shape[1])
        padded_passes = [
            functools.partial(padded_loss, slice(first, first + rows_per_pass))
            for first in range(0, len(ids), rows_per_pass)
        ]
        with using_attention(self.model, "sdpa" if supports_sdpa(self.model) else "eager"):
            padded_seconds = self._time_passes(padded_passes)
        self.packed.zero_grad(set_to_none=True)
        return {"packed": len(pack.ids) / packed_seconds, "padded": len(pack.ids) / padded_seconds}

    def _time_passes(self, losses: Sequence[Callable[[], Tensor]]) -> float:
        """Return the shortest of several times for all these passes."""
        times: list[float] = []
        while len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS:
            self.packed.zero_grad()
            began = time.perf_counter()
            for compute_loss in losses:
                self._forward_backward(compute_loss)
            times.append(time.perf_counter() - began)
        return min(times)

    def _document_inputs(self, pack: Packs, span: slice) -> dict[str, Any]:
        if not pack.images:
            return {"input_ids": self._on_device(pack.ids[span])[None], "use_cache": False}
        images = [pack.images[key] for key in spans_of(pack.column(IMAGE_KEYS)[span]).keys]
        return inputs_alone(self.model, pack.ids[span], images, self.model.packing_vision.setup)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def _forward_backward(self, compute_loss: Callable[[], Tensor]) -> float:
        with autocast(self.device, self.dtype):
            loss = compute_loss()
        loss.backward()
        return loss.item()  # which also waits for the device

    def _take_gradients(self) -> list[Tensor]:
        """Return the gradient of each weight that trains, and leave the model with none."""
        trained = [weight for weight in self.packed.parameters() if weight.requires_grad]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained]
        self.packed.zero_grad(set_to_none=True)
        return gradients


def _document_spans(pack: Packs) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(pack.offsets.tolist())]
