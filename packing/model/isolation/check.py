"""The isolation check: packing must leave a model's maths alone. It runs on the model and back end that will train."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from packing.compat.torch_attention import require_all_to_all
from packing.core.errors import PackingError
from packing.model.batch import Batch, filler_batch, make_batch
from packing.model.devices import autocast
from packing.model.isolation.instruments import (
    EmbeddingGradient,
    centre_logits,
    frozen,
    has_unused_weights,
    logit_difference,
    ordinary_ids,
    reference_attention,
)
from packing.model.isolation.regroup import regrouped, why_documents_stay_whole
from packing.model.packed import PackedModel
from packing.model.structure import base_of, using_attention
from packing.model.weights.reward_model import output_layer_of

# Root-mean-square difference over the spread of the logits. In bfloat16 this allows for rounding. Leaks are caught by
# the gradient, which is exactly zero in any precision.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-1}

_SHORT_LENGTHS = (11, 1, 17, 6, 16)  # the short pack's documents. In groups, the last is padded.
_TRACED_SEGMENT = 2  # the one among them whose gradient is traced
_LONGEST_PACK = 32768
_LONGEST_DOCUMENT = 4096  # eager attention must hold its scores
_TAIL = 17  # the length of the long pack's last document
_RARE_WEIGHTS_LENGTH = 300

Logits = list[Tensor]  # each is [tokens, vocabulary]


class IsolationRefused(PackingError):
    """Packing in the way that was tried would change the model's maths. The message is the reason."""


class UnfitModel(IsolationRefused):
    """No way of packing could pass the check, so no other is tried."""


@dataclass(frozen=True)
class IsolationResult:
    """What a check that passed has found."""

    difference: float  # between packed and separate logits
    tolerance: float
    unused_parameters: bool  # such as an indexer's, which DDP must be told to expect
    images: bool = False  # they were checked too

    def __str__(self) -> str:
        with_images = ", also with images," if self.images else ""
        return (
            f"packed and separate logits{with_images} differ by {self.difference:.1e} "
            f"(limit {self.tolerance:.0e}), and no gradient reaches another document or a later token"
        )


@dataclass(frozen=True)
class LogitPair:
    """The logits of the same tokens, computed in two ways."""

    actual: Logits
    expected: Logits


class IsolationCheck:
    """Compares packed with separate documents, on two packs of random ids.

    `short` has a few short documents. `long` is as long as a micro-batch, where a top-k or a chunk first shows.
    Making them reads the embedding's weight, so under FSDP the model must have run a pass, as it does in `probe`.
    """

    def __init__(self, packed: PackedModel, dtype: torch.dtype, seq_len: int, forward_tokens: float = 0) -> None:
        self.packed = packed
        self.model = base_of(packed.model)
        self.dtype = dtype
        self.seq_len = seq_len
        self.device = next(packed.parameters()).device
        self.short = self.random_batch(np.minimum(_SHORT_LENGTHS, seq_len))
        self.long = self.random_batch(_long_pack_lengths(seq_len, forward_tokens))

    def random_batch(self, lengths: np.ndarray, seed: int = 0, group: dist.ProcessGroup | None = None) -> Batch:
        ids = np.random.default_rng(seed).choice(ordinary_ids(self.model), lengths.sum())
        return make_batch(ids, ids, lengths, self.device, group=group)

    def run(self, weight_gradients: bool) -> IsolationResult:
        """Check the gradient, the logits and the loss, or raise `IsolationRefused`.

        The weights' gradients take most of the time. Only DDP and FSDP cannot go without them.
        """
        self.packed.eval()
        expected = self.reference_logits()
        if not all(logits.isfinite().all() for logits in expected):
            raise UnfitModel("its logits are not finite even without packing, so its weights are damaged")
        actual = self.packed_logits()
        unused_parameters = self._check_gradients(weight_gradients)

        def draw_again() -> LogitPair:
            return LogitPair(self.packed_logits(seed=1), self.reference_logits(seed=1))

        tolerance = TOLERANCE[self.dtype]
        difference = self.steady_difference(LogitPair(actual, expected), tolerance, draw_again)
        if difference > tolerance and self.dtype == torch.bfloat16:
            # A few models magnify any rounding. Packing may be as far off as their own attention is, without it.
            with using_attention(self.model, "eager"):
                tolerance = max(tolerance, self.difference(self._separate_logits(), expected))
        if not difference <= tolerance:  # NaN fails too
            raise IsolationRefused(describe_logit_difference(difference))
        self._check_head_loss(actual[0])
        return IsolationResult(difference, tolerance, unused_parameters)

    def steady_difference(self, logits: LogitPair, tolerance: float, draw_again: Callable[[], LogitPair]) -> float:
        """Return the difference, less any rounding that does not recur. `draw_again` has other ids in the same places.

        In a trained model the odd token magnifies bfloat16's rounding tenfold, and which one does depends on the ids
        and the hardware. A fault of packing shows at the same places for any ids. So each place may have a second draw.
        """
        difference = self.difference(logits.actual, logits.expected)
        if self.dtype == torch.bfloat16 and difference > tolerance:
            best = _best_of_two_draws(logits, draw_again())
            return self.difference(best.actual, best.expected)
        return difference

    def difference(self, actual: Logits, expected: Logits) -> float:
        """Return the largest `logit_difference` among the pairs of tensors."""
        differences = [
            logit_difference(self.model, self.dtype, actual_logits, expected_logits)
            for actual_logits, expected_logits in zip(actual, expected, strict=True)
        ]
        return float(np.max(differences))  # unlike Python's `max`, it keeps a NaN

    @torch.no_grad()
    def packed_logits(self, seed: int = 0) -> Logits:
        """Return the logits of the short pack, and those at the ends of the long pack's first and last documents."""
        short = self._with_other_ids(self.short, seed)
        long = self._with_other_ids(self.long, seed)
        first_length = long.segments.lengths[0]
        tokens = long.input_ids.shape[1]
        tail = self._compared_tail
        ends = [*range(first_length - tail, first_length), *range(tokens - tail, tokens)]
        with autocast(self.device, self.dtype):
            short_logits = self.logits_at(slice(None), **short.inputs())
            end_logits = self.logits_at(ends, **long.inputs())
        return [short_logits, *end_logits.split(tail)]

    def reference_logits(self, seed: int = 0) -> Logits:
        """Return what `packed_logits` should be: the logits of each document alone, under eager attention."""
        with reference_attention(self.model, self.dtype):
            return self._separate_logits(seed)

    @torch.no_grad()
    def _separate_logits(self, seed: int = 0) -> Logits:
        short_documents = _split_documents(self._with_other_ids(self.short, seed))
        long_documents = _split_documents(self._with_other_ids(self.long, seed))
        end = slice(-self._compared_tail, None)
        with autocast(self.device, self.dtype):
            short_logits = [self.logits_at(slice(None), input_ids=ids, use_cache=False) for ids in short_documents]
            first_logits = self.logits_at(end, input_ids=long_documents[0], use_cache=False)
            last_logits = self.logits_at(end, input_ids=long_documents[-1], use_cache=False)
            return [torch.cat(short_logits), first_logits, last_logits]

    @property
    def _compared_tail(self) -> int:
        """How many tokens are compared, at the end of the long pack's first document and of its last."""
        lengths = self.long.segments.lengths
        return min(lengths[0], lengths[-1])

    def _with_other_ids(self, batch: Batch, seed: int) -> Batch:
        return self.random_batch(np.array(batch.segments.lengths), seed)

    def logits_at(self, places: slice | list[int], **inputs: Any) -> Tensor:
        """Run the model, and return the float32 logits of some tokens. Where possible, no others are made."""
        if self.packed.logit_map is None:
            return self.packed(**inputs).logits[0, places].float()

        def select_places(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return args[0][:, places]

        with output_layer_of(self.model).register_forward_pre_hook(select_places):
            return self.packed(**inputs).logits[0].float()

    def _check_gradients(self, weight_gradients: bool) -> bool:
        """Trace the gradient, and return whether a trainable weight got none."""
        packed = self.packed
        with frozen([] if weight_gradients else packed.parameters()):
            self._trace_gradient()
            # This loss leaves out a reward model's score layer, which every step uses.
            unused_parameters = has_unused_weights(self.model.base_model if packed.is_reward_model else packed)
            if any(regrouping.native for regrouping in regrouped(packed).values()):
                packed.train()  # some kernels are used only in training
                self._trace_gradient()
        packed.eval()
        packed.zero_grad(set_to_none=True)
        return unused_parameters

    def _trace_gradient(self) -> None:
        """Refuse the model if the loss of a segment's first half has any gradient in earlier or later embeddings."""
        lengths = np.array(self.short.segments.lengths)
        first_token = int(lengths[:_TRACED_SEGMENT].sum())
        last_token = first_token + (int(lengths[_TRACED_SEGMENT]) - 1) // 2

        # The embedding may see the tokens in any order, so the three kinds of token are told apart by their ids.
        rng = np.random.default_rng(0)
        vocabulary = ordinary_ids(self.model)
        earlier_ids = rng.choice(vocabulary[0::3], first_token)
        traced_ids = rng.choice(vocabulary[1::3], last_token + 1 - first_token)
        later_ids = rng.choice(vocabulary[2::3], lengths.sum() - last_token - 1)
        ids = np.concatenate([earlier_ids, traced_ids, later_ids])
        batch = make_batch(ids, ids, lengths, self.device)
        is_traced = (batch.predictors >= first_token) & (batch.predictors <= last_token)

        gradient = EmbeddingGradient(id_count=int(ids.max()) + 1)
        with gradient.watching(self.model), autocast(self.device, self.dtype):
            loss = self.packed(replace(batch, weights=is_traced.float())).total
        loss.backward()
        if not gradient.by_id.isfinite().all() or not gradient.by_id[traced_ids].any():
            raise IsolationRefused("its gradient is not finite, or does not reach its embeddings")
        if gradient.by_id[later_ids].any():
            raise IsolationRefused("a token's loss depends on later tokens")
        if gradient.by_id[earlier_ids].any():
            raise IsolationRefused("a document's loss depends on the documents before it")

    def _check_head_loss(self, short_logits: Tensor) -> None:
        """Refuse the model if the loss that training takes from the head is not that of the model's own logits."""
        with torch.no_grad(), autocast(self.device, self.dtype):
            actual = self.packed(self.short).token_losses
        expected = F.cross_entropy(short_logits[self.short.predictors], self.short.targets, reduction="none")
        tolerance = TOLERANCE[self.dtype]
        if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance):
            raise IsolationRefused("the loss computed from its head differs from the loss of its own logits")

    def find_rare_weights(self) -> set[str]:
        """Name the weights that get a gradient from a document of some length, and none from a filler."""
        document = self.random_batch(np.array([min(self.seq_len, _RARE_WEIGHTS_LENGTH)]))
        return self._weights_used_by(document) - self._weights_used_by(filler_batch(self.device))

    def _weights_used_by(self, batch: Batch) -> set[str]:
        with autocast(self.device, self.dtype):
            loss = self.packed(batch).total
        loss.backward()
        names = {name for name, parameter in self.model.named_parameters() if parameter.grad is not None}
        self.packed.zero_grad(set_to_none=True)
        return names


def describe_logit_difference(difference: float) -> str:
    return f"a document's logits in a pack differ from its logits alone, by {difference:.1e} of their spread"


def _long_pack_lengths(seq_len: int, forward_tokens: float) -> np.ndarray:
    """Fill a micro-batch with the longest documents that the check takes, and end it with a short one."""
    tokens = int(min(max(seq_len, forward_tokens), _LONGEST_PACK))
    document_length = min(seq_len, _LONGEST_DOCUMENT)
    tail = min(seq_len, _TAIL)
    whole_documents, rest = divmod(max(tokens - tail, 2), document_length)
    lengths = [document_length] * whole_documents
    if rest:
        lengths.append(rest)
    lengths.append(tail)
    return np.array(lengths)


def _split_documents(batch: Batch) -> tuple[Tensor, ...]:
    """Return each document's ids, [1, length]."""
    return batch.input_ids.split(list(batch.segments.lengths), dim=1)


def _best_of_two_draws(first: LogitPair, second: LogitPair) -> LogitPair:
    """Take, for each token, the draw whose two sides agree better."""
    best = LogitPair([], [])
    for first_actual, first_expected, second_actual, second_expected in zip(
        first.actual, first.expected, second.actual, second.expected, strict=True
    ):
        first_errors = centre_logits(first_actual - first_expected).norm(dim=-1)
        second_errors = centre_logits(second_actual - second_expected).norm(dim=-1)
        first_is_better = (first_errors < second_errors)[:, None]
        best.actual.append(torch.where(first_is_better, first_actual, second_actual))
        best.expected.append(torch.where(first_is_better, first_expected, second_expected))
    return best


def require_sliceable(model: nn.Module) -> None:
    """Raise `PackingError` if a module rules out sequence parallelism, which gives each rank a slice of a document."""
    if reason := why_documents_stay_whole(model):
        raise PackingError(f"train.sequence_parallel is unsupported for {type(model).__name__}: {reason}.")


@torch.no_grad()
def check_sequence_parallel(packed: PackedModel, dtype: torch.dtype, seq_len: int, group: dist.ProcessGroup) -> None:
    """Raise `PackingError` unless a pack has the same loss whole and sliced over the group. All its ranks must call."""
    require_sliceable(packed.model)
    require_all_to_all()
    packed.eval()
    check = IsolationCheck(packed, dtype, seq_len)
    lengths = np.array(check.short.segments.lengths)
    with autocast(check.device, dtype):
        whole_loss = packed(check.random_batch(lengths)).total
        sliced_loss = packed(check.random_batch(lengths, group=group)).total
    packed.train()
    dist.all_reduce(sliced_loss, group=group)
    if not torch.isclose(sliced_loss, whole_loss, rtol=TOLERANCE[dtype] / 10):
        raise PackingError(
            f"{type(packed.model).__name__} gives another loss under train.sequence_parallel, so it cannot use it."
        )
